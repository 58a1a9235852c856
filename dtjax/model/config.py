"""The sizes and constants of one model, read from its config.json."""

import dataclasses
import math
from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.model.families import FAMILIES, Family

_SIZES = (
    "vocab_size",
    "width",
    "mlp_width",
    "num_layers",
    "num_heads",
    "num_kv_heads",
    "head_dim",
    "context_length",
)
_CONSTANTS = (
    "norm_eps",
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_divisor",
)
_MAX_LAYERS = 100_000  # a damaged config must not cost gigabytes of tensor names
_FULL_ATTENTION = ("full_attention", "attention")  # transformers 5's name, and transformers 4's
_STATE_SPACE = ("linear_attention", "mamba")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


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
        rope_theta: The base of the rotary frequencies, or None for a model without RoPE.
        rope_scaling: How those frequencies are stretched, if they are.
        tied_head: Whether the output head is the embedding table.
        embedding_multiplier: Multiplies the embeddings, those of soft tokens too.
        attention_multiplier: Multiplies the attention scores. None stands for 1 / sqrt(head_dim).
        residual_multiplier: Multiplies what attention and the MLP add to the hidden state.
        logits_divisor: Divides the logits.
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
    rope_theta: float | None
    rope_scaling: RopeScaling | None
    tied_head: bool
    embedding_multiplier: float = 1.0
    attention_multiplier: float | None = None
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0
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
    settings = {**family.config_defaults, **raw} if family else raw
    _check_dense(settings, name)
    if family is None:
        raise _unsupported(name, f"is a {model_type!r} model")

    _check_supported(settings, family, name)
    try:
        fields = {field: settings[key] for field, key in family.config_fields.items()}
        fields |= _rope_fields(settings, family, name)
    except KeyError as error:
        raise DtjaxError(f"the config.json of {name} lacks {error}; restore that file") from error

    for field in _SIZES:  # in this order, each default comes from sizes that are checked
        if field == "num_kv_heads":
            fields[field] = fields[field] or fields["num_heads"]
        if field == "head_dim":
            fields[field] = fields[field] or fields["width"] // fields["num_heads"]
        _check_positive(fields[field], int, family.config_fields[field], name)
    for field in _CONSTANTS:
        if field in fields:
            _check_positive(fields[field], int | float, family.config_fields[field], name)
    config = ModelConfig(model_type=family.model_type, **fields)
    _check_consistent(config, settings, name)
    return config


def _check_dense(settings: dict[str, Any], name: str) -> None:
    """Refuses a model whose layers are not all attention and one MLP, whatever its type."""
    layer_types = settings.get("layers_block_type") or settings.get("layer_types")
    if isinstance(layer_types, list) and any(kind in _STATE_SPACE for kind in layer_types):
        raise _unsupported(name, "has state-space (Mamba) or linear-attention layers")
    if any(settings.get(count) for count in _EXPERT_COUNTS):
        raise _unsupported(name, "has mixture-of-experts layers")


def _check_supported(settings: dict[str, Any], family: Family, name: str) -> None:
    """Refuses each setting with which transformers would compute what the decoder does not."""
    if settings.get("quantization_config"):
        raise DtjaxError(
            f"{name} sets quantization_config, which dtjax does not support; give the 16-bit model"
            " that it was quantised from"
        )
    for setting in family.refused_settings:
        if settings.get(setting):
            raise _unsupported(name, f"sets {setting}")
    if settings["hidden_act"] != family.activation:
        raise _unsupported(name, f"uses the activation {settings['hidden_act']!r}")
    if settings.get("is_causal") not in (None, True):
        raise _unsupported(name, "turns is_causal off")
    layer_types = settings.get("layer_types") or []
    if not isinstance(layer_types, list) or any(k not in _FULL_ATTENTION for k in layer_types):
        raise _unsupported(name, "has layer_types other than full_attention")


def _rope_fields(settings: dict[str, Any], family: Family, name: str) -> dict[str, Any]:
    """Returns the config's `rope_theta` and `rope_scaling`."""
    if family.rope_switch and (switch := settings[family.rope_switch]) != "rope":
        if switch not in (None, "nope"):
            raise _unsupported(name, f"has the {family.rope_switch} {switch!r}")
        return {"rope_theta": None, "rope_scaling": None}
    # transformers 4 writes rope_scaling and type; transformers 5, rope_parameters and rope_type.
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise _unsupported(name, f"has the rope_parameters {rope!r}")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in family.rope_kinds:
        raise _unsupported(name, f"uses {kind!r} RoPE")
    if (settings | rope).get("partial_rotary_factor") not in (None, 1):
        raise _unsupported(name, "sets partial_rotary_factor")
    theta = rope.get("rope_theta", settings[family.config_fields["rope_theta"]])
    _check_positive(theta, int | float, "rope_theta", name)
    scaling = _rope_scaling(rope, settings, name) if kind == "llama3" else None
    return {"rope_theta": float(theta), "rope_scaling": scaling}


def _rope_scaling(rope: dict[str, Any], settings: dict[str, Any], name: str) -> RopeScaling:
    # As in transformers, this length may stand outside the RoPE's settings, where it wins.
    length_key = "original_max_position_embeddings"
    length = rope.get(length_key, settings["max_position_embeddings"])
    stated = rope | {length_key: settings.get(length_key, length)}
    values = {field.name: stated[field.name] for field in dataclasses.fields(RopeScaling)}
    for key, value in values.items():
        _check_positive(value, int | float, key, name)
    scaling = RopeScaling(**values)
    if scaling.high_freq_factor < scaling.low_freq_factor:
        raise _invalid(name, "high_freq_factor", scaling.high_freq_factor)
    return scaling


def _check_consistent(config: ModelConfig, settings: dict[str, Any], name: str) -> None:
    names = config.family.config_fields
    is_valid = {
        "num_layers": config.num_layers <= _MAX_LAYERS,
        "num_kv_heads": config.num_heads % config.num_kv_heads == 0,
        "head_dim": config.head_dim % 2 == 0,
        "tied_head": config.tied_head in (True, False, None),
    }
    for field, valid in is_valid.items():
        if not valid:
            raise _invalid(name, names[field], getattr(config, field))
    # The key-value cache of transformers keeps to a window even where the attention has none.
    if config.family.window_switch is None and (window := settings.get("sliding_window")):
        _check_positive(window, int, "sliding_window", name)
        if window < config.context_length:
            raise _unsupported(name, "sets sliding_window")


def _check_positive(value: Any, types: Any, key: str, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, types) or not 0 < value < math.inf:
        raise _invalid(name, key, value)


def _invalid(name: str, key: str, value: Any) -> DtjaxError:
    return DtjaxError(f"{key} cannot be {value!r} in the config.json of {name}; restore that file")


def _unsupported(name: str, reason: str) -> DtjaxError:
    supported = [model for family in FAMILIES.values() for model in family.model_names]
    choices = f"{', '.join(supported[:-1])} or {supported[-1]}"
    return DtjaxError(f"{name} {reason}, which dtjax does not support; use a {choices} model")
