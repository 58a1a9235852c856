"""Tells a reply that has fallen into a loop, which more tokens would not finish."""

from collections.abc import Hashable, Sequence

_WINDOW = 160
_MOST_TRIPLES = 40


def is_loop(pieces: Sequence[Hashable]) -> bool:
    """Returns whether a reply's last `pieces`, its ids or its words, have few different triples."""
    if len(pieces) < _WINDOW:
        return False
    end = pieces[-_WINDOW:]
    triples = set(zip(end, end[1:], end[2:], strict=False))
    return len(triples) <= _MOST_TRIPLES
