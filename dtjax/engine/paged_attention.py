"""Attention to keys that lie in pages and that several rows may share.

Rows are numbered so that those which share a token are consecutive. The query of row r at position
p attends to itself, and to a key exactly when `first_row <= r < end_row` and `position < p`. In a
layer with a sliding window, it must also be that `p - position < window`.

Neighbouring queries see mostly the same keys, so they attend as a chunk: each page that any of them
sees is read once, a block of pages at a time, and the rule above masks the rest. The host lists the
pages, so the devices need not agree on how long to loop.

Under `plan.static_loops`, every block of a list is read, so the host cuts the lists to one of a few
lengths. The lists of the cache and of the new tokens then fill different places of the same blocks,
and are read in one loop: two lengths would multiply the compilations.

The einsum subscripts are p for pools, c for chunks, k for KV heads, g for the query heads in a KV
head's group, q for queries, t for keys and h for a head's dimensions.
"""

import functools
from collections.abc import Sequence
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


def page_list_shape(num_slots: int, block_size: int, plan: DevicePlan) -> tuple[int, int]:
    """Returns the blocks in a list with space for `num_slots` keys, and the pages in a block."""
    num_blocks = -(-num_slots // block_size)
    if plan.static_loops:  # each length is compiled, so they are 2, 4, 8...
        num_blocks = 1 << (max(num_blocks, 2) - 1).bit_length()
    return num_blocks, block_size // PAGE_SIZE


def plan_reads(
    sources: Sequence[KeyLabels],
    rows: Int[np.ndarray, "pools chunks chunk"],
    block_size: int,
    placement: Placement,
) -> list[Reads]:
    """Lists the pages that each chunk of queries needs, and puts the lists on the devices.

    Args:
        sources: The labels of the cache and, where a row has several, of the new tokens.
        rows: Each query's row, or `NO_ROW`.
        block_size: How many keys are read at a time.
        placement: The devices.

    Returns:
        What is read of each source.
    """
    plan = placement.plan
    needs = [_needed_pages(labels, rows) for labels in sources]
    reads = []
    for index, (labels, is_needed) in enumerate(zip(sources, needs, strict=True)):
        if plan.static_loops:
            counts = np.sum([each.sum(-1) for each in needs], axis=0)
            starts = sum((each.sum(-1) for each in needs[:index]), np.zeros_like(counts))
            num_slots = int(counts.max()) * PAGE_SIZE
        else:  # with space for all pages, prompts of any length share compiled code
            starts = np.zeros(rows.shape[:2], int)
            num_slots = labels.position.shape[-1]
        pages = _list_pages(is_needed, starts, page_list_shape(num_slots, block_size, plan))
        num_blocks = (pages >= 0).any(-1).sum(-1, dtype=np.int32).max(0)
        placed_labels, placed_pages = placement.put((labels, pages), "batch")
        reads.append(Reads(placed_labels, placed_pages, placement.put(num_blocks)))
    return reads


def _needed_pages(
    labels: KeyLabels, rows: Int[np.ndarray, "pools chunks chunk"]
) -> Bool[np.ndarray, "pools chunks pages"]:
    page_shape = (len(rows), 1, -1, PAGE_SIZE)
    is_written = (labels.position != NOWHERE).reshape(page_shape)
    page_first_row = np.where(is_written, labels.first_row.reshape(page_shape), NOWHERE).min(-1)
    page_end_row = labels.end_row.reshape(page_shape).max(-1)
    lowest_row = np.where(rows == NO_ROW, NOWHERE, rows).min(-1, keepdims=True)
    highest_row = rows.max(-1, keepdims=True)
    return np.asarray((page_first_row <= highest_row) & (lowest_row < page_end_row))


def _list_pages(
    is_needed: Bool[np.ndarray, "pools chunks pages"],
    starts: Int[np.ndarray, "pools chunks"],
    shape: tuple[int, int],
) -> Int[np.ndarray, "pools chunks blocks pages_per_block"]:
    """Writes each chunk's pages into a list of this `shape`, from the chunk's start on."""
    lists = np.full((*starts.shape, *shape), -1, np.int32)
    for chunk, start in np.ndenumerate(starts):
        needed = np.flatnonzero(is_needed[chunk])
        lists[chunk].flat[start : start + len(needed)] = needed
    return lists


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


class _Block(NamedTuple):
    """The keys and values that each chunk reads at one time, and which queries see each."""

    keys: Float[Array, "pools chunks kv keys head"]
    values: Float[Array, "pools chunks kv keys head"]
    visible: Bool[Array, "pools chunks chunk keys"]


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
        attend_one = functools.partial(_attend_chunks, chunks, sources, plan, 1)
        outputs = jax.lax.map(attend_one, jnp.arange(num_chunks)).swapaxes(0, 1)
    else:
        outputs = _attend_chunks(chunks, sources, plan, num_chunks, 0)
    return outputs.reshape(chunks.queries.shape).swapaxes(2, 3).reshape(queries.shape)


def _attend_chunks(
    all_chunks: _Chunks, sources: list[_Source], plan: DevicePlan, count: int, start: int | Array
) -> Float[Array, "pools count kv chunk group head"]:
    """Returns the outputs of `count` chunks, from `start` on."""

    def take(x: Array, axis: int = 1) -> Array:
        return jax.lax.dynamic_slice_in_dim(x, start, count, axis)

    def add_block(sources: list[_Source], block: Array, softmax: RunningSoftmax) -> RunningSoftmax:
        blocks = [
            _read_block(chunks, source, take(source.reads.pages)[:, :, block]) for source in sources
        ]
        return _add_block(softmax, chunks, functools.reduce(_overlay, blocks))

    chunks = jax.tree.map(take, all_chunks)
    # The sums start with each token's attention to itself, so they are never empty.
    products = chunks.queries.astype(jnp.float32) * chunks.keys[..., None, :]
    self_score = products.sum(-1, keepdims=True)
    self_value = jnp.broadcast_to(chunks.values[..., None, :], chunks.queries.shape)
    softmax = RunningSoftmax(self_score, jnp.ones_like(self_score), self_value.astype(jnp.float32))
    loops: Sequence[tuple[list[_Source], int | Array]]
    if plan.static_loops:
        loops = [(sources, sources[0].reads.pages.shape[2])]
    else:
        loops = [([source], take(source.reads.num_blocks, axis=0).max()) for source in sources]
    for together, num_blocks in loops:
        softmax = jax.lax.fori_loop(0, num_blocks, functools.partial(add_block, together), softmax)
    return (softmax.weighted_sum / softmax.normalizer).astype(chunks.values.dtype)


def _read_block(chunks: _Chunks, source: _Source, pages: Int[Array, "pools chunks n"]) -> _Block:
    return _Block(
        keys=read_pages(source.key_values.keys, source.layer, jnp.maximum(pages, 0)),
        values=read_pages(source.key_values.values, source.layer, jnp.maximum(pages, 0)),
        visible=_visible(chunks, source.reads.labels, pages),
    )


def _overlay(below: _Block, above: _Block) -> _Block:
    """Joins two blocks, each of which has padding where the other has pages."""
    is_above = above.visible.any(2)[:, :, None, :, None]
    return _Block(
        keys=jnp.where(is_above, above.keys, below.keys),
        values=jnp.where(is_above, above.values, below.values),
        visible=above.visible | below.visible,
    )


def _add_block(softmax: RunningSoftmax, chunks: _Chunks, block: _Block) -> RunningSoftmax:
    """Adds one block of keys to the sums."""
    keys, values, visible = block
    # With queries and groups on separate axes, XLA would transpose the keys one number at a time.
    queries = jax.lax.collapse(chunks.queries, 3, 5)
    scores = einsum("pckqh,pckth->pckqt", queries, keys, preferred_element_type="float32")
    scores = scores.reshape(*chunks.queries.shape[:-1], -1)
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
