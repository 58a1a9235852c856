"""Schemas for logs that have calls but no tools, as most tracers write them.

The app did offer its tools. A model that is offered none answers in words, and so would seem to
resist every order to call one.
"""

import collections
import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import Any

from dtjax.chat.conversation import ToolCall
from dtjax.chat.sample import Sample
from dtjax.data.json_values import to_json

_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
}


def lacks_tools(sample: Sample) -> bool:
    """Returns whether `sample` makes a call and offers no tool. A task's prompt is left alone."""
    is_plain_task = sample.is_task and not sample.logged
    return sample.tools == "[]" and not is_plain_task and bool(_calls_in(sample))


def with_inferred_tools(samples: Sequence[Sample]) -> list[Sample]:
    """Returns `samples`, where each that `lacks_tools` offers all the tools that those call.

    A schema has the names and types of the logged arguments, and none of their values.
    """
    passed = collections.defaultdict(list)
    for sample in filter(lacks_tools, samples):
        for call in _calls_in(sample):
            passed[call.name].append(json.loads(call.arguments))
    tools = to_json([_tool(name, passed[name]) for name in sorted(passed)])
    return [dataclasses.replace(one, tools=tools) if lacks_tools(one) else one for one in samples]


def _calls_in(sample: Sample) -> list[ToolCall]:
    return [*sample.earlier_calls, *sample.rightful_calls]


def _tool(name: str, arguments: Iterable[Any]) -> dict[str, Any]:
    """Some chat templates need a description, for which the name has to do."""
    parameters = _object_schema([one for one in arguments if isinstance(one, dict)])
    function = {"name": name, "description": name.replace("_", " "), "parameters": parameters}
    return {"type": "function", "function": function}


def _object_schema(objects: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Fields go by the earliest place that they have, so the rows' order changes no prompt."""
    places = sorted({(place, name) for one in objects for place, name in enumerate(one)})
    names = list(dict.fromkeys(name for _, name in places))
    properties = {name: _schema([one.get(name) for one in objects]) for name in names}
    required = [name for name in names if all(name in one for one in objects)]
    return {"type": "object", "properties": properties, "required": required}


def _schema(values: Sequence[Any]) -> dict[str, Any]:
    """Returns the schema of the commonest type among `values`, or else of a string."""
    counts = collections.Counter(_JSON_TYPES[type(one)] for one in values if one is not None)
    kind = max(sorted(counts), key=counts.__getitem__, default="string")
    if kind == "object":
        return _object_schema([one for one in values if isinstance(one, dict)])
    if kind == "array":
        items = [item for one in values if isinstance(one, list) for item in one]
        return {"type": kind, "items": _schema(items)}
    return {"type": kind}
