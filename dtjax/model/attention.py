"""Grouped-query attention: within packed rows, and from one new token to a cache."""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from dtjax.model.kv_cache import Past, read_slots
from dtjax.runtime.device import DevicePlan, einsum

_MASKED = -1e30
KEPT = "kept"  # the name of values that the backward pass does not compute again


def segment_mask(segment_ends: Int[Array, "rows width"]) -> Bool[Array, "rows width width"]:
    column = jnp.arange(segment_ends.shape[1])
    return (column <= column[:, None]) & (column[:, None] < segment_ends[:, None, :])


def attend_packed(
    q: Float[Array, "rows width kv group head"],
    k: Float[Array, "rows width kv head"],
    v: Float[Array, "rows width kv head"],
    mask: Bool[Array, "rows width width"],
    plan: DevicePlan,
) -> Float[Array, "rows width kv group head"]:
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return _attend(plan, q, k, v, mask).swapaxes(1, 2)


def _query_blocks(plan: DevicePlan, width: int) -> list[slice]:
    """A block of queries needs no key after it, which saves up to half of the work."""
    size = max(plan.query_block, width // 8)
    return [slice(start, min(start + size, width)) for start in range(0, width, size)]


def _scores(
    q: Array, k: Array, mask: Array, block: slice
) -> Float[Array, "rows kv block group keys"]:
    scores = einsum(
        "bkqgh,bkth->bkqgt",
        q[:, :, block],
        k[:, :, : block.stop],
        preferred_element_type=jnp.float32,
    )
    return jnp.where(mask[:, None, block, None, : block.stop], scores, _MASKED)


def _attend_forward(
    plan: DevicePlan, q: Array, k: Array, v: Array, mask: Array
) -> tuple[Array, tuple[Array, ...]]:
    outputs, log_totals = [], []
    for block in _query_blocks(plan, q.shape[2]):
        scores = _scores(q, k, mask, block)
        peak = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - peak)
        total = weights.sum(-1, keepdims=True)
        mixed = einsum("bkqgt,bkth->bkqgh", weights.astype(v.dtype), v[:, :, : block.stop])
        outputs.append((mixed / total).astype(v.dtype))
        log_totals.append(peak + jnp.log(total))
    output, log_total = (
        checkpoint_name(jnp.concatenate(x, 2), KEPT) for x in (outputs, log_totals)
    )
    return output, (q, k, v, mask, output, log_total)


def _attend_backward(
    plan: DevicePlan, kept: tuple[Array, ...], d_output: Array
) -> tuple[Array, Array, Array, None]:
    """As in FlashAttention: the weights are made again from their logged totals, never stored."""
    q, k, v, mask, output, log_total = kept
    expected = (d_output.astype(jnp.float32) * output).sum(-1, keepdims=True)
    d_q, d_k, d_v = [], jnp.zeros_like(k.mT), jnp.zeros_like(v.mT)

    def add_over_queries(total: Array, small: Array, large: Array) -> Array:
        # Transposing the small operand spares the large one.
        small = jax.lax.optimization_barrier(jnp.moveaxis(small, -1, 2))
        part = einsum("bkhqg,bkqgt->bkht", small, large.astype(small.dtype))
        return total + jnp.pad(part, [(0, 0)] * 3 + [(0, total.shape[-1] - part.shape[-1])])

    for block in _query_blocks(plan, q.shape[2]):
        weights = jnp.exp(_scores(q, k, mask, block) - log_total[:, :, block])
        d_weights = einsum("bkqgh,bkth->bkqgt", d_output[:, :, block], v[:, :, : block.stop])
        d_scores = (weights * (d_weights - expected[:, :, block])).astype(q.dtype)
        d_q.append(einsum("bkqgt,bkth->bkqgh", d_scores, k[:, :, : block.stop]))
        d_k = add_over_queries(d_k, q[:, :, block], d_scores)
        d_v = add_over_queries(d_v, d_output[:, :, block], weights)
    return jnp.concatenate(d_q, 2), d_k.mT, d_v.mT, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    plan: DevicePlan,
    q: Float[Array, "rows kv width group head"],
    k: Float[Array, "rows kv width head"],
    v: Float[Array, "rows kv width head"],
    mask: Bool[Array, "rows width width"],
) -> Float[Array, "rows kv width group head"]:
    return _attend_forward(plan, q, k, v, mask)[0]


_attend.defvjp(_attend_forward, _attend_backward)


def attend_cached(
    q: Float[Array, "rows kv group head"],
    k: Float[Array, "rows kv head"],
    v: Float[Array, "rows kv head"],
    past: Past,
    layer: Int[Array, ""],
    plan: DevicePlan,
) -> Float[Array, "rows kv group head"]:
    """A running softmax over blocks of the cache: the work follows the lengths, not the shapes."""
    block = min(plan.key_block, past.slots.shape[1])
    pools = plan.batch_shards

    def attend_rows(rows: tuple[Array, ...]) -> Array:
        q, k, v, slots, lengths = (x.reshape(-1, *x.shape[2:]) for x in rows)

        def add_block(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            peak, total, mixed = carry
            where = jax.lax.dynamic_slice_in_dim(slots, index * block, block, 1)
            keys, values = (
                jax.lax.collapse(read_slots(part, layer, where.reshape(pools, -1, block)), 0, 2)
                for part in past.cache
            )
            scores = einsum("bkgh,bkth->bkgt", q, keys, preferred_element_type=jnp.float32)
            visible = index * block + jnp.arange(block) < lengths[:, None]
            scores = jnp.where(visible[:, None, None], scores, _MASKED)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            added = einsum("bkgt,bkth->bkgh", weights.astype(v.dtype), values)
            return new_peak, total * fade + weights.sum(-1, keepdims=True), mixed * fade + added

        own = (q.astype(jnp.float32) * k[:, :, None]).sum(-1, keepdims=True)
        start = own, jnp.ones_like(own), jnp.broadcast_to(v[:, :, None], q.shape).astype(own.dtype)
        _, total, mixed = jax.lax.fori_loop(0, -(-lengths.max() // block), add_block, start)
        return jnp.asarray(mixed / total, v.dtype).reshape(rows[0].shape)

    group = min(plan.attention_rows, len(q) // pools)
    grouped = tuple(
        x.reshape(pools, -1, group, *x.shape[1:]).swapaxes(0, 1)
        for x in (q, k, v, past.slots, past.lengths)
    )
    return jnp.reshape(jax.lax.map(attend_rows, grouped).swapaxes(0, 1), q.shape)
