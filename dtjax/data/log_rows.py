"""Hands the rows of a file to the readers of their log formats."""

import dataclasses
from collections.abc import Iterable, Sequence
from types import ModuleType

from dtjax.base.errors import DtjaxError
from dtjax.data.logs.cells import as_row
from dtjax.data.logs.log import Log, Row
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
    if len(rows) == 1:
        return [Entry(Record(record.origin, rows[0]), reader, rows)]
    places = [f"{record.origin}, part {number}" for number in range(1, len(rows) + 1)]
    return [Entry(Record(at, row), reader, [row]) for at, row in zip(places, rows, strict=True)]


def joined(entries: Iterable[Entry]) -> list[Entry]:
    """Returns `entries` with those of one conversation made one, in the place of the first."""
    by_key: dict[object, Entry] = {}
    for number, entry in enumerate(entries):
        first = by_key.setdefault(_join_key(entry) or number, entry)
        if first is not entry:
            first.rows.extend(entry.rows)
    return list(by_key.values())


def read_log(reader: ModuleType, rows: Sequence[Row], record: Record) -> Log | None:
    """Returns the log in `rows`, or None if they are no call of a model. Errors name `record`."""
    try:
        log: Log | None = reader.read(*rows)
    except (DtjaxError, *_MISSHAPEN) as error:
        raise _bad_row(record, reader, error) from error
    return log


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
