"""Hands the rows of a file to the readers of their log formats."""

import dataclasses
from collections.abc import Iterable, Mapping
from types import ModuleType

from dtjax.base.errors import DtjaxError
from dtjax.data.logs.cells import as_row
from dtjax.data.logs.log import INSTRUCTIONS, Log, Row
from dtjax.data.records import Record

# What a reader raises when it meets a missing key or a value of the wrong type.
_MISSHAPEN = (LookupError, TypeError, AttributeError, ValueError)


@dataclasses.dataclass(frozen=True)
class Entry:
    """The `rows` of a file that make one task or log, and the `reader` of their log format.

    Attributes:
        record: The first of them, which gives their place.
    """

    record: Record
    reader: ModuleType | None = None
    rows: list[Row] = dataclasses.field(default_factory=list)


def entries_in(record: Record, reader: ModuleType) -> list[Entry]:
    """Returns an entry for `record`, or for each of the rows that it holds."""
    if not hasattr(reader, "unpack"):
        return [Entry(record, reader, [record.cells])]
    try:
        rows = [as_row(row) for row in reader.unpack(record.cells)]
    except (DtjaxError, *_MISSHAPEN) as error:
        raise _bad_row(record, reader, error) from error
    places = _places(record.origin, len(rows))
    return [Entry(Record(at, row), reader, [row]) for at, row in zip(places, rows, strict=True)]


def joined(entries: Iterable[Entry]) -> list[Entry]:
    """Returns `entries` with those of one conversation made one, in the place of the first."""
    by_key: dict[object, Entry] = {}
    for number, entry in enumerate(entries):
        first = by_key.setdefault(_join_key(entry) or number, entry)
        if first is not entry:
            first.rows.extend(entry.rows)
    return list(by_key.values())


def read_logs(entry: Entry, reader: ModuleType) -> list[tuple[Record, Log]]:
    """Returns each log of `entry` with its row. There are none if it is no call of a model."""
    try:
        logs = reader.read(*entry.rows) or []
    except (DtjaxError, *_MISSHAPEN) as error:
        raise _bad_row(entry.record, reader, error) from error
    logs = [logs] if isinstance(logs, Log) else logs
    places = _places(entry.record.origin, len(logs))
    return [(Record(at, entry.record.cells), log) for at, log in zip(places, logs, strict=True)]


def with_history(log: Log, origin: str, by_response_id: Mapping[str, Log]) -> Log:
    """Returns `log` with the messages of the logs that it continues before its own."""
    if not log.continues:
        return log
    instructions = [message for message in log.messages if message.get("id") == INSTRUCTIONS]
    chain = [log]
    while earlier := chain[-1].continues:
        if earlier not in by_response_id or len(chain) > len(by_response_id):
            raise DtjaxError(
                f"{origin} continues the response {earlier!r}, which is not in the file; log"
                " every request of a conversation with its response"
            )
        chain.append(by_response_id[earlier])
    messages = [message for link in reversed(chain) for message in link.messages]
    turns = [message for message in messages if message.get("id") != INSTRUCTIONS]
    return dataclasses.replace(log, messages=[*instructions, *turns])


def _places(origin: str, count: int) -> list[str]:
    return [origin] if count == 1 else [f"{origin}, part {n}" for n in range(1, count + 1)]


def _join_key(entry: Entry) -> tuple[str, str] | None:
    if entry.reader is None or not hasattr(entry.reader, "join_key"):
        return None
    try:
        key = entry.reader.join_key(entry.rows[0])
    except _MISSHAPEN:
        return None  # the row stands alone, and reading it names the cause
    return (entry.reader.NAME, str(key)) if key else None


def _bad_row(record: Record, reader: ModuleType, error: Exception) -> DtjaxError:
    if isinstance(error, DtjaxError):
        return DtjaxError(f"{record.origin}: {error}")
    cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    return DtjaxError(f"{record.origin} is not a whole log of {reader.NAME} ({cause}); correct it")
