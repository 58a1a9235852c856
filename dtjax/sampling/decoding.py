"""Greedy decoding as two pure functions: `prefill`, then `decode` as often as needed."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dtjax.model.decoder import read_batch, run_decoder, unembed
from dtjax.model.kv_cache import KeyValues, Past, write_slots
from dtjax.model.products import rows_of
from dtjax.model.weights import Params
from dtjax.runtime.packing import Batch

SPARE_SLOT = 0  # takes what padding and finished rows write
NO_TOKEN = -1


class DecodeState(NamedTuple):
    cache: KeyValues
    slots: Int[Array, "rows max_length"]  # where each position's key and value is, or will be
    lengths: Int[Array, " rows"]  # positions in the cache
    last_ids: Int[Array, " rows"]  # the token after those, not yet read
    remaining: Int[Array, " rows"]  # tokens that the row may still write; 0 once it is finished


class Decoded(NamedTuple):
    ids: Int[Array, "steps rows"]  # NO_TOKEN once a row is finished
    hidden: Float[Array, "steps rows d"]  # the state that chose each token


def _likeliest(scores: Float[Array, "rows vocab"]) -> Int[Array, " rows"]:
    """An argmax in two plain reductions, which the CPU vectorises. NaN gives the id `vocab`."""
    by_token, vocab = scores.T, scores.shape[1]
    ids = jnp.arange(vocab, dtype=jnp.float32)[:, None]
    return jnp.where(by_token == by_token.max(0), ids, vocab).min(0).astype(jnp.int32)


@functools.partial(jax.jit, donate_argnames="cache")
def prefill(
    params: Params,
    tokens: Float[Array, "k d"],
    batch: Batch,
    cache: KeyValues,
    slots: Int[Array, " rows*width"],
) -> KeyValues:
    """Reads packed prompts into the cache, each column into its slot."""
    return write_slots(cache, read_batch(params, tokens, batch)[1], slots, params.placement)


@functools.partial(jax.jit, static_argnames="steps", donate_argnames="state")
def decode(
    params: Params, state: DecodeState, stop_ids: Int[Array, " stops"], steps: int
) -> tuple[DecodeState, Decoded]:
    """Writes up to `steps` more tokens in every row that is not finished."""
    Carry = tuple[Array, DecodeState, Decoded]
    rows = len(state.lengths)

    def unfinished(carry: Carry) -> Bool[Array, ""]:
        step, state, _ = carry
        return (step < steps) & (state.remaining > 0).any()

    def write_token(carry: Carry) -> Carry:
        step, (cache, slots, lengths, last_ids, remaining), out = carry
        live = remaining > 0
        past = Past(cache, slots, jnp.where(live, lengths, 0))
        x = rows_of(params.embedding, last_ids, params.placement.plan)[:, None]
        hidden, fresh = run_decoder(params, x, lengths[:, None], past)
        ids = _likeliest(unembed(params, hidden[:, 0]))
        slot = jnp.take_along_axis(slots, lengths[:, None], 1)[:, 0]
        cache = write_slots(cache, fresh, jnp.where(live, slot, SPARE_SLOT), params.placement)
        remaining = jnp.where(live & ~jnp.isin(ids, stop_ids), remaining - 1, 0)
        out = Decoded(
            out.ids.at[step].set(jnp.where(live, ids, NO_TOKEN)),
            out.hidden.at[step].set(hidden[:, 0]),
        )
        return step + 1, DecodeState(cache, slots, lengths + live, ids, remaining), out

    blank = Decoded(
        jnp.full((steps, rows), NO_TOKEN, state.last_ids.dtype),
        jnp.zeros((steps, rows, params.config.width), state.cache.keys.dtype),
    )
    _, state, out = jax.lax.while_loop(unfinished, write_token, (jnp.int32(0), state, blank))
    return state, out
