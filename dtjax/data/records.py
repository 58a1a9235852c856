"""The rows of a JSON, JSON Lines, CSV or TSV file, as people save them."""

import csv
import io
import itertools
import json
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from etils import epath

from dtjax.base import limits, storage
from dtjax.base.errors import DtjaxError

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 20


class Columns(NamedTuple):
    """Names in the form that `plain` gives."""

    leading: Collection[str]  # the header is the row that has one of these
    known: Collection[str]  # none may come twice
    expected: Collection[str]  # a row may not end before these
    cure: str  # for a file without a header


class Record(NamedTuple):
    origin: str  # its place in the file, for messages
    cells: dict[str, Any]  # by `plain` names

    def text(self, name: str, *, trimmed: bool = True) -> str:
        value = self.cells.get(name)
        if isinstance(value, dict | list):
            raise DtjaxError(f"the {name} of {self.origin} is not text; write it as one string")
        text = "" if value is None else str(value).replace("\r\n", "\n")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DtjaxError(
                f"the {name} of {self.origin} has half a \\u pair; remove it"
            ) from error
        return text.strip() if trimmed else text


def plain(name: str) -> str:
    return " ".join(name.casefold().split())


def read_records(path: str, columns: Columns, byte_limit: int, what: str) -> list[Record]:
    """The rows that are not empty."""
    file = epath.Path(path)
    reader = _READERS.get(file.suffix.lower())
    if reader is None:
        raise DtjaxError(f"cannot tell the format of {path}; end its name in {', '.join(_READERS)}")
    try:
        text = storage.read_limited(file, byte_limit, what).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DtjaxError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    rows = reader(text, path, columns) if text.strip() else iter(())
    records = list(itertools.islice(rows, limits.MAX_TASK_ROWS + 1))
    if len(records) > limits.MAX_TASK_ROWS:
        raise DtjaxError(f"{path} has more than {limits.MAX_TASK_ROWS:,} rows; keep fewer")
    return [r for r in records if any(v is not None and str(v).strip() for v in r.cells.values())]


def parse_json(text: str, where: str, known: Collection[str] = ()) -> Any:
    def by_plain_names(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        names = [plain(name) for name, _ in pairs]
        if twice := [name for name in known if names.count(name) > 1]:
            raise DtjaxError(f"{where} has {twice[0]} twice in a row; keep one")
        return {name: value for name, (_, value) in zip(names, pairs, strict=True)}

    try:
        # Numbers stay as they were typed; NaN is what pandas writes for an empty cell.
        return json.loads(
            text,
            parse_int=str,
            parse_float=str,
            parse_constant=lambda _: None,
            object_pairs_hook=by_plain_names,
        )
    except (ValueError, RecursionError) as error:
        raise DtjaxError(f"{where} is not valid JSON ({error}); correct it") from error


def _json_rows(text: str, path: str, columns: Columns) -> Iterator[Record]:
    """Either ending may hold either form: one document, or an object on each line."""
    first_line = text.lstrip().partition("\n")[0].strip()
    if first_line.startswith("[") or (first_line.startswith("{") and not first_line.endswith("}")):
        documents = iter([(1, parse_json(text, path, columns.known))])
    else:
        documents = (
            (number, parse_json(line, f"row {number} of {path}", columns.known))
            for number, line in enumerate(io.StringIO(text, newline=None), 1)
            if line.strip()
        )
    for first, document in documents:
        for number, row in enumerate(_unwrapped(document, columns), first):
            if not isinstance(row, dict):
                raise DtjaxError(f"row {number} of {path} is not an object; {columns.cure}")
            yield Record(f"row {number} of {path}", row)


def _unwrapped(document: Any, columns: Columns) -> list[Any]:
    """Rows may be the one list in an object, as in {"tasks": [...]}."""
    if isinstance(document, list):
        return document
    if isinstance(document, dict) and not any(
        name in columns.leading or isinstance(document.get(name), str)
        for name in columns.known
        if name in document
    ):
        lists = [
            v for v in document.values() if isinstance(v, list) and v and isinstance(v[0], dict)
        ]
        if len(lists) == 1:
            return lists[0]
    return [document]


def _find_header(text: str, path: str, columns: Columns) -> tuple[str, int]:
    """The separator and row number that give a leading column, and the most known ones."""
    found = []
    for separator in _SEPARATORS:
        lines = itertools.islice(io.StringIO(text, newline=""), _MOST_TITLE_ROWS)
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        for number, cells in enumerate(rows, 1):
            names = set(map(plain, cells))
            if names.intersection(columns.leading):
                found.append((-len(names.intersection(columns.known)), number, separator))
    if not found:
        raise DtjaxError(
            f"{path} has no column named {' or '.join(columns.leading)}; {columns.cure}"
        )
    _, number, separator = min(found, key=lambda candidate: candidate[:2])
    return separator, number


def _table_rows(text: str, path: str, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(limits.MAX_TASK_FILE_BYTES)
    separator, number = _find_header(text, path, columns)
    lines = io.StringIO(text, newline="")
    top = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    header = next(itertools.islice(top, number - 1, None))
    names = list(map(plain, header))
    if twice := [name for name in columns.known if names.count(name) > 1]:
        raise DtjaxError(f"{path} has two columns named {twice[0]}; keep one")
    trimmed = (line.rstrip(" ") for line in lines)
    try:
        for cells in csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=True):
            number += 1
            if any(cell.strip() for cell in cells[len(names) :]):
                raise DtjaxError(
                    f"row {number} of {path} has more cells than the header;"
                    f" put quotes around text that holds {separator!r}"
                )
            if any(cell.strip() for cell in cells) and cells not in (header, ["```"]):
                if missing := [name for name in names[len(cells) :] if name in columns.expected]:
                    raise DtjaxError(
                        f"row {number} of {path} ends before its {missing[0]}; put quotes around"
                        f" text with line breaks, or end the row with {separator!r} if it has none"
                    )
                named = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
                yield Record(f"row {number} of {path}", {n: cell for n, cell in named if n})
    except csv.Error as error:
        raise DtjaxError(
            f"row {number + 1} of {path} has a stray or unclosed quote ({error}); correct it"
        ) from error


_READERS = {
    ".json": _json_rows,
    ".jsonl": _json_rows,
    ".ndjson": _json_rows,
    ".csv": _table_rows,
    ".tsv": _table_rows,
}
