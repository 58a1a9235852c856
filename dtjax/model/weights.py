"""Safetensors to Flax params."""

from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dtjax.model.checkpoint import EMBEDDING, Checkpoint
from dtjax.model.config import ModelConfig


@flax.struct.dataclass
class Params:
    """The frozen weights. Matrices are [out, in], and those of the layers are stacked."""

    config: ModelConfig = flax.struct.field(pytree_node=False)
    embedding: Float[Array, "vocab d"]
    decoder: dict[str, Any]
    untied_head: Float[Array, "vocab d"] | None

    @property
    def head(self) -> Float[Array, "vocab d"]:
        return self.embedding if self.untied_head is None else self.untied_head

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))


def layer_tensors(config: ModelConfig) -> dict[str, tuple[str, tuple[int, ...]]]:
    """For each param of a layer, its name in a checkpoint and its shape."""
    d, mlp = config.width, config.mlp_width
    q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
    return {
        "attention_norm": ("input_layernorm", (d,)),
        "query": ("self_attn.q_proj", (q, d)),
        "key": ("self_attn.k_proj", (kv, d)),
        "value": ("self_attn.v_proj", (kv, d)),
        "out": ("self_attn.o_proj", (d, q)),
        "mlp_norm": ("post_attention_layernorm", (d,)),
        "gate": ("mlp.gate_proj", (mlp, d)),
        "up": ("mlp.up_proj", (mlp, d)),
        "down": ("mlp.down_proj", (d, mlp)),
    }


def load_params(checkpoint: Checkpoint, config: ModelConfig) -> Params:
    dtype = jnp.dtype(config.dtype)

    def whole(key: str, *shape: int) -> Array:
        return jax.device_put(checkpoint.tensor(key, shape).astype(dtype, copy=False))

    def stacked(stored_name: str, shape: tuple[int, ...]) -> Array:
        stack = np.empty((config.layers, *shape), dtype)
        for layer in range(config.layers):
            stack[layer] = checkpoint.tensor(f"model.layers.{layer}.{stored_name}.weight", shape)
        return jax.device_put(stack)

    table = (config.vocab_size, config.width)
    return Params(
        config=config,
        embedding=whole(EMBEDDING, *table),
        decoder={
            "layers": {name: stacked(*stored) for name, stored in layer_tensors(config).items()},
            "final_norm": whole("model.norm.weight", config.width),
        },
        untied_head=None if config.tied_head else whole("lm_head.weight", *table),
    )
