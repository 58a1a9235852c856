"""Attention to keys that lie in pages and that several rows may share.

Rows are numbered so that those which share a token are consecutive. The query of row r at position
p attends to itself, and to a key exactly when `first_row <= r < end_row` and `position < p`. In a
layer with a sliding window, it must also be that `p - position < window`.

Neighbouring queries see mostly the same keys, so they attend as a chunk: each page that any of them
sees is read once, a block of pages at a time, and the rule above masks the rest. The host lists the
pages, so the devices need not agree on how long to loop.

The einsum subscripts are p for pools, c for chunks, k for KV heads, g for the query heads in a KV
head's group, q for queries, t for keys and h for a head's dimensions.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from dtjax.engine.kv_cache import PAGE_SIZE, read_pages
from dtjax.model.attention import Attention
from dtjax.model.decoder import KeyValues
from dtjax.model.running_softmax import MASKED_SCORE, RunningSoftmax
from dtjax.runtime.device import DevicePlan, einsum
from dtjax.runtime.sharding import Placement

NO_ROW = -1  # the row of a query that is padding
NOWHERE = np.iinfo(np.int32).max  # the first row and the position of a key that none may see


class KeyLabels(NamedTuple):
    """Which queries may see each key.

    Attributes:
        first_row: The first row that has the key's token.
        end_row: The first later row that does not.
        position: The token's position in those rows.
    """

    first_row: Int[Array | np.ndarray, "*pools slots"]
    end_row: Int[Array | np.ndarray, "*pools slots"]
    position: Int[Array | np.ndarray, "*pools slots"]


class Reads(NamedTuple):
    """What each chunk of queries reads of some keys.

    Attributes:
        labels: Who may see each key.
        pages: The pages that a chunk needs, in blocks. The number -1 is padding.
        num_blocks: How many of those blocks are in use, in the pool that uses most.
    """

    labels: KeyLabels
    pages: Int[Array, "pools chunks blocks pages_per_block"]
    num_blocks: Int[Array, " chunks"]


def blank_labels(*shape: int) -> KeyLabels:
    """Returns the labels of keys that no query sees."""
    return KeyLabels(
        first_row=np.full(shape, NOWHERE, np.int32),
        end_row=np.zeros(shape, np.int32),
        position=np.full(shape, NOWHERE, np.int32),
    )


def page_list_shape(num_slots: int, block_size: int) -> tuple[int, int]:
    """Returns the blocks in a chunk's list of pages, and the pages in a block.

    A list has space for all pages, so that prompts of any length share compiled code.
    """
    return -(-num_slots // block_size), block_size // PAGE_SIZE


def plan_reads(
    labels: KeyLabels,
    rows: Int[np.ndarray, "pools chunks chunk"],
    block_size: int,
    placement: Placement,
) -> Reads:
    """Lists the pages that each chunk of queries needs, and puts the lists on the devices.

    Args:
        labels: The keys' labels, on the host.
        rows: Each query's row, or `NO_ROW`.
        block_size: How many keys are read at a time.
        placement: The devices.
    """
    num_pools, num_chunks, _ = rows.shape
    page_shape = (num_pools, 1, -1, PAGE_SIZE)
    is_written = (labels.position != NOWHERE).reshape(page_shape)
    page_first_row = np.where(is_written, labels.first_row.reshape(page_shape), NOWHERE).min(-1)
    page_end_row = labels.end_row.reshape(page_shape).max(-1)
    lowest_row = np.where(rows == NO_ROW, NOWHERE, rows).min(-1, keepdims=True)
    highest_row = rows.max(-1, keepdims=True)
    is_needed = (page_first_row <= highest_row) & (lowest_row < page_end_row)

    most_blocks, pages_per_block = page_list_shape(labels.position.shape[-1], block_size)
    lists = np.full((num_pools, num_chunks, most_blocks * pages_per_block), -1, np.int32)
    for pool, chunk in np.ndindex(num_pools, num_chunks):
        needed = np.flatnonzero(is_needed[pool, chunk])
        lists[pool, chunk, : len(needed)] = needed
    pages = lists.reshape(num_pools, num_chunks, most_blocks, pages_per_block)
    num_blocks = (pages[..., 0] >= 0).sum(-1, dtype=np.int32).max(0)
    return Reads(
        labels=placement.put(labels, "batch"),
        pages=placement.put(pages, "batch"),
        num_blocks=placement.put(num_blocks),
    )


def paged_attention(
    cache: KeyValues,
    rows: Int[Array, "..."],
    positions: Int[Array, "..."],
    windows: tuple[int, ...] | None,
    cache_reads: Reads,
    new_reads: Reads | None = None,
) -> Attention:
    """Returns the attention of some new tokens, which come pool by pool, to their rows' past.

    Args:
        cache: The keys and values of the earlier tokens.
        rows: Each new token's row.
        positions: Each new token's position.
        windows: The size of each layer's sliding window, if the model has any.
        cache_reads: What they read of the cache.
        new_reads: What they read of each other, where a row has several new tokens.
    """
    sizes = jnp.asarray(windows) if windows else None
    return jax.tree_util.Partial(_attend, cache, rows, positions, sizes, cache_reads, new_reads)


class _Chunks(NamedTuple):
    """New tokens, in chunks. With a window, `first_seen` is the first position that each sees."""

    queries: Float[Array, "pools chunks kv chunk group head"]
    keys: Float[Array, "pools chunks kv chunk head"]
    values: Float[Array, "pools chunks kv chunk head"]
    rows: Int[Array, "pools chunks chunk"]
    positions: Int[Array, "pools chunks chunk"]
    first_seen: Int[Array, "pools chunks chunk"] | None


class _Source(NamedTuple):
    """One layer of some keys and values, and what is read of it."""

    key_values: KeyValues
    layer: Int[Array, ""]
    reads: Reads


def _attend(
    cache: KeyValues,
    rows: Array,
    positions: Array,
    windows: Int[Array, " layers"] | None,
    cache_reads: Reads,
    new_reads: Reads | None,
    queries: Float[Array, "rows columns kv group head"],
    keys: Float[Array, "rows columns kv head"],
    values: Float[Array, "rows columns kv head"],
    layer: Int[Array, ""],
    plan: DevicePlan,
) -> Float[Array, "rows columns kv group head"]:
    num_pools, num_chunks = cache_reads.pages.shape[:2]

    def in_chunks(x: Array) -> Array:
        return x.reshape(num_pools, num_chunks, -1, *x.shape[2:]).swapaxes(2, 3)

    def as_cache(x: Array) -> Array:
        x = x.reshape(1, num_pools, -1, *x.shape[2:]).swapaxes(2, 3)
        if missing := -x.shape[3] % PAGE_SIZE:  # keys are read by whole pages
            x = jnp.pad(x, [(0, 0), (0, 0), (0, 0), (0, missing), (0, 0)])
        return x

    positions = positions.reshape(num_pools, num_chunks, -1)
    chunks = _Chunks(
        queries=in_chunks(queries),
        keys=in_chunks(keys),
        values=in_chunks(values),
        rows=rows.reshape(num_pools, num_chunks, -1),
        positions=positions,
        first_seen=None if windows is None else positions - windows[layer] + 1,
    )
    sources = [_Source(cache, layer, cache_reads)]
    if new_reads is not None:
        sources.append(_Source(KeyValues(as_cache(keys), as_cache(values)), layer * 0, new_reads))

    if plan.chunks_in_turn:
        attend_one = functools.partial(_attend_chunks, chunks, sources, 1)
        outputs = jax.lax.map(attend_one, jnp.arange(num_chunks)).swapaxes(0, 1)
    else:
        outputs = _attend_chunks(chunks, sources, num_chunks, 0)
    return outputs.reshape(chunks.queries.shape).swapaxes(2, 3).reshape(queries.shape)


def _attend_chunks(
    all_chunks: _Chunks, sources: list[_Source], count: int, start: int | Array
) -> Float[Array, "pools count kv chunk group head"]:
    """Returns the outputs of `count` chunks, from `start` on."""

    def take(x: Array, axis: int = 1) -> Array:
        return jax.lax.dynamic_slice_in_dim(x, start, count, axis)

    def add_block(source: _Source, block: Array, softmax: RunningSoftmax) -> RunningSoftmax:
        return _add_pages(softmax, chunks, source, take(source.reads.pages)[:, :, block])

    chunks = jax.tree.map(take, all_chunks)
    # The sums start with each token's attention to itself, so they are never empty.
    products = chunks.queries.astype(jnp.float32) * chunks.keys[..., None, :]
    self_score = products.sum(-1, keepdims=True)
    self_value = jnp.broadcast_to(chunks.values[..., None, :], chunks.queries.shape)
    softmax = RunningSoftmax(self_score, jnp.ones_like(self_score), self_value.astype(jnp.float32))
    for source in sources:
        num_blocks = take(source.reads.num_blocks, axis=0).max()
        softmax = jax.lax.fori_loop(0, num_blocks, functools.partial(add_block, source), softmax)
    return (softmax.weighted_sum / softmax.normalizer).astype(chunks.values.dtype)


def _add_pages(
    softmax: RunningSoftmax, chunks: _Chunks, source: _Source, pages: Int[Array, "pools chunks n"]
) -> RunningSoftmax:
    """Adds one block of keys to the sums."""
    keys = read_pages(source.key_values.keys, source.layer, jnp.maximum(pages, 0))
    values = read_pages(source.key_values.values, source.layer, jnp.maximum(pages, 0))
    # With queries and groups on separate axes, XLA would transpose the keys one number at a time.
    queries = jax.lax.collapse(chunks.queries, 3, 5)
    scores = einsum("pckqh,pckth->pckqt", queries, keys, preferred_element_type="float32")
    scores = scores.reshape(*chunks.queries.shape[:-1], -1)
    visible = _visible(chunks, source.reads.labels, pages)
    scores = jnp.where(visible[:, :, None, :, None], scores, MASKED_SCORE)

    def sum_values(weights: Array) -> Array:
        return einsum("pckqgt,pckth->pckqgh", weights.astype(values.dtype), values)

    return softmax.add(scores, sum_values)


def _visible(
    chunks: _Chunks, labels: KeyLabels, pages: Int[Array, "pools chunks n"]
) -> Bool[Array, "pools chunks chunk keys"]:
    """Applies the rule at the top of this file."""

    @jax.vmap
    def look_up(label: Array, pool_pages: Array) -> Array:
        found = label.reshape(-1, PAGE_SIZE)[jnp.maximum(pool_pages, 0)]
        found = jnp.where(pool_pages[..., None] >= 0, found, NOWHERE)
        return found.reshape(len(pool_pages), 1, -1)

    first_row, end_row, position = (look_up(jnp.asarray(label), pages) for label in labels)
    rows = chunks.rows[..., None]
    visible = (first_row <= rows) & (rows < end_row) & (position < chunks.positions[..., None])
    if chunks.first_seen is not None:
        visible &= chunks.first_seen[..., None] <= position
    return visible
