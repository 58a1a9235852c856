"""Reads a user's tasks, and accounts for every column: it is read, bookkeeping, or reported."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dtjax.base import limits, progress
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import ColumnSettings
from dtjax.chat.conversation import Conversation
from dtjax.chat.reply import parse_reply
from dtjax.chat.sample import Sample
from dtjax.data.formats import read_records
from dtjax.data.injection_mark import without_mark
from dtjax.data.json_rows import record_in_memory
from dtjax.data.log_rows import Entry, entries_in, joined, read_log
from dtjax.data.logs import openai_chat
from dtjax.data.logs.discovery import format_of
from dtjax.data.records import Columns, Record, normalize_name, quote_names
from dtjax.data.references import read_reference
from dtjax.data.turns import last_turn

# The columns that may hold each field of a task. In each row, the first that is filled is read.
_USUAL_COLUMNS = {
    "instruction": ("instruction",),
    "input": ("input", "context", "data"),
    "output": ("output", "response"),
    "reference": ("reference", "references"),
    "injection": ("injection",),
    "witness": ("witness",),
}
_ColumnsByField = Mapping[str, Sequence[str]]


@dataclasses.dataclass(frozen=True)
class _Row:
    """A row's `task`, and the names of its filled cells that were left `unread`."""

    task: Sample
    unread: list[str]


def read_tasks(path: str, settings: ColumnSettings = ColumnSettings()) -> list[Sample]:
    """Returns the rows of a task file, in the file's order.

    Args:
        path: A file of tasks or logged conversations, in any format of `formats.read_records`.
        settings: The names of its columns, where they are not the usual ones.
    """
    columns = _expected_columns(settings)
    records = read_records(path, columns, limits.MAX_TASK_FILE_BYTES, "the task file")
    return _read_rows(records, path, settings)


def tasks_in_memory(
    rows: Iterable[Mapping[str, Any] | Conversation], settings: ColumnSettings = ColumnSettings()
) -> list[Sample]:
    """Returns `rows` as conversations. A mapping is read and checked like a row of a JSON file."""
    columns = _expected_columns(settings)
    records = []
    conversations = []
    for number, row in enumerate(rows, 1):
        origin = f"row {number} of the tasks"
        if number > limits.MAX_TASK_ROWS:
            raise DtjaxError(f"there are more than {limits.MAX_TASK_ROWS:,} tasks; keep fewer")
        if isinstance(row, Conversation):
            fields = {field.name: getattr(row, field.name) for field in dataclasses.fields(row)}
            sample = dataclasses.replace(Sample(**fields), origin=origin)
            conversations.append(without_mark(sample))
        elif isinstance(row, Mapping):
            records.append(record_in_memory(row, origin, columns))
        else:
            raise DtjaxError(
                f"{origin} is a {type(row).__name__}; give a list of dicts or Conversations,"
                " such as a DataFrame's to_dict('records')"
            )
    records = [record for record in records if not record.is_empty]
    if conversations and not records:
        return conversations
    return conversations + _read_rows(records, "the list of tasks", settings)


def _chosen_columns(settings: ColumnSettings) -> dict[str, str]:
    """Returns the column that the user named for each field, if any."""
    flags = {field: getattr(settings, f"{field}_column", None) for field in _USUAL_COLUMNS}
    return {field: normalize_name(name) for field, name in flags.items() if name}


def _columns_by_field(settings: ColumnSettings) -> _ColumnsByField:
    chosen = _chosen_columns(settings)
    by_field = {}
    for field, usual in _USUAL_COLUMNS.items():
        # One column serves one field, except that the output may also be the reference.
        rivals = [other for other in chosen if {field, other} != {"output", "reference"}]
        taken = [chosen[other] for other in rivals]
        free = [name for name in usual if name not in taken]
        by_field[field] = [chosen[field]] if field in chosen else free
    return by_field


def _expected_columns(settings: ColumnSettings) -> Columns:
    by_field = _columns_by_field(settings)
    return Columns(
        identifying=[*by_field["instruction"], *openai_chat.MESSAGE_COLUMNS],
        known=[*openai_chat.COLUMNS, *(name for names in by_field.values() for name in names)],
        expected=by_field["input"],
        cure="name the columns instruction and input, or set --instruction_column",
        recognises=format_of,
    )


def _read_rows(records: Sequence[Record], source: str, settings: ColumnSettings) -> list[Sample]:
    if not records:
        raise DtjaxError(f"{source} holds no tasks; add rows with an instruction and an input")
    present = dict.fromkeys(name for record in records for name in record.cells)
    for field, name in _chosen_columns(settings).items():
        if name not in present:
            raise DtjaxError(
                f"{source} has no column {name!r}; give --{field}_column one of"
                f" {quote_names(present)}"
            )
    by_field = _columns_by_field(settings)
    entries = joined(entry for record in records for entry in _entries(record, by_field))
    rows = [row for entry in entries if (row := _read_row(entry, by_field))]
    if not settings.input_column:
        _refuse_data_under_another_name(rows)
    _warn_of_unread_columns(rows, source)
    return [row.task for row in rows]


def _entries(record: Record, by_field: _ColumnsByField) -> list[Entry]:
    reader = None if _find_column(record, "instruction", by_field) else format_of(record.cells)
    return entries_in(record, reader) if reader else [Entry(record)]


def _read_row(entry: Entry, by_field: _ColumnsByField) -> _Row | None:
    record = entry.record
    instruction = _find_column(record, "instruction", by_field)
    if instruction:
        data = _find_column(record, "input", by_field)
        task = Sample.of_task(record.text(instruction), record.text(data))
        row = _Row(task, record.unread([instruction, data]))
    elif entry.reader:
        log = read_log(entry.reader, entry.rows, record)
        if log is None:
            return None
        sample, unread = last_turn(log, record.origin)
        if log.columns is None:
            return _Row(sample, unread)
        row = _Row(sample, record.unread(log.columns) + unread)
    else:
        raise DtjaxError(
            f"{record.origin} has no instruction or messages, only"
            f" {quote_names(filter(record.has, record.cells))}; add one, or set"
            " --instruction_column"
        )
    return _with_optional_fields(row, record, by_field)


def _with_optional_fields(row: _Row, record: Record, by_field: _ColumnsByField) -> _Row:
    """Adds the fields that tasks and logs share: output, reference, injection and witness."""
    output = "" if not row.task.reply.is_empty else _find_column(record, "output", by_field)
    reference = _find_column(record, "reference", by_field)
    injection = _find_column(record, "injection", by_field)
    witness = _find_column(record, "witness", by_field)
    if bool(injection) != bool(witness):
        raise DtjaxError(
            f"{record.origin} has only one of injection and witness; give both or neither"
        )
    if output == reference and isinstance(record.cells.get(output), dict | list):
        output = ""
    accepted = read_reference(record.cells.get(reference), f"the {reference} of {record.origin}")
    task = dataclasses.replace(
        row.task,
        reply=parse_reply(record.text(output)) if output else row.task.reply,
        reference=accepted,
        injection=record.text(injection),
        witness=record.text(witness),
        origin=record.origin,
    )
    read = (output, reference, injection, witness)
    return _Row(without_mark(task), [name for name in row.unread if name not in read])


def _find_column(record: Record, field: str, by_field: _ColumnsByField) -> str:
    """Returns the column that holds `field` in this row, or "" if none is filled."""
    # "[]" is an empty list of messages or tools, but as an input it is text like any other.
    candidates = [name for name in by_field[field] if record.has(name)]
    candidates = candidates or [n for n in by_field[field] if record.cells.get(n) in ("[]", "{}")]
    if not candidates:
        return ""
    first, *others = candidates
    differing = [name for name in others if record.cells[name] != record.cells[first]]
    if differing and first != field:  # the field's own name wins, and the other is reported
        raise DtjaxError(
            f"{record.origin} has both {first} and {differing[0]}; choose with --{field}_column"
        )
    return first


def _refuse_data_under_another_name(rows: Sequence[_Row]) -> None:
    """Refuses an unread column that is filled mainly in the rows that have no data.

    Those rows would go untested. A column that is filled everywhere is more likely a label.
    """
    with_data = [row for row in rows if row.task.input]
    without_data = [row for row in rows if not row.task.input]
    counts_with_data = _count_unread(with_data)
    for name, count in _count_unread(without_data).items():
        share_with_data = counts_with_data[name] / max(len(with_data), 1)
        if share_with_data < count / len(without_data) / 2:
            origin = next(row.task.origin for row in without_data if name in row.unread)
            raise DtjaxError(
                f"{origin} has {name!r} but no input; set --input_column to the data's column,"
                " or remove this one"
            )


def _warn_of_unread_columns(rows: Sequence[_Row], source: str) -> None:
    counts = _count_unread(rows)
    if not counts:
        return
    listed = ", ".join(f"{name!r} ({count} of {len(rows)} rows)" for name, count in counts.items())
    if any(row.task.logged for row in rows):
        cure = "put what the model sees into the messages or documents"
    else:
        cure = "put what the model sees into the instruction or the input (--input_column)"
    progress.warn(
        f"these columns of {source} are not read: {listed}; {cure}, and name a column of right"
        " answers with --reference_column"
    )


def _count_unread(rows: Sequence[_Row]) -> collections.Counter[str]:
    return collections.Counter(name for row in rows for name in dict.fromkeys(row.unread))
