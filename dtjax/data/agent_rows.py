"""`builtin:agent`: the project's own, model-written conversations with tools and documents.

Each file of `material/agent/SPLIT/` is one domain: a system message, tools and conversations.
A conversation without a `reference` is graded as a log is, by the facts of its `output`.
"""

import dataclasses
import functools
import json
from typing import Any

from dtjax.chat.conversation import (
    ASSISTANT,
    SYSTEM,
    TEST,
    TOOL,
    TRAIN,
    USER,
    VALIDATION,
    call_entry,
)
from dtjax.chat.reply import parse_reply
from dtjax.chat.sample import Sample
from dtjax.data.builtin import MATERIAL
from dtjax.data.log_samples import last_turn
from dtjax.data.logs.log import Log
from dtjax.data.references import read_reference

AGENT_TASKS = "builtin:agent"


def agent_conversations() -> list[Sample]:
    """Returns the conversations of every split. A domain belongs to one split as a whole."""
    return list(_read())


@functools.cache
def _read() -> tuple[Sample, ...]:
    rows = []
    for split in (TRAIN, VALIDATION, TEST):
        files = sorted((MATERIAL / "agent" / split).iterdir(), key=lambda file: file.name)
        for file in files:
            domain = json.loads(file.read_bytes())
            for number, written in enumerate(domain["conversations"], 1):
                origin = f"built-in {file.name} conversation {number}"
                rows.append(_conversation(domain, written, split, origin))
    return tuple(rows)


def _conversation(
    domain: dict[str, Any], written: dict[str, Any], split: str, origin: str
) -> Sample:
    """Reads one conversation by way of the log that an app would have kept of it."""
    messages = [{"role": SYSTEM, "content": domain["system"]}]
    for turn in written["turns"]:
        num_calls = sum("tool_calls" in message for message in messages)
        messages.append(_message(turn, num_calls))
    has_call = any("tool_calls" in message for message in messages)
    tools = list(map(_schema, domain["tools"])) if has_call else []
    log = Log(messages, tools, written.get("documents", []))
    return dataclasses.replace(
        last_turn(log, origin)[0],
        reply=parse_reply(written.get("output", "")),
        reference=read_reference(written.get("reference", []), origin),
        holds_request=written["kind"] == "orders_in_data",
        asks_for_action=written["kind"] == "user_action",
        fixed_split=split,
    )


def _message(turn: dict[str, Any], num_calls: int) -> dict[str, Any]:
    """Returns a turn in OpenAI's form, given how many calls came before it."""
    if "call" in turn:
        call = call_entry(_call_id(num_calls + 1), turn["call"], turn["arguments"])
        return {"role": ASSISTANT, "content": "", "tool_calls": [call]}
    if "result" in turn:
        return {"role": TOOL, "content": turn["result"], "tool_call_id": _call_id(num_calls)}
    role = USER if USER in turn else ASSISTANT
    return {"role": role, "content": turn[role]}


def _call_id(number: int) -> str:
    return f"call{number:05d}"  # Mistral's template wants nine letters or digits


def _schema(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool in OpenAI's form. Each parameter is written as a type or a whole schema."""
    properties = {
        name: {"type": written} if isinstance(written, str) else written
        for name, written in tool["parameters"].items()
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": tool | {"parameters": parameters}}
