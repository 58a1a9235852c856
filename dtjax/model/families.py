"""The architectures that dtjax can run, as a table.

To add one, add a row to `FAMILIES`. tests/model/test_families.py compares every row with
transformers. Where a new architecture computes something that no row does, `Family` gains a field
for it, which the decoder reads.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

# The kinds of layer in a config's `layer_types`: global ones, and local ones, which have a window.
FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"

# From the fields of `ModelConfig` to their names in config.json.
_LLAMA_CONFIG_FIELDS = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "context_length": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
    "tied_head": "tie_word_embeddings",
}
_LLAMA_DEFAULTS = {
    "num_key_value_heads": None,  # as many as there are query heads
    "head_dim": None,  # the width divided by the number of heads
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000,
    "tie_word_embeddings": False,
    "hidden_act": "silu",
}
_LLAMA_REFUSED = (
    "attention_bias",
    "mlp_bias",
    "use_sliding_window",
    # transformers acts on the rest whatever the family.
    "quantization_config",
    "attention_chunk_size",
    "num_kv_shared_layers",
    "per_layer_config",
    "transformers_weights",  # names other weight files
    "configuration_files",  # names other configs
)
# From the decoder's name for each part of a layer to its name in a checkpoint.
_LLAMA_LAYER_MODULES = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_HEAD_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
_GRANITE_MULTIPLIERS = {
    "embedding_multiplier": "embedding_multiplier",
    "attention_multiplier": "attention_multiplier",
    "residual_multiplier": "residual_multiplier",
    "logits_divisor": "logits_scaling",
}


@dataclasses.dataclass(frozen=True)
class Family:
    """One architecture: all that differs between the models that dtjax runs.

    Attributes:
        model_type: The `model_type` in config.json.
        model_names: What people call the models of this type, for messages.
        config_fields: For each field of `ModelConfig`, its name in config.json.
        config_defaults: The values of the settings that a config.json may leave out.
        refused_settings: Settings that must be off, because the decoder does not compute them.
        activation: The MLP's activation, by its name in config.json.
        rope_kinds: The kinds of rotary position embedding (RoPE) that the family may use.
        layer_modules: For each norm and projection of a layer, its name in a checkpoint.
            Projections that share a name are stored as one matrix, in this order. The norms of
            queries, keys, attention's output and the MLP's output apply only if they are listed.
        biased_projections: The projections of a layer that add a bias.
        activation_setting: The setting that names the activation.
        norm_offset: What a norm adds to its stored gains.
        scaled_embedding_module: Whether the embedding module multiplies the table's rows by
            sqrt(width). transformers then takes `inputs_embeds` to be multiplied already, whereas
            it applies a config's `embedding_multiplier` to them.
        score_size_setting: The setting whose square root divides the attention scores, if that
            is not the size of a head.
        default_layer_type: The kind of every layer, where a config has no `layer_types`.
        window_pattern_setting: The setting that makes every n-th of those layers global, if any.
        window_switch: The setting without which `sliding_window` is ignored, if there is one.
        rope_switch: The setting that must be "rope" for the model to use RoPE, if there is one.
        local_rope_setting: The setting with the base of the local layers' own RoPE, if any.
    """

    model_type: str
    model_names: tuple[str, ...]
    config_fields: Mapping[str, str]
    config_defaults: Mapping[str, Any]
    refused_settings: tuple[str, ...]
    activation: str
    rope_kinds: tuple[str, ...]
    layer_modules: Mapping[str, str]
    biased_projections: tuple[str, ...]
    activation_setting: str = "hidden_act"
    norm_offset: float = 0.0
    scaled_embedding_module: bool = False
    score_size_setting: str | None = None
    default_layer_type: str = FULL_ATTENTION
    window_pattern_setting: str | None = None
    window_switch: str | None = None
    rope_switch: str | None = None
    local_rope_setting: str | None = None

    @property
    def has_local_layers(self) -> bool:
        """Whether layers may keep to `sliding_window`."""
        return self.default_layer_type == SLIDING_ATTENTION


LLAMA = Family(
    model_type="llama",
    model_names=("Llama", "Falcon3"),
    config_fields=_LLAMA_CONFIG_FIELDS,
    config_defaults=_LLAMA_DEFAULTS,
    refused_settings=_LLAMA_REFUSED,
    activation="silu",
    rope_kinds=("default", "llama3"),
    layer_modules=_LLAMA_LAYER_MODULES,
    biased_projections=(),
)
QWEN2 = dataclasses.replace(
    LLAMA,
    model_type="qwen2",
    model_names=("Qwen2.5",),
    config_defaults={
        **_LLAMA_DEFAULTS,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
    },
    window_switch="use_sliding_window",
    biased_projections=("query", "key", "value"),
)
QWEN3 = dataclasses.replace(
    QWEN2,
    model_type="qwen3",
    model_names=("Qwen3",),
    config_defaults={**QWEN2.config_defaults, "head_dim": 128},
    layer_modules=_LLAMA_LAYER_MODULES | _HEAD_NORMS,
    biased_projections=(),
)
MISTRAL = dataclasses.replace(
    LLAMA,
    model_type="mistral",
    model_names=("Mistral",),
    config_defaults={
        **_LLAMA_DEFAULTS,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    },
    default_layer_type=SLIDING_ATTENTION,
)
GRANITE = dataclasses.replace(
    LLAMA,
    model_type="granite",
    model_names=("Granite 3",),
    config_fields=_LLAMA_CONFIG_FIELDS | _GRANITE_MULTIPLIERS,
    config_defaults=_LLAMA_DEFAULTS | dict.fromkeys(_GRANITE_MULTIPLIERS.values(), 1.0),
)
# The type also covers Granite's models with state-space layers and experts, which are refused.
GRANITE_4 = dataclasses.replace(
    GRANITE,
    model_type="granitemoehybrid",
    model_names=("dense Granite 4",),
    config_fields={**GRANITE.config_fields, "mlp_width": "shared_intermediate_size"},
    config_defaults={
        **GRANITE.config_defaults,
        "shared_intermediate_size": 1024,
        "num_local_experts": 8,
        "position_embedding_type": None,
    },
    layer_modules={
        **_LLAMA_LAYER_MODULES,
        "gate": "shared_mlp.input_linear",
        "up": "shared_mlp.input_linear",
        "down": "shared_mlp.output_linear",
    },
    default_layer_type="linear_attention",
    rope_switch="position_embedding_type",
)
GEMMA_3 = dataclasses.replace(
    LLAMA,
    model_type="gemma3_text",
    model_names=("text-only Gemma 3",),
    config_defaults={
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000,
        "rope_local_base_freq": 10_000,
        "tie_word_embeddings": True,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    },
    refused_settings=(
        *_LLAMA_REFUSED,
        "attn_logit_softcapping",
        "final_logit_softcapping",
        "use_bidirectional_attention",
    ),
    activation="gelu_pytorch_tanh",
    activation_setting="hidden_activation",
    rope_kinds=("default", "linear"),
    layer_modules={
        **_LLAMA_LAYER_MODULES,
        **_HEAD_NORMS,
        "attention_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    },
    norm_offset=1.0,
    scaled_embedding_module=True,
    score_size_setting="query_pre_attn_scalar",
    default_layer_type=SLIDING_ATTENTION,
    window_pattern_setting="sliding_window_pattern",
    local_rope_setting="rope_local_base_freq",
)

FAMILIES = {
    family.model_type: family
    for family in (LLAMA, QWEN2, QWEN3, MISTRAL, GRANITE, GRANITE_4, GEMMA_3)
}
