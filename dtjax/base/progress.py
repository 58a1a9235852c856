"""Notes and progress bars, on standard error."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

_console = Console(stderr=True, markup=False, highlight=False, emoji=False)
_LOG_INTERVAL_SECONDS = 30


def note(message: str) -> None:
    _console.print(message, soft_wrap=True)


def warn(message: str) -> None:
    note(f"warning: {message}")


@contextlib.contextmanager
def bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. A log file gets a line now and then instead."""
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
    logged = time.monotonic()

    def advance(count: int) -> None:
        nonlocal logged
        display.advance(task, count)
        state = display.tasks[0]
        # The first few units also pay for loading and compiling, so they predict little.
        due = time.monotonic() - logged > _LOG_INTERVAL_SECONDS and state.completed > total / 10
        if display.disable and due and state.time_remaining:
            logged = time.monotonic()
            note(f"{description}: {state.completed:.0f}/{total}, {state.time_remaining:.0f} s left")

    with contextlib.nullcontext() if display.disable else display:
        yield advance
