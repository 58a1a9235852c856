"""The KV cache: the keys and values of earlier tokens.

A slot holds one token's keys and values, and a page is a run of `PAGE_SIZE` slots. The cache is
written by slots and read by pages. Each shard of the batch has a pool of pages to itself, so that
no device reads another's.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from dtjax.model.config import ModelConfig
from dtjax.model.decoder import KeyValues
from dtjax.runtime.sharding import Placement

CACHE_AXES = (None, "batch", "heads")
PAGE_SIZE = 16
SPARE_SLOT = 0  # takes what padding writes, so the first page is never handed out


def cache_shape(config: ModelConfig, placement: Placement, num_slots: int) -> tuple[int, ...]:
    """Returns the shape of the keys, and of the values, with `num_slots` slots in each pool."""
    num_pools = placement.shards("batch")
    return config.num_layers, num_pools, config.num_kv_heads, num_slots, config.head_dim


def cache_dtype(config: ModelConfig, placement: Placement) -> str:
    """Returns the compute type, or uint16 on a CPU, which holds bfloat16 as raw bits."""
    held_as_bits = config.dtype != placement.plan.activations(config.dtype)
    return "uint16" if held_as_bits else config.dtype


def empty_cache(config: ModelConfig, placement: Placement, num_slots: int) -> KeyValues:
    """Allocates a cache with `num_slots` slots in each pool."""
    shape = cache_shape(config, placement, num_slots)
    dtype = cache_dtype(config, placement)
    sharding = placement.sharding(shape, CACHE_AXES)
    keys = jnp.zeros(shape, dtype, device=sharding)
    values = jnp.zeros(shape, dtype, device=sharding)
    return KeyValues(keys, values)


def write_slots(
    cache: KeyValues, new: KeyValues, slots: Int[Array, "..."], placement: Placement
) -> KeyValues:
    """Returns the cache with each token of `new` written to its entry of `slots`, pool by pool."""
    num_pools = new.keys.shape[1]
    indices = jnp.broadcast_to(slots.reshape(num_pools, 1, -1), new.keys.shape[:-1])[..., None]
    # Batching dimensions, spelt out, tell the partitioner that pools and heads stay where they are.
    dimensions = jax.lax.ScatterDimensionNumbers(
        update_window_dims=(4,),
        inserted_window_dims=(3,),
        scatter_dims_to_operand_dims=(3,),
        operand_batching_dims=(0, 1, 2),
        scatter_indices_batching_dims=(0, 1, 2),
    )

    def write(cached: Array, update: Array) -> Array:
        update = _to_stored(update, cached.dtype)
        written = jax.lax.scatter(cached, indices, update, dimensions, mode="promise_in_bounds")
        return placement.constrain(written, *CACHE_AXES)

    return KeyValues(write(cache.keys, new.keys), write(cache.values, new.values))


def read_pages(
    cached: Shaped[Array, "layers pools kv slots head"],
    layer: Int[Array, ""],
    pages: Int[Array, "pools chunks n"],
) -> Float[Array, "pools chunks kv n*page head"]:
    """Returns one layer's keys or values in some lists of pages, in the activations' type."""
    num_layers, num_pools, num_kv_heads, _, head_dim = cached.shape
    _, num_chunks, num_pages = pages.shape
    by_page = cached.reshape(num_layers, num_pools, num_kv_heads, -1, PAGE_SIZE, head_dim)
    layer_and_page = jnp.stack([jnp.full_like(pages, layer), pages], -1)[:, :, None]
    indices = jnp.broadcast_to(layer_and_page, (num_pools, num_chunks, num_kv_heads, num_pages, 2))
    dimensions = jax.lax.GatherDimensionNumbers(
        offset_dims=(4, 5),
        collapsed_slice_dims=(0, 3),
        start_index_map=(0, 3),
        operand_batching_dims=(1, 2),
        start_indices_batching_dims=(0, 2),
    )
    slice_sizes = (1, 1, 1, 1, PAGE_SIZE, head_dim)
    gathered = jax.lax.gather(by_page, indices, dimensions, slice_sizes, mode="promise_in_bounds")
    return _from_stored(jax.lax.collapse(gathered, 3, 5))


def _to_stored(x: Array, dtype: DTypeLike) -> Array:
    return x.astype(jnp.bfloat16).view(jnp.uint16) if dtype == jnp.uint16 else x


def _from_stored(x: Array) -> Array:
    """A bfloat16 number is the upper half of a float32 one. A CPU shifts faster than it casts."""
    if x.dtype != jnp.uint16:
        return x
    return (x.astype(jnp.uint32) << 16).view(jnp.float32)
