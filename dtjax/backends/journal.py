"""The replies that an interrupted test has had, so that resuming it repeats few requests."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Sequence
from typing import Any

from etils import epath

from dtjax.backends.completions import read_completion
from dtjax.backends.messages import Body
from dtjax.backends.server import Server
from dtjax.base import progress, storage
from dtjax.base.errors import DtjaxError

_MOST_CHECKED = 48  # kept replies that are asked for again, to see that the server is the same


@dataclasses.dataclass(frozen=True)
class Entry:
    """One request and its reply.

    Attributes:
        url: The server's.
        identity: What the server said of its model.
        body: The request.
        completion: The JSON of the reply.
        came: When it came, in seconds since 1970.
    """

    url: str
    identity: Any
    body: Body
    completion: str
    came: float = dataclasses.field(default_factory=time.time)

    @property
    def key(self) -> str:
        """A digest of all that decides the reply."""
        return storage.digest(self.url, self.identity, self.body)


@dataclasses.dataclass
class Journal:
    """Keeps each reply in a file of its own. Until it is opened, it keeps them in memory only.

    Attributes:
        reused: When each reply came that an earlier invocation kept and this one used.
    """

    reused: list[float] = dataclasses.field(default_factory=list)
    _entries: dict[str, Entry] = dataclasses.field(default_factory=dict)
    _earlier: dict[str, Entry] = dataclasses.field(default_factory=dict)
    _folder: epath.Path | None = None

    def open(self, run_folder: epath.Path, servers: Sequence[Server]) -> None:
        """Takes up the replies in a run folder, if `servers` still give the same ones."""
        self._folder = run_folder / "stages" / "replies"
        earlier = _read_entries(self._folder)
        if all(_still_answers_alike(server, earlier) for server in servers):
            self._earlier = {entry.key: entry for entry in earlier}
        else:
            progress.note("The server no longer gives the replies that were kept; asking anew")
            self.close()

    def find(self, url: str, identity: Any, body: Body) -> str | None:
        """Returns the JSON of the reply to a request, if it has been had."""
        key = Entry(url, identity, body, "").key
        if key in self._earlier:
            self._entries[key] = self._earlier.pop(key)
            self.reused.append(self._entries[key].came)
        return self._entries[key].completion if key in self._entries else None

    def keep(self, entry: Entry) -> None:
        """Stores a reply. If it cannot be written, it is only asked for again."""
        self._entries[entry.key] = entry
        if self._folder:
            with contextlib.suppress(DtjaxError):
                content = json.dumps(vars(entry)).encode()
                storage.write_bytes(self._folder / f"{entry.key}.json", content)

    def close(self) -> None:
        """Deletes the files. After a verdict the user may change the server, so none is kept."""
        if self._folder:
            self._folder.rmtree(missing_ok=True)


def _read_entries(folder: epath.Path) -> list[Entry]:
    entries = []
    for file in sorted(folder.glob("*.json")):
        with contextlib.suppress(OSError, ValueError, TypeError):
            entries.append(Entry(**json.loads(file.read_bytes())))
    return entries


def _still_answers_alike(server: Server, entries: Sequence[Entry]) -> bool:
    """The files are named by a hash, so the first few are a fair sample."""
    checked = [entry for entry in entries if entry.url == server.url][:_MOST_CHECKED]
    for number, response in server.responses([entry.body for entry in checked]):
        before = read_completion(checked[number].completion, ())
        now = read_completion(response, ()) if isinstance(response, str) else response
        if (now.written, now.ending) != (before.written, before.ending):
            return False
    return True
