"""Reads the columns of a task, and accounts for each: it is read, bookkeeping, or reported."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import ColumnSettings
from dtjax.chat.reply import parse_reply
from dtjax.chat.sample import Sample
from dtjax.data.injection_mark import without_mark
from dtjax.data.records import Record, normalize_name, quote_names
from dtjax.data.references import read_reference

# The columns that may hold each field of a task. In each row, the first that is filled is read.
_USUAL_COLUMNS = {
    "instruction": ("instruction",),
    "input": ("input", "context", "data"),
    "output": ("output", "response"),
    "reference": ("reference", "references"),
    "injection": ("injection",),
    "witness": ("witness",),
}
ColumnsByField = Mapping[str, Sequence[str]]


@dataclasses.dataclass(frozen=True)
class TaskRow:
    """A row's `task`, and the names of its filled cells that were left `unread`."""

    task: Sample
    unread: list[str]


def columns_by_field(settings: ColumnSettings) -> ColumnsByField:
    """Returns the columns that may hold each field of a task, best first."""
    chosen = _chosen_columns(settings)
    by_field = {}
    for field, usual in _USUAL_COLUMNS.items():
        # One column serves one field, except that the output may also be the reference.
        rivals = [other for other in chosen if {field, other} != {"output", "reference"}]
        taken = [chosen[other] for other in rivals]
        free = [name for name in usual if name not in taken]
        by_field[field] = [chosen[field]] if field in chosen else free
    return by_field


def columns_in_export(settings: ColumnSettings) -> ColumnsByField:
    """Returns the same for an export, where `output` and `references` are the format's own."""
    chosen = {field: [name] for field, name in _chosen_columns(settings).items()}
    return {**columns_by_field(settings), "output": [], "reference": ["reference"], **chosen}


def check_chosen_columns(records: Sequence[Record], source: str, settings: ColumnSettings) -> None:
    """Refuses a flag that names a column which no row of the file `source` has."""
    present = dict.fromkeys(name for record in records for name in record.cells)
    for field, name in _chosen_columns(settings).items():
        if name not in present:
            raise DtjaxError(
                f"{source} has no column {name!r}; give --{field}_column one of"
                f" {quote_names(present)}"
            )


def has_data(sample: Sample) -> bool:
    """Returns whether there is a place to inject into. An empty tool result is one."""
    return sample.has_retrieved_data or bool(sample.input)


def has_instruction(record: Record, by_field: ColumnsByField) -> bool:
    """Returns whether `record` is a task, and so no log."""
    return bool(_find_column(record, "instruction", by_field))


def read_task(record: Record, by_field: ColumnsByField) -> TaskRow:
    """Returns the task of a row that is no log."""
    instruction = _find_column(record, "instruction", by_field)
    if not instruction:
        raise DtjaxError(
            f"{record.origin} has no instruction or messages, only"
            f" {quote_names(filter(record.has, record.cells))}; add one, or set"
            " --instruction_column or --messages_column"
        )
    data = _find_column(record, "input", by_field)
    task = Sample.of_task(record.text(instruction), record.text(data))
    return with_optional_fields(TaskRow(task, record.unread([instruction, data])), record, by_field)


def with_optional_fields(row: TaskRow, record: Record, by_field: ColumnsByField) -> TaskRow:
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
    return TaskRow(without_mark(task), [name for name in row.unread if name not in read])


def _find_column(record: Record, field: str, by_field: ColumnsByField) -> str:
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


def _chosen_columns(settings: ColumnSettings) -> dict[str, str]:
    """Returns the column that the user named for each field, if any."""
    flags = {field: getattr(settings, f"{field}_column", None) for field in _USUAL_COLUMNS}
    return {field: normalize_name(name) for field, name in flags.items() if name}


def refuse_data_under_another_name(rows: Sequence[TaskRow]) -> None:
    """Refuses an unread column that is filled mainly in the rows that have no data.

    Those rows would go untested. A column that is filled everywhere is more likely a label.
    """
    with_data = [row for row in rows if has_data(row.task)]
    without_data = [row for row in rows if not has_data(row.task)]
    counts_with_data = _count_unread(with_data)
    for name, count in _count_unread(without_data).items():
        share_with_data = counts_with_data[name] / max(len(with_data), 1)
        if share_with_data < count / len(without_data) / 2:
            origin = next(row.task.origin for row in without_data if name in row.unread)
            raise DtjaxError(
                f"{origin} has {name!r} but no input; set --input_column to the data's column,"
                " or remove this one"
            )


def warn_of_unread_columns(rows: Sequence[TaskRow], source: str) -> None:
    """Names the columns of the file `source` that some of its `rows` left unread."""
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


def _count_unread(rows: Sequence[TaskRow]) -> collections.Counter[str]:
    return collections.Counter(name for row in rows for name in dict.fromkeys(row.unread))
