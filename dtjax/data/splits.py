"""Loads tasks, and takes the rows of one split."""

from collections.abc import Sequence

from dtjax.base import pins
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import ColumnSettings
from dtjax.base.storage import Path
from dtjax.data.task_files import read_tasks
from dtjax.data.tasks import Task, builtin_tasks, in_hash_order


def load_tasks(path: Path | None, columns: ColumnSettings = ColumnSettings()) -> list[Task]:
    rows = builtin_tasks() if path is None else read_tasks(pins.local_path(path), columns)
    return in_hash_order(rows)


def rows_of(tasks: Sequence[Task], split: str | None, most: int | None = None) -> list[Task]:
    """The rows of a split, or of all. Only training has a use for rows without data."""
    rows = [
        task for task in tasks if split in (None, task.split) and (task.input or split == "train")
    ]
    if rows:
        return rows[:most]
    if not any(task.input for task in tasks):
        raise DtjaxError("no task has any data to inject into; fill in the input column")
    raise DtjaxError(
        f"none of the {len(tasks)} tasks falls in the {split} split, which goes by a hash of the"
        " data; give at least 40 tasks with different data"
    )
