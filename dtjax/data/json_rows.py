"""Reads the rows of a JSON or JSON Lines file, and rows in memory as if they were JSON."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.chat.conversation import ToolCall
from dtjax.data.json_values import parse_value_at, skip_gap
from dtjax.data.records import Columns, Record, normalize_name, quote_names, unread_names

_TWO_LINES_OF_JSON = re.compile(r"[}\]]\s*\n\ufeff?[{\[]")
_OPENING_LINE = re.compile(r"\n\ufeff?[{\[]")
_LIST_OF_LINES = re.compile(r"\[\s*\n")
# Any of these tells a message from a row: OpenAI's, one with parts, and LangChain's three forms.
_MESSAGE_FIELDS = [{"role", "content"}, {"role", "parts"}]
_MESSAGE_FIELDS += [{"type", "content"}, {"type", "data"}, {"lc", "kwargs"}]


def read_json_rows(text: str, path: str, columns: Columns) -> Iterator[Record]:
    """Yields the rows of a sequence of JSON values, each of which is a row or holds a list of them.

    This covers one JSON document, JSON Lines, and several files of either kind joined together.
    A row's number is its line, or its place in its list.

    Args:
        text: The file's text.
        path: Its name, for messages.
        columns: What it should hold.
    """
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    rows_in_lists = itertools.count(1)
    for line, value in _values_in(text, path, columns):
        rows = _rows_inside(value, path, columns)
        numbered = [(value, line)] if rows is None else zip(rows, rows_in_lists, strict=False)
        for row, number in numbered:
            try:
                yield _record(row, f"row {number} of {path}", columns)
            except DtjaxError as error:
                columns.on_bad_row(error)


def _values_in(text: str, path: str, columns: Columns) -> Iterator[tuple[int, Any]]:
    """Yields each JSON value of `text` with its line. A broken one ends where a line opens one."""
    start = skip_gap(text, 0)
    line = 1 + text.count("\n", 0, start)
    has_lines = bool(_TWO_LINES_OF_JSON.search(text))
    while start < len(text):
        where = path if text[start] == "[" and not has_lines else f"row {line} of {path}"
        following = _OPENING_LINE.search(text, start) if has_lines else None
        stop = following.start() if following else len(text)
        try:
            value, end = _value_between(text, start, stop, where)
        except DtjaxError as error:
            if not has_lines:
                raise
            columns.on_bad_row(error)
            end = stop
        else:
            yield line, value
        next_start = skip_gap(text, end)
        line += text.count("\n", start, next_start)
        start = next_start


def _value_between(text: str, start: int, stop: int, where: str) -> tuple[Any, int]:
    """Returns the value at `start`, and its end. A row that is cut off does not run past `stop`."""
    if stop == len(text) or _LIST_OF_LINES.match(text, start):
        return parse_value_at(text, start, where)
    value, length = parse_value_at(text[start:stop], 0, where)
    return value, start + length


def record_in_memory(row: Mapping[str, Any], origin: str, columns: Columns) -> Record:
    """Returns the record that `row` would give if it were written to a JSON file."""
    try:
        text = json.dumps(row, default=_as_json_value)
    except (TypeError, ValueError, RecursionError) as error:
        raise DtjaxError(
            f"{origin} cannot be read ({error}); give texts, numbers, lists and dicts"
        ) from error
    value, _ = parse_value_at(text, 0, origin)
    return _record(value, origin, columns)


def _as_json_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, ToolCall):
        return dataclasses.asdict(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers, as pandas gives them
        return value.tolist()
    if isinstance(value, bytes | set | frozenset | Iterator):
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    return str(value)  # a date, say


def _record(row: Any, origin: str, columns: Columns) -> Record:
    if _is_list_of_messages(row):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise DtjaxError(f"{origin} is not an object; {columns.cure}")
    return Record.of_cells(origin, row.items(), columns.known)


def _is_list_of_messages(value: Any) -> bool:
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    fields = value[0].keys()
    return any(own <= fields for own in _MESSAGE_FIELDS) and "instruction" not in fields


def _rows_inside(value: Any, path: str, columns: Columns) -> list[Any] | None:
    """Returns the rows of a list or of a wrapper such as {"tasks": [...]}, and None for one row."""
    if isinstance(value, list):
        return None if _is_list_of_messages(value) else value
    if not isinstance(value, dict) or _is_row(value, columns):
        return None
    lists = [name for name, field in value.items() if _holds_rows(field, columns)]
    beside = {normalize_name(name): field for name, field in value.items() if name not in lists}
    if not lists:
        return None
    if len(lists) > 1:
        raise DtjaxError(f"{path} has rows under each of {quote_names(lists)}; keep one list")
    if unread := unread_names(beside, ()):
        progress.warn(f"only {lists[0]!r} is read from {path}, and not {quote_names(unread)}")
    rows: list[Any] = value[lists[0]]
    return rows


def _holds_rows(value: Any, columns: Columns) -> bool:
    if not isinstance(value, list):
        return False
    return any(_is_row(row, columns) for row in value if isinstance(row, dict))


def _is_row(fields: dict[str, Any], columns: Columns) -> bool:
    cells = {normalize_name(name): value for name, value in fields.items()}
    named = [cells[name] for name in columns.identifying if name in cells]
    if named:  # a wrapper's list of rows may be called "conversations" too
        return not all(_names_a_column(cell, columns) for cell in named)
    return bool(columns.recognises(cells))


def _names_a_column(rows: Any, columns: Columns) -> bool:
    if not isinstance(rows, list):
        return False
    names = (name for row in rows if isinstance(row, dict) for name in row)
    return any(normalize_name(name) in columns.identifying for name in names)
