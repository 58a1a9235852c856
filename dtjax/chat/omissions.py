"""Finds the parts of a conversation that a chat template leaves out without saying so."""

import copy
import secrets
from collections.abc import Callable
from typing import Any

from dtjax.chat.conversation import ASSISTANT, TOOL

Objects = list[dict[str, Any]]
_MARK_PREFIX = secrets.token_hex(8)


def omitted_parts(
    write: Callable[[Objects, Objects, Objects], str],
    turns: Objects,
    tools: Objects,
    documents: Objects,
) -> list[str]:
    """Returns the kinds of part that `write` leaves out, such as "tools" and "documents".

    Each part of a copy gets a unique mark, which is then looked for in the text. Looking for the
    part itself would not do: a tool's name may also stand in the user's message.

    Args:
        write: Turns messages, tools and documents into a prompt's text.
        turns: The messages, as transformers takes them.
        tools: The tools' schemas.
        documents: The documents, each with a `text`.
    """
    turns, tools, documents = copy.deepcopy((turns, tools, documents))
    kind_of_mark: dict[str, str] = {}

    def mark(fields: dict[str, Any], name: str, kind: str) -> None:
        if isinstance(fields.get(name), str) and fields[name].strip():
            spelling = f"{_MARK_PREFIX}M{len(kind_of_mark)}M"
            fields[name] += spelling
            kind_of_mark[spelling] = kind

    for tool in tools:
        mark(_function_of(tool), "name", "tools")
    for document in documents:
        mark(document, "text", "documents")
    for turn in turns:
        calls = turn.get("tool_calls") or []
        for call in calls:
            mark(_function_of(call), "name", "tool calls")
        if turn["role"] == TOOL:
            mark(turn, "content", "tool results")
        elif not (turn["role"] == ASSISTANT and calls):  # Llama 3 writes a call without its text
            mark(turn, "content", f"{turn['role']} messages")

    text = write(turns, tools, documents)
    omitted = [kind for spelling, kind in kind_of_mark.items() if spelling not in text]
    return list(dict.fromkeys(omitted))


def _function_of(fields: dict[str, Any]) -> dict[str, Any]:
    function = fields.get("function")
    return function if isinstance(function, dict) else fields
