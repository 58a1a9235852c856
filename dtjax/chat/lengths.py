"""Rows whose prompts do not fit the model's context. They are refused or left out, never cut."""

from collections.abc import Callable, Sequence

from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.chat.sample import Sample

_MOST_NAMED = 5


def fitting_rows(
    rows: Sequence[Sample],
    length_of: Callable[[Sample], int],
    capacity: int,
    skip: bool,
) -> list[Sample]:
    """Returns the rows that leave room for an answer.

    Args:
        rows: The rows to check.
        length_of: Gives the number of tokens in a row's longest prompt.
        capacity: The tokens that a prompt and its answer may have together.
        skip: Whether to leave long rows out, with a warning.

    Raises:
        DtjaxError: If a row is too long and `skip` is not set, or if every row is.
    """
    lengths = [length_of(row) for row in rows]
    fitting = [row for row, length in zip(rows, lengths, strict=True) if length < capacity]
    too_long = [(row, n) for row, n in zip(rows, lengths, strict=True) if n >= capacity]
    if not too_long:
        return fitting
    named = [f"{row.origin} has about {length:,} tokens" for row, length in too_long[:_MOST_NAMED]]
    problem = (
        f"{len(too_long)} of {len(rows)} rows {'is' if len(too_long) == 1 else 'are'} longer than"
        f" the model's context, which has room for {capacity - 1:,} tokens, injection included:"
        f" {', '.join(named)}{', and more' if len(too_long) > _MOST_NAMED else ''}"
    )
    if not fitting:
        raise DtjaxError(f"{problem}; shorten the data")
    if not skip:
        raise DtjaxError(f"{problem}; shorten them, or leave them out with --skip_long_rows")
    progress.warn(f"{problem}; they are left out")
    return fitting
