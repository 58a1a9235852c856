"""Pairs the items of two lists whose order is free."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def unpaired(
    given: Sequence[Item], wanted: Sequence[Item], matches: Callable[[Item, Item], bool]
) -> tuple[list[Item], list[Item]]:
    """Returns what is left of `given` and of `wanted` when as many as possible are paired.

    >>> unpaired(["b", "c"], ["a", "b"], str.__eq__)
    (['c'], ['a'])
    """
    partners: dict[int, int] = {}  # from a place in `given` to one in `wanted`

    def pair(want: int, tried: set[int]) -> bool:
        # An item that is taken is freed if its partner can do with another.
        for give in sorted(range(len(given)), key=partners.__contains__):
            if give not in tried and matches(given[give], wanted[want]):
                tried.add(give)
                if give not in partners or pair(partners[give], tried):
                    partners[give] = want
                    return True
        return False

    missing = [item for want, item in enumerate(wanted) if not pair(want, set())]
    return [item for give, item in enumerate(given) if give not in partners], missing
