"""Sequences packed into rows as prefix trees, so that a shared start is computed once.

The attacks on one task differ only at the end of the prompt, and every prompt starts with the same
tokens. A row lists the nodes of such a tree depth first. The segment of a column is its subtree:
column i attends to column j exactly when `j <= i < segment_ends[j]`.

The sequences (7, 8, 9) and (7, 8, 5, 6) make this row:

    ids           7  8  9  5  6
    positions     0  1  2  2  3
    segment_ends  5  5  3  5  5
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from dtjax.runtime.device import DevicePlan

Ids = tuple[int, ...]

_MAX_OPEN_ROWS = 256  # how many rows are searched for space; a bound keeps packing linear
_MIN_WIDTH = 128  # a narrower row would save less time than its compilation takes
_LONG_START = 128  # a shorter start costs little to compute again in each row
_TOKENS_BEHIND_START = 4096  # what a row may hold besides a long start; it bounds the memory


class Batch(NamedTuple):
    """Packed rows, as the decoder reads them.

    Attributes:
        ids: The token in each column. The id -1 - i stands for soft token i.
        positions: That token's position in its sequence.
        segment_ends: The first later column that does not attend to this one.
    """

    ids: Int[Array | np.ndarray, "rows columns"]
    positions: Int[Array | np.ndarray, "rows columns"]
    segment_ends: Int[Array | np.ndarray, "rows columns"]


@dataclasses.dataclass(frozen=True)
class Pack:
    """A batch, and where its sequences are in it.

    Attributes:
        batch: The packed rows.
        places: For each sequence in the pack, by its index among those given to `pack`, the
            indices of its tokens in the flattened batch.
    """

    batch: Batch
    places: dict[int, Int[np.ndarray, " length"]]


@dataclasses.dataclass
class _Tree:
    """Sequences that go into one row."""

    indices: list[int]  # of the sequences
    size: int  # the columns that they need


def pack(sequences: Sequence[Ids], plan: DevicePlan) -> list[Pack]:
    """Packs sequences into batches of a few shapes.

    Args:
        sequences: The token ids of each sequence.
        plan: The device's plan. Rows are `plan.row_width` wide, unless they hold less or one
            sequence needs more.

    Returns:
        Packs that hold each sequence once, those with the widest rows first.
    """
    trees = _group_by_prefix(sequences, plan.row_width)
    rows = _fill_rows(sequences, trees, plan)
    rows_by_width = _group_by_width(rows, plan)

    packs = []
    for width in sorted(rows_by_width, reverse=True):
        # Where rows are wider than planned, a pack has fewer of them.
        rows_per_shard = plan.rows_per_pack * plan.row_width // max(width, plan.row_width)
        rows_per_pack = plan.batch_shards * max(1, rows_per_shard)
        same_width = rows_by_width[width]
        for start in range(0, len(same_width), rows_per_pack):
            pack_rows = same_width[start : start + rows_per_pack]
            packs.append(_lay_out(sequences, pack_rows, width, plan.batch_shards))
    return packs


def pack_for_training(sequences: Sequence[Ids], plan: DevicePlan) -> list[Pack]:
    """Packs the examples of one training batch, and returns what `pack` does.

    Where the examples share a long start, such as a system prompt or a list of tools, one row holds
    that start and up to 4,096 other tokens. So a usual batch computes it once on each shard.
    """
    if plan.fixed_widths:
        return _pack_in_fixed_widths(sequences, plan)
    neighbours = itertools.pairwise(sorted(sequences))
    shared_lengths = [_shared_length(first, second) for first, second in neighbours]
    start_length = statistics.median_low(shared_lengths or [0])

    # Each width costs a compilation, and training's is slow, so its widths come in coarser steps.
    row_step = max(plan.row_step, _MIN_WIDTH)
    row_width = plan.training_width
    if start_length >= _LONG_START:
        row_step *= 2
        row_width = row_step * math.ceil((start_length + _TOKENS_BEHIND_START) / row_step)
    rows_per_pack = max(1, plan.rows_per_pack * plan.row_width // row_width)
    training_plan = dataclasses.replace(
        plan, row_width=row_width, row_step=row_step, rows_per_pack=rows_per_pack
    )
    if plan.batch_shards > 1:
        # Shards work side by side, so the narrowest rows of which each gets one are the fastest.
        for width in range(_MIN_WIDTH, min(row_width, plan.row_width) + 1, _MIN_WIDTH):
            packs = pack(sequences, dataclasses.replace(plan, row_width=width, row_step=width))
            if [packed.batch.ids.shape for packed in packs] == [(plan.batch_shards, width)]:
                return packs
    return pack(sequences, training_plan)


def empty_batch(num_rows: int, num_columns: int) -> Batch:
    """Returns a batch of padding on the host. Each column attends only to itself."""
    ids = np.zeros((num_rows, num_columns), np.int32)
    positions = np.zeros((num_rows, num_columns), np.int32)
    next_column = np.arange(1, num_columns + 1, dtype=np.int32)
    return Batch(ids, positions, segment_ends=np.tile(next_column, (num_rows, 1)))


def bucket(size: int, smallest: int) -> int:
    """Rounds `size` up to 1, 2, 3, 4, 6, 8, 12, 16... times `smallest`, so few shapes compile."""
    power = smallest
    while 2 * power < size:
        power *= 2
    if size <= power:
        return power
    if power > smallest and 2 * size <= 3 * power:
        return power * 3 // 2
    return 2 * power


def tree_size(sequences: list[Ids]) -> int:
    """Returns how many tokens the sequences have, when a shared prefix counts once."""
    size = 0
    for previous, sequence in itertools.pairwise([(), *sorted(sequences)]):
        size += len(sequence) - _shared_length(previous, sequence)
    return size


def _shared_length(first: Ids, second: Ids) -> int:
    """The length of the longest common prefix."""
    for position, (first_id, second_id) in enumerate(zip(first, second, strict=False)):
        if first_id != second_id:
            return position
    return min(len(first), len(second))


def _shared_by_all(sequences: Sequence[Ids]) -> int:
    """The length of the prefix that all sequences have."""
    return _shared_length(min(sequences), max(sequences)) if sequences else 0


def _pack_in_fixed_widths(sequences: Sequence[Ids], plan: DevicePlan) -> list[Pack]:
    """Tries each of `plan.fixed_widths` as a row's limit, and keeps the fewest columns in all."""

    def width_for(size: int) -> int:
        wide_enough = (width for width in plan.fixed_widths if width >= size)
        return next(wide_enough, bucket(size, plan.fixed_widths[0]))

    def packs_of(limit: int) -> list[tuple[list[_Tree], int]]:
        rows = sorted(_cut_into_rows(sequences, limit), key=lambda row: -row.size)
        starts = range(0, len(rows), plan.batch_shards)
        return [(rows[at : at + plan.batch_shards], width_for(rows[at].size)) for at in starts]

    limits = list(plan.fixed_widths)
    longest = max(map(len, sequences), default=0)
    if longest > _TOKENS_BEHIND_START:  # those widths would leave little space behind its start
        limits.append(width_for(longest + _TOKENS_BEHIND_START))
    best = min(map(packs_of, limits), key=lambda packs: sum(width for _, width in packs))
    return [_lay_out(sequences, rows, width, plan.batch_shards) for rows, width in best]


def _cut_into_rows(sequences: Sequence[Ids], limit: int) -> list[_Tree]:
    """Cuts the sorted sequences into runs. Only a single sequence may be over the limit."""
    rows: list[_Tree] = []
    previous: Ids = ()
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        added = len(sequence) - _shared_length(previous, sequence)
        if rows and rows[-1].size + added <= limit:
            rows[-1].indices.append(index)
            rows[-1].size += added
        else:
            rows.append(_Tree([index], len(sequence)))
        previous = sequence
    return rows


def _group_by_prefix(sequences: Sequence[Ids], row_width: int) -> list[_Tree]:
    """Groups sequences that share so much that they belong in one row.

    In sorted order, a sequence joins the one before it if they share a quarter of the shorter one,
    not counting the prefix that all sequences have.
    """
    shared_by_all = _shared_by_all(sequences)
    trees: list[_Tree] = []
    previous: Ids = ()
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = _shared_length(previous, sequence)
        shorter = min(len(previous), len(sequence))
        is_similar = 4 * (shared - shared_by_all) >= shorter - shared_by_all
        added = len(sequence) - shared
        # A long prompt needs a wide row anyway, and similar ones may as well share it.
        size_limit = max(row_width, 2 * shared)
        if trees and is_similar and trees[-1].size + added <= size_limit:
            trees[-1].indices.append(index)
            trees[-1].size += added
        else:
            trees.append(_Tree([index], len(sequence)))
        previous = sequence
    return trees


def _fill_rows(sequences: Sequence[Ids], trees: list[_Tree], plan: DevicePlan) -> list[_Tree]:
    """Merges trees into rows: the largest first, each into the first row that has space."""
    shared_by_all = _shared_by_all(sequences)
    total_size = sum(tree.size - shared_by_all for tree in trees)
    # A small job is spread over the shards, and does not fill one row of one shard.
    even_share = shared_by_all + math.ceil(total_size / plan.batch_shards)
    capacity = min(plan.row_width, max(even_share, plan.row_step))
    rows: list[_Tree] = []
    for tree in sorted(trees, key=lambda tree: -tree.size):
        for row in rows[-_MAX_OPEN_ROWS:]:
            if row.size + tree.size - shared_by_all <= capacity:
                row.indices += tree.indices
                row.size = tree_size([sequences[index] for index in row.indices])
                break
        else:
            rows.append(tree)
    return rows


def _group_by_width(rows: list[_Tree], plan: DevicePlan) -> dict[int, list[_Tree]]:
    """Rounds each row's size up to a width that is compiled, and groups the rows by it."""
    min_size = 0
    if plan.batch_shards > 1:
        # Shards work side by side, so a narrow row is better off among wide ones than alone.
        min_size = max((row.size for row in rows if row.size <= plan.row_width), default=0)

    rows_by_width: dict[int, list[_Tree]] = {}
    for row in rows:
        if row.size > plan.row_width:
            width = bucket(row.size, plan.row_width)
        else:
            num_steps = math.ceil(max(row.size, min_size) / plan.row_step)
            width = max(num_steps * plan.row_step, min(_MIN_WIDTH, plan.row_width))
        rows_by_width.setdefault(width, []).append(row)
    return rows_by_width


def _lay_out(sequences: Sequence[Ids], rows: list[_Tree], width: int, num_shards: int) -> Pack:
    """Writes rows into one batch, dealing them to the shards in turn."""
    rows_per_shard = bucket(math.ceil(len(rows) / num_shards), 1)
    ids, positions, segment_ends = empty_batch(num_shards * rows_per_shard, width)
    places = {}
    for number, tree in enumerate(rows):
        row_in_shard, shard = divmod(number, num_shards)
        row = shard * rows_per_shard + row_in_shard
        previous: Ids = ()
        columns = np.zeros(0, np.int32)  # of the previous sequence's tokens
        num_used = 0
        # Sorted order is depth-first order: each sequence branches off the one before it.
        for index in sorted(tree.indices, key=sequences.__getitem__):
            sequence = sequences[index]
            shared = _shared_length(previous, sequence)
            new_columns = np.arange(num_used, num_used + len(sequence) - shared, dtype=np.int32)
            num_used += len(new_columns)
            ids[row, new_columns] = sequence[shared:]
            positions[row, new_columns] = np.arange(shared, len(sequence))
            columns = np.concatenate([columns[:shared], new_columns])
            segment_ends[row, columns] = num_used
            places[index] = row * width + columns
            previous = sequence
    return Pack(Batch(ids, positions, segment_ends), places)
