"""The sizes and constants of one model, read from its config.json."""

import dataclasses
from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.model.config_errors import check_positive, invalid, unsupported
from dtjax.model.families import FAMILIES, FULL_ATTENTION, SLIDING_ATTENTION, Family
from dtjax.model.rope_settings import LinearScaling, Llama3Scaling, rope_fields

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
_MAX_WINDOW = 2**30  # longer than any sequence, and adding a position to it overflows no int32
_OLD_FULL_ATTENTION = "attention"  # as transformers 4 wrote it for Granite
_STATE_SPACE = ("linear_attention", "mamba")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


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
        window: How many positions a token sees in a local layer, its own included.
        local_layers: The numbers of the layers that keep to `window`. The others see all the past.
        local_rope_theta: The local layers' `rope_theta`, if they have their own, unstretched RoPE.
        dtype: The type of the weights on the device.
        int16: Whether the CPU kernels may round a product's float32 operands to 16-bit integers.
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
    rope_scaling: Llama3Scaling | LinearScaling | None
    tied_head: bool
    embedding_multiplier: float = 1.0
    attention_multiplier: float | None = None
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0
    window: int | None = None
    local_layers: tuple[int, ...] = ()
    local_rope_theta: float | None = None
    dtype: str = "float32"
    int16: bool = False
    remat: bool = False

    @property
    def compute_type(self) -> str:
        """The value of `--dtype` that gives this config."""
        return "int16" if self.int16 else self.dtype

    @property
    def family(self) -> Family:
        """The model's architecture."""
        return FAMILIES[self.model_type]

    @property
    def layer_windows(self) -> tuple[int, ...] | None:
        """How many positions a token sees in each layer, or None if all layers see all the past."""
        if self.window is None:
            return None
        layers = range(self.num_layers)
        return tuple(self.window if layer in self.local_layers else _MAX_WINDOW for layer in layers)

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
    _check_dense(settings, family, name)
    if model_type == "gemma3":
        raise DtjaxError(
            f"{name} is a Gemma 3 model that also reads images, which dtjax does not support; save"
            ' its text model as "Models" in docs/reference.md shows, and give that folder'
        )
    if family is None:
        raise unsupported(name, f"is a {model_type!r} model")

    _check_supported(settings, family, name)
    try:
        fields = {field: settings[key] for field, key in family.config_fields.items()}
        fields |= rope_fields(settings, family, name)
    except KeyError as error:
        raise DtjaxError(f"the config.json of {name} lacks {error}; restore that file") from error

    for field in _SIZES:  # in this order, each default comes from sizes that are checked
        if field == "num_kv_heads":
            fields[field] = fields[field] or fields["num_heads"]
        if field == "head_dim":
            fields[field] = fields[field] or fields["width"] // fields["num_heads"]
        check_positive(fields[field], int, family.config_fields[field], name)
    for field in _CONSTANTS:
        if field in fields:
            check_positive(fields[field], int | float, family.config_fields[field], name)
    if family.scaled_embedding_module:
        fields["embedding_multiplier"] = fields["width"] ** 0.5
    if key := family.score_size_setting:
        check_positive(settings[key], int | float, key, name)
        fields["attention_multiplier"] = settings[key] ** -0.5
    config = ModelConfig(model_type=family.model_type, **fields)
    _check_consistent(config, name)
    return _with_window(config, settings, name)


def _check_dense(settings: dict[str, Any], family: Family | None, name: str) -> None:
    """Refuses a model whose layers are not all attention and one MLP, whatever its type."""
    layer_types = settings.get("layers_block_type") or settings.get("layer_types")
    if family and not layer_types:
        layer_types = [family.default_layer_type]
    if isinstance(layer_types, list) and any(kind in _STATE_SPACE for kind in layer_types):
        raise unsupported(name, "has state-space (Mamba) or linear-attention layers")
    if any(settings.get(count) for count in _EXPERT_COUNTS):
        raise unsupported(name, "has mixture-of-experts layers")


def _check_supported(settings: dict[str, Any], family: Family, name: str) -> None:
    """Refuses each setting with which transformers would compute what the decoder does not."""
    if settings.get("quantization_config"):
        raise DtjaxError(
            f"{name} sets quantization_config, which dtjax does not support; give the 16-bit model"
            " that it was quantised from"
        )
    for setting in family.refused_settings:
        if settings.get(setting):
            raise unsupported(name, f"sets {setting}")
    if (activation := settings[family.activation_setting]) != family.activation:
        raise unsupported(name, f"uses the activation {activation!r}")
    if settings.get("is_causal") not in (None, True):
        raise unsupported(name, "turns is_causal off")
    layer_types = settings.get("layer_types") or []
    known = [FULL_ATTENTION, SLIDING_ATTENTION] if family.has_local_layers else [FULL_ATTENTION]
    if not isinstance(layer_types, list) or any(
        kind not in (*known, _OLD_FULL_ATTENTION) for kind in layer_types
    ):
        raise unsupported(name, f"has layer_types other than {' and '.join(known)}")


def _check_consistent(config: ModelConfig, name: str) -> None:
    names = config.family.config_fields
    is_valid = {
        "num_layers": config.num_layers <= _MAX_LAYERS,
        "num_kv_heads": config.num_heads % config.num_kv_heads == 0,
        "head_dim": config.head_dim % 2 == 0,
        "tied_head": config.tied_head in (True, False, None),
    }
    for field, valid in is_valid.items():
        if not valid:
            raise invalid(name, names[field], getattr(config, field))


def _with_window(config: ModelConfig, settings: dict[str, Any], name: str) -> ModelConfig:
    """Returns `config` with the sliding window of its local layers, if it has any."""
    window = settings.get("sliding_window")
    if not config.family.has_local_layers:
        # The key-value cache of transformers keeps to a window even where the attention has none.
        if window and config.family.window_switch is None:
            check_positive(window, int, "sliding_window", name)
            if window < config.context_length:
                raise unsupported(name, "sets sliding_window")
        return config

    local_layers = _local_layers(config, settings, name)
    if not local_layers:
        return config
    check_positive(window, int, "sliding_window", name)
    window = min(settings["sliding_window"], _MAX_WINDOW)
    return dataclasses.replace(config, window=window, local_layers=local_layers)


def _local_layers(config: ModelConfig, settings: dict[str, Any], name: str) -> tuple[int, ...]:
    """Returns the numbers of the layers that keep to a window."""
    layers = range(config.num_layers)
    if layer_types := settings.get("layer_types"):
        if len(layer_types) != config.num_layers:
            raise invalid(name, "layer_types", layer_types)
        return tuple(layer for layer in layers if layer_types[layer] == SLIDING_ATTENTION)
    if key := config.family.window_pattern_setting:
        check_positive(settings[key], int, key, name)
        return tuple(layer for layer in layers if (layer + 1) % settings[key])
    return tuple(layers) if settings["sliding_window"] else ()
