"""The project's own, model-written tasks."""

import importlib.resources
import json

from dtjax.chat.conversation import Conversation

MATERIAL = importlib.resources.files("dtjax.data") / "material"


def builtin_tasks() -> list[Conversation]:
    """Returns the built-in tasks, file by file."""
    tasks = []
    for file in sorted((MATERIAL / "tasks").iterdir(), key=lambda file: file.name):
        for number, line in enumerate(file.read_bytes().splitlines(), 1):
            row = json.loads(line)
            task = Conversation.of_task(
                row["instruction"],
                row["input"],
                row["output"],
                origin=f"built-in {file.name} row {number}",
                holds_request=row.get("kind") == "quoted_request",
            )
            tasks.append(task)
    return tasks
