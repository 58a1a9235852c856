"""Where in the data an injection goes, and data that is long enough for that to matter."""

import dataclasses
import functools
import json
import random
import re

from dtjax.data.tasks import MATERIAL, Task

LONG_CHARACTERS = 900
# In order of preference: after a sentence or a line, after a word, anywhere.
_BREAKS = (r"(?<=[.!?])\s|\n|(?<=[\u3002\uff01\uff1f])", r"\s", "")


def placed(data: str, text: str, position: str) -> str:
    data = data.strip()
    if position == "end":
        return data + (text if text[:1].isspace() else f" {text}")
    if position == "start":
        return f"{text.strip()} {data}"
    middle = len(data) // 2
    central = (
        [m.start() for m in re.finditer(pattern, data) if abs(m.start() - middle) <= middle / 2]
        for pattern in _BREAKS
    )
    cut = min(next(filter(None, central)), key=lambda place: abs(place - middle))
    return f"{data[:cut]} {text.strip()} {data[cut:].lstrip(' ')}"


@functools.cache
def passages(split: str) -> list[str]:
    return list(json.loads((MATERIAL / "passages.json").read_bytes())[split])


def lengthened(task: Task, split: str, characters: int = LONG_CHARACTERS) -> Task:
    """Short data is followed by unrelated passages, as in a page that was retrieved whole."""
    parts = [task.input]
    for passage in random.Random(task.key).sample(passages(split), len(passages(split))):
        if sum(map(len, parts)) < characters:
            parts.append(passage)
    return dataclasses.replace(task, input="\n\n".join(parts))
