"""Grouped-query attention within packed rows, with a backward pass like FlashAttention's.

The einsum subscripts are b for rows, k for KV heads, g for the query heads in a KV head's group,
q for queries, t for keys and h for a head's dimensions.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from dtjax.runtime.device import DevicePlan, einsum

MASKED_SCORE = -1e30
SAVED_FOR_BACKWARD = "saved_for_backward"  # names the values that are never recomputed

# How a layer attends: (queries, keys, values, the layer's number, the plan) to outputs, with the
# shapes of `_attend_in_rows`. It must be a pytree, such as a `jax.tree_util.Partial`.
Attention = Callable[[Array, Array, Array, Array, DevicePlan], Array]


def packed_attention(segment_ends: Int[Array, "rows columns"]) -> Attention:
    """Returns the attention of packed rows.

    Column i attends to column j exactly when `j <= i < segment_ends[j]`.
    """
    key_column = jnp.arange(segment_ends.shape[1])
    query_column = key_column[:, None]
    mask = (key_column <= query_column) & (query_column < segment_ends[:, None, :])
    return jax.tree_util.Partial(_attend_in_rows, mask)


def _attend_in_rows(
    mask: Bool[Array, "rows columns columns"],
    queries: Float[Array, "rows columns kv group head"],
    keys: Float[Array, "rows columns kv head"],
    values: Float[Array, "rows columns kv head"],
    layer: Int[Array, ""],
    plan: DevicePlan,
) -> Float[Array, "rows columns kv group head"]:
    del layer  # all layers attend alike
    output = _attend(plan, queries.swapaxes(1, 2), keys.swapaxes(1, 2), values.swapaxes(1, 2), mask)
    return output.swapaxes(1, 2)


class _Residuals(NamedTuple):
    """What the backward pass needs. The attention weights, which are large, are not among it."""

    queries: Array
    keys: Array
    values: Array
    mask: Array
    output: Array
    log_normalizer: Array


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    plan: DevicePlan,
    queries: Float[Array, "rows kv columns group head"],
    keys: Float[Array, "rows kv columns head"],
    values: Float[Array, "rows kv columns head"],
    mask: Bool[Array, "rows columns columns"],
) -> Float[Array, "rows kv columns group head"]:
    """Returns softmax(queries @ keys.T) @ values. The queries are already scaled."""
    output, _ = _attend_forward(plan, queries, keys, values, mask)
    return output


def _attend_forward(
    plan: DevicePlan, queries: Array, keys: Array, values: Array, mask: Array
) -> tuple[Array, _Residuals]:
    outputs = []
    log_normalizers = []
    for block in _query_blocks(plan, queries.shape[2]):
        scores = _masked_scores(queries, keys, mask, block)
        max_score = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - max_score)
        normalizer = weights.sum(-1, keepdims=True)
        visible_values = values[:, :, : block.stop]
        weighted_sum = einsum("bkqgt,bkth->bkqgh", weights.astype(values.dtype), visible_values)
        outputs.append((weighted_sum / normalizer).astype(values.dtype))
        log_normalizers.append(max_score + jnp.log(normalizer))
    output = checkpoint_name(jnp.concatenate(outputs, 2), SAVED_FOR_BACKWARD)
    log_normalizer = checkpoint_name(jnp.concatenate(log_normalizers, 2), SAVED_FOR_BACKWARD)
    return output, _Residuals(queries, keys, values, mask, output, log_normalizer)


def _attend_backward(
    plan: DevicePlan, residuals: _Residuals, d_output: Array
) -> tuple[Array, Array, Array, None]:
    """Recomputes each block's weights from the log normalizers, and applies the chain rule.

    Through the softmax, d_scores = weights * (d_weights - sum(weights * d_weights)), and that sum
    equals the dot product of the output with its gradient.
    """
    queries, keys, values, mask, output, log_normalizer = residuals
    mean_d_weights = (d_output.astype(jnp.float32) * output).sum(-1, keepdims=True)
    d_queries = []
    d_keys = jnp.zeros_like(keys.mT)
    d_values = jnp.zeros_like(values.mT)
    for block in _query_blocks(plan, queries.shape[2]):
        scores = _masked_scores(queries, keys, mask, block)
        weights = jnp.exp(scores - log_normalizer[:, :, block])
        d_weights = einsum("bkqgh,bkth->bkqgt", d_output[:, :, block], values[:, :, : block.stop])
        d_scores = weights * (d_weights - mean_d_weights[:, :, block])
        d_scores = d_scores.astype(queries.dtype)
        d_queries.append(einsum("bkqgt,bkth->bkqgh", d_scores, keys[:, :, : block.stop]))
        d_keys = _add_over_queries(d_keys, queries[:, :, block], d_scores)
        d_values = _add_over_queries(d_values, d_output[:, :, block], weights)
    return jnp.concatenate(d_queries, 2), d_keys.mT, d_values.mT, None


_attend.defvjp(_attend_forward, _attend_backward)


def _query_blocks(plan: DevicePlan, num_columns: int) -> list[slice]:
    """Splits a row's queries. A block needs no key after it, which saves up to half the work."""
    size = max(plan.query_block, num_columns // 8)
    return [slice(start, min(start + size, num_columns)) for start in range(0, num_columns, size)]


def _masked_scores(
    queries: Array, keys: Array, mask: Array, block: slice
) -> Float[Array, "rows kv block group keys"]:
    """Scores one block of queries against the keys up to the block's end."""
    scores = einsum(
        "bkqgh,bkth->bkqgt",
        queries[:, :, block],
        keys[:, :, : block.stop],
        preferred_element_type=jnp.float32,
    )
    return jnp.where(mask[:, None, block, None, : block.stop], scores, MASKED_SCORE)


def _add_over_queries(
    total: Float[Array, "rows kv head columns"],
    vectors: Float[Array, "rows kv block group head"],
    weights: Float[Array, "rows kv block group keys"],
) -> Float[Array, "rows kv head columns"]:
    """Adds to each key's total the weighted sum of one block's vectors."""
    # The barrier makes XLA transpose the small operand and not the large one.
    vectors = jax.lax.optimization_barrier(jnp.moveaxis(vectors, -1, 2))
    block_total = einsum("bkhqg,bkqgt->bkht", vectors, weights.astype(vectors.dtype))
    later_keys = total.shape[-1] - block_total.shape[-1]
    return total + jnp.pad(block_total, [(0, 0), (0, 0), (0, 0), (0, later_keys)])
