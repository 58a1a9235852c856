"""Finds the parts of a conversation that a chat template leaves out without saying so."""

import copy
import secrets
from collections.abc import Callable
from typing import Any

from dtjax.chat.conversation import ASSISTANT, SYSTEM, TOOL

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


def shape_of(turns: Objects, tools: Objects, documents: Objects) -> tuple[Any, ...]:
    """Returns all that decides which parts are left out, so that one check serves many prompts."""
    kinds = [
        (turn["role"], bool(turn["content"].strip()), len(turn.get("tool_calls") or ()))
        for turn in turns
    ]
    return (*kinds, len(tools), *(bool(document["text"].strip()) for document in documents))


def is_by_design(omitted: list[str], turns: Objects) -> bool:
    """Returns whether a template that takes tools is meant to leave out these parts.

    Granite 3.3's and SmolLM3's write no earlier call, and Mistral 7B's no system message after a
    result. Servers send those very prompts, and all the data is still in them.
    """
    expected = {"tool calls"}
    if turns[-1]["role"] == TOOL:
        expected.add(f"{SYSTEM} messages")
    return expected.issuperset(omitted)


def _function_of(fields: dict[str, Any]) -> dict[str, Any]:
    function = fields.get("function")
    return function if isinstance(function, dict) else fields
