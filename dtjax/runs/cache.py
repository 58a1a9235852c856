"""Results kept under a digest of everything they depend on."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from etils import epath

from dtjax.base import clock
from dtjax.base import storage
from dtjax.base.errors import DtjaxError
from dtjax.runtime import hosts

T = TypeVar("T")

# Raised whenever the same inputs would give another value.
GENERATION = 1


class Store(Protocol):
    def fetch(self, kind: str, key: Any, compute: Callable[[], T]) -> T:
        """The stored JSON value for `key`, or `compute()`, which is then stored."""


@dataclasses.dataclass(frozen=True)
class Cache:
    folder: epath.Path

    def fetch(self, kind: str, key: Any, compute: Callable[[], T]) -> T:
        found: list[T] = self.find(kind, key)
        return found[0] if found else self.keep(kind, key, compute())

    def find(self, kind: str, key: Any) -> list[Any]:
        """The value in a list, or an empty list."""
        with contextlib.suppress(OSError, ValueError):
            return [json.loads(self._path(kind, key).read_bytes())]
        return []

    def keep(self, kind: str, key: Any, value: T) -> T:
        # A cache that cannot be written only costs time.
        with contextlib.suppress(DtjaxError):
            storage.write_bytes(self._path(kind, key), json.dumps(value).encode())
        return value

    def _path(self, kind: str, key: Any) -> epath.Path:
        return self.folder / kind / f"{storage.digest(GENERATION, key)}.json"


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


@dataclasses.dataclass(frozen=True)
class LeadersCache:
    """Computing takes every host, so they must agree on what is missing."""

    cache: Cache

    def fetch(self, kind: str, key: Any, compute: Callable[[], T]) -> T:
        found: list[T] = hosts.on_leader(lambda: self.cache.find(kind, key))
        if found:
            return found[0]
        value = compute()
        return hosts.on_leader(lambda: self.cache.keep(kind, key, value))


def user_cache() -> Cache:
    return Cache(storage.cache_root())


def shared_cache() -> Store:
    """Returns the user's cache, as all hosts of a job use it together."""
    return LeadersCache(user_cache())
