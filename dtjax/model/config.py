"""The shape of a Llama, Qwen2.5 or Falcon3 model, read from its `config.json`."""

import dataclasses
from typing import Any

from dtjax.base.errors import DtjaxError


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Llama 3.1's stretching of the long rotary wavelengths."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    width: int
    mlp_width: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int
    norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling | None
    tied_head: bool
    qkv_bias: bool = False
    dtype: str = "float32"
    remat: bool = False

    @property
    def layer_weights(self) -> int:
        """In the matrices of all layers."""
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        return self.num_layers * self.width * (attention + 3 * self.mlp_width)

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def weight_bytes(self) -> int:
        tables = (1 if self.tied_head else 2) * self.vocab_size * self.width
        return (self.layer_weights + tables) * self.itemsize


def parse_config(raw: dict[str, Any], name: str) -> ModelConfig:
    """Reads the spellings of transformers 4 and 5, and refuses what the decoder cannot compute."""

    def unsupported(what: str) -> DtjaxError:
        return DtjaxError(
            f"{name} {what}, which dtjax does not support; use a Llama, Qwen2.5 or Falcon3 model"
        )

    if raw.get("model_type") not in ("llama", "qwen2"):  # Falcon3 calls itself llama
        raise unsupported(f"is a {raw.get('model_type')!r} model")
    for feature in ("attention_bias", "mlp_bias", "quantization_config", "use_sliding_window"):
        if raw.get(feature):
            raise unsupported(f"sets {feature}")
    if raw.get("hidden_act", "silu") != "silu":
        raise unsupported(f"uses the activation {raw['hidden_act']!r}")
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope_kind = rope.get("rope_type", rope.get("type", "default"))
    if rope_kind not in ("default", "llama3"):
        raise unsupported(f"uses {rope_kind!r} RoPE")
    try:
        heads = raw["num_attention_heads"]
        scaling = None
        if rope_kind == "llama3":
            scaling = RopeScaling(*(rope[f.name] for f in dataclasses.fields(RopeScaling)))
        return ModelConfig(
            vocab_size=raw["vocab_size"],
            width=raw["hidden_size"],
            mlp_width=raw["intermediate_size"],
            num_layers=raw["num_hidden_layers"],
            num_heads=heads,
            num_kv_heads=raw.get("num_key_value_heads") or heads,
            head_dim=raw.get("head_dim") or raw["hidden_size"] // heads,
            context_length=raw.get("max_position_embeddings", 2048),
            norm_eps=raw.get("rms_norm_eps", 1e-6),
            rope_theta=float(rope.get("rope_theta", raw.get("rope_theta", 10_000))),
            rope_scaling=scaling,
            tied_head=raw.get("tie_word_embeddings", False),
            qkv_bias=raw["model_type"] == "qwen2",
        )
    except KeyError as error:
        raise DtjaxError(f"the config.json of {name} lacks {error}; restore that file") from error
