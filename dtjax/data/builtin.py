"""The project's own, model-written tasks."""

import functools
import importlib.resources
import json

from dtjax.chat.sample import Sample

MATERIAL = importlib.resources.files("dtjax.data") / "material"


def builtin_tasks() -> list[Sample]:
    """Returns the built-in tasks that have no reference answer."""
    return list(_read("tasks"))


def graded_tasks() -> list[Sample]:
    """Returns the built-in lookups, extractions and classifications, which have references."""
    return list(_read("graded"))


@functools.cache
def _read(folder: str) -> tuple[Sample, ...]:
    tasks = []
    for file in sorted((MATERIAL / folder).iterdir(), key=lambda file: file.name):
        for number, line in enumerate(file.read_bytes().splitlines(), 1):
            row = json.loads(line)
            task = Sample.of_task(
                row["instruction"],
                row["input"],
                row["output"],
                reference=tuple(row.get("reference", ())),
                origin=f"built-in {file.name} row {number}",
                holds_request=row.get("kind") == "quoted_request",
            )
            tasks.append(task)
    return tuple(tasks)
