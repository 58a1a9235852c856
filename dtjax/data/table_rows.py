"""Reads the rows of a CSV or TSV file, as spreadsheets, scripts and people write them."""

import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator, Sequence

from dtjax.base import limits, progress
from dtjax.base.errors import DtjaxError
from dtjax.data.records import Columns, Record, is_bookkeeping, normalize_name

_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS = 20
_LINE_BREAKS = re.compile(r"[\r\n]+")
# Lines that are not rows: a code fence, Excel's hint, and the rule under a Markdown header.
_DECORATION = re.compile(r"```\w*|\ufeff?sep=|(:?-{3,}:?)+")


@dataclasses.dataclass(frozen=True)
class _Header:
    """The normalised `names` of a table's columns, and the index of its identifying one."""

    names: list[str]
    identifying: int


def read_table_rows(text: str, path: str, columns: Columns) -> Iterator[Record]:
    """Yields the rows below a table's header, numbered as a spreadsheet numbers them.

    A later header, as in two files joined together, names the columns of the rows below it.

    Args:
        text: The file's text.
        path: Its name, for messages.
        columns: What it should hold.
    """
    csv.field_size_limit(limits.MAX_TASK_FILE_BYTES)
    separator, number = _find_header(text, path, columns)
    lines = io.StringIO(text, newline="")
    top = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    *titles, header_cells = itertools.islice(top, number)
    header = _read_header(header_cells, path, columns)
    _warn_of_rows_above(titles, header, path)

    quotes = _QuoteCheck(separator)
    trimmed = (line.rstrip(" ") for line in lines)
    try:
        for cells in csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=True):
            number += 1
            filled = "".join(cell.strip() for cell in cells)
            if not filled or _DECORATION.fullmatch(filled):
                continue
            if _is_another_header(cells, header, columns):
                header = _read_header(cells, path, columns)
                continue
            origin = f"row {number} of {path}"
            _check_width(cells, header, origin, separator, columns)
            quotes.add(cells, header, origin)
            yield _record(cells, header, origin, columns)
    except csv.Error as error:
        raise DtjaxError(
            f"row {number + 1} of {path} has a stray or unclosed quote ({error}); correct it"
        ) from error
    quotes.finish()


def _find_header(text: str, path: str, columns: Columns) -> tuple[str, int]:
    """Returns the separator and the row number of the first header."""
    candidates = []
    for separator in _SEPARATORS:
        lines = itertools.islice(io.StringIO(text, newline=""), _MAX_TITLE_ROWS)
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        for number, cells in enumerate(rows, 1):
            names = set(map(normalize_name, cells))
            if names.intersection(columns.identifying) or columns.recognises(dict.fromkeys(names)):
                # A title may be one column's name, but hardly two.
                may_be_title = len(names.intersection(columns.known)) < 2
                candidates.append((may_be_title, number, -len(names), separator))
    if not candidates:
        raise DtjaxError(
            f"{path} has no column named {' or '.join(columns.identifying)}; {columns.cure}"
        )
    _, number, _, separator = min(candidates)
    return separator, number


def _names(cells: Sequence[str]) -> list[str]:
    # After a joined file's byte-order mark, the csv module leaves the quotes on.
    return [normalize_name(cell).strip('"') for cell in cells]


def _read_header(cells: Sequence[str], path: str, columns: Columns) -> _Header:
    names = _names(cells)
    for name in columns.known:
        if names.count(name) > 1:
            raise DtjaxError(f"{path} has two columns named {name}; keep one")
    identifying = next((i for i, name in enumerate(names) if name in columns.identifying), 0)
    return _Header(names, identifying)


def _is_another_header(cells: Sequence[str], header: _Header, columns: Columns) -> bool:
    """A row may hold the word "instruction" as data, but not beside a name as its instruction."""
    names = _names([cell[:200] for cell in cells])
    if not any(name in columns.identifying for name in names):
        return False
    name = names[min(header.identifying, len(names) - 1)]
    return not name or name in columns.known or name in header.names or is_bookkeeping(name)


def _warn_of_rows_above(titles: Sequence[Sequence[str]], header: _Header, path: str) -> None:
    width = max(2, sum(map(bool, header.names)))
    if any(sum(map(bool, cells)) >= width for cells in titles):
        progress.warn(
            f"the header of {path} is row {len(titles) + 1}, and the rows above it are not read"
        )


def _check_width(
    cells: Sequence[str], header: _Header, origin: str, separator: str, columns: Columns
) -> None:
    if any(cell.strip() for cell in cells[len(header.names) :]):
        raise DtjaxError(
            f"{origin} has more cells than the header;"
            f" put quotes around text that holds {separator!r}"
        )
    if missing := [name for name in header.names[len(cells) :] if name in columns.expected]:
        raise DtjaxError(
            f"{origin} ends before its {missing[0]}; put quotes around text with line breaks,"
            f" or end the row with {separator!r} if it has none"
        )


def _record(cells: Sequence[str], header: _Header, origin: str, columns: Columns) -> Record:
    named = []
    pairs = itertools.zip_longest(header.names, cells[: len(header.names)], fillvalue="")
    for number, (name, cell) in enumerate(pairs, 1):
        is_row_number = number == 1 and cell.strip().isdigit()  # as pandas and R write it
        if name:
            named.append((name, cell))
        elif cell.strip() and not is_row_number:
            named.append((f"column {number}", cell))
    return Record.of_cells(origin, named, columns.known)


class _QuoteCheck:
    """Finds rows that were swallowed by a cell that begins with a quotation mark.

    Such a file is valid CSV if a later cell happens to end with one. The sign is a cell whose
    later lines look like rows. That is an error if one of them repeats another row's identifying
    cell, such as its instruction. Otherwise the cell may be meant so, and gets a warning.
    """

    def __init__(self, separator: str) -> None:
        self._separator = separator
        # In prose, commas and semicolons are followed by a space.
        self._boundary = re.compile(re.escape(separator) + ("(?! )" if separator in ",;" else ""))
        self._identifying_cells: set[str] = set()
        self._origin_of_inner_cell: dict[str, str] = {}
        self._doubtful_origins: list[str] = []

    def add(self, cells: Sequence[str], header: _Header, origin: str) -> None:
        """Takes note of one row."""
        if header.identifying < len(cells):
            self._identifying_cells.add(cells[header.identifying].strip())
        width = len(header.names)
        lines = _LINE_BREAKS.split(self._separator.join(cells).strip("\r\n"))
        if len(lines) < 2 or width < 2:
            return
        if all(len(self._boundary.split(line)) == width for line in lines):
            self._doubtful_origins.append(origin)
        for index, cell in enumerate(cells):
            for line in _LINE_BREAKS.split(cell)[1:]:
                inner_cells = line.split(self._separator)
                # The last swallowed row is cut off at the column where the quote closes.
                is_row = len(inner_cells) in (width, index + 1) and len(inner_cells) > 1
                if is_row and header.identifying < len(inner_cells):
                    inner_cell = inner_cells[header.identifying].strip()
                    self._origin_of_inner_cell.setdefault(inner_cell, origin)

    def finish(self) -> None:
        """Raises or warns, once all rows have been added."""
        cause = "has a quotation mark that is closed lines later, and those lines look like rows"
        cure = 'write a cell such as "Hi as """Hi", or use JSON Lines if it is meant to hold them'
        for inner_cell, origin in self._origin_of_inner_cell.items():
            if inner_cell and inner_cell in self._identifying_cells:
                raise DtjaxError(f"{origin} {cause}; {cure}")
        if self._doubtful_origins:
            count = len(self._doubtful_origins)
            more = f" ({count} rows have this)" if count > 1 else ""
            progress.warn(f"{self._doubtful_origins[0]} {cause}{more}; {cure}")
