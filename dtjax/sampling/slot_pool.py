"""The host's record of which slots of the KV cache are in use."""

from collections.abc import Hashable
from typing import Generic, TypeVar

import numpy as np
from jaxtyping import Int

from dtjax.sampling.kv_cache import SPARE_SLOT

Row = TypeVar("Row", bound=Hashable)


class SlotPool(Generic[Row]):
    """The slots of one shard of the cache, and the rows that are being decoded there.

    Prompts that start alike share slots, so a slot is free only when no row refers to it.
    """

    def __init__(self, num_slots: int) -> None:
        self._reference_counts = np.zeros(num_slots, np.int32)
        self._reference_counts[SPARE_SLOT] = 1  # so that it is never handed out
        self._slots: dict[Row, Int[np.ndarray, " length"]] = {}

    @property
    def rows(self) -> list[Row]:
        """The rows that hold slots, the oldest first."""
        return list(self._slots)

    @property
    def num_rows(self) -> int:
        """How many rows hold slots."""
        return len(self._slots)

    def slots_of(self, row: Row) -> Int[np.ndarray, " length"]:
        """Returns the slot of each of a row's positions."""
        return self._slots[row]

    def free_slots(self) -> Int[np.ndarray, " free"]:
        """Returns the slots that no row refers to."""
        return np.flatnonzero(self._reference_counts == 0)

    def extend(self, row: Row, slots: Int[np.ndarray, " n"]) -> None:
        """Appends `slots` to those of `row`, which joins the pool if it is new."""
        held = self._slots.get(row, slots[:0])
        self._slots[row] = np.concatenate([held, slots])
        self._reference_counts[slots] += 1

    def release(self, row: Row) -> None:
        """Removes `row`, and frees the slots that it shares with no other."""
        slots = self._slots.pop(row)
        self._reference_counts[slots] -= 1
