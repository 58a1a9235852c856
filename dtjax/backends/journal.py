"""The replies that an unfinished test has had, so that resuming it repeats no request."""

import contextlib
import dataclasses
import time
from typing import Any

from etils import epath

from dtjax.backends.replies import Reply
from dtjax.runs.cache import Cache

_KIND = "replies"


@dataclasses.dataclass
class Journal:
    """Keeps each reply in a file of its own. Until it is opened, it keeps nothing.

    Attributes:
        num_lost: The requests that failed in this invocation, and that are still to be asked.
        is_resumed: Whether an earlier invocation left replies.
        reused: When each reply came that an earlier invocation kept, in seconds since 1970.
    """

    num_lost: int = 0
    is_resumed: bool = False
    reused: list[float] = dataclasses.field(default_factory=list)
    _cache: Cache | None = None
    _opened: float = 0.0

    def open(self, run_folder: epath.Path) -> None:
        """Starts to keep replies in a run folder, and to find those that it has."""
        self._cache = Cache(run_folder / "stages")
        self.is_resumed = (self._cache.folder / _KIND).exists()
        self._opened = time.time()

    def find(self, request: Any) -> Reply | None:
        """Returns the reply to `request`, which is all that decides one, as JSON values."""
        found = self._cache.find(_KIND, request) if self._cache else []
        with contextlib.suppress(TypeError, ValueError, IndexError):
            came, fields = found[0]
            if came < self._opened:
                self.reused.append(came)
            return Reply(**fields)
        return None

    def keep(self, request: Any, reply: Reply) -> None:
        """Stores a reply, unless it was lost."""
        if reply.is_lost:
            self.num_lost += 1
        elif self._cache:
            self._cache.keep(_KIND, request, (time.time(), dataclasses.asdict(reply)))

    def close(self) -> None:
        """Forgets a finished test. A server can change, so the next test asks anew."""
        if self._cache and not self.num_lost:
            (self._cache.folder / _KIND).rmtree(missing_ok=True)
