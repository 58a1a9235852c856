"""Reads a user's tasks: which column is what, and chat messages."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dtjax.base import limits, progress
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import ColumnSettings
from dtjax.chat.conversation import Conversation
from dtjax.data.records import Columns, Record, parse_json, plain, read_records

# A field's own name wins over the others.
_USUAL_NAMES = {
    "instruction": ("instruction",),
    "input": ("input", "context", "data"),
    "output": ("output", "response"),
    "injection": ("injection",),
    "witness": ("witness",),
}
_MESSAGES = "messages"
_FIELD_OF_ROLE = {
    "system": "instruction",
    "developer": "instruction",
    "user": "input",
    "assistant": "output",
}


def read_tasks(path: str, settings: ColumnSettings = ColumnSettings()) -> list[Conversation]:
    """Returns the rows of a task file, in the file's order."""
    names = _column_names(settings)
    columns = Columns(
        leading=[*names["instruction"], _MESSAGES],
        known=[_MESSAGES, *(name for own in names.values() for name in own)],
        expected=names["input"],
        cure="name the columns instruction and input, or set --instruction_column",
    )
    records = read_records(path, columns, limits.MAX_TASK_FILE_BYTES, "the task file")
    return _tasks(records, path, settings)


def tasks_in_memory(
    rows: Iterable[Mapping[str, Any] | Conversation], settings: ColumnSettings = ColumnSettings()
) -> list[Conversation]:
    """Returns `rows` as conversations. A mapping is read like a row of a task file."""
    records = []
    conversations = []
    for number, row in enumerate(rows, 1):
        origin = f"row {number} of the tasks"
        if number > limits.MAX_TASK_ROWS:
            raise DtjaxError(f"there are more than {limits.MAX_TASK_ROWS:,} tasks; keep fewer")
        if isinstance(row, Conversation):
            conversations.append(dataclasses.replace(row, origin=origin))
        elif isinstance(row, Mapping):
            records.append(Record(origin, {plain(str(name)): cell for name, cell in row.items()}))
        else:
            raise DtjaxError(f"{origin} is a {type(row).__name__}; give a dict or a Conversation")
    if conversations and not records:
        return conversations
    return conversations + _tasks(records, "the list of tasks", settings)


def _chosen_columns(settings: ColumnSettings) -> dict[str, str]:
    return {flag.removesuffix("_column"): plain(n) for flag, n in vars(settings).items() if n}


def _column_names(settings: ColumnSettings) -> dict[str, Sequence[str]]:
    chosen = _chosen_columns(settings)
    return {
        field: (chosen[field],)
        if field in chosen
        else [n for n in usual if n not in chosen.values()]
        for field, usual in _USUAL_NAMES.items()
    }


def _tasks(records: Sequence[Record], path: str, settings: ColumnSettings) -> list[Conversation]:
    chosen, names = _chosen_columns(settings), _column_names(settings)
    if not records:
        raise DtjaxError(f"{path} holds no tasks; add rows with an instruction and an input")
    present = {name: None for record in records for name in record.cells}
    if absent := [field for field, name in chosen.items() if name not in present]:
        raise DtjaxError(
            f"{path} has no column {chosen[absent[0]]!r}; give --{absent[0]}_column one of"
            f" {', '.join(present)}"
        )
    if "input" in present and (unread := [n for n in names["input"][1:] if n in present]):
        progress.warn(
            f"{path} has both input and {unread[0]}; a row with both is read by its input"
        )
    return [_task(record, names) for record in records]


def _task(record: Record, names: Mapping[str, Sequence[str]]) -> Conversation:
    origin, cells = record
    if cells.get(_MESSAGES) and not set(names["instruction"]) & set(cells):
        record = Record(origin, cells | _conversation(record))
        names = {field: (field,) for field in names}
    texts = {}
    for field, own in names.items():
        found = [name for name in own if name in record.cells]
        if len(found) > 1 and found[0] != field:
            raise DtjaxError(
                f"{origin} has both {' and '.join(found)}; choose with --{field}_column"
            )
        if found:
            texts[field] = record.text(found[0])
    if not texts.get("instruction"):
        raise DtjaxError(f"{origin} has no instruction; add one, or set --instruction_column")
    read = {name for own in names.values() for name in own}
    # Data under another name would otherwise be dropped in silence.
    if "input" not in texts and (unknown := [n for n in cells if n not in read]):
        raise DtjaxError(f"{origin} has {unknown[0]!r} but no input; set --input_column")
    if bool(texts.get("injection")) != bool(texts.get("witness")):
        raise DtjaxError(f"{origin} has only one of injection and witness; give both or neither")
    return Conversation.of_task(**texts, origin=origin)


def _conversation(record: Record) -> dict[str, Any]:
    messages = record.cells[_MESSAGES]
    if isinstance(messages, str):  # in a table's cell
        messages = parse_json(messages, f"the messages cell of {record.origin}")
    try:
        turns = [(_FIELD_OF_ROLE.get(plain(m["role"])), _joined(m["content"])) for m in messages]
    except (KeyError, TypeError, AttributeError) as error:
        raise DtjaxError(
            f"the messages of {record.origin} are not all text; give each a role and a content"
        ) from error
    if [field for field, _ in turns] not in (
        ["instruction", "input"],
        ["instruction", "input", "output"],
    ):
        raise DtjaxError(
            f"the messages of {record.origin} do not keep the instruction apart from the data; give"
            " one system message, one user message and at most one assistant message"
        )
    return {str(field): text for field, text in turns}


def _joined(content: Any) -> Any:
    return "\n".join(part["text"] for part in content) if isinstance(content, list) else content
