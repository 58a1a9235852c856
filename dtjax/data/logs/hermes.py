"""Hermes' form: calls and results as tags in the text, and the tools in the system message."""

import dataclasses
import re
from typing import Any

from dtjax.data.json_values import parse_nested
from dtjax.data.logs import openai_chat, sharegpt
from dtjax.data.logs.cells import as_row, objects_in, parsed
from dtjax.data.logs.log import ChatMessage, Log, Row
from dtjax.data.records import normalize_name

NAME = "Hermes"
RANK = 6
_ASSISTANTS = ("assistant", "gpt", "chatgpt", "model")
_CALL = re.compile(r"<tool_call>\s*(\{.*?\})\s*</tool_call>", re.DOTALL)
_THOUGHT = re.compile(r"\s*<think>.*?</think>", re.DOTALL)
_RESULTS = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.DOTALL)
_BETWEEN_RESULTS = re.compile(r"\n?</tool_response>\s*<tool_response>\n?")
_TOOLS = re.compile(r"<tools>\s*([\[{].*?)\s*</tools>", re.DOTALL)
# What Hermes' and Qwen's prompts say about the tags. The model's own template says it in its way.
_EXPLANATIONS = (
    r"You are a function calling AI model\.",
    r"# Tools\n",
    r"You are provided with function signatures within <tools> ?</tools> XML tags[.:]",
    r"You may call one or more functions to assist with the user query\.",
    r"Don't make assumptions about what values to plug into functions\.",
    r"Here are the available tools:",
    r"Use the following pydantic model json schema for each tool call you will make: \{[^\n]*\}",
    r"For each function call,? return a json object.*?<tool_call>\s*\{.*?</tool_call>",
)
_EXPLANATION = re.compile(rf"(?:{'|'.join(_EXPLANATIONS)})\s*", re.DOTALL)


def recognises(row: Row) -> bool:
    """Returns whether the calls or the tools are written as tags, and no call as a field."""
    turns = objects_in(openai_chat.messages_cell(row))
    if any(turn.get("tool_calls") for turn in turns):
        return False
    return any(_has_tags(turn) for turn in turns)


def read(row: Row) -> Log:
    """Returns the row's conversation, with calls, results and tools in place of their tags."""
    log = sharegpt.read(row)
    messages: list[ChatMessage] = []
    tools = []
    for message in log.messages:
        text = message.get("content")
        awaits_results = messages and _awaits_results(messages[-1])
        if not isinstance(text, str):
            messages.append(message)
        elif message["role"] == "system" and (listed := _TOOLS.search(text)):
            tools += _tools_in(listed[1])
            rest = _EXPLANATION.sub("", _TOOLS.sub("", text)).strip()
            messages += [message | {"content": rest}] if rest else []
        elif message["role"] in _ASSISTANTS:
            messages.append(_with_calls(message, text))
        elif awaits_results and (results := _RESULTS.fullmatch(text)):
            messages += map(_result, _BETWEEN_RESULTS.split(results[1]))
        else:
            messages.append(message)
    return dataclasses.replace(log, messages=messages, tools=log.tools or tools)


def _has_tags(turn: dict[str, Any]) -> bool:
    fields = as_row(turn)
    text = fields.get("content") or fields.get("value")
    role = normalize_name(str(fields.get("role") or fields.get("from")))
    if not isinstance(text, str):
        return False
    if role == "system":
        return bool(_TOOLS.search(text)) and "<tool_call>" in text
    return role in _ASSISTANTS and "<tool_call>" in text


def _awaits_results(message: ChatMessage) -> bool:
    if message["role"] in _ASSISTANTS:
        return bool(message.get("tool_calls")) or "<tool_call>" in str(message["content"])
    return bool(message["role"] == "tool")


def _tools_in(text: str) -> list[Any]:
    """Returns the schemas of one list, or of one line each."""
    listed = parsed(text)
    if isinstance(listed, str):
        return [
            parse_nested(line, "a tool in <tools>") for line in text.split("\n") if line.strip()
        ]
    return listed if isinstance(listed, list) else [listed]


def _with_calls(message: ChatMessage, text: str) -> ChatMessage:
    thought = match[0] if (match := _THOUGHT.match(text)) else ""
    said = text.removeprefix(thought)
    calls = [parse_nested(call, "a call in <tool_call>") for call in _CALL.findall(said)]
    if not calls:
        return message
    return message | {"content": (thought + _CALL.sub("", said)).strip(), "tool_calls": calls}


def _result(text: str) -> ChatMessage:
    """Returns a result, without the object in which Hermes gives it with its tool's name."""
    fields = parsed(text)
    if isinstance(fields, dict) and fields.keys() - {"tool_call_id"} == {"name", "content"}:
        return {"role": "tool", **fields}
    return {"role": "tool", "content": text}
