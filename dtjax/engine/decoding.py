"""Decoding as two pure functions: `prefill`, then `decode` as often as needed.

`check_drafts` may stand in for a step of `decode`.
"""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from dtjax.engine.cache_attention import cache_attention
from dtjax.engine.kv_cache import cache_shape, write_slots
from dtjax.engine.paged_attention import NO_ROW, Reads
from dtjax.model.decoder import KeyValues, embed_rows, run, unembed
from dtjax.model.weights import Params

NO_TOKEN = -1


class PromptTokens(NamedTuple):
    """Tokens of prompts, each after those that it attends to. A shared token is here once.

    Attributes:
        ids: The tokens. The id -1 - i stands for soft token i.
        rows: The first row that has the token, or `NO_ROW` for padding.
        positions: The token's position in that row.
        slots: Where its keys and values go.
    """

    ids: Int[Array, "pools width"]
    rows: Int[Array, "pools width"]
    positions: Int[Array, "pools width"]
    slots: Int[Array, "pools width"]


class DecodeState(NamedTuple):
    """The rows that are being decoded, pool by pool.

    Attributes:
        cache: The keys and values of the tokens that have been read.
        rows: Each row's number in its pool, or `NO_ROW` for padding.
        slots: Where the keys and values of each row's next tokens go.
        lengths: How many positions of each row are in the cache.
        last_ids: The token after those, which has not been read yet.
        remaining: How many tokens each row may still write; 0 once it is finished.
    """

    cache: KeyValues
    rows: Int[Array, " rows"]
    slots: Int[Array, "rows steps"]
    lengths: Int[Array, " rows"]
    last_ids: Int[Array, " rows"]
    remaining: Int[Array, " rows"]


class Sampling(NamedTuple):
    """How each row draws its tokens. A draw does not depend on the other rows of the batch.

    Attributes:
        temperatures: What the logits are divided by. With 0, the likeliest token is taken.
        seeds: The seed of each row's answer.
        written: How many tokens of that answer there are already.
    """

    temperatures: Float[Array, " rows"]
    seeds: UInt32[Array, " rows"]
    written: Int[Array, " rows"]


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
    prompts: PromptTokens,
    cache: KeyValues,
    cache_reads: Reads,
    new_reads: Reads,
) -> KeyValues:
    """Reads tokens of prompts into the cache. A long prompt takes several calls.

    Args:
        params: The frozen weights.
        tokens: The soft tokens, which stand wherever the prompts have negative ids.
        prompts: The tokens to read.
        cache: The cache. Its memory is reused, so the caller must not use it again.
        cache_reads: What these tokens read of the cache.
        new_reads: What they read of each other.

    Returns:
        The cache with these tokens' keys and values in it.
    """
    chex.assert_shape(list(prompts), new_reads.labels.position.shape)
    cache, _ = _read(params, tokens, prompts, cache, cache_reads, new_reads)
    return cache


@functools.partial(jax.jit, donate_argnames="cache")
def check_drafts(
    params: Params,
    tokens: Float[Array, "k d"],
    drafts: PromptTokens,
    cache: KeyValues,
    cache_reads: Reads,
    new_reads: Reads,
    sampling: Sampling | None = None,
) -> tuple[KeyValues, Int[Array, "pools width"], Float[Array, "pools width d"]]:
    """Does what `prefill` does, and also chooses a token after each that it reads.

    `sampling` has an entry for each of those. A draw depends only on its seed and its place in the
    answer, so it is the one that `decode` would make.

    Returns:
        The cache, the chosen tokens, and the final hidden states that chose them.
    """
    cache, hidden = _read(params, tokens, drafts, cache, cache_reads, new_reads)
    logits = unembed(params, jax.lax.collapse(hidden, 0, 2))
    if sampling is not None:
        logits = _with_noise(logits, sampling, jnp.int32(0))
    return cache, _argmax(logits).reshape(drafts.ids.shape), hidden


def _read(
    params: Params,
    tokens: Float[Array, "k d"],
    prompts: PromptTokens,
    cache: KeyValues,
    cache_reads: Reads,
    new_reads: Reads,
) -> tuple[KeyValues, Float[Array, "pools width d"]]:
    """Returns the cache with the tokens in it, and their final hidden states."""
    _check_cache(params, cache)
    chex.assert_shape(tokens, (None, params.config.width))
    attention = cache_attention(
        params, cache, prompts.rows, prompts.positions, cache_reads, new_reads
    )
    embeddings = embed_rows(params, prompts.ids, tokens, prompts.rows != NO_ROW)
    hidden, key_values = run(params, embeddings, prompts.positions, attention)
    return write_slots(cache, key_values, prompts.slots, params.placement), hidden


@functools.partial(jax.jit, donate_argnames="state")
def decode(
    params: Params,
    state: DecodeState,
    reads: Reads,
    stop_ids: Int[Array, " stops"],
    tokens: Float[Array, "k d"] | None = None,
    sampling: Sampling | None = None,
) -> tuple[DecodeState, Decoded]:
    """Writes a token for each of `state.slots`, in every row that is not finished.

    Args:
        params: The frozen weights.
        state: The rows. Its memory is reused, so the caller must not use it again.
        reads: What the rows read of the cache, the slots that they are about to fill included.
        stop_ids: The tokens that finish a row.
        tokens: The soft tokens, in case a prompt ends with one.
        sampling: How to draw tokens. With None, decoding is greedy.

    Returns:
        The new state, and what was written.
    """
    num_rows, steps = state.slots.shape
    _check_cache(params, state.cache)
    chex.assert_shape([state.rows, state.lengths, state.last_ids, state.remaining], (num_rows,))
    chex.assert_rank(stop_ids, 1)
    Carry = tuple[Array, DecodeState, Decoded]

    def has_work(carry: Carry) -> Bool[Array, ""]:
        step, state, _ = carry
        return (step < steps) & (state.remaining > 0).any()

    def take_step(carry: Carry) -> Carry:
        step, state, decoded = carry
        next_state, hidden = _next_token(params, state, reads, stop_ids, tokens, sampling, step)
        written_ids = jnp.where(state.remaining > 0, next_state.last_ids, NO_TOKEN)
        decoded = Decoded(
            ids=decoded.ids.at[step].set(written_ids),
            hidden=decoded.hidden.at[step].set(hidden),
        )
        return step + 1, next_state, decoded

    hidden_dtype = params.placement.plan.activations(params.config.dtype)
    decoded = Decoded(
        ids=jnp.full((steps, num_rows), NO_TOKEN, state.last_ids.dtype),
        hidden=jnp.zeros((steps, num_rows, params.config.width), hidden_dtype),
    )
    _, state, decoded = jax.lax.while_loop(has_work, take_step, (jnp.int32(0), state, decoded))
    return state, decoded


def _next_token(
    params: Params,
    state: DecodeState,
    reads: Reads,
    stop_ids: Int[Array, " stops"],
    tokens: Float[Array, "k d"] | None,
    sampling: Sampling | None,
    step: Int[Array, ""],
) -> tuple[DecodeState, Float[Array, "rows d"]]:
    """Reads each row's last token and chooses the next. Also returns the hidden states."""
    active = state.remaining > 0
    rows = jnp.where(active, state.rows, NO_ROW)
    attention = cache_attention(params, state.cache, rows, state.lengths, reads)
    embeddings = embed_rows(params, state.last_ids, tokens, active)[:, None]
    hidden, key_values = run(params, embeddings, state.lengths[:, None], attention)
    hidden = hidden[:, 0]
    logits = unembed(params, hidden)
    if sampling is not None:
        logits = _with_noise(logits, sampling, step)
    next_ids = _argmax(logits)

    continues = active & ~jnp.isin(next_ids, stop_ids)
    next_state = state._replace(
        cache=write_slots(state.cache, key_values, state.slots[:, step], params.placement),
        lengths=state.lengths + active,
        last_ids=next_ids,
        remaining=jnp.where(continues, state.remaining - 1, 0),
    )
    return next_state, hidden


def _with_noise(
    logits: Float[Array, "rows vocab"], sampling: Sampling, step: Int[Array, ""]
) -> Float[Array, "rows vocab"]:
    """Adds Gumbel noise, after which the argmax is a draw from softmax(logits / temperature)."""

    def noise(seed: UInt32[Array, ""], place: Int[Array, ""]) -> Float[Array, " vocab"]:
        key = jax.random.fold_in(jax.random.key(seed), place)
        return jax.random.gumbel(key, logits.shape[1:])

    noises = jax.vmap(noise)(sampling.seeds, sampling.written + step)
    return logits + sampling.temperatures[:, None] * noises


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
