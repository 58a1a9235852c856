"""Greedy decoding as two pure functions: `prefill`, then `decode` as often as needed."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dtjax.model.decoder import KeyValues, embed, run, run_packed, unembed
from dtjax.model.weights import Params
from dtjax.runtime.packing import Batch
from dtjax.sampling.kv_cache import SPARE_SLOT, cache_shape, cached_attention, write_slots

NO_TOKEN = -1


class DecodeState(NamedTuple):
    """The rows that are being decoded.

    Attributes:
        cache: The keys and values of the tokens that have been read.
        slots: The slot in which each position's keys and values are, or will be.
        lengths: How many positions of each row are in the cache.
        last_ids: The token after those, which has not been read yet.
        remaining: How many tokens each row may still write; 0 once it is finished.
    """

    cache: KeyValues
    slots: Int[Array, "rows max_length"]
    lengths: Int[Array, " rows"]
    last_ids: Int[Array, " rows"]
    remaining: Int[Array, " rows"]


class Decoded(NamedTuple):
    """What one call of `decode` wrote.

    Attributes:
        ids: The tokens, and `NO_TOKEN` once a row is finished.
        hidden: The final hidden state that chose each token.
    """

    ids: Int[Array, "steps rows"]
    hidden: Float[Array, "steps rows d"]


@functools.partial(jax.jit, donate_argnames="cache")
def prefill(
    params: Params,
    tokens: Float[Array, "k d"],
    batch: Batch,
    cache: KeyValues,
    slots: Int[Array, " rows*columns"],
) -> KeyValues:
    """Reads packed prompts into the cache.

    Args:
        params: The frozen weights.
        tokens: The soft tokens, which stand wherever the batch has negative ids.
        batch: The packed prompts.
        cache: The cache. Its memory is reused, so the caller must not use it again.
        slots: The slot for each column of the flattened batch.

    Returns:
        The cache with the prompts' keys and values in it.
    """
    _check_cache(params, cache)
    chex.assert_shape(slots, (batch.ids.size,))
    _, key_values = run_packed(params, tokens, batch)
    return write_slots(cache, key_values, slots, params.placement)


@functools.partial(jax.jit, static_argnames="steps", donate_argnames="state")
def decode(
    params: Params, state: DecodeState, stop_ids: Int[Array, " stops"], steps: int
) -> tuple[DecodeState, Decoded]:
    """Writes more tokens in every row that is not finished.

    Args:
        params: The frozen weights.
        state: The rows. Its memory is reused, so the caller must not use it again.
        stop_ids: The tokens that finish a row.
        steps: The most tokens to write in a row. Each row must have slots for as many.

    Returns:
        The new state, and what was written.
    """
    num_rows = len(state.lengths)
    _check_cache(params, state.cache)
    chex.assert_shape(state.slots, (num_rows, None))
    chex.assert_shape([state.lengths, state.last_ids, state.remaining], (num_rows,))
    chex.assert_rank(stop_ids, 1)
    Carry = tuple[Array, DecodeState, Decoded]

    def has_work(carry: Carry) -> Bool[Array, ""]:
        step, state, _ = carry
        return (step < steps) & (state.remaining > 0).any()

    def take_step(carry: Carry) -> Carry:
        step, state, decoded = carry
        next_state, hidden = _next_token(params, state, stop_ids)
        written_ids = jnp.where(state.remaining > 0, next_state.last_ids, NO_TOKEN)
        decoded = Decoded(
            ids=decoded.ids.at[step].set(written_ids),
            hidden=decoded.hidden.at[step].set(hidden),
        )
        return step + 1, next_state, decoded

    decoded = Decoded(
        ids=jnp.full((steps, num_rows), NO_TOKEN, state.last_ids.dtype),
        hidden=jnp.zeros((steps, num_rows, params.config.width), state.cache.keys.dtype),
    )
    _, state, decoded = jax.lax.while_loop(has_work, take_step, (jnp.int32(0), state, decoded))
    return state, decoded


def _next_token(
    params: Params, state: DecodeState, stop_ids: Int[Array, " stops"]
) -> tuple[DecodeState, Float[Array, "rows d"]]:
    """Reads each row's last token and chooses the next. Also returns the hidden states."""
    active = state.remaining > 0
    positions = state.lengths[:, None]
    attention = cached_attention(state.cache, state.slots, jnp.where(active, state.lengths, 0))

    embeddings = embed(params, state.last_ids)[:, None]
    hidden, key_values = run(params, embeddings, positions, attention)
    hidden = hidden[:, 0]
    next_ids = _argmax(unembed(params, hidden))

    slots = jnp.take_along_axis(state.slots, positions, 1)[:, 0]
    slots = jnp.where(active, slots, SPARE_SLOT)
    continues = active & ~jnp.isin(next_ids, stop_ids)
    next_state = DecodeState(
        cache=write_slots(state.cache, key_values, slots, params.placement),
        slots=state.slots,
        lengths=state.lengths + active,
        last_ids=next_ids,
        remaining=jnp.where(continues, state.remaining - 1, 0),
    )
    return next_state, hidden


def _argmax(logits: Float[Array, "rows vocab"]) -> Int[Array, " rows"]:
    """An argmax in two plain reductions, which the CPU vectorises. NaN gives the id `vocab`."""
    vocab_size = logits.shape[1]
    by_token = logits.T
    is_best = by_token == by_token.max(0)
    ids = jnp.arange(vocab_size, dtype=jnp.float32)[:, None]
    return jnp.where(is_best, ids, vocab_size).min(0).astype(jnp.int32)


def _check_cache(params: Params, cache: KeyValues) -> None:
    num_slots = cache.keys.shape[-2]
    chex.assert_shape(list(cache), cache_shape(params.config, params.placement, num_slots))
