"""The tensors of a checkpoint: their names, shapes and logical axes."""

from typing import NamedTuple

from dtjax.model.config import ModelConfig

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


class Stored(NamedTuple):
    key: str  # in a checkpoint; {} stands for the number of the layer
    shape: tuple[int, ...]
    axes: tuple[str | None, ...] = ()


def layer_tensors(config: ModelConfig) -> dict[str, Stored]:
    d, mlp = config.width, config.mlp_width
    q, kv = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    tensors = {
        "attention_norm": Stored("input_layernorm.weight", (d,)),
        "query": Stored("self_attn.q_proj.weight", (q, d), ("heads", "width")),
        "key": Stored("self_attn.k_proj.weight", (kv, d), ("heads", "width")),
        "value": Stored("self_attn.v_proj.weight", (kv, d), ("heads", "width")),
        "out": Stored("self_attn.o_proj.weight", (d, q), ("width", "heads")),
        "mlp_norm": Stored("post_attention_layernorm.weight", (d,)),
        "gate": Stored("mlp.gate_proj.weight", (mlp, d), ("mlp", "width")),
        "up": Stored("mlp.up_proj.weight", (mlp, d), ("mlp", "width")),
        "down": Stored("mlp.down_proj.weight", (d, mlp), ("width", "mlp")),
    }
    if config.qkv_bias:
        for name, size in (("query", q), ("key", kv), ("value", kv)):
            tensors[f"{name}_bias"] = Stored(f"self_attn.{name[0]}_proj.bias", (size,), ("heads",))
    return {name: t._replace(key=f"model.layers.{{}}.{t.key}") for name, t in tensors.items()}


def stored_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Every tensor of the model, by its key."""
    table = config.vocab_size, config.width
    layers = {
        stored.key.format(layer): stored.shape
        for layer in range(config.num_layers)
        for stored in layer_tensors(config).values()
    }
    head = {} if config.tied_head else {HEAD: table}
    return {EMBEDDING: table, **layers, FINAL_NORM: (config.width,), **head}
