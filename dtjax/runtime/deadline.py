"""A time limit that all hosts read alike."""

import math
import time

from dtjax.runtime import hosts


class Deadline:
    """The time by which a command should end: `minutes` from now, or with None never."""

    def __init__(self, minutes: float | None = None) -> None:
        self._started = time.monotonic()
        self._seconds = None if minutes is None else 60 * minutes

    @property
    def is_set(self) -> bool:
        """Whether there is a limit."""
        return self._seconds is not None

    def elapsed(self) -> float:
        """Returns the seconds since it was made. All hosts must call it together."""
        return hosts.on_leader(lambda: time.monotonic() - self._started)

    def remaining(self) -> float:
        """Returns the seconds that are left. All hosts must call it together."""
        return math.inf if self._seconds is None else self._seconds - self.elapsed()
