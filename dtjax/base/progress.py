"""Notes and progress bars, on standard error."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from dtjax.base.text import printable


class _ProgressConsole(Console):
    def on_broken_pipe(self) -> None:
        """Falls silent. Rich would end the process, but the work matters more than its notes."""
        self.quiet = True


_console = _ProgressConsole(stderr=True, markup=False, highlight=False, emoji=False)
_LOG_INTERVAL_SECONDS = 30


def note(message: str) -> None:
    """Prints `message` as plain text."""
    _console.print(printable(message), soft_wrap=True)


def warn(message: str) -> None:
    """Prints `message` as a warning."""
    note(f"warning: {message}")


@contextlib.contextmanager
def bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar on a terminal, and a line now and then in a log file.

    Args:
        description: The name of the work.
        total: How many units of work there are.

    Yields:
        A function to call with the number of units just finished.
    """
    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=_console,
        transient=True,
        speed_estimate_period=120,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not _console.is_terminal,
    )
    task = display.add_task(description, total=total)
    last_logged = time.monotonic()

    def advance(count: int) -> None:
        nonlocal last_logged
        display.advance(task, count)
        state = display.tasks[0]
        # The first few units also pay for loading and compiling, so they predict little.
        can_predict = state.completed > total / 10
        is_due = time.monotonic() - last_logged > _LOG_INTERVAL_SECONDS
        if display.disable and is_due and can_predict and state.time_remaining:
            last_logged = time.monotonic()
            note(f"{description}: {state.completed:.0f}/{total}, {state.time_remaining:.0f} s left")

    with contextlib.nullcontext() if display.disable else display:
        yield advance
