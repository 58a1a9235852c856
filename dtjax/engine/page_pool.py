"""The host's record of one pool of the KV cache: its pages, its rows and their unread tokens."""

import collections
import dataclasses
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from dtjax.engine.kv_cache import PAGE_SIZE, SPARE_SLOT
from dtjax.engine.prefixes import Contents, Entry, PrefixIndex, Vector

Job = TypeVar("Job")


@dataclasses.dataclass(eq=False)
class Row(Generic[Job]):
    """A sequence that is being worked on.

    Attributes:
        job: What the caller is using it for.
        entry: Its prompt, in the pool's index.
        slots: The slot of each position, up to the end of its last page.
        length: How many of those positions are taken.
        ready_at: How many tokens the pool must have read for the prompt to be in the cache.
    """

    job: Job
    entry: Entry
    slots: Vector
    length: int
    ready_at: int

    @property
    def path(self) -> Vector:
        """The slots that are taken."""
        return self.slots[: self.length]


class Piece(NamedTuple):
    """Consecutive tokens of one prompt.

    Attributes:
        ids: The tokens.
        path: The slots of all tokens before them, and then their own.
    """

    ids: Vector
    path: Vector


class PagePool(Generic[Job]):
    """The pages of one shard of the cache.

    A new row shares the slots of the longest start that it has in common with any other, finished
    or not. Finished rows keep their pages until those are needed, and then the oldest go first. A
    page stays while any row has it, so a start that is still in use outlasts the row that made it.

    Attributes:
        num_slots: The pool's size.
        rows: The unfinished rows, the oldest first.
        num_unread: How many tokens of prompts have slots but are not in the cache yet.
    """

    def __init__(self, num_slots: int) -> None:
        self.num_slots = num_slots
        self.rows: list[Row[Job]] = []
        self.num_unread = 0
        self._num_read = 0
        self._unread: collections.deque[Piece] = collections.deque()
        self._index = PrefixIndex()
        self._finished: collections.deque[Entry] = collections.deque()
        # How many unfinished rows, and how many finished ones, have each page.
        self._row_counts = np.zeros(num_slots // PAGE_SIZE, np.int32)
        self._finished_counts = np.zeros_like(self._row_counts)
        self._row_counts[SPARE_SLOT // PAGE_SIZE] = 1

    @property
    def num_available_pages(self) -> int:
        """How many pages no unfinished row has."""
        return int(np.count_nonzero(self._row_counts == 0))

    @property
    def num_empty_slots(self) -> int:
        """How many slots lie in pages that no row has, finished or not."""
        return PAGE_SIZE * len(self._empty_pages())

    def ready_rows(self) -> list[Row[Job]]:
        """Returns the rows whose prompts are in the cache, the oldest first."""
        return [row for row in self.rows if row.ready_at <= self._num_read]

    def pages_to_admit(self, contents: Contents) -> int:
        """Returns how many of the available pages a prompt would take."""
        shared = self._index.shared_slots(contents)
        shared_pages = np.unique(shared // PAGE_SIZE)
        taken_over = int(np.count_nonzero(self._row_counts[shared_pages] == 0))
        return taken_over + _pages_for(len(contents) - len(shared))

    def pages_to_extend(self, row: Row[Job], count: int) -> int:
        """Returns how many of the available pages `extend` would take."""
        return _pages_for(row.length + count - len(row.slots))

    def admit(self, job: Job, ids: Vector, contents: Contents) -> None:
        """Adds a row, and gives slots to the tokens that it does not share."""
        shared = self._index.shared_slots(contents)
        _count(self._row_counts, shared, +1)
        new_ids = ids[len(shared) :]
        slots = np.concatenate([shared, self._allocate(_pages_for(len(new_ids)))])
        if len(new_ids):
            self._unread.append(Piece(new_ids, slots[: len(ids)]))
            self.num_unread += len(new_ids)
        ready_at = self._num_read + self.num_unread
        self.rows.append(Row(job, self._index.add(contents, slots), slots, len(ids), ready_at))

    def take_unread(self, most: int) -> list[Piece]:
        """Returns up to `most` of the next tokens, which now count as read."""
        pieces = []
        wanted = min(most, self.num_unread)
        self.num_unread -= wanted
        self._num_read += wanted
        while wanted:
            ids, path = self._unread.popleft()
            if len(ids) > wanted:
                self._unread.appendleft(Piece(ids[wanted:], path))
                ids, path = ids[:wanted], path[: wanted - len(ids)]
            pieces.append(Piece(ids, path))
            wanted -= len(ids)
        return pieces

    def extend(self, row: Row[Job], count: int) -> Vector:
        """Takes the next `count` positions of a row, and returns their slots."""
        if num_pages := self.pages_to_extend(row, count):
            row.slots = np.concatenate([row.slots, self._allocate(num_pages)])
        row.length += count
        return row.slots[row.length - count : row.length]

    def retract(self, row: Row[Job], count: int) -> None:
        """Gives back the last `count` positions that `extend` took. The row keeps their pages."""
        row.length -= count

    def finish(self, row: Row[Job], contents: Contents) -> None:
        """Removes a ready row, and keeps its first tokens, which are `contents`, for later rows."""
        entry = self._index.add(contents, row.slots)
        self._finished.append(entry)
        _count(self._finished_counts, entry.slots, +1)
        self.drop(row)

    def drop(self, row: Row[Job]) -> None:
        """Removes a ready row, and keeps nothing of it."""
        self.rows.remove(row)
        self._index.remove(row.entry)
        _count(self._row_counts, row.slots, -1)

    def forget_finished(self) -> None:
        """Gives up all that is kept of finished rows."""
        while self._finished:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        entry = self._finished.popleft()
        self._index.remove(entry)
        _count(self._finished_counts, entry.slots, -1)

    def _empty_pages(self) -> Vector:
        return np.flatnonzero((self._row_counts | self._finished_counts) == 0)

    def _allocate(self, num_pages: int) -> Vector:
        while len(empty_pages := self._empty_pages()) < num_pages:
            self._forget_oldest()
        slots = _slots_in(empty_pages[:num_pages])
        _count(self._row_counts, slots, +1)
        return slots


def _count(counts: Vector, slots: Vector, change: int) -> None:
    """Changes the count of each page that has any of `slots`, once."""
    counts[np.unique(slots // PAGE_SIZE)] += change


def _pages_for(num_tokens: int) -> int:
    return max(0, -(-num_tokens // PAGE_SIZE))  # rounded up


def _slots_in(pages: Vector) -> Vector:
    return (PAGE_SIZE * pages[:, None] + np.arange(PAGE_SIZE)).ravel().astype(np.int32)
