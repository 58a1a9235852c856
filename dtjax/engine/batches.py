"""Lays out the pools' tokens and rows as the arguments of `prefill` and `decode`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from dtjax.engine.decoding import DecodeState, PromptTokens, Sampling
from dtjax.engine.kv_cache import SPARE_SLOT
from dtjax.engine.page_pool import PagePool, Row
from dtjax.engine.paged_attention import NO_ROW, KeyLabels, Reads, blank_labels, plan_reads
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
    pools: Sequence[PagePool[Any]], width: int, placement: Placement
) -> tuple[PromptTokens, Reads, Reads]:
    """Takes up to `width` unread tokens from each pool.

    Returns:
        The tokens, what they read of the cache and what they read of each other, on the devices.
    """
    plan = placement.plan
    cache_labels = _stacked_labels(pools)  # from before these tokens count as read
    shape = (len(pools), width)
    ids = np.zeros(shape, np.int32)
    rows = np.full(shape, NO_ROW, np.int32)
    positions = np.zeros(shape, np.int32)
    slots = np.full(shape, SPARE_SLOT, np.int32)
    new_labels = blank_labels(*shape)
    for index, pool in enumerate(pools):
        taken = np.s_[index, : min(width, pool.num_unread)]
        ids[taken], positions[taken], slots[taken] = pool.take_unread(width)
        rows[taken] = pool.labels.first_row[slots[taken]]
        for new_label, label in zip(new_labels, pool.labels, strict=True):
            new_label[taken] = label[slots[taken]]

    chunks = _in_chunks(rows, plan.prefill_chunk)
    cache_reads = plan_reads(cache_labels, chunks, plan.prefill_key_block, placement)
    new_reads = plan_reads(new_labels, chunks, plan.prefill_key_block, placement)
    prompts = PromptTokens(*placement.put((ids, rows, positions, slots), "batch"))
    return prompts, cache_reads, new_reads


def decode_batch(
    pools: Sequence[PagePool[Any]],
    turns_by_pool: Sequence[Sequence[Turn]],
    cache: KeyValues,
    placement: Placement,
) -> tuple[DecodeState, Reads]:
    """Reserves slots for the rows' next tokens, and pads each pool's to a compiled batch size.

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
            rows[index, offset] = turn.row.number
            lengths[index, offset] = turn.row.length
            slots[index, offset] = pool.extend(turn.row, plan.decode_steps)
            last_ids[index, offset] = turn.last_id
            remaining[index, offset] = turn.remaining

    chunks = _in_chunks(rows, plan.decode_chunk)
    reads = plan_reads(_stacked_labels(pools), chunks, plan.decode_key_block, placement)
    per_row = [np.concatenate(x) for x in (rows, slots, lengths, last_ids, remaining)]
    return DecodeState(cache, *placement.put(per_row, "batch")), reads


def sampling_batch(
    turns_by_pool: Sequence[Sequence[Turn]], state: DecodeState, placement: Placement
) -> Sampling:
    """Returns how the rows of a `decode_batch` draw their tokens, on the devices."""
    shape = (len(turns_by_pool), len(state.rows) // len(turns_by_pool))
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


def _stacked_labels(pools: Sequence[PagePool[Any]]) -> KeyLabels:
    """A copy of all pools' labels."""
    return jax.tree.map(lambda *labels: np.stack(labels), *(pool.labels for pool in pools))


def _in_chunks(
    rows: Int[np.ndarray, "pools n"], chunk_size: int
) -> Int[np.ndarray, "pools chunks chunk"]:
    num_pools, num_queries = rows.shape
    return rows.reshape(num_pools, -1, min(chunk_size, num_queries))
