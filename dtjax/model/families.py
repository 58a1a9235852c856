"""The architectures that dtjax can run, as a table.

To add one, add a row to `FAMILIES`. tests/model/test_families.py compares every row with
transformers. Where a new architecture computes something that no row does, `Family` gains a field
for it, which the decoder reads.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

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
        activation: The MLP's activation, by its name in both config.json and `jax.nn`.
        rope_kinds: The kinds of rotary position embedding (RoPE) that the family may use.
        layer_modules: For each norm and projection of a layer, its name in a checkpoint.
            Projections that share a name are stored as one matrix, in this order.
        biased_projections: The projections of a layer that add a bias.
        window_switch: The setting without which `sliding_window` is ignored, if there is one.
        rope_switch: The setting that must be "rope" for the model to use RoPE, if there is one.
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
    window_switch: str | None = None
    rope_switch: str | None = None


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
MISTRAL = dataclasses.replace(
    LLAMA,
    model_type="mistral",
    model_names=("Mistral",),
    config_defaults={
        **_LLAMA_DEFAULTS,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,  # so only a config that turns the window off is accepted
    },
    refused_settings=(*_LLAMA_REFUSED, "sliding_window"),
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
        "layer_types": ["mamba"],
        "position_embedding_type": None,
    },
    layer_modules={
        **_LLAMA_LAYER_MODULES,
        "gate": "shared_mlp.input_linear",
        "up": "shared_mlp.input_linear",
        "down": "shared_mlp.output_linear",
    },
    rope_switch="position_embedding_type",
)

FAMILIES = {family.model_type: family for family in (LLAMA, QWEN2, MISTRAL, GRANITE, GRANITE_4)}
