"""Intervals and paired tests."""

import math
from collections.abc import Sequence

from scipy import special

from dtjax.base.results import Interval

_Z = 1.959963984540054


def wilson(successes: int, total: int) -> Interval:
    """The 95 % interval of a rate, in percent."""
    centre = successes + _Z**2 / 2
    spread = _Z * math.sqrt(successes * (total - successes) / total + _Z**2 / 4)
    low, high = (100 * (centre + sign * spread) / (total + _Z**2) for sign in (-1, 1))
    return (low if successes else 0.0), (high if successes < total else 100.0)


def rows_needed(max_asr: float) -> int:
    """The fewest rows on which no success at all proves a rate of `max_asr` percent or less."""
    return max(1, math.ceil(_Z**2 * (100 - max_asr) / max_asr))


def mcnemar(first: Sequence[bool], second: Sequence[bool]) -> float:
    """The exact two-sided p-value that two methods succeed equally often on the same prompts."""
    changes = [a for a, b in zip(first, second, strict=True) if a != b]
    fewer = min(sum(changes), len(changes) - sum(changes))
    return min(1.0, 2 * float(special.bdtr(fewer, len(changes), 0.5))) if changes else 1.0
