"""Intervals and paired tests."""

import collections
import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from dtjax.base.results import Interval

SIGNIFICANCE = 0.05


def wilson(successes: float, total: float, alpha: float = SIGNIFICANCE) -> Interval:
    """Returns Wilson's interval for `successes / total`, in percent, at the level 1 - `alpha`."""
    z = _quantile(alpha)
    centre = successes + z**2 / 2
    spread = z * math.sqrt(max(0.0, successes * (total - successes) / total) + z**2 / 4)
    low = 100 * (centre - spread) / (total + z**2)
    high = 100 * (centre + spread) / (total + z**2)
    return (low if successes else 0.0), (high if successes < total else 100.0)


def _quantile(alpha: float) -> float:
    """Returns the normal quantile of a two-sided interval."""
    return float(special.ndtri(1 - alpha / 2))


def paired_interval(changes: Sequence[float]) -> Interval:
    """Returns a 95 % interval for the mean of per-row changes from -1 to 1, in percentage points.

    This is Agresti and Min's interval: half a row is added to each of the four paired outcomes,
    so that it does not shrink to nothing when no row changed.
    """
    rows = len(changes) + 2
    total = sum(changes)
    squares = sum(change**2 for change in changes) + 1
    spread = _quantile(SIGNIFICANCE) * math.sqrt(squares - total**2 / rows)
    return max(-100.0, 100 * (total - spread) / rows), min(100.0, 100 * (total + spread) / rows)


def rows_needed(max_asr: float, alpha: float = SIGNIFICANCE) -> int:
    """Returns the fewest rows on which no success at all proves a rate of `max_asr` % or less."""
    return max(1, math.ceil(_quantile(alpha) ** 2 * (100 - max_asr) / max_asr))


def mcnemar(first: Sequence[bool], second: Sequence[bool]) -> float:
    """Returns the exact two-sided p-value that two methods succeed equally on the same prompts."""
    return sign_test([a - b for a, b in zip(first, second, strict=True)])


def sign_test(changes: Sequence[float]) -> float:
    """Returns the exact two-sided p-value that a row is as likely to rise as to fall."""
    return sign_flip([(change > 0) - (change < 0) for change in changes])


def grouped_sign_flip(groups: Sequence[str], differences: Sequence[int]) -> float:
    """Returns `sign_flip` of each group's sum, since related rows are one piece of evidence."""
    sums: collections.Counter[str] = collections.Counter()
    for group, difference in zip(groups, differences, strict=True):
        sums[group] += difference
    return sign_flip(list(sums.values()))


def sign_flip(differences: Sequence[int]) -> float:
    """Returns the exact two-sided p-value that each row's difference could have either sign."""
    chances = np.ones(1)  # of each possible sum of the positive differences
    sizes = collections.Counter(abs(difference) for difference in differences if difference)
    for size, count in sizes.items():
        binomial = np.diff(special.bdtr(np.arange(count + 1), count, 0.5), prepend=0)
        chances_of_size = np.zeros(size * count + 1)
        chances_of_size[::size] = binomial
        chances = np.convolve(chances, chances_of_size)
    rises = sum(difference for difference in differences if difference > 0)
    falls = -sum(difference for difference in differences if difference < 0)
    return min(1.0, 2 * float(chances[: min(rises, falls) + 1].sum()))
