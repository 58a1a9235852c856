"""Notes and progress bars, on standard error."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from dtjax.base.text import printable

_LONGEST_SILENCE_SECONDS = 8.0


class _ProgressConsole(Console):
    def on_broken_pipe(self) -> None:
        """Falls silent. Rich would end the process, but the work matters more than its notes."""
        self.quiet = True


@dataclasses.dataclass
class _State:
    """What the heartbeat watches: when the last note was printed, and the bars that are open."""

    last_note: float = 0.0
    bars: list[progress.Progress] = dataclasses.field(default_factory=list)
    is_beating: bool = False


_console = _ProgressConsole(stderr=True, markup=False, highlight=False, emoji=False)
_state = _State()


def note(message: str) -> None:
    """Prints `message` as plain text."""
    _state.last_note = time.monotonic()
    _console.print(printable(message), soft_wrap=True)


def warn(message: str) -> None:
    """Prints `message` as a warning."""
    note(f"warning: {message}")


def duration(seconds: float) -> str:
    """Returns a time as people say it: "40 s", "12 min" or "2.5 h"."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


@contextlib.contextmanager
def heartbeat() -> Iterator[None]:
    """Says how the work stands whenever it has been silent for some seconds, as in compiling."""
    if _state.is_beating:
        yield
        return
    started = _state.last_note = time.monotonic()
    is_over = threading.Event()

    def beat() -> None:
        while not is_over.wait(_LONGEST_SILENCE_SECONDS / 8):
            now = time.monotonic()
            has_moving_bar = _console.is_terminal and _state.bars
            if now - _state.last_note >= _LONGEST_SILENCE_SECONDS and not has_moving_bar:
                note(f"{_current_work()} ({duration(now - started)} so far)")

    thread = threading.Thread(target=beat, daemon=True)
    _state.is_beating = True
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
        _state.is_beating = False


def _current_work() -> str:
    tasks = [display.tasks[0] for display in _state.bars]
    counts = [f"{task.description}: {task.completed:.0f}/{task.total:.0f}" for task in tasks]
    return "; ".join(counts) or "Working"


@contextlib.contextmanager
def bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar on a terminal, and a line every few seconds in a log file.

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
        progress.TimeElapsedColumn(),
        console=_console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not _console.is_terminal,
    )
    task = display.add_task(description, total=total)
    _state.bars.append(display)
    try:
        with heartbeat(), contextlib.nullcontext() if display.disable else display:
            yield lambda count: display.advance(task, count)
    finally:
        _state.bars.remove(display)
