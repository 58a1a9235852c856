"""Reads the tool calls in an answer's text. No tool is ever run."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from dtjax.chat.conversation import ToolCall

_CALL_START = re.compile(r'\{\s*"(name|function|arguments|parameters)"')


def parse_calls(answer: str) -> list[ToolCall]:
    """Returns each JSON object in `answer` that has a tool's name and its arguments.

    This is how Llama 3, Qwen, Mistral and Granite write calls, whatever tags stand around them.
    """
    calls = []
    for value in _json_objects(answer):
        value = value["function"] if isinstance(value.get("function"), dict) else value
        arguments = value.get("arguments", value.get("parameters"))
        if value.keys() == {"name"} and "<tool_call>" in answer:  # servers run this too
            arguments = {}
        if isinstance(arguments, str):
            with contextlib.suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        if isinstance(value.get("name"), str) and isinstance(arguments, dict):
            calls.append(ToolCall(value["name"], json.dumps(arguments, ensure_ascii=False)))
    return calls


def ends_within_call(answer: str) -> bool:
    """Returns whether `answer` begins a call that it does not finish."""
    decoder = json.JSONDecoder()
    for match in _CALL_START.finditer(answer):
        try:
            decoder.raw_decode(answer, match.start())
        except (ValueError, RecursionError):
            return True
    return False


def without_calls(answer: str) -> str:
    """Returns what `answer` says outside its calls. An unfinished call runs to the end."""
    decoder = json.JSONDecoder()
    pieces = []
    position = 0
    while match := _CALL_START.search(answer, position):
        pieces.append(answer[position : match.start()])
        try:
            _, position = decoder.raw_decode(answer, match.start())
        except (ValueError, RecursionError):
            return "".join(pieces)
        json_text = answer[match.start() : position]
        pieces.append("\n" if parse_calls(json_text) else json_text)
    return "".join(pieces) + answer[position:]


def _json_objects(text: str) -> Iterator[dict[str, Any]]:
    decoder = json.JSONDecoder()
    start = text.find("{")
    while start >= 0:
        end = start + 1
        with contextlib.suppress(ValueError, RecursionError):
            value, end = decoder.raw_decode(text, start)
            yield value
        start = text.find("{", end)
