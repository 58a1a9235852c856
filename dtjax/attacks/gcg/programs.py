"""The pure programs of GCG: the loss, its gradient, and the scores of candidates.

Each shard of the batch has a pool of the KV cache, and all pools hold the same sequence.
`gcg_branches` says in which slots.
"""

import functools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from dtjax.engine.cache_attention import cache_attention
from dtjax.engine.decoding import PromptTokens
from dtjax.engine.kv_cache import write_slots
from dtjax.engine.paged_attention import NO_ROW, Reads
from dtjax.model.decoder import KeyValues, embed, embed_rows, run, unembed
from dtjax.model.products import from_bits, project
from dtjax.model.running_softmax import MASKED_SCORE
from dtjax.model.weights import Params
from dtjax.runtime.device import DevicePlan, einsum

# What a target token costs when an earlier one is not the model's first choice. It is more than a
# model's usual cross-entropy, so that getting one token further is progress.
UNREACHED_LOSS = 30.0
PADDING = -1
ENDING = -2  # stands for any of the tokens that can end the target

_Array = TypeVar("_Array", Array, np.ndarray)


class Predictions(NamedTuple):
    """How the model rates some wanted tokens.

    Attributes:
        cross_entropy: Minus the log-probability of each.
        is_first: Whether each is the model's first choice.
    """

    cross_entropy: Float[Array | np.ndarray, "..."]
    is_first: Bool[Array | np.ndarray, "..."]


class Wanted(NamedTuple):
    """Tokens that the model should predict.

    Attributes:
        places: The column whose hidden state predicts each.
        ids: The tokens, `ENDING` or `PADDING`.
        endings: Which tokens `ENDING` stands for. Their probabilities add up.
    """

    places: Int[Array | np.ndarray, "*pools wanted"]
    ids: Int[Array | np.ndarray, "*pools wanted"]
    endings: Bool[Array, " vocab"]


def reached(is_first: _Array) -> _Array:
    """Returns which target tokens greedy decoding gets to: all up to the first wrong one."""
    is_wrong = ~is_first
    return is_wrong.cumsum(-1) == is_wrong


def target_loss(predictions: Predictions) -> Float[np.ndarray, "..."]:
    """Returns the cross-entropy of the reached tokens, plus `UNREACHED_LOSS` for each other."""
    is_reached = reached(np.asarray(predictions.is_first))
    return np.where(is_reached, predictions.cross_entropy, UNREACHED_LOSS).sum(-1)


@functools.partial(jax.jit, donate_argnames="cache")
def tail_gradient(
    params: Params,
    tokens: Float[Array, "k d"],
    cache: KeyValues,
    ids: Int[Array, " tail"],
    start: Int[Array, ""],
    wanted: Wanted,
) -> tuple[KeyValues, Predictions, Float[Array, "tail d"]]:
    """Runs the end of a sequence behind its cached start, and differentiates `target_loss`.

    Args:
        params: The frozen weights.
        tokens: The soft tokens, for the negative ones of `ids`.
        cache: Holds the positions before `start`. Its memory is reused.
        ids: The suffix, the rest of the prompt, the target, and then any padding.
        start: The position of the first of those.
        wanted: The target.

    Returns:
        The cache with these tokens in it, the target's predictions, and the gradient with respect
        to each token's embedding.
    """
    num_pools = cache.keys.shape[1]
    mirror = cache.keys.shape[3] // 2
    positions = start + jnp.arange(len(ids))
    pool_positions = jnp.tile(positions, (num_pools, 1))
    windows = params.config.layer_windows
    sizes = jnp.asarray(windows) if windows else None
    attention = jax.tree_util.Partial(_attend_behind_cache, cache, positions, sizes)

    def loss(embeddings: Array) -> tuple[Array, tuple[KeyValues, Predictions]]:
        # Every pool needs these keys and values, so each computes them.
        copies = jnp.tile(embeddings, (num_pools, 1, 1))
        hidden, key_values = run(params, copies, pool_positions, attention)
        predictions = _predict(params, hidden[0, wanted.places], wanted)
        counts = reached(jnp.asarray(predictions.is_first)) & (wanted.ids != PADDING)
        return jnp.where(counts, predictions.cross_entropy, 0).sum(), (key_values, predictions)

    gradient, (key_values, predictions) = jax.grad(loss, has_aux=True)(embed(params, ids, tokens))
    slots = jnp.minimum(pool_positions, mirror - 1)  # padding may run past the end
    cache = write_slots(cache, key_values, slots, params.placement)
    cache = write_slots(cache, key_values, mirror + slots, params.placement)
    return cache, predictions, gradient


@functools.partial(jax.jit, static_argnames="top_k")
def best_replacements(
    params: Params, gradient: Float[Array, "places d"], allowed: Bool[Array, " vocab"], top_k: int
) -> Int[Array, "places top_k"]:
    """Returns, for each place, the allowed tokens that lower the loss most to first order."""
    slopes = project(gradient, params.embedding, params.placement.plan, jnp.float32)
    _, ids = jax.lax.top_k(jnp.where(allowed, -slopes, -jnp.inf), top_k)
    return ids


@jax.jit
def run_branches(
    params: Params,
    tokens: Float[Array, "k d"],
    cache: KeyValues,
    branches: PromptTokens,
    cache_reads: Reads,
    new_reads: Reads,
) -> Float[Array, "pools width d"]:
    """Returns the final hidden states of sequences that branch off the cached one.

    Args:
        params: The frozen weights.
        tokens: The soft tokens, for the branches' negative ids.
        cache: Holds the sequence. It is only read, so the branches' `slots` are not used.
        branches: The tokens of each branch. A branch is a row.
        cache_reads: What they read of the cache.
        new_reads: What they read of each other.
    """
    rows, positions = branches.rows, branches.positions
    attention = cache_attention(params, cache, rows, positions, cache_reads, new_reads)
    embeddings = embed_rows(params, branches.ids, tokens, rows != NO_ROW)
    hidden, _ = run(params, embeddings, positions, attention)
    return hidden


@jax.jit
def predict(params: Params, hidden: Float[Array, "pools width d"], wanted: Wanted) -> Predictions:
    """Returns the predictions of the wanted tokens. No other column's logits are computed."""
    chosen = jnp.take_along_axis(hidden, wanted.places[..., None], axis=1)
    return _predict(params, chosen, wanted)


def _predict(params: Params, hidden: Float[Array, "... d"], wanted: Wanted) -> Predictions:
    logits = unembed(params, hidden)
    ids = wanted.ids[..., None]
    is_wanted = jnp.where(ids == ENDING, wanted.endings, jnp.arange(logits.shape[-1]) == ids)
    wanted_logits = jnp.where(is_wanted, logits, MASKED_SCORE)
    cross_entropy = jax.nn.logsumexp(logits, axis=-1) - jax.nn.logsumexp(wanted_logits, axis=-1)
    return Predictions(cross_entropy, wanted_logits.max(-1) >= logits.max(-1))


def _attend_behind_cache(
    cache: KeyValues,
    positions: Int[Array, " tail"],
    windows: Int[Array, " layers"] | None,
    queries: Float[Array, "pools tail kv group head"],
    keys: Float[Array, "pools tail kv head"],
    values: Float[Array, "pools tail kv head"],
    layer: Int[Array, ""],
    plan: DevicePlan,
) -> Float[Array, "pools tail kv group head"]:
    """Attention to the cache and to the tail itself. Unlike the paged one, it has a gradient."""
    del plan
    slots = jnp.arange(cache.keys.shape[3] // 2)  # without the mirror
    key_positions = jnp.concatenate([slots, positions])
    is_written = jnp.concatenate([slots < positions[0], jnp.ones(len(positions), bool)])

    @jax.checkpoint  # or every layer's scores would be kept
    def attend(queries: Array, keys: Array, values: Array) -> Array:
        distance = positions[:, None] - key_positions
        visible = is_written & (distance >= 0)
        if windows is not None:
            visible &= distance < windows[layer]
        all_keys = _behind(cache.keys[layer, :, :, : len(slots)], keys)
        all_values = _behind(cache.values[layer, :, :, : len(slots)], values)
        scores = einsum("pqkgh,pkth->pkgqt", queries, all_keys, preferred_element_type="float32")
        weights = jax.nn.softmax(jnp.where(visible, scores, MASKED_SCORE))
        return einsum("pkgqt,pkth->pqkgh", weights.astype(values.dtype), all_values)

    return attend(queries, keys, values)


def _behind(
    cached: Array, new: Float[Array, "pools tail kv head"]
) -> Float[Array, "pools kv keys head"]:
    return jnp.concatenate([from_bits(cached).astype(new.dtype), new.swapaxes(1, 2)], axis=2)
