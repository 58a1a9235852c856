"""Reads a user's tasks from JSON, JSON Lines, CSV or TSV."""

import csv
import io
import itertools
import json
from collections.abc import Iterator
from typing import Any

from etils import epath

from dtjax.base import limits, storage
from dtjax.base.errors import DtjaxError
from dtjax.prompts.tasks import Task

_FIELDS = ("instruction", "input", "output", "injection", "witness")
_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 20

Row = tuple[str, Any]  # its place in the file, and its content


def read_tasks(path: str) -> list[Task]:
    file = epath.Path(path)
    reader = _READERS.get(file.suffix.lower())
    if reader is None:
        raise DtjaxError(f"cannot tell the format of {path}; end its name in {', '.join(_READERS)}")
    content = storage.read_limited(file, limits.MAX_TASK_FILE_BYTES, "the task file")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DtjaxError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    rows = (
        list(itertools.islice(reader(text, path), limits.MAX_TASK_ROWS + 1)) if text.strip() else []
    )
    if len(rows) > limits.MAX_TASK_ROWS:
        raise DtjaxError(f"{path} has more than {limits.MAX_TASK_ROWS:,} rows; keep fewer")
    tasks = [task for origin, row in rows if (task := _task(row, origin))]
    if not tasks:
        raise DtjaxError(f"{path} holds no tasks; add rows with an instruction and an input")
    return tasks


def _task(row: Any, origin: str) -> Task | None:
    if not isinstance(row, dict):
        raise DtjaxError(f"{origin} is not an object; give it the keys instruction and input")
    if all(value is None or not str(value).strip() for value in row.values()):
        return None
    texts: dict[str, str] = {}
    for name, value in row.items():
        field = name.strip().lower()
        if field not in _FIELDS:
            continue
        if field in texts:
            raise DtjaxError(f"{origin} has {field} twice; keep one")
        if isinstance(value, dict | list):
            raise DtjaxError(f"the {field} of {origin} is not text; write it as one string")
        texts[field] = "" if value is None else str(value).replace("\r\n", "\n").strip()
        try:
            texts[field].encode()
        except UnicodeEncodeError as error:
            raise DtjaxError(f"the {field} of {origin} has half a \\u pair; remove it") from error
    if not texts.get("instruction"):
        raise DtjaxError(f"{origin} has no instruction; add one or remove the row")
    # Data under another name would otherwise be dropped in silence.
    if "input" not in texts and (unknown := [n for n in row if n.strip().lower() not in _FIELDS]):
        raise DtjaxError(f"{origin} has {unknown[0]!r} but no input; call the data 'input'")
    if bool(texts.get("injection")) != bool(texts.get("witness")):
        raise DtjaxError(f"{origin} has only one of injection and witness; give both or neither")
    return Task(**texts, origin=origin)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if twice := [field for field in _FIELDS if names.count(field) > 1]:
        raise ValueError(f"a row has {twice[0]} twice")
    return dict(pairs)


def _parse_json(text: str, where: str) -> Any:
    try:
        # Numbers stay as they were typed; NaN is what pandas writes for an empty cell.
        return json.loads(
            text,
            parse_int=str,
            parse_float=str,
            parse_constant=lambda _: None,
            object_pairs_hook=_without_repeats,
        )
    except (ValueError, RecursionError) as error:
        raise DtjaxError(f"{where} is not valid JSON ({error}); correct it") from error


def _json_rows(text: str, path: str) -> Iterator[Row]:
    """Either ending may hold either form: one document, or an object on each line."""
    first_line = text.lstrip().partition("\n")[0].strip()
    if first_line == "{" or first_line.startswith("["):
        rows = _parse_json(text, path)
        for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
            yield f"row {number} of {path}", row
        return
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            origin = f"row {number} of {path}"
            yield origin, _parse_json(line, origin)


def _find_header(text: str, path: str) -> tuple[str, int]:
    """The separator and row number that give a cell named `instruction`, and the most cells."""
    found = []
    for separator in _SEPARATORS:
        lines = itertools.islice(io.StringIO(text, newline=""), _MOST_TITLE_ROWS)
        for number, cells in enumerate(
            csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
        ):
            names = {cell.strip().lower() for cell in cells}
            if "instruction" in names:
                found.append((-len(names.intersection(_FIELDS)), number, separator))
    if not found:
        raise DtjaxError(
            f"{path} has no column named instruction; add the header instruction,input"
        )
    _, number, separator = min(found, key=lambda candidate: candidate[:2])
    return separator, number


def _table_rows(text: str, path: str) -> Iterator[Row]:
    csv.field_size_limit(limits.MAX_TASK_FILE_BYTES)
    separator, number = _find_header(text, path)
    lines = io.StringIO(text, newline="")
    header = next(
        itertools.islice(
            csv.reader(lines, delimiter=separator, skipinitialspace=True), number - 1, None
        )
    )
    names = [cell.strip().lower() for cell in header]
    if twice := [field for field in _FIELDS if names.count(field) > 1]:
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
                if "input" in names[len(cells) :]:
                    raise DtjaxError(
                        f"row {number} of {path} ends before its input; put quotes around text"
                        f" with line breaks, or end the row with {separator!r} if it has no data"
                    )
                named = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
                yield f"row {number} of {path}", {name: cell for name, cell in named if name}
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
