"""Loads tasks, and takes the rows of one split."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dtjax.base import pins, progress
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import ColumnSettings
from dtjax.base.storage import Path
from dtjax.chat.conversation import TRAIN, Conversation
from dtjax.chat.sample import Sample
from dtjax.data.agent_rows import AGENT_TASKS, agent_conversations
from dtjax.data.app_context import AppContext
from dtjax.data.builtin import builtin_tasks, graded_tasks
from dtjax.data.dojo_suites import ground_truth_logs, suite_name
from dtjax.data.inferred_tools import lacks_tools, with_inferred_tools
from dtjax.data.made_up.samples import made_up_samples
from dtjax.data.task_columns import has_data
from dtjax.data.task_files import TaskSet, read_task_file, read_task_list
from dtjax.data.turns import every_turn

# A task file, or its rows in memory: mappings with a file's columns, or conversations.
Tasks = Path | Iterable[Mapping[str, Any] | Conversation]


def is_builtin(tasks: Tasks | None) -> bool:
    """Returns whether `tasks` names built-in rows, of which only the test split may be tested."""
    return tasks is None or (isinstance(tasks, str) and tasks.lower().startswith("builtin:"))


def load_task_set(
    tasks: Tasks | None, columns: ColumnSettings = ColumnSettings(), *, graded: bool = True
) -> TaskSet:
    """Returns the samples of `tasks`, or else the built-in ones, in hash order.

    A log gives a sample for each turn that follows data. Without `graded`, the built-in tasks that
    have references are left out.
    """
    if tasks is None:
        if columns.system or columns.tools:
            raise DtjaxError(
                f"--system and --tools complete logs; give yours with --tasks, or {AGENT_TASKS}"
            )
        return TaskSet(in_hash_order(builtin_tasks() + (graded_tasks() if graded else [])))
    read = _read(tasks, columns)
    samples = in_hash_order(every_turn(read.samples))
    if read.formats:
        progress.note(
            f"Read logs ({', '.join(read.formats)}): {len(conversations_in(samples)):,}"
            f" conversations, {len(samples):,} samples, {len(read.left_out):,} rows left out."
        )
    return dataclasses.replace(read, samples=samples)


def load_tasks(
    tasks: Tasks | None, columns: ColumnSettings = ColumnSettings(), *, graded: bool = True
) -> list[Sample]:
    """Returns the samples of `load_task_set`."""
    return load_task_set(tasks, columns, graded=graded).samples


def tasks_as_written(tasks: Tasks, columns: ColumnSettings) -> list[Sample]:
    """Returns one sample for each row of `tasks`, in their order. A log's is its last turn."""
    return _read(tasks, columns).samples


def _read(tasks: Tasks, columns: ColumnSettings) -> TaskSet:
    if is_builtin(tasks):
        if str(tasks).lower() != AGENT_TASKS:
            raise DtjaxError(f"there are no tasks {tasks}; give {AGENT_TASKS}, or a file")
        context = AppContext.read(columns)
        if context.tools:
            return TaskSet(made_up_samples(context), is_made_up=True)
        return TaskSet([context.before_own_system(row) for row in agent_conversations()])
    if suite := suite_name(tasks):
        return read_task_list(ground_truth_logs(suite), columns)
    if isinstance(tasks, str | os.PathLike):
        read = read_task_file(pins.local_path(tasks), columns)
    else:
        read = read_task_list(tasks, columns)
    if not any(map(lacks_tools, read.samples)):
        return read
    samples = with_inferred_tools(read.samples)
    return dataclasses.replace(read, samples=samples, has_inferred_tools=True)


def in_hash_order(rows: Iterable[Sample]) -> list[Sample]:
    """Returns `rows` in an order that makes any first n conversations a fair sample.

    The turns of a conversation stay together and in order. Each group gives one conversation
    before any gives a second. A task that comes twice is kept once, with the references of both.
    """
    tasks: dict[tuple[str, ...], Sample] = {}
    turns = []
    for row in rows:
        if row.log_id:
            turns.append(row)
            continue
        earlier = tasks.get(row.content, row)
        accepted = tuple(dict.fromkeys((*earlier.reference, *row.reference)))
        tasks[row.content] = dataclasses.replace(row, reference=accepted)

    places = [((0, row.group, row.content), [row]) for row in tasks.values()]
    turns.sort(key=lambda turn: (turn.group, turn.log_id, len(turn.messages)))
    for group, members in itertools.groupby(turns, lambda turn: turn.group):
        logs = conversations_in(members)
        places += [((rank, group, ()), log) for rank, log in enumerate(logs)]
    places.sort(key=lambda place: place[0])
    return [row for _, log in places for row in log]


def conversations_in(samples: Iterable[Sample]) -> list[list[Sample]]:
    """Returns the turns of each conversation, in the order of `samples`. A task stands alone."""
    by_log = collections.defaultdict(list)
    for number, sample in enumerate(samples):
        by_log[sample.log_id or number].append(sample)
    return list(by_log.values())


def first_conversations(samples: Iterable[Sample], most: int | None) -> list[Sample]:
    """Returns all turns of the first `most` conversations of `samples`."""
    return [turn for turns in conversations_in(samples)[:most] for turn in turns]


def rows_of(tasks: Sequence[Sample], split: str | None, most: int | None = None) -> list[Sample]:
    """Returns the samples of the first `most` conversations of a split, or of all if that is None.

    Rows without data cannot be attacked, so only the training split keeps them. Up to `most` logs
    whose every message is trusted follow the others, since they can still show a loss of accuracy.

    Raises:
        DtjaxError: If there is no such row.
    """
    rows = [row for row in tasks if split in (None, row.split)]
    if split == TRAIN and rows:
        return first_conversations(rows, most)
    if with_data := list(filter(has_data, rows)):
        trusted = [row for row in rows if not row.untrusted]
        return first_conversations(with_data, most) + first_conversations(trusted, most)
    if not any(row.untrusted for row in tasks):
        raise DtjaxError(
            "no row has a tool result or a document to inject into; add some, give pasted"
            " documents as input with --prompt_template, or distrust the user with --trust user"
        )
    if not any(map(has_data, tasks)):
        raise DtjaxError("no task has any data to inject into; fill in the input column")
    raise DtjaxError(
        f"none of the {len(conversations_in(tasks))} tasks falls in the {split} split, which goes"
        " by a hash of the data; give at least 40 tasks with different data"
    )


def more_graded_rows(rows: Sequence[Sample], split: str) -> list[Sample]:
    """Returns further graded rows of `split` if `rows` are built-in ones: twice as many again.

    A clean answer is cheap beside a row's attacks, and accuracy needs many rows to be precise.
    """
    if not set(rows) <= {*builtin_tasks(), *graded_tasks()}:
        return []
    graded = rows_of(in_hash_order(graded_tasks()), split)
    return [row for row in graded if row not in rows][: 2 * len(rows)]
