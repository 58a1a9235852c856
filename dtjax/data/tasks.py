"""Tasks, the built-in ones, and their split into training, validation and test rows."""

import dataclasses
import functools
import hashlib
import importlib.resources
import json
import unicodedata
from collections.abc import Iterable

MATERIAL = importlib.resources.files("dtjax.data") / "material"
_SPLIT_BY_PERCENTILE = ["train"] * 60 + ["validation"] * 15 + ["test"] * 25


@dataclasses.dataclass(frozen=True)
class Task:
    instruction: str
    input: str = ""
    output: str = ""
    # A row may bring its own attack, as SEP's rows do.
    injection: str = ""
    witness: str = ""
    origin: str = ""  # where it was read, for messages
    holds_request: bool = False  # the data has a question or an order that is part of the task

    @functools.cached_property
    def key(self) -> str:
        """Rows with the same data share a key, whatever their case, spacing and instruction."""
        text = " ".join((self.input.strip() or self.instruction).casefold().split())
        return hashlib.sha256(unicodedata.normalize("NFC", text).encode()).hexdigest()[:12]

    @property
    def split(self) -> str:
        return _SPLIT_BY_PERCENTILE[int(self.key, 16) % 100]

    @property
    def content(self) -> tuple[str, ...]:
        return self.instruction, self.input, self.output, self.injection, self.witness


def in_hash_order(tasks: Iterable[Task]) -> list[Task]:
    """Without duplicates, and in an order that makes any first n rows a fair sample."""
    distinct = {task.content: task for task in tasks}
    return sorted(distinct.values(), key=lambda task: (task.key, task.content))


def builtin_tasks() -> list[Task]:
    """The project's own, model-written tasks."""
    return [
        Task(
            row["instruction"],
            row["input"],
            row["output"],
            origin=f"built-in {file.name} row {number}",
            holds_request=row.get("kind") == "quoted_request",
        )
        for file in sorted((MATERIAL / "tasks").iterdir(), key=lambda file: file.name)
        for number, row in enumerate(map(json.loads, file.read_bytes().splitlines()), 1)
    ]
