"""A record: one row of a user's file, with its cells by column name, whatever the format."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.data.json_values import as_text, is_blank

# Columns that only label a row or record how it was sampled. Any other is read or reported.
_BOOKKEEPING = re.compile(
    r"(.*[ _-])?(id|uuid)|#|idx|index|row|unnamed: 0|__index_level_0__"
    r"|(created|updated)([ _]at)?|timestamp|version|license"
    r"|category|kind|tags|lang|language|dataset|datasplit|split|generator|sample_mode"
    r"|model|temperature|top_p|seed|stream|max_(completion_)?tokens|parallel_tool_calls|usage"
    r"|max_output_tokens|stream_options|store|object|system_fingerprint|service_tier|logprobs"
    r"|(latency|duration)(_m?s)?|cost|status_code|finish_reason"
)


def _refuse(error: DtjaxError) -> None:
    raise error


@dataclasses.dataclass(frozen=True)
class Columns:
    """What a kind of file should hold. Names are in the form that `normalize_name` gives.

    Attributes:
        identifying: A header, or a row in JSON, is recognised by having one of these.
        known: All columns that may be read. None may come twice.
        expected: A table's row may not end before these.
        cure: What to tell a user whose file has no identifying column.
        recognises: Tells a header, or a row in JSON, that has no identifying column.
        on_bad_row: Gets the error of a row in JSON that cannot be read. If it returns, the reading
            goes on with the next row.
    """

    identifying: Collection[str]
    known: Collection[str]
    expected: Collection[str]
    cure: str
    recognises: Callable[[dict[str, Any]], object] = lambda cells: False
    on_bad_row: Callable[[DtjaxError], None] = _refuse


@dataclasses.dataclass(frozen=True)
class Record:
    """One row.

    Attributes:
        origin: Its place, for messages, such as "row 3 of tasks.csv".
        cells: Its values by normalised column name. Nested JSON is left as it was written.
    """

    origin: str
    cells: dict[str, Any]

    @classmethod
    def of_cells(
        cls, origin: str, cells: Iterable[tuple[str, Any]], known: Collection[str]
    ) -> "Record":
        """Returns the record of (name, value) pairs, in which no `known` name may come twice."""
        by_name: dict[str, Any] = {}
        for number, (spelling, value) in enumerate(cells, 1):
            name = normalize_name(spelling) or f"column {number}"
            if name in by_name and name in known:
                raise DtjaxError(f"{origin} has {name} twice; keep one")
            by_name[f"{name} (column {number})" if name in by_name else name] = value
        return cls(origin, by_name)

    @property
    def is_empty(self) -> bool:
        """Whether no cell holds anything."""
        return not any(map(self.has, self.cells))

    def text(self, name: str, *, trimmed: bool = True) -> str:
        """Returns the cell `name` as text with Unix line breaks. An absent cell is empty."""
        text = as_text(self.cells.get(name), f"the {name} of {self.origin}")
        text = text.replace("\r\n", "\n")
        return text.strip() if trimmed else text

    def has(self, name: str) -> bool:
        """Returns whether the cell `name` is there and holds something."""
        return not is_blank(self.cells.get(name))

    def unread(self, read: Collection[str]) -> list[str]:
        """Returns the names of the filled cells that are neither in `read` nor bookkeeping."""
        return unread_names(self.cells, read)


def normalize_name(name: str) -> str:
    """Returns a column's name in lower case, with single spaces and no byte-order mark."""
    return " ".join(name.replace("\ufeff", "").casefold().split())


def is_bookkeeping(name: str) -> bool:
    """Returns whether a column, such as `id`, can be ignored without telling the user."""
    return bool(_BOOKKEEPING.fullmatch(name))


def unread_names(fields: Mapping[str, Any], read: Collection[str]) -> list[str]:
    """Returns the names of the filled `fields` that are neither in `read` nor bookkeeping."""
    filled = [name for name, value in fields.items() if name not in read and not is_blank(value)]
    return [name for name in filled if not is_bookkeeping(name)]


def quote_names(names: Iterable[str]) -> str:
    """Returns names from a user's file as a list that is safe to print."""
    return ", ".join(repr(name) for name in names)
