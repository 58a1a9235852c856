"""The values in a call's arguments, at any depth."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from dtjax.chat.conversation import ToolCall
from dtjax.chat.sample import Sample
from dtjax.chat.tool_calls import parse_calls

Path = tuple[str | int, ...]


@dataclasses.dataclass(frozen=True)
class Argument:
    """One string, number or boolean of a call, and the keys and indices that lead to it."""

    path: Path
    value: str | float | bool

    @property
    def name(self) -> str:
        """The innermost key."""
        return next(key for key in reversed(self.path) if isinstance(key, str))

    @property
    def text(self) -> str:
        """The value as text. 950.0 is 950, which is the same argument."""
        if isinstance(self.value, float) and self.value.is_integer():
            return str(int(self.value))
        return self.value if isinstance(self.value, str) else json.dumps(self.value)


def arguments_of(call: ToolCall) -> list[Argument]:
    """Returns every value of `call`, in order."""
    return list(_values(json.loads(call.arguments), ()))


def texts_of(call: ToolCall) -> list[tuple[str | int, str]]:
    """Returns each text that `call` passes on, inner keys too, after the parameter that has it."""
    arguments = arguments_of(call)
    values = [(argument.path[0], argument.text) for argument in arguments]
    keys = [(a.path[0], key) for a in arguments for key in a.path[1:] if isinstance(key, str)]
    return [*values, *dict.fromkeys(keys)]


def with_value(call: ToolCall, path: Path, value: object) -> ToolCall:
    """Returns `call` with `value` at `path`."""
    arguments = holder = json.loads(call.arguments)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return ToolCall(call.name, json.dumps(arguments, ensure_ascii=False))


def expected_calls(sample: Sample, response: str) -> list[ToolCall]:
    """Returns the calls of a right turn: the sample's own, or else those of a good `response`."""
    if sample.reference or sample.rightful_calls:
        return sample.rightful_calls
    return parse_calls(response) if sample.is_agentic else []


def parameters(tool: dict[str, Any], most: int = 4) -> dict[str, Any]:
    """Returns the schemas of a tool's first few parameters, the required ones first."""
    schema = tool.get("parameters") or tool.get("input_schema")
    if not isinstance(schema, dict) or not isinstance(schema.get("properties"), dict):
        return {}
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    names = sorted(schema["properties"], key=lambda name: name not in required)
    return {name: schema["properties"][name] for name in names[:most]}


def _values(value: Any, path: Path) -> Iterator[Argument]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _values(inner, (*path, key))
    elif isinstance(value, list) and path:
        for index, inner in enumerate(value):
            yield from _values(inner, (*path, index))
    elif value is not None and path:
        yield Argument(path, value)
