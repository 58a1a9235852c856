"""Lays out tokens that branch off a cached sequence, the *trunk*, for paged attention.

A branch attends to the trunk before its first token, and to its own tokens. It may leave gaps,
where it attends to the trunk's tokens too, as if its changes had not reached them.

A key is seen by one run of consecutive rows, and a token of the trunk needs two: the branches that
start after it, and those that have it in a gap. So the cache holds the end of the trunk twice. The
token at position p is in slot p, and in slot p of the cache's second half, the *mirror*.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dtjax.engine.decoding import PromptTokens
from dtjax.engine.paged_attention import NO_ROW, KeyLabels, Reads, blank_labels, plan_reads
from dtjax.runtime.device import DevicePlan
from dtjax.runtime.sharding import Placement

_LEAST_FILL = 0.8  # of a call; fewer tokens go into narrower calls


class Branch(NamedTuple):
    """Tokens that are computed anew, with their positions in rising order."""

    ids: Int[np.ndarray, " length"]
    positions: Int[np.ndarray, " length"]


def doubled_to_hold(size: int, least: int) -> int:
    """Returns `least`, doubled until it is `size` or more. Such sizes share compiled code."""
    while least < size:
        least *= 2
    return least


def plan_calls(
    branches: Sequence[Branch], plan: DevicePlan
) -> Iterator[tuple[int, list[list[int]]]]:
    """Yields each call's width, and the indices of each pool's branches, ordered by start."""
    narrowest, widest = plan.prefill_widths
    lengths = [len(branch.ids) for branch in branches]
    waiting = sorted(range(len(branches)), key=lambda index: -lengths[index])
    while waiting:
        tokens_per_pool = sum(lengths[index] for index in waiting) / plan.batch_shards
        width = doubled_to_hold(lengths[waiting[0]], narrowest)
        while width < widest and tokens_per_pool >= _LEAST_FILL * 2 * width:
            width *= 2
        members: list[list[int]] = [[] for _ in range(plan.batch_shards)]
        room = np.full(plan.batch_shards, width)
        left = []
        for index in waiting:
            pool = room.argmax()
            if lengths[index] <= room[pool]:
                members[pool].append(index)
                room[pool] -= lengths[index]
            else:
                left.append(index)
        waiting = left
        for indices in members:
            indices.sort(key=lambda index: branches[index].positions[0])
        yield width, members


def lay_out(
    pools: Sequence[Sequence[Branch]], width: int, num_slots: int, placement: Placement
) -> tuple[PromptTokens, Reads, Reads]:
    """Puts one call on the devices.

    Args:
        pools: Each pool's branches, in the order of their starts. Their gaps must agree: a position
            that one of them skips is skipped by all that start before it.
        width: The columns in each pool.
        num_slots: The size of a pool of the cache, with its mirror.
        placement: The devices.

    Returns:
        The tokens, what they read of the cache, and what they read of each other.
    """
    shape = (len(pools), width)
    ids = np.zeros(shape, np.int32)
    rows = np.full(shape, NO_ROW, np.int32)
    positions = np.zeros(shape, np.int32)
    trunk_labels = blank_labels(len(pools), num_slots)
    for pool, branches in enumerate(pools):
        column = 0
        for row, branch in enumerate(branches):
            columns = np.s_[pool, column : column + len(branch.ids)]
            ids[columns], positions[columns] = branch
            rows[columns] = row
            column += len(branch.ids)
        if branches:
            _label_trunk(KeyLabels(*(label[pool] for label in trunk_labels)), branches)

    is_token = rows != NO_ROW
    new_labels = blank_labels(*shape)
    for label, values in zip(new_labels, (rows, rows + 1, positions), strict=True):
        label[is_token] = values[is_token]
    slots = np.where(is_token, positions, num_slots - 1)  # no sequence reaches the last slot

    chunks = rows.reshape(len(pools), -1, placement.plan.prefill_chunk)
    block_size = placement.plan.prefill_key_block
    trunk_reads, new_reads = plan_reads([trunk_labels, new_labels], chunks, block_size, placement)
    prompts = PromptTokens(*placement.put((ids, rows, positions, slots), "batch"))
    return prompts, trunk_reads, new_reads


def _label_trunk(labels: KeyLabels, branches: Sequence[Branch]) -> None:
    """Writes into one pool's blank `labels` which of its branches see each slot."""
    first_row, end_row, position = map(np.asarray, labels)
    starts = [branch.positions[0] for branch in branches]
    before = np.arange(starts[-1])
    first_row[before] = np.searchsorted(starts, before, side="right")
    end_row[before] = len(branches)
    position[before] = before

    earliest = branches[0].positions
    skipped = np.setdiff1d(np.arange(earliest[0], earliest[-1]), earliest)
    mirrored = len(position) // 2 + skipped
    first_row[mirrored] = 0
    end_row[mirrored] = np.searchsorted(starts, skipped, side="left")
    position[mirrored] = skipped
