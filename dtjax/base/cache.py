"""Results kept under a digest of everything they depend on."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from etils import epath

from dtjax.base import clock, storage
from dtjax.base.errors import DtjaxError

T = TypeVar("T")

# Raised whenever the same inputs would give another value.
GENERATION = 1


def cache_root() -> epath.Path:
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return epath.Path(os.environ.get("DTJAX_CACHE") or os.path.join(shared, "dtjax"))


class Store(Protocol):
    def fetch(self, kind: str, key: Any, compute: Callable[[], T]) -> T:
        """The stored JSON value for `key`, or `compute()`, which is then stored."""


@dataclasses.dataclass(frozen=True)
class Cache:
    folder: epath.Path

    def fetch(self, kind: str, key: Any, compute: Callable[[], T]) -> T:
        path = self.folder / kind / f"{storage.digest(GENERATION, key)}.json"
        with contextlib.suppress(OSError, ValueError):
            stored: T = json.loads(path.read_bytes())
            return stored
        value = compute()
        # A cache that cannot be written only costs time.
        with contextlib.suppress(DtjaxError):
            storage.write_bytes(path, json.dumps(value).encode())
        return value


@dataclasses.dataclass
class Meter:
    """Adds up what its values took to compute, whether that was now or in an earlier run."""

    store: Store
    seconds: float = 0.0

    def fetch(self, kind: str, key: Any, compute: Callable[[], T]) -> T:
        def timed() -> tuple[T, float]:
            started = clock.working_seconds()
            return compute(), clock.working_seconds() - started

        value, seconds = self.store.fetch(f"timed-{kind}", key, timed)
        self.seconds += seconds
        return value


def user_cache() -> Cache:
    return Cache(cache_root())
