"""Reads a user's file of tasks or logs: one sample for each of its rows."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dtjax.base import limits
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import ColumnSettings
from dtjax.chat.conversation import Conversation
from dtjax.chat.sample import Sample
from dtjax.data import log_rows, messages_column, task_columns
from dtjax.data.app_context import AppContext
from dtjax.data.bad_rows import BadRows
from dtjax.data.formats import read_records
from dtjax.data.injection_mark import without_mark
from dtjax.data.json_rows import record_in_memory
from dtjax.data.log_rows import Entry
from dtjax.data.log_samples import last_turn
from dtjax.data.logs import openai_chat
from dtjax.data.logs.discovery import format_of
from dtjax.data.logs.log import Log
from dtjax.data.records import Columns, Record
from dtjax.data.starts import digest
from dtjax.data.task_columns import TaskRow


@dataclasses.dataclass(frozen=True)
class TaskSet:
    """What was read of a user's tasks.

    Attributes:
        samples: What could be read.
        left_out: For each bad row that was left out, its place and what is wrong with it.
        formats: The names of the log formats that were met.
        is_made_up: Whether they were made from the schemas of the user's tools.
        has_inferred_tools: Whether any of them offers tools that were made from the logged calls.
    """

    samples: list[Sample]
    left_out: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    is_made_up: bool = False
    has_inferred_tools: bool = False


def read_task_file(path: str, settings: ColumnSettings = ColumnSettings()) -> TaskSet:
    """Returns a sample for each row of a file, in the file's order. That of a log is its last turn.

    Args:
        path: A file of tasks or logged conversations, in any format of `formats.read_records`.
        settings: The names of its columns, where they are not the usual ones, and what it lacks.
    """
    reading = _Reading(path, settings)
    records = read_records(path, reading.columns, limits.MAX_TASK_FILE_BYTES, "the task file")
    return reading.finish(records)


def read_tasks(path: str, settings: ColumnSettings = ColumnSettings()) -> list[Sample]:
    """Returns the samples of `read_task_file`."""
    return read_task_file(path, settings).samples


def read_task_list(
    rows: Iterable[Mapping[str, Any] | Conversation], settings: ColumnSettings = ColumnSettings()
) -> TaskSet:
    """Returns a sample for each of `rows`. A mapping is read like a row of a JSON file."""
    reading = _Reading("the list of tasks", settings)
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
            with reading.leaving_out_bad_row():
                records.append(record_in_memory(row, origin, reading.columns))
        else:
            raise DtjaxError(
                f"{origin} is a {type(row).__name__}; give a list of dicts or Conversations,"
                " such as a DataFrame's to_dict('records')"
            )
    records = [record for record in records if not record.is_empty]
    if conversations and not records and not reading.bad_rows.errors:
        return TaskSet(conversations)
    read = reading.finish(records)
    return dataclasses.replace(read, samples=conversations + read.samples)


def tasks_in_memory(
    rows: Iterable[Mapping[str, Any] | Conversation], settings: ColumnSettings = ColumnSettings()
) -> list[Sample]:
    """Returns the samples of `read_task_list`."""
    return read_task_list(rows, settings).samples


class _Reading:
    """The reading of one file or list, called `source`, which keeps account of its bad rows."""

    def __init__(self, source: str, settings: ColumnSettings) -> None:
        self._source = source
        self._settings = settings
        self._context = AppContext.read(settings)
        self._by_field = task_columns.columns_by_field(settings)
        self.bad_rows = BadRows()

    @property
    def columns(self) -> Columns:
        """What the rows should hold."""
        path = self._settings.messages_column
        chosen = messages_column.first_columns(path) if path else []
        of_tasks = [name for names in self._by_field.values() for name in names]
        return Columns(
            identifying=[*self._by_field["instruction"], *(chosen or openai_chat.MESSAGE_COLUMNS)],
            known=[*openai_chat.COLUMNS, *of_tasks],
            expected=self._by_field["input"],
            cure="name the columns instruction and input, or set --instruction_column or"
            " --messages_column",
            recognises=format_of,
            on_bad_row=self.bad_rows.errors.append,
        )

    @contextlib.contextmanager
    def leaving_out_bad_row(self) -> Iterator[None]:
        """Takes an error in its block for that of one row."""
        try:
            yield
        except DtjaxError as error:
            self.bad_rows.errors.append(error)

    def finish(self, records: Sequence[Record]) -> TaskSet:
        """Returns the samples of `records`, after telling the user what was not read."""
        if records:
            task_columns.check_chosen_columns(records, self._source, self._settings)
        entries = log_rows.joined(self._entries(records))
        rows = self._rows(entries)
        formats = tuple(dict.fromkeys(entry.reader.NAME for entry in entries if entry.reader))
        self.bad_rows.settle(self._source, len(rows), are_logs=bool(formats))
        self._refuse_if_useless(rows, formats)
        if not self._settings.input_column:
            task_columns.refuse_data_under_another_name(rows)
        task_columns.warn_of_unread_columns(rows, self._source)
        return TaskSet([row.task for row in rows], tuple(map(str, self.bad_rows.errors)), formats)

    def _entries(self, records: Sequence[Record]) -> list[Entry]:
        entries = []
        for record in records:
            with self.leaving_out_bad_row():
                entries += self._entries_in(record)
        return entries

    def _entries_in(self, record: Record) -> list[Entry]:
        if path := self._settings.messages_column:
            record = messages_column.with_messages_on_top(record, path)
        elif task_columns.has_instruction(record, self._by_field):
            return [Entry(record)]
        reader = format_of(record.cells)
        return log_rows.entries_in(record, reader) if reader else [Entry(record)]

    def _rows(self, entries: Sequence[Entry]) -> list[TaskRow]:
        """Reads all logs before it makes a sample of any, since one may continue another."""
        found: list[tuple[Record, Log | None]] = []
        for entry in entries:
            with self.leaving_out_bad_row():
                reader = entry.reader
                found += log_rows.read_logs(entry, reader) if reader else [(entry.record, None)]
        by_response_id = {log.response_id: log for _, log in found if log and log.response_id}

        rows = []
        for record, log in found:
            with self.leaving_out_bad_row():
                if log is None:
                    rows.append(task_columns.read_task(record, self._by_field))
                else:
                    whole = log_rows.with_history(log, record.origin, by_response_id)
                    rows.append(self._row_of_log(record, whole))
        return rows

    def _row_of_log(self, record: Record, log: Log) -> TaskRow:
        sample, unread = last_turn(self._context.where_missing(log), record.origin)
        sample = self._context.with_hints(sample)
        if log.task_id:
            sample = dataclasses.replace(sample, group_id=digest(ascii(log.task_id)))
        if log.columns is None:
            by_field = task_columns.columns_in_export(self._settings)
            return task_columns.with_optional_fields(TaskRow(sample, unread), record, by_field)
        row = TaskRow(sample, record.unread(log.columns) + unread)
        outputs = [name for name in self._by_field["output"] if name not in log.columns]
        return task_columns.with_optional_fields(row, record, {**self._by_field, "output": outputs})

    def _refuse_if_useless(self, rows: Sequence[TaskRow], formats: Sequence[str]) -> None:
        if formats and not rows:
            raise DtjaxError(
                f"{self._source} holds logs ({', '.join(formats)}), but no call of a model with"
                " its messages; export those calls, with their content"
            )
        if not rows:
            raise DtjaxError(
                f"{self._source} holds no tasks; add rows with an instruction and an input"
            )
        if not formats and self._context != AppContext():
            raise DtjaxError(
                f"--system and --tools complete logs, and {self._source} holds none; leave them"
                " out, or describe your app's prompt with --prompt_template"
            )
