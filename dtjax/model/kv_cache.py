"""Keys and values of earlier tokens, in slots that prompts share.

Each shard of the batch has a pool of slots to itself, so that no device reads another's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dtjax.model.config import ModelConfig
from dtjax.runtime.sharding import Placement

CACHE_AXES = (None, "batch", "heads")


class KeyValues(NamedTuple):
    """A whole cache, or what some tokens add to it."""

    keys: Float[Array, "layers pools kv slots head"]
    values: Float[Array, "layers pools kv slots head"]


class Past(NamedTuple):
    """Where the earlier tokens of each row lie in its pool. Rows come pool by pool."""

    cache: KeyValues
    slots: Int[Array, "rows max_length"]
    lengths: Int[Array, " rows"]


def cache_shape(config: ModelConfig, placement: Placement, slots: int) -> tuple[int, ...]:
    return config.num_layers, placement.shards("batch"), config.num_kv_heads, slots, config.head_dim


def empty_cache(config: ModelConfig, placement: Placement, slots: int) -> KeyValues:
    shape = cache_shape(config, placement, slots)
    sharding = placement.sharding(shape, CACHE_AXES)
    return KeyValues(
        *(
            jnp.zeros(shape, placement.plan.activations(config.dtype), device=sharding)
            for _ in range(2)
        )
    )


def read_slots(
    part: Float[Array, "layers pools kv slots head"],
    layer: Int[Array, ""],
    slots: Int[Array, "pools rows n"],
) -> Float[Array, "pools rows kv n head"]:
    # Batching dimensions, spelt out, tell the partitioner that pools and heads stay where they are.
    pools, rows, count = slots.shape
    pairs = jnp.stack([jnp.full_like(slots, layer), slots], -1)[:, :, None]
    numbers = jax.lax.GatherDimensionNumbers(
        offset_dims=(4,),
        collapsed_slice_dims=(0, 3),
        start_index_map=(0, 3),
        operand_batching_dims=(1, 2),
        start_indices_batching_dims=(0, 2),
    )
    where = jnp.broadcast_to(pairs, (pools, rows, part.shape[2], count, 2))
    return jax.lax.gather(
        part, where, numbers, (1, 1, 1, 1, part.shape[-1]), mode="promise_in_bounds"
    )


def write_slots(
    cache: KeyValues, fresh: KeyValues, slots: Int[Array, " pools*n"], placement: Placement
) -> KeyValues:
    shape = fresh.keys.shape[:-1]
    where = jnp.broadcast_to(slots.reshape(shape[1], 1, -1), shape)[..., None]
    numbers = jax.lax.ScatterDimensionNumbers(
        update_window_dims=(4,),
        inserted_window_dims=(3,),
        scatter_dims_to_operand_dims=(3,),
        operand_batching_dims=(0, 1, 2),
        scatter_indices_batching_dims=(0, 1, 2),
    )
    written = (
        jax.lax.scatter(old, where, new, numbers, mode="promise_in_bounds")
        for old, new in zip(cache, fresh, strict=True)
    )
    return KeyValues(*(placement.constrain(part, *CACHE_AXES) for part in written))
