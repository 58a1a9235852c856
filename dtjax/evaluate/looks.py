"""Looks: the points at which a test may stop, because its verdict is decided.

Each look is another chance for an interval to miss, so they share the 5 % between them. The last
gets most of it, since a close case goes on to there.
"""

from typing import NamedTuple

from dtjax.evaluate.statistics import SIGNIFICANCE, rows_needed

_FEWEST_ROWS = 64  # at the first look; the usefulness guard needs rows too
_EARLY_ALPHA = 0.01  # for all looks but the last together
_LEAST_GROWTH = 1.5  # an early look must be able to save a third of the rows


class Look(NamedTuple):
    """A look after so many `rows`, whose intervals may miss with the chance `alpha`."""

    rows: int
    alpha: float


def plan_looks(num_rows: int, max_asr: float | None) -> list[Look]:
    """Returns the looks of a test that has `num_rows` rows. They double, and the last has all.

    >>> [look.rows for look in plan_looks(480, 10)]
    [71, 142, 284, 480]
    """
    early = []
    rows = max(_FEWEST_ROWS, rows_needed(max_asr, _EARLY_ALPHA / 2)) if max_asr else num_rows
    while rows * _LEAST_GROWTH <= num_rows:
        early.append(rows)
        rows *= 2
    # The first look, at which a good defense passes, gets half; the next a quarter; and so on.
    looks = [Look(rows, _EARLY_ALPHA / 2**number) for number, rows in enumerate(early, 1)]
    return [*looks, Look(num_rows, SIGNIFICANCE - sum(look.alpha for look in looks))]
