"""The replies that local weights have written, kept between runs."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from dtjax.runs.cache import Cache, user_cache
from dtjax.runtime import hosts

_KIND = "written"


class Written(NamedTuple):
    """The `ids` of a reply, its `ending`, and the `seconds` that it took to write."""

    ids: list[int]
    ending: str
    seconds: float


@dataclasses.dataclass
class ReplyCache:
    """Keeps each reply in a file of its own, so that an interruption loses none.

    Attributes:
        cache: Where the files are. Of several hosts, only the leader reads and writes them.
        seconds: What all the replies that were used took to write, now or in an earlier run.
    """

    cache: Cache = dataclasses.field(default_factory=user_cache)
    seconds: float = 0.0

    def find(self, keys: Sequence[Any]) -> list[Written | None]:
        """Returns the reply under each key, if any. All hosts must call it together."""
        found = hosts.on_leader(lambda: [self.cache.find(_KIND, key) for key in keys])
        return [Written(*values[0]) if values else None for values in found]

    def keep(self, key: Any, written: Written) -> None:
        """Stores a reply under `key`, which is all that decides it, as JSON values."""
        if hosts.is_leader():
            self.cache.keep(_KIND, key, written)
