"""Finds a row's messages at the dotted path of `--messages_column`."""

from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.data.logs.cells import as_row, objects_in, parsed
from dtjax.data.records import Record, normalize_name, quote_names


def first_columns(path: str) -> list[str]:
    """Returns the names that the first column of `path` may have, since a name may hold dots."""
    steps = normalize_name(path).split(".")
    return [".".join(steps[:count]) for count in range(len(steps), 0, -1)]


def with_messages_on_top(record: Record, path: str) -> Record:
    """Returns `record` with the messages at `path`, and what stands beside them, as its columns.

    Args:
        record: A row of a format that wraps a known one.
        path: Leads through objects by name and through lists by number, to a list of messages or
            to a whole request.
    """
    cells: dict[str, Any] = {}
    value: Any = record.cells
    rest = normalize_name(path)
    while rest:
        fields = _fields_of(value)
        name = next((name for name in first_columns(rest) if name in fields), None)
        if name is None:
            raise DtjaxError(
                f"{record.origin} has nothing at {path!r}; where the path ends, --messages_column"
                f" can go on with {quote_names(fields) or 'nothing'}"
            )
        if isinstance(value, dict):
            cells |= {other: cell for other, cell in fields.items() if other != name}
        value = parsed(fields[name])
        rest = rest.removeprefix(name).removeprefix(".")

    cells.pop("messages", None)
    if isinstance(value, dict):
        return Record(record.origin, cells | as_row(value))
    are_items = any("call_id" in item for item in objects_in(value))  # of the Responses API
    return Record(record.origin, cells | {"input" if are_items else "messages": value})


def _fields_of(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    return as_row(value) if isinstance(value, dict) else {}
