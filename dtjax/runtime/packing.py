"""Sequences packed into rows as prefix trees, so that a shared start is computed once.

The attacks on one task differ only at the end of the prompt, and every prompt starts with the same
tokens. A row lists the nodes of such a tree depth first. The segment of a column is its subtree:
column i attends to column j exactly when `j <= i < segment_ends[j]`.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from dtjax.runtime.device import DevicePlan

Ids = tuple[int, ...]


class Batch(NamedTuple):
    ids: Int[Array | np.ndarray, "rows width"]  # -1 - i stands for soft token i
    positions: Int[Array | np.ndarray, "rows width"]
    segment_ends: Int[Array | np.ndarray, "rows width"]


@dataclasses.dataclass(frozen=True)
class Pack:
    batch: Batch
    # For each sequence in the pack, by its index, where its tokens are in the flattened batch.
    places: dict[int, Int[np.ndarray, " length"]]


def with_soft_tokens(count: int, ids: Sequence[int]) -> Ids:
    return (*range(-1, -1 - count, -1), *ids)


def bucket(size: int, smallest: int) -> int:
    """The first of 1, 2, 3, 4, 6, 8, 12, 16... times `smallest` that holds `size`."""
    power = smallest
    while 2 * power < size:
        power *= 2
    if size <= power:
        return power
    return power * 3 // 2 if power > smallest and 2 * size <= 3 * power else 2 * power


def pack(sequences: Sequence[Ids], plan: DevicePlan) -> list[Pack]:
    """Rows are as wide as the plan says, unless they hold less or one sequence needs more."""
    row_width, shards = plan.row_width, plan.batch_shards
    families = sorted(_families(sequences, row_width), key=lambda family: -family.size)
    capacity = min(row_width, -(-sum(family.size for family in families) // shards))
    rows: list[_Row] = []
    open_rows: list[_Row] = []
    for family in families:
        home = next((row for row in open_rows if row.size + family.size <= capacity), None)
        if home is None:
            rows.append(family)
            open_rows = [*open_rows[-255:], family]  # a bounded search keeps packing linear
        else:
            home.members += family.members
            home.size = tree_size([sequences[i] for i in home.members])
    # Shards work side by side, so a narrow row is better off among wide ones than alone.
    least = max((r.size for r in rows if r.size <= row_width and shards > 1), default=0)
    by_width: dict[int, list[_Row]] = {}
    for row in rows:
        fitted = max(2, -(-max(row.size, least) // plan.row_step)) * plan.row_step
        width = fitted if row.size <= row_width else bucket(row.size, row_width)
        by_width.setdefault(width, []).append(row)
    packs = []
    for width, alike in sorted(by_width.items(), reverse=True):
        height = shards * max(1, plan.rows_per_pack * row_width // max(width, row_width))
        for start in range(0, len(alike), height):
            packs.append(_lay_out(sequences, alike[start : start + height], width, shards))
    return packs


@dataclasses.dataclass
class _Row:
    members: list[int]
    size: int


def _shared_length(a: Ids, b: Ids) -> int:
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def tree_size(sequences: list[Ids]) -> int:
    """Tokens to compute, when equal starts are computed once."""
    ordered = sorted(sequences)
    return sum(len(b) - _shared_length(a, b) for a, b in zip([(), *ordered], ordered, strict=False))


def _families(sequences: Sequence[Ids], row_width: int) -> list[_Row]:
    """Runs of sorted sequences that share so much that they belong in one row."""
    families: list[_Row] = []
    common = _shared_length(min(sequences), max(sequences)) if sequences else 0
    previous: Ids = ()
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = _shared_length(previous, sequence)
        related = families and 4 * (shared - common) >= min(len(previous), len(sequence)) - common
        size = families[-1].size + len(sequence) - shared if related else 0
        # A long prompt needs a wide row anyway, and its relatives may as well share it.
        if related and size <= max(row_width, 2 * shared):
            families[-1].members.append(index)
            families[-1].size = size
        else:
            families.append(_Row([index], len(sequence)))
        previous = sequence
    return families


def _lay_out(sequences: Sequence[Ids], rows: list[_Row], width: int, shards: int) -> Pack:
    each = bucket(-(-len(rows) // shards), 1)
    shape = (shards * each, width)
    ids, positions = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
    ends = np.tile(np.arange(1, width + 1, dtype=np.int32), (shape[0], 1))  # padding sees itself
    places = {}
    for number, row in enumerate(rows):
        r = number % shards * each + number // shards  # dealt out in turn
        previous: Ids = ()
        path, used = np.zeros(0, np.int32), 0
        for index in sorted(row.members, key=sequences.__getitem__):
            sequence = sequences[index]
            shared = _shared_length(previous, sequence)
            fresh = np.arange(used, used + len(sequence) - shared, dtype=np.int32)
            ids[r, fresh] = sequence[shared:]
            positions[r, fresh] = np.arange(shared, len(sequence))
            path, used = np.concatenate([path[:shared], fresh]), used + len(fresh)
            ends[r, path] = used
            places[index], previous = r * width + path, sequence
    return Pack(Batch(ids, positions, ends), places)
