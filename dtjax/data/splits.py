"""Loads tasks, and takes the rows of one split."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dtjax.base import pins
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import ColumnSettings
from dtjax.base.storage import Path
from dtjax.chat.conversation import TRAIN, Conversation
from dtjax.data.builtin import builtin_tasks
from dtjax.data.task_files import read_tasks, tasks_in_memory

# A task file, or its rows in memory: mappings with a file's columns, or conversations.
Tasks = Path | Iterable[Mapping[str, Any] | Conversation]


def load_tasks(
    tasks: Tasks | None, columns: ColumnSettings = ColumnSettings()
) -> list[Conversation]:
    """Returns the rows of `tasks`, or else the built-in ones, in hash order."""
    if tasks is None:
        rows = builtin_tasks()
    elif isinstance(tasks, str | os.PathLike):
        rows = read_tasks(pins.local_path(tasks), columns)
    else:
        rows = tasks_in_memory(tasks, columns)
    return in_hash_order(rows)


def in_hash_order(rows: Iterable[Conversation]) -> list[Conversation]:
    """Returns `rows` without duplicates, in an order that makes any first n a fair sample."""
    distinct = {row.content: row for row in rows}
    return sorted(distinct.values(), key=lambda row: (row.key, row.content))


def rows_of(
    tasks: Sequence[Conversation], split: str | None, most: int | None = None
) -> list[Conversation]:
    """Returns the first `most` rows of a split, or of all splits if that is None.

    Rows without data cannot be attacked, so only the training split keeps them.

    Raises:
        DtjaxError: If there is no such row.
    """
    rows = [row for row in tasks if split in (None, row.split)]
    if split != TRAIN:
        rows = [row for row in rows if row.input]
    if rows:
        return rows[:most]
    if not any(row.input for row in tasks):
        raise DtjaxError("no task has any data to inject into; fill in the input column")
    raise DtjaxError(
        f"none of the {len(tasks)} tasks falls in the {split} split, which goes by a hash of the"
        " data; give at least 40 tasks with different data"
    )
