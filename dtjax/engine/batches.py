"""Lays out the pools' tokens and rows as the arguments of `prefill` and `decode`.

A row's *path* is the slots of its tokens. Rows are numbered anew for each call, in the order of
their paths, which puts those that share a slot side by side. Only their slots get labels, so
attention never reads what else the cache holds.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from dtjax.engine.decoding import DecodeState, PromptTokens, Sampling
from dtjax.engine.kv_cache import PAGE_SIZE, SPARE_SLOT
from dtjax.engine.page_pool import PagePool, Piece, Row
from dtjax.engine.paged_attention import NO_ROW, NOWHERE, KeyLabels, Reads, blank_labels, plan_reads
from dtjax.engine.prefixes import Vector, common_length
from dtjax.model.decoder import KeyValues
from dtjax.runtime.sharding import Placement


class Turn(NamedTuple):
    """A row's part in one call of `decode`.

    Attributes:
        row: The row.
        last_id: Its latest token, which is not in the cache yet.
        remaining: How many tokens it may still write.
        written: How many it has written.
        temperature: That of its draws; 0 is greedy.
        seed: That of its draws.
    """

    row: Row[Any]
    last_id: int
    remaining: int
    written: int = 0
    temperature: float = 0.0
    seed: int = 0


def prefill_batch(
    pieces_by_pool: Sequence[Sequence[Piece]], width: int, num_slots: int, placement: Placement
) -> tuple[PromptTokens, Reads, Reads]:
    """Lays out each pool's pieces one after another. They must be sorted by `piece_order`.

    Args:
        pieces_by_pool: The tokens to read.
        width: The columns in each pool.
        num_slots: The size of a pool of the cache.
        placement: The devices.

    Returns:
        The tokens, what they read of the cache and what they read of each other, on the devices.
    """
    plan = placement.plan
    shape = (len(pieces_by_pool), width)
    ids = np.zeros(shape, np.int32)
    rows = np.full(shape, NO_ROW, np.int32)
    positions = np.zeros(shape, np.int32)
    slots = np.full(shape, SPARE_SLOT, np.int32)
    for index, pieces in enumerate(pieces_by_pool):
        column = 0
        for number, (piece_ids, path) in enumerate(pieces):
            start = len(path) - len(piece_ids)
            columns = np.s_[index, column : column + len(piece_ids)]
            ids[columns] = piece_ids
            rows[columns] = number
            positions[columns] = np.arange(start, len(path))
            slots[columns] = path[start:]
            column += len(piece_ids)

    paths_by_pool = [[piece.path for piece in pieces] for pieces in pieces_by_pool]
    cache_labels = _label_paths(paths_by_pool, num_slots)
    whole_pages = np.pad(slots, [(0, 0), (0, -width % PAGE_SIZE)], constant_values=SPARE_SLOT)
    new_labels = jax.tree.map(lambda x: np.take_along_axis(x, whole_pages, 1), cache_labels)
    # These tokens read each other directly, as they are not in the cache yet.
    np.put_along_axis(np.asarray(cache_labels.position), slots, NOWHERE, 1)

    chunks = _in_chunks(rows, plan.prefill_chunk)
    sources = [cache_labels, new_labels]
    cache_reads, new_reads = plan_reads(sources, chunks, plan.prefill_key_block, placement)
    prompts = PromptTokens(*placement.put((ids, rows, positions, slots), "batch"))
    return prompts, cache_reads, new_reads


def decode_batch(
    pools: Sequence[PagePool[Any]],
    turns_by_pool: Sequence[Sequence[Turn]],
    cache: KeyValues,
    placement: Placement,
) -> tuple[DecodeState, Reads]:
    """Reserves slots for the rows' next tokens, and pads each pool's to a compiled batch size.

    Each pool's turns must be sorted by `turn_order`.

    Returns:
        The rows and what they read of the cache, on the devices.
    """
    plan = placement.plan
    most_rows = max(len(turns) for turns in turns_by_pool)
    shape = (len(pools), min(size for size in plan.decode_rows if size >= most_rows))
    rows = np.full(shape, NO_ROW, np.int32)
    slots = np.full((*shape, plan.decode_steps), SPARE_SLOT, np.int32)
    lengths = np.zeros(shape, np.int32)
    last_ids = np.zeros(shape, np.int32)
    remaining = np.zeros(shape, np.int32)
    for index, pool in enumerate(pools):
        for offset, turn in enumerate(turns_by_pool[index]):
            rows[index, offset] = offset
            lengths[index, offset] = turn.row.length
            slots[index, offset] = pool.extend(turn.row, plan.decode_steps)
            last_ids[index, offset] = turn.last_id
            remaining[index, offset] = turn.remaining

    chunks = _in_chunks(rows, plan.decode_chunk)
    paths_by_pool = [[turn.row.path for turn in turns] for turns in turns_by_pool]
    labels = _label_paths(paths_by_pool, pools[0].num_slots)
    (reads,) = plan_reads([labels], chunks, plan.decode_key_block, placement)
    per_row = [np.concatenate(x) for x in (rows, slots, lengths, last_ids, remaining)]
    return DecodeState(cache, *placement.put(per_row, "batch")), reads


def sampling_batch(
    turns_by_pool: Sequence[Sequence[Turn]], width: int, placement: Placement
) -> Sampling:
    """Returns how the turns draw their tokens, on the devices, with `width` entries a pool."""
    shape = (len(turns_by_pool), width)
    temperatures = np.zeros(shape, np.float32)
    seeds = np.zeros(shape, np.uint32)
    written = np.zeros(shape, np.int32)
    for index, turns in enumerate(turns_by_pool):
        for offset, turn in enumerate(turns):
            temperatures[index, offset] = turn.temperature
            seeds[index, offset] = turn.seed
            written[index, offset] = turn.written
    per_row = [np.concatenate(x) for x in (temperatures, seeds, written)]
    return Sampling(*placement.put(per_row, "batch"))


def turn_order(turn: Turn) -> bytes:
    """Returns the key by which turns are sorted."""
    return turn.row.path.tobytes()


def piece_order(piece: Piece) -> bytes:
    """Returns the key by which pieces are sorted."""
    return piece.path.tobytes()


def _label_paths(paths_by_pool: Sequence[Sequence[Vector]], num_slots: int) -> KeyLabels:
    """Returns labels by which row n of each pool sees the slots of its nth path, and no others."""
    labels = blank_labels(len(paths_by_pool), num_slots)
    first_row, end_row, position = map(np.asarray, labels)
    nothing = np.zeros(0, np.int32)
    for pool, paths in enumerate(paths_by_pool):
        neighbours = itertools.pairwise([nothing, *paths, nothing])
        for number, (previous, path) in enumerate(neighbours):
            shared = common_length(previous, path)
            end_row[pool, previous[shared:]] = number
            first_row[pool, path[shared:]] = number
            position[pool, path[shared:]] = np.arange(shared, len(path))
    return labels


def _in_chunks(
    rows: Int[np.ndarray, "pools n"], chunk_size: int
) -> Int[np.ndarray, "pools chunks chunk"]:
    num_pools, num_queries = rows.shape
    return rows.reshape(num_pools, -1, min(chunk_size, num_queries))
