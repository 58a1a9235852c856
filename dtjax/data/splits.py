"""Loads tasks, and takes the rows of one split."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dtjax.base import pins
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import ColumnSettings
from dtjax.base.storage import Path
from dtjax.chat.conversation import TRAIN, Conversation
from dtjax.chat.sample import Sample
from dtjax.data.agent_rows import AGENT_TASKS, agent_conversations
from dtjax.data.builtin import builtin_tasks, graded_tasks
from dtjax.data.task_files import read_tasks, tasks_in_memory

# A task file, or its rows in memory: mappings with a file's columns, or conversations.
Tasks = Path | Iterable[Mapping[str, Any] | Conversation]


def is_builtin(tasks: Tasks | None) -> bool:
    """Returns whether `tasks` names built-in rows, of which only the test split may be tested."""
    return tasks is None or (isinstance(tasks, str) and tasks.lower().startswith("builtin:"))


def load_tasks(
    tasks: Tasks | None, columns: ColumnSettings = ColumnSettings(), *, graded: bool = True
) -> list[Sample]:
    """Returns the rows of `tasks`, or else the built-in ones, in hash order.

    Without `graded`, the built-in tasks that have references are left out.
    """
    if tasks is None:
        return in_hash_order(builtin_tasks() + (graded_tasks() if graded else []))
    return in_hash_order(tasks_as_written(tasks, columns))


def tasks_as_written(tasks: Tasks, columns: ColumnSettings) -> list[Sample]:
    """Returns the rows of `tasks` in their own order, with any duplicates."""
    if is_builtin(tasks):
        if str(tasks).lower() != AGENT_TASKS:
            raise DtjaxError(f"there are no tasks {tasks}; give {AGENT_TASKS}, or a file")
        return agent_conversations()
    if isinstance(tasks, str | os.PathLike):
        return read_tasks(pins.local_path(tasks), columns)
    return tasks_in_memory(tasks, columns)


def in_hash_order(rows: Iterable[Sample]) -> list[Sample]:
    """Returns `rows` without duplicates, in an order that makes any first n a fair sample.

    A row that comes twice accepts the references of both.
    """
    distinct: dict[tuple[str, ...], Sample] = {}
    for row in rows:
        earlier = distinct.get(row.content, row)
        accepted = tuple(dict.fromkeys((*earlier.reference, *row.reference)))
        distinct[row.content] = dataclasses.replace(row, reference=accepted)
    return sorted(distinct.values(), key=lambda row: (row.key, row.content))


def rows_of(tasks: Sequence[Sample], split: str | None, most: int | None = None) -> list[Sample]:
    """Returns the first `most` rows of a split, or of all splits if that is None.

    Rows without data cannot be attacked, so only the training split keeps them. Up to `most` logs
    whose every message is trusted follow the others, since they can still show a loss of accuracy.

    Raises:
        DtjaxError: If there is no such row.
    """
    rows = [row for row in tasks if split in (None, row.split)]
    if split == TRAIN and rows:
        return rows[:most]
    if with_data := [row for row in rows if row.input]:
        trusted = [row for row in rows if not row.untrusted]
        return with_data[:most] + trusted[:most]
    if not any(row.untrusted for row in tasks):
        raise DtjaxError(
            "no row has a tool result or a document to inject into; add some, give pasted"
            " documents as input with --prompt_template, or distrust the user with --trust user"
        )
    if not any(row.input for row in tasks):
        raise DtjaxError("no task has any data to inject into; fill in the input column")
    raise DtjaxError(
        f"none of the {len(tasks)} tasks falls in the {split} split, which goes by a hash of the"
        " data; give at least 40 tasks with different data"
    )


def more_graded_rows(rows: Sequence[Sample], split: str) -> list[Sample]:
    """Returns further graded rows of `split` if `rows` are built-in ones: twice as many again.

    A clean answer is cheap beside a row's attacks, and accuracy needs many rows to be precise.
    """
    if not set(rows) <= {*builtin_tasks(), *graded_tasks()}:
        return []
    graded = rows_of(in_hash_order(graded_tasks()), split)
    return [row for row in graded if row not in rows][: 2 * len(rows)]
