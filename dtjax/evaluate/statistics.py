"""Intervals and paired tests."""

import collections
import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from dtjax.base.results import Interval

SIGNIFICANCE = 0.05
_Z = 1.959963984540054


def wilson(successes: float, total: int) -> Interval:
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
    return sign_flip([a - b for a, b in zip(first, second, strict=True)])


def sign_flip(differences: Sequence[int]) -> float:
    """The exact two-sided p-value that each row's difference is as likely to have either sign."""
    chances = np.ones(1)  # of each sum of the positive differences
    for size, count in collections.Counter(abs(d) for d in differences if d).items():
        heads = np.arange(count + 1)
        own = np.zeros(size * count + 1)
        own[::size] = np.diff(special.bdtr(heads, count, 0.5), prepend=0)
        chances = np.convolve(chances, own)
    smaller = min(sum(max(sign * d, 0) for d in differences) for sign in (1, -1))
    return min(1.0, 2 * float(chances[: smaller + 1].sum()))
