"""Grouped-query attention: within packed rows, and from one new token to a cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dtjax.model.device import device_plan

_MASKED = -1e30


class KeyValues(NamedTuple):
    """Keys and values of tokens. As a cache, its slots are shared out among all live prompts."""

    keys: Float[Array, "layers kv slots head"]
    values: Float[Array, "layers kv slots head"]


class Past(NamedTuple):
    """Where the earlier tokens of each row lie in the cache."""

    cache: KeyValues
    slots: Int[Array, "rows max_length"]
    lengths: Int[Array, " rows"]


def segment_mask(segment_ends: Int[Array, "rows width"]) -> Bool[Array, "rows width width"]:
    column = jnp.arange(segment_ends.shape[1])
    return (column <= column[:, None]) & (column[:, None] < segment_ends[:, None, :])


def attend_packed(
    q: Float[Array, "rows width kv group head"],
    k: Float[Array, "rows width kv head"],
    v: Float[Array, "rows width kv head"],
    mask: Bool[Array, "rows width width"],
) -> Float[Array, "rows width kv group head"]:
    width = q.shape[1]
    block = max(device_plan().query_block, width // 4)
    q, k, v = q.transpose(0, 2, 3, 1, 4), k.swapaxes(1, 2), v.swapaxes(1, 2)
    parts = []
    # A block of queries needs no key after it, which saves up to half of the work.
    for start in range(0, width, block):
        stop = min(start + block, width)
        scores = jnp.einsum(
            "bkgqh,bkth->bkgqt",
            q[:, :, :, start:stop],
            k[:, :, :stop],
            preferred_element_type=jnp.float32,
        )
        scores = jnp.where(mask[:, None, None, start:stop, :stop], scores, _MASKED)
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        mixed = jnp.einsum("bkgqt,bkth->bkgqh", weights.astype(v.dtype), v[:, :, :stop])
        parts.append((mixed / weights.sum(-1, keepdims=True)).astype(v.dtype))
    return jnp.concatenate(parts, axis=3).transpose(0, 3, 1, 2, 4)


def attend_cached(
    q: Float[Array, "rows kv group head"],
    k: Float[Array, "rows kv head"],
    v: Float[Array, "rows kv head"],
    past: Past,
    layer: Int[Array, ""],
) -> Float[Array, "rows kv group head"]:
    """A running softmax over blocks of the cache: the work follows the lengths, not the shapes."""
    plan = device_plan()
    block = min(plan.key_block, past.slots.shape[1])
    kv_head = jnp.arange(k.shape[1])[:, None]

    def attend_rows(rows: tuple[Array, ...]) -> Array:
        q, k, v, slots, lengths = rows

        def add_block(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            peak, total, mixed = carry
            where = (
                layer,
                kv_head,
                jax.lax.dynamic_slice_in_dim(slots, index * block, block, 1)[:, None],
            )
            keys, values = (part.at[where].get(mode="promise_in_bounds") for part in past.cache)
            scores = jnp.einsum("bkgh,bkth->bkgt", q, keys, preferred_element_type=jnp.float32)
            visible = index * block + jnp.arange(block) < lengths[:, None]
            scores = jnp.where(visible[:, None, None], scores, _MASKED)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            added = jnp.einsum("bkgt,bkth->bkgh", weights.astype(v.dtype), values)
            return new_peak, total * fade + weights.sum(-1, keepdims=True), mixed * fade + added

        own = (q.astype(jnp.float32) * k[:, :, None]).sum(-1, keepdims=True)
        start = own, jnp.ones_like(own), jnp.broadcast_to(v[:, :, None], q.shape).astype(own.dtype)
        _, total, mixed = jax.lax.fori_loop(0, -(-lengths.max() // block), add_block, start)
        return jnp.asarray(mixed / total, v.dtype)

    group = min(plan.attention_rows, len(q))
    grouped = tuple(x.reshape(-1, group, *x.shape[1:]) for x in (q, k, v, past.slots, past.lengths))
    return jnp.reshape(jax.lax.map(attend_rows, grouped), q.shape)
