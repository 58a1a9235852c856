"""The KV cache: the keys and values of earlier tokens, and attention to them.

A slot holds one token's keys and values. A sequence is a list of slots, so prompts that start alike
can share theirs. Each shard of the batch has a pool of slots to itself, so that no device reads
another's.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dtjax.model.attention import MASKED_SCORE, Attention
from dtjax.model.config import ModelConfig
from dtjax.model.decoder import KeyValues
from dtjax.runtime.device import DevicePlan, einsum
from dtjax.runtime.sharding import Placement

CACHE_AXES = (None, "batch", "heads")
SPARE_SLOT = 0  # takes what padding and finished rows write


def cache_shape(config: ModelConfig, placement: Placement, num_slots: int) -> tuple[int, ...]:
    """Returns the shape of the keys, and of the values, with `num_slots` slots in each pool."""
    num_pools = placement.shards("batch")
    return config.num_layers, num_pools, config.num_kv_heads, num_slots, config.head_dim


def empty_cache(config: ModelConfig, placement: Placement, num_slots: int) -> KeyValues:
    """Allocates a cache with `num_slots` slots in each pool."""
    shape = cache_shape(config, placement, num_slots)
    dtype = placement.plan.activations(config.dtype)
    sharding = placement.sharding(shape, CACHE_AXES)
    keys = jnp.zeros(shape, dtype, device=sharding)
    values = jnp.zeros(shape, dtype, device=sharding)
    return KeyValues(keys, values)


def write_slots(
    cache: KeyValues, new: KeyValues, slots: Int[Array, " pools*tokens"], placement: Placement
) -> KeyValues:
    """Returns the cache with each token of `new` written to its entry of `slots`."""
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
        written = jax.lax.scatter(cached, indices, update, dimensions, mode="promise_in_bounds")
        return placement.constrain(written, *CACHE_AXES)

    return KeyValues(write(cache.keys, new.keys), write(cache.values, new.values))


def _read_slots(
    cached: Float[Array, "layers pools kv slots head"],
    layer: Int[Array, ""],
    slots: Int[Array, "rows n"],
) -> Float[Array, "rows kv n head"]:
    """Gathers one layer's keys or values. Rows come pool by pool."""
    _, num_pools, num_kv_heads, _, head_dim = cached.shape
    slots = slots.reshape(num_pools, -1, slots.shape[-1])
    _, rows_per_pool, num_read = slots.shape
    layer_and_slot = jnp.stack([jnp.full_like(slots, layer), slots], -1)[:, :, None]
    indices = jnp.broadcast_to(
        layer_and_slot, (num_pools, rows_per_pool, num_kv_heads, num_read, 2)
    )
    dimensions = jax.lax.GatherDimensionNumbers(
        offset_dims=(4,),
        collapsed_slice_dims=(0, 3),
        start_index_map=(0, 3),
        operand_batching_dims=(1, 2),
        start_indices_batching_dims=(0, 2),
    )
    slice_sizes = (1, 1, 1, 1, head_dim)
    gathered = jax.lax.gather(cached, indices, dimensions, slice_sizes, mode="promise_in_bounds")
    return jax.lax.collapse(gathered, 0, 2)


def cached_attention(
    cache: KeyValues, slots: Int[Array, "rows max_length"], lengths: Int[Array, " rows"]
) -> Attention:
    """Returns the attention of one new token in each row to itself and to the row's past.

    Args:
        cache: The keys and values of the earlier tokens.
        slots: For each row and position, the slot in the row's pool. Rows come pool by pool.
        lengths: How many positions of each row are in the cache.
    """
    return jax.tree_util.Partial(_attend_to_cache, cache, slots, lengths)


class _Rows(NamedTuple):
    """Some rows' new tokens, and where their earlier tokens are."""

    queries: Float[Array, "*rows kv group head"]
    keys: Float[Array, "*rows kv head"]
    values: Float[Array, "*rows kv head"]
    slots: Int[Array, "*rows max_length"]
    lengths: Int[Array, " *rows"]


class _RunningSoftmax(NamedTuple):
    """Attention to the keys seen so far. Both sums have the weights exp(score - max_score)."""

    max_score: Float[Array, "rows kv group 1"]
    normalizer: Float[Array, "rows kv group 1"]
    weighted_sum: Float[Array, "rows kv group head"]


def _attend_to_cache(
    cache: KeyValues,
    slots: Int[Array, "rows max_length"],
    lengths: Int[Array, " rows"],
    queries: Float[Array, "rows 1 kv group head"],
    keys: Float[Array, "rows 1 kv head"],
    values: Float[Array, "rows 1 kv head"],
    layer: Int[Array, ""],
    plan: DevicePlan,
) -> Float[Array, "rows 1 kv group head"]:
    """Takes the rows a chunk at a time, so that a chunk of short rows reads few keys."""
    num_pools = plan.batch_shards
    chunk_size = min(plan.attention_rows, len(queries) // num_pools)

    def split_into_chunks(x: Array) -> Array:
        return x.reshape(num_pools, -1, chunk_size, *x.shape[1:]).swapaxes(0, 1)

    rows = _Rows(queries[:, 0], keys[:, 0], values[:, 0], slots, lengths)
    chunks = jax.tree.map(split_into_chunks, rows)
    outputs = jax.lax.map(functools.partial(_attend_chunk, cache, layer, plan), chunks)
    return jnp.reshape(outputs.swapaxes(0, 1), queries.shape)


def _attend_chunk(
    cache: KeyValues, layer: Int[Array, ""], plan: DevicePlan, chunk: _Rows
) -> Float[Array, "pools chunk kv group head"]:
    """Reads the cache a block of keys at a time, as far as the chunk's longest row reaches."""
    rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), chunk)
    block_size = min(plan.key_block, rows.slots.shape[1])

    def add_block(block: Array, softmax: _RunningSoftmax) -> _RunningSoftmax:
        start = block * block_size
        slots = jax.lax.dynamic_slice_in_dim(rows.slots, start, block_size, 1)
        keys = _read_slots(cache.keys, layer, slots)
        values = _read_slots(cache.values, layer, slots)
        scores = einsum("bkgh,bkth->bkgt", rows.queries, keys, preferred_element_type=jnp.float32)
        visible = start + jnp.arange(block_size) < rows.lengths[:, None]
        scores = jnp.where(visible[:, None, None], scores, MASKED_SCORE)

        max_score = jnp.maximum(softmax.max_score, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - max_score)
        rescale = jnp.exp(softmax.max_score - max_score)
        block_sum = einsum("bkgt,bkth->bkgh", weights.astype(values.dtype), values)
        return _RunningSoftmax(
            max_score=max_score,
            normalizer=softmax.normalizer * rescale + weights.sum(-1, keepdims=True),
            weighted_sum=softmax.weighted_sum * rescale + block_sum,
        )

    # The new token is not in the cache yet, so the sums start with its attention to itself.
    self_score = (rows.queries.astype(jnp.float32) * rows.keys[:, :, None]).sum(-1, keepdims=True)
    self_value = jnp.broadcast_to(rows.values[:, :, None], rows.queries.shape)
    softmax = _RunningSoftmax(self_score, jnp.ones_like(self_score), self_value.astype(jnp.float32))
    num_blocks = -(-rows.lengths.max() // block_size)  # rounded up
    softmax = jax.lax.fori_loop(0, num_blocks, add_block, softmax)
    output = jnp.asarray(softmax.weighted_sum / softmax.normalizer, rows.values.dtype)
    return output.reshape(chunk.queries.shape)
