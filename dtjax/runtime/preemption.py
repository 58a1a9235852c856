"""SIGTERM during training: finish the step, save it, and leave."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from dtjax.runtime import hosts

STATUS = 128 + signal.SIGTERM  # the exit status by which shells report that signal


@contextlib.contextmanager
def deferred_sigterm() -> Iterator[Callable[[], bool]]:
    """Holds SIGTERM back within the block, so that the caller can save its state first.

    Outside such a block the signal ends the process at once. That is safe, because every file is
    written atomically.

    Yields:
        A function that tells whether any host has had the signal. All hosts must call it together.
    """
    received = threading.Event()
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda *_: received.set())
            restore.callback(signal.signal, signal.SIGTERM, previous or signal.SIG_DFL)
        yield lambda: hosts.anyone(received.is_set())
    if hosts.anyone(received.is_set()):  # it came while the last step was being saved
        raise SystemExit(STATUS)
