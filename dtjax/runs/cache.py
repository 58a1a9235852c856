"""Results kept under a digest of everything they depend on."""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from etils import epath

from dtjax.base import clock, storage
from dtjax.base.errors import DtjaxError
from dtjax.runtime import hosts

T = TypeVar("T")

# Part of every key. Increase it whenever the same inputs would give another value.
GENERATION = 2


class Store(Protocol):
    """Anything that remembers JSON values."""

    def fetch(self, kind: str, key: Any, compute: Callable[[], T]) -> T:
        """Returns the stored value, or else computes, stores and returns it.

        Args:
            kind: What sort of value it is, such as "answers". It names a subfolder.
            key: Everything that the value depends on, as JSON values.
            compute: Makes the value, which must be JSON too.
        """


@dataclasses.dataclass(frozen=True)
class Cache:
    """A `Store` for one process, with one file for each value."""

    folder: epath.Path

    def fetch(self, kind: str, key: Any, compute: Callable[[], T]) -> T:
        """See `Store.fetch`."""
        found: list[T] = self.find(kind, key)
        return found[0] if found else self.keep(kind, key, compute())

    def find(self, kind: str, key: Any) -> list[Any]:
        """Returns `[value]`, or `[]` if none can be read. The value itself may be None."""
        with contextlib.suppress(OSError, ValueError):
            return [json.loads(self._path(kind, key).read_bytes())]
        return []

    def keep(self, kind: str, key: Any, value: T) -> T:
        """Stores `value` and returns it."""
        # A cache that cannot be written only costs time.
        with contextlib.suppress(DtjaxError):
            storage.write_bytes(self._path(kind, key), json.dumps(value).encode())
        return value

    def _path(self, kind: str, key: Any) -> epath.Path:
        return self.folder / kind / f"{storage.digest(GENERATION, key)}.json"


@dataclasses.dataclass
class Meter:
    """A `Store` that adds up what its values took to compute, now or in an earlier run."""

    store: Store
    seconds: float = 0.0

    def fetch(self, kind: str, key: Any, compute: Callable[[], T]) -> T:
        """See `Store.fetch`."""

        def timed() -> tuple[T, float]:
            started = clock.working_seconds()
            value = compute()
            return value, clock.working_seconds() - started

        value, seconds = self.store.fetch(f"timed-{kind}", key, timed)
        self.seconds += seconds
        return value


@dataclasses.dataclass(frozen=True)
class LeadersCache:
    """A `Store` for several hosts, of which only the leader reads and writes files.

    Computing a value takes every host, so they must agree on what is missing.
    """

    cache: Cache

    def fetch(self, kind: str, key: Any, compute: Callable[[], T]) -> T:
        """See `Store.fetch`."""
        found: list[T] = hosts.on_leader(lambda: self.cache.find(kind, key))
        if found:
            return found[0]
        value = compute()
        return hosts.on_leader(lambda: self.cache.keep(kind, key, value))


def user_cache() -> Cache:
    """Returns the user's cache, for this process alone."""
    return Cache(storage.cache_root())


def shared_cache() -> Store:
    """Returns the user's cache, as all hosts of a job use it together."""
    return LeadersCache(user_cache())
