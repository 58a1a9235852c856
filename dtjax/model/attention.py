"""Grouped-query attention within packed rows, in blocks, as FlashAttention computes it.

A row is cut into blocks of columns. Each block of queries visits only the blocks of keys of which
it sees something, and keeps a running softmax. The backward pass visits the same pairs again. So
memory is linear in the row's width, and the compiled program is the same size for every width.
Under `plan.static_loops`, it visits all earlier blocks.

The einsum subscripts are b for rows, k for KV heads, q for a block's queries (those of all heads
in a KV head's group), t for a block's keys and h for a head's dimensions.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from dtjax.model.products import from_bits, to_bits
from dtjax.model.running_softmax import MASKED_SCORE, RunningSoftmax
from dtjax.runtime.device import DevicePlan, einsum
from dtjax.runtime.loops import max_over_vmap

# How a layer attends: (queries, keys, values, the layer's number, the plan) to outputs, with the
# shapes of `_attend_in_rows`. It must be a pytree, such as a `jax.tree_util.Partial`.
Attention = Callable[[Array, Array, Array, Array, DevicePlan], Array]

_Carry = TypeVar("_Carry")
_product = functools.partial(einsum, preferred_element_type=jnp.float32)


class Windows(NamedTuple):
    """Sliding windows: a query sees no key that is `size` or more positions before it.

    Attributes:
        sizes: The size of each layer's window.
        positions: Each column's position in its sequence. In a prefix tree, the distance between
            two columns says little about that between their positions.
    """

    sizes: tuple[int, ...]
    positions: Int[Array, "rows columns"]


class _Window(NamedTuple):
    """`Windows`, in blocks.

    Attributes:
        size: The size of each layer's window or, within a layer, of its own.
        positions: Each column's position.
        lowest: The lowest of those in each block, over all rows.
        highest: The highest.
    """

    size: Int[Array, "*layers"]
    positions: Int[Array, "blocks rows block"]
    lowest: Int[Array, " blocks"]
    highest: Int[Array, " blocks"]


class _Segments(NamedTuple):
    """Which queries see which keys.

    Attributes:
        ends: For each key, the first later column that does not see it.
        block_ends: The largest of those in each block, over all rows.
        window: What else limits a query's sight, if anything does.
    """

    ends: Int[Array, "blocks rows block"]
    block_ends: Int[Array, " blocks"]
    window: _Window | None


def packed_attention(
    segment_ends: Int[Array, "rows columns"],
    plan: DevicePlan,
    dtype: str,
    windows: Windows | None = None,
) -> Attention:
    """Returns the attention of packed rows.

    Args:
        segment_ends: Column i attends to column j exactly when `j <= i < segment_ends[j]`.
        plan: The device's plan, which has the size of a block.
        dtype: The type of the products' operands. The softmax and all sums are float32.
        windows: Sliding windows, which hide some of those columns.
    """
    num_rows, num_columns = segment_ends.shape
    block_size = min(plan.query_block, num_columns)
    # The columns that fill the last block attend only to themselves.
    padding = jnp.arange(num_columns, num_columns + -num_columns % block_size) + 1
    ends = jnp.concatenate([segment_ends, jnp.tile(padding, (num_rows, 1))], axis=1)
    ends = ends.reshape(num_rows, -1, block_size).swapaxes(0, 1)
    window = _window_in_blocks(windows, block_size) if windows else None
    segments = _Segments(ends, block_ends=max_over_vmap(ends.max((1, 2))), window=window)
    return jax.tree_util.Partial(functools.partial(_attend_in_rows, dtype), segments)


def _window_in_blocks(windows: Windows, block_size: int) -> _Window:
    num_rows, num_columns = windows.positions.shape
    positions = jnp.pad(windows.positions, [(0, 0), (0, -num_columns % block_size)], mode="edge")
    positions = positions.reshape(num_rows, -1, block_size).swapaxes(0, 1)
    return _Window(
        size=jnp.asarray(windows.sizes),
        positions=positions,
        lowest=-max_over_vmap(-positions.min((1, 2))),
        highest=max_over_vmap(positions.max((1, 2))),
    )


def _attend_in_rows(
    dtype: str,
    segments: _Segments,
    queries: Float[Array, "rows columns kv group head"],
    keys: Float[Array, "rows columns kv head"],
    values: Float[Array, "rows columns kv head"],
    layer: Int[Array, ""],
    plan: DevicePlan,
) -> Float[Array, "rows columns kv group head"]:
    if window := segments.window:
        segments = segments._replace(window=window._replace(size=window.size[layer]))
    num_rows, num_columns, num_kv_heads, group_size, head_dim = queries.shape
    num_blocks, _, block_size = segments.ends.shape

    def split_into_blocks(x: Float[Array, "rows columns kv group head"]) -> Array:
        padding = num_blocks * block_size - num_columns
        x = jnp.pad(x, [(0, 0), (0, padding), (0, 0), (0, 0), (0, 0)])
        x = x.reshape(num_rows, num_blocks, block_size, *x.shape[2:])
        x = x.transpose(1, 0, 3, 4, 2, 5)
        return x.reshape(num_blocks, num_rows, num_kv_heads, -1, head_dim)

    output = _attend(
        plan,
        dtype,
        split_into_blocks(queries),
        split_into_blocks(keys[:, :, :, None]),
        split_into_blocks(values[:, :, :, None]),
        segments,
    )
    output = output.reshape(num_blocks, num_rows, num_kv_heads, group_size, block_size, head_dim)
    output = output.transpose(1, 0, 4, 2, 3, 5)
    return output.reshape(num_rows, -1, *queries.shape[2:])[:, :num_columns]


class _Residuals(NamedTuple):
    """What the backward pass needs. The attention weights, which are large, are not among it."""

    queries: Shaped[Array, "blocks rows kv q head"]
    keys: Shaped[Array, "blocks rows kv block head"]
    values: Shaped[Array, "blocks rows kv block head"]
    output: Shaped[Array, "blocks rows kv q head"]
    log_normalizer: Float[Array, "blocks rows kv q"]
    segments: _Segments


class _Gradients(NamedTuple):
    """The gradients, as far as they are summed."""

    queries: Float[Array, "blocks rows kv q head"]
    keys: Float[Array, "blocks rows kv head block"]
    values: Float[Array, "blocks rows kv head block"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(
    plan: DevicePlan,
    dtype: str,
    queries: Float[Array, "blocks rows kv q head"],
    keys: Float[Array, "blocks rows kv block head"],
    values: Float[Array, "blocks rows kv block head"],
    segments: _Segments,
) -> Float[Array, "blocks rows kv q head"]:
    """Returns softmax(queries @ keys.T) @ values. The queries are already scaled."""
    output, _ = _attend_forward(plan, dtype, queries, keys, values, segments)
    return output


def _attend_forward(
    plan: DevicePlan, dtype: str, queries: Array, keys: Array, values: Array, segments: _Segments
) -> tuple[Array, _Residuals]:
    output_dtype = queries.dtype
    queries = to_bits(queries, dtype, plan)
    keys = to_bits(keys, dtype, plan)
    values = to_bits(values, dtype, plan)

    def add_pair(query_block: Array, key_block: Array, sums: RunningSoftmax) -> RunningSoftmax:
        def sum_values(weights: Array) -> Array:
            return _product("bkqt,bkth->bkqh", weights.astype(dtype), _block(values, key_block))

        block_queries = _block(queries, query_block)
        scores = _masked_scores(block_queries, keys, segments, query_block, key_block)
        softmax = RunningSoftmax(*(_block(x, query_block) for x in sums)).add(scores, sum_values)
        return jax.tree.map(lambda x, new: _set_block(x, query_block, new), sums, softmax)

    zeros = _zeros_after(queries)
    empty = RunningSoftmax(zeros[..., :1] + MASKED_SCORE, zeros[..., :1], zeros)
    sums = _fold_visible_pairs(plan, segments, add_pair, empty)
    output = (sums.weighted_sum / sums.normalizer).astype(output_dtype)
    log_normalizer = (sums.max_score + jnp.log(sums.normalizer))[..., 0]
    saved_output = to_bits(output, dtype, plan)
    return output, _Residuals(queries, keys, values, saved_output, log_normalizer, segments)


def _attend_backward(
    plan: DevicePlan, dtype: str, residuals: _Residuals, d_output: Array
) -> tuple[Array, Array, Array, None]:
    """Recomputes each pair of blocks' weights from the log normalizers, for the chain rule.

    Through the softmax, d_scores = weights * (d_weights - sum(weights * d_weights)), and that sum
    equals the dot product of the output with its gradient.
    """
    queries, keys, values, output, log_normalizer, segments = residuals
    rounded_d_output = d_output.astype(dtype)
    mean_d_weights = (rounded_d_output * from_bits(output).astype(jnp.float32)).sum(-1)
    d_output_bits = to_bits(d_output, dtype, plan)
    # The barrier makes XLA transpose these small operands, and not the weights.
    queries_t, d_output_t = jax.lax.optimization_barrier((queries.mT, d_output_bits.mT))

    def add_pair(query_block: Array, key_block: Array, gradients: _Gradients) -> _Gradients:
        def own(x: Array) -> Array:
            return _block(x, query_block)

        scores = _masked_scores(own(queries), keys, segments, query_block, key_block)
        weights = jnp.exp(scores - own(log_normalizer)[..., None]).astype(dtype)
        d_weights = _product("bkqh,bkth->bkqt", own(d_output_bits), _block(values, key_block))
        d_scores = (weights * (d_weights - own(mean_d_weights)[..., None])).astype(dtype)
        d_queries = _product("bkqt,bkth->bkqh", d_scores, _block(keys, key_block))
        d_keys = _product("bkhq,bkqt->bkht", own(queries_t), d_scores)
        d_values = _product("bkhq,bkqt->bkht", own(d_output_t), weights)
        return _Gradients(
            queries=_add_to_block(gradients.queries, query_block, d_queries),
            keys=_add_to_block(gradients.keys, key_block, d_keys),
            values=_add_to_block(gradients.values, key_block, d_values),
        )

    zeros = _Gradients(*map(_zeros_after, (queries, keys.mT, values.mT)))
    gradients = _fold_visible_pairs(plan, segments, add_pair, zeros)
    d_queries, d_keys, d_values = (x.astype(d_output.dtype) for x in gradients)
    return d_queries, d_keys.mT, d_values.mT, None


_attend.defvjp(_attend_forward, _attend_backward)


def _fold_visible_pairs(
    plan: DevicePlan,
    segments: _Segments,
    add_pair: Callable[[Array, Array, _Carry], _Carry],
    start: _Carry,
) -> _Carry:
    """Applies `add_pair(query_block, key_block, carry)` wherever some query sees some key.

    A block of queries meets its own keys first, so each has seen a key after the first call.
    """
    num_blocks, _, block_size = segments.ends.shape
    if num_blocks == 1:
        return add_pair(jnp.int32(0), jnp.int32(0), start)
    query_blocks, distances = map(jnp.asarray, np.tril_indices(num_blocks))
    key_blocks = query_blocks - distances
    num_pairs: int | Array = len(key_blocks)
    if not plan.static_loops:
        is_visible = segments.block_ends[key_blocks] > query_blocks * block_size
        if window := segments.window:
            is_visible &= window.lowest[query_blocks] - window.highest[key_blocks] < window.size
        order = jnp.argsort(~is_visible, stable=True)
        query_blocks, key_blocks = query_blocks[order], key_blocks[order]
        num_pairs = is_visible.sum()

    def visit(pair: Array, carry: _Carry) -> _Carry:
        return add_pair(query_blocks[pair], key_blocks[pair], carry)

    result: _Carry = jax.lax.fori_loop(0, num_pairs, visit, start)
    return result


def _zeros_after(x: Array) -> Array:
    """Returns float32 zeros like `x`. Without the barrier, XLA makes every layer's at the start."""
    zero, _ = jax.lax.optimization_barrier((jnp.float32(0), x))
    return jnp.full(x.shape, zero)


def _masked_scores(
    block_queries: Float[Array, "rows kv q head"],
    keys: Shaped[Array, "blocks rows kv block head"],
    segments: _Segments,
    query_block: Int[Array, ""],
    key_block: Int[Array, ""],
) -> Float[Array, "rows kv q block"]:
    """Scores one block of queries against one block of keys."""
    block_size = segments.ends.shape[-1]
    offsets = jnp.arange(block_queries.shape[2]) % block_size
    query_column = query_block * block_size + offsets[:, None]
    key_column = key_block * block_size + jnp.arange(block_size)
    ends = _block(segments.ends, key_block)[:, None, None]
    visible = (key_column <= query_column) & (query_column < ends)
    if window := segments.window:
        group_size = block_queries.shape[2] // block_size
        query_position = jnp.tile(_block(window.positions, query_block), group_size)
        key_position = _block(window.positions, key_block)
        distance = query_position[:, None, :, None] - key_position[:, None, None]
        visible &= distance < window.size
    scores = _product("bkqh,bkth->bkqt", block_queries, _block(keys, key_block))
    return jnp.where(visible, scores, MASKED_SCORE)


def _block(blocks: Array, index: Int[Array, ""]) -> Array:
    """Returns `blocks[index]`, as numbers if they are held as raw bits."""
    return from_bits(
        jax.lax.dynamic_index_in_dim(blocks, index, keepdims=False, allow_negative_indices=False)
    )


def _set_block(blocks: Array, index: Int[Array, ""], block: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(
        blocks, block, index, 0, allow_negative_indices=False
    )


def _add_to_block(blocks: Array, index: Int[Array, ""], addend: Array) -> Array:
    return _set_block(blocks, index, _block(blocks, index) + addend)
