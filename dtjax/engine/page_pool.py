"""The host's record of one pool of the KV cache: its pages, its rows and their unread tokens."""

import dataclasses
from typing import Generic, TypeVar

import numpy as np
from jaxtyping import Int

from dtjax.engine.kv_cache import PAGE_SIZE, SPARE_SLOT
from dtjax.engine.paged_attention import NOWHERE, blank_labels

Job = TypeVar("Job")
Vector = Int[np.ndarray, " n"]

_NOTHING = np.zeros(0, np.int32)


@dataclasses.dataclass(eq=False)
class Row(Generic[Job]):
    """A sequence in a pool.

    Attributes:
        job: What the caller is using it for.
        number: Its place in the order in which the pool admitted its rows.
        prompt: The ids that it was admitted with.
        slots: The slot of each position, up to the end of its last page.
        length: How many of those positions are taken.
        ready_at: How many tokens the pool must have read for the prompt to be in the cache.
    """

    job: Job
    number: int
    prompt: Vector
    slots: Vector
    length: int
    ready_at: int


class PagePool(Generic[Job]):
    """The pages of one shard of the cache.

    A new row shares the slots of whatever start it has in common with the row before it. So if
    prompts are admitted in sorted order, each start is computed and stored once.

    Attributes:
        labels: Which rows may see each slot. An unread token has no position yet.
        rows: The rows that hold pages, the oldest first.
    """

    def __init__(self, num_slots: int) -> None:
        self.labels = blank_labels(num_slots)
        self.rows: list[Row[Job]] = []
        self._reference_counts = np.zeros(num_slots // PAGE_SIZE, np.int32)
        self._reference_counts[SPARE_SLOT // PAGE_SIZE] = 1
        self._num_admitted = 0
        self._num_read = 0
        self._unread = np.zeros((3, 0), np.int32)  # the ids, positions and slots
        # The newest prompt stays after its row has gone, for the next one to share.
        self._kept_ids = _NOTHING
        self._kept_slots = _NOTHING

    @property
    def num_free_pages(self) -> int:
        """How many pages nothing refers to."""
        return len(self._reference_counts) - int(np.count_nonzero(self._reference_counts))

    @property
    def num_unread(self) -> int:
        """How many tokens of prompts have slots but are not in the cache yet."""
        return int(self._unread.shape[1])

    def ready_rows(self) -> list[Row[Job]]:
        """Returns the rows whose prompts are in the cache, the oldest first."""
        return [row for row in self.rows if row.ready_at <= self._num_read]

    def pages_to_admit(self, prompt: Vector, new_tokens: int) -> int:
        """Returns how many free pages a prompt would take, with `new_tokens` after it."""
        return _pages_for(len(prompt) - self._shared_length(prompt) + new_tokens)

    def pages_to_extend(self, row: Row[Job], count: int) -> int:
        """Returns how many free pages `extend` would take."""
        return _pages_for(row.length + count - len(row.slots))

    def admit(self, job: Job, prompt: Vector) -> None:
        """Adds a row, and gives slots to the tokens that it does not share."""
        shared = self._shared_length(prompt)
        shared_slots = self._kept_slots[:shared]
        self._hold(shared_slots)
        self.labels.end_row[shared_slots] = self._num_admitted + 1
        new_slots = self._allocate(_pages_for(len(prompt) - shared), self._num_admitted)
        slots = np.concatenate([shared_slots, new_slots])

        positions = np.arange(shared, len(prompt), dtype=np.int32)
        unread = np.stack([prompt[positions], positions, slots[positions]])
        self._unread = np.concatenate([self._unread, unread], 1)
        ready_at = self._num_read + self.num_unread
        self.rows.append(Row(job, self._num_admitted, prompt, slots, len(prompt), ready_at))
        self._num_admitted += 1
        self._keep(prompt, slots)

    def take_unread(self, most: int) -> tuple[Vector, Vector, Vector]:
        """Returns the ids, positions and slots of the next tokens, which now count as read."""
        ids, positions, slots = self._unread[:, :most]
        self._unread = self._unread[:, most:]
        self._num_read += len(ids)
        self.labels.position[slots] = positions
        return ids, positions, slots

    def extend(self, row: Row[Job], count: int) -> Vector:
        """Takes the next `count` positions of a row, and returns their slots."""
        if num_pages := self.pages_to_extend(row, count):
            row.slots = np.concatenate([row.slots, self._allocate(num_pages, row.number)])
        positions = np.arange(row.length, row.length + count)
        slots = row.slots[positions]
        self.labels.position[slots] = positions
        row.length += count
        return slots

    def release(self, row: Row[Job]) -> None:
        """Removes a ready row, and frees the pages that it shares with no other."""
        self.rows.remove(row)
        self._let_go(row.slots)

    def drop_kept_prompt(self) -> None:
        """Frees what is kept of rows that have gone. The next row shares with the newest here."""
        if self.rows:
            self._keep(self.rows[-1].prompt, self.rows[-1].slots)
        else:
            self._keep(_NOTHING, _NOTHING)

    def _shared_length(self, prompt: Vector) -> int:
        length = min(len(prompt), len(self._kept_ids))
        differences = np.flatnonzero(prompt[:length] != self._kept_ids[:length])
        return int(differences[0]) if len(differences) else length

    def _keep(self, prompt: Vector, slots: Vector) -> None:
        self._hold(slots[: len(prompt)])
        self._let_go(self._kept_slots)
        self._kept_ids = prompt
        self._kept_slots = slots[: len(prompt)]

    def _allocate(self, num_pages: int, row_number: int) -> Vector:
        slots = _slots_in(np.flatnonzero(self._reference_counts == 0)[:num_pages])
        self._hold(slots)
        self.labels.first_row[slots] = row_number
        self.labels.end_row[slots] = row_number + 1
        return slots

    def _hold(self, slots: Vector) -> None:
        self._reference_counts[np.unique(slots // PAGE_SIZE)] += 1

    def _let_go(self, slots: Vector) -> None:
        pages = np.unique(slots // PAGE_SIZE)
        self._reference_counts[pages] -= 1
        freed = pages[self._reference_counts[pages] == 0]
        self.labels.position[_slots_in(freed)] = NOWHERE


def _pages_for(num_tokens: int) -> int:
    return max(0, -(-num_tokens // PAGE_SIZE))  # rounded up


def _slots_in(pages: Vector) -> Vector:
    return (PAGE_SIZE * pages[:, None] + np.arange(PAGE_SIZE)).ravel().astype(np.int32)
