"""Finds the longest start that a prompt shares with the sequences in the cache.

The sequences are kept in sorted order, which lists their prefix tree depth first. So the best match
of a prompt is one of the two between which it would stand.
"""

import bisect
import dataclasses
import hashlib
import operator

import numpy as np
from jaxtyping import Float, Int, Int64

Vector = Int[np.ndarray, " n"]
# What each token is, to the cache: its id, or for a soft token a digest of its values.
Contents = Int64[np.ndarray, " n"]

_IN_ORDER = operator.attrgetter("contents")


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """A sequence in the cache: the bytes of its `Contents`, and the slot of each token."""

    contents: bytes
    slots: Vector


class PrefixIndex:
    """The sequences whose starts a new prompt may share."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []

    def add(self, contents: Contents, slots: Vector) -> Entry:
        """Lists a sequence, and returns what `remove` takes."""
        entry = Entry(contents.tobytes(), slots[: len(contents)])
        bisect.insort(self._entries, entry, key=_IN_ORDER)
        return entry

    def remove(self, entry: Entry) -> None:
        """Takes a sequence off the list."""
        first_equal = bisect.bisect_left(self._entries, entry.contents, key=_IN_ORDER)
        del self._entries[self._entries.index(entry, first_equal)]

    def shared_slots(self, contents: Contents) -> Vector:
        """Returns the slots of the longest start of `contents` that a listed sequence has."""
        place = bisect.bisect(self._entries, contents.tobytes(), key=_IN_ORDER)
        longest = np.zeros(0, np.int32)
        for entry in self._entries[max(0, place - 1) : place + 1]:
            length = common_length(contents, np.frombuffer(entry.contents, np.int64))
            if length > len(longest):
                longest = entry.slots[:length]
        return longest


class PrefixTree:
    """Counts the distinct tokens of sequences, of which `size` is the total so far."""

    def __init__(self) -> None:
        self.size = 0
        # The tokens that a sequence was the first to have, by where they leave an earlier branch:
        # that branch's number, the place in it, and their first token.
        self._branches: dict[tuple[int, int, int], tuple[int, Contents]] = {}

    def add(self, contents: Contents) -> int:
        """Returns how many tokens of a sequence follow the longest start that it shares."""
        number, shared = -1, 0
        while len(contents):
            fork = (number, shared, int(contents[0]))
            if fork not in self._branches:
                self._branches[fork] = (len(self._branches), contents.copy())
                break
            number, branch = self._branches[fork]
            shared = common_length(branch, contents)
            contents = contents[shared:]
        self.size += len(contents)
        return len(contents)


def soft_contents(tokens: Float[np.ndarray, "k d"]) -> Contents:
    """Returns a digest of each soft token's values. It is negative, so that it equals no id."""
    digests = b"".join(hashlib.sha256(token.tobytes()).digest()[:8] for token in tokens)
    return np.frombuffer(digests, np.int64) | np.iinfo(np.int64).min


def contents_of(ids: Vector, soft: Contents) -> Contents:
    """Returns `ids`, with `soft[i]` in place of the id -1 - i."""
    contents = ids.astype(np.int64)
    is_soft = ids < 0
    contents[is_soft] = soft[-1 - ids[is_soft]]
    return contents


def common_length(first: Vector, second: Vector) -> int:
    """Returns the length of the longest start that two arrays share."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
