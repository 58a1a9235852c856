"""The sizes and constants of one model, read from its config.json."""

import dataclasses
from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.model.families import FAMILIES, Family


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Llama 3.1's stretching of the long rotary wavelengths, under config.json's names."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """A model's sizes and constants, and how it is to be computed.

    Attributes:
        model_type: The key of its row in `FAMILIES`.
        vocab_size: Rows of the embedding table.
        width: The size of an embedding and of a hidden state; `d` in array shapes.
        mlp_width: The size of the MLP's inner layer.
        num_layers: Decoder layers.
        num_heads: Query heads in a layer.
        num_kv_heads: Key and value heads in a layer. Each serves a group of query heads.
        head_dim: The size of one head.
        context_length: The most positions that the model reads.
        norm_eps: What RMSNorm adds to the mean square.
        rope_theta: The base of the rotary frequencies.
        rope_scaling: How those frequencies are stretched, if they are.
        tied_head: Whether the output head is the embedding table.
        dtype: The type of the weights on the device.
        remat: Whether the backward pass recomputes each layer whole, to save memory.
    """

    model_type: str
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
    dtype: str = "float32"
    remat: bool = False

    @property
    def family(self) -> Family:
        """The model's architecture."""
        return FAMILIES[self.model_type]

    @property
    def layer_weights(self) -> int:
        """The number of weights in the matrices of all layers."""
        attention_rows = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        mlp_rows = 3 * self.mlp_width
        return self.num_layers * self.width * (attention_rows + mlp_rows)

    @property
    def itemsize(self) -> int:
        """The bytes of one weight."""
        return 4 if self.dtype == "float32" else 2

    @property
    def weight_bytes(self) -> int:
        """The bytes of all matrices, with the embedding table and the head."""
        num_tables = 1 if self.tied_head else 2
        table_weights = num_tables * self.vocab_size * self.width
        return (self.layer_weights + table_weights) * self.itemsize


def parse_config(raw: dict[str, Any], name: str) -> ModelConfig:
    """Reads a config.json written by transformers 4 or 5.

    Args:
        raw: The file's content.
        name: The model's name, for messages.

    Returns:
        The model's config, in float32.

    Raises:
        DtjaxError: A field is missing, or the model needs what the decoder does not compute.
    """
    model_type = raw.get("model_type")
    family = FAMILIES.get(str(model_type))
    if family is None:
        raise _unsupported(name, f"is a {model_type!r} model")

    settings = {**family.config_defaults, **raw}
    for setting in family.refused_settings:
        if settings.get(setting):
            raise _unsupported(name, f"sets {setting}")
    if settings["hidden_act"] != family.activation:
        raise _unsupported(name, f"uses the activation {settings['hidden_act']!r}")

    # transformers 4 writes rope_scaling and type; transformers 5, rope_parameters and rope_type.
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    rope_kind = rope.get("rope_type", rope.get("type", "default"))
    if rope_kind not in family.rope_kinds:
        raise _unsupported(name, f"uses {rope_kind!r} RoPE")

    try:
        fields = {field: settings[key] for field, key in family.config_fields.items()}
        fields["rope_scaling"] = _rope_scaling(rope) if rope_kind == "llama3" else None
    except KeyError as error:
        raise DtjaxError(f"the config.json of {name} lacks {error}; restore that file") from error
    fields["rope_theta"] = float(rope.get("rope_theta", fields["rope_theta"]))
    fields["num_kv_heads"] = fields["num_kv_heads"] or fields["num_heads"]
    fields["head_dim"] = fields["head_dim"] or fields["width"] // fields["num_heads"]
    return ModelConfig(model_type=family.model_type, **fields)


def _rope_scaling(rope: dict[str, Any]) -> RopeScaling:
    names = [field.name for field in dataclasses.fields(RopeScaling)]
    return RopeScaling(**{name: rope[name] for name in names})


def _unsupported(name: str, reason: str) -> DtjaxError:
    supported = [model for family in FAMILIES.values() for model in family.model_names]
    choices = f"{', '.join(supported[:-1])} or {supported[-1]}"
    return DtjaxError(f"{name} {reason}, which dtjax does not support; use a {choices} model")
