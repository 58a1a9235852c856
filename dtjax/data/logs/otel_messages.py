"""Messages with typed parts, as OpenTelemetry's GenAI conventions define them."""

from typing import Any

from dtjax.data.logs import anthropic, openai_chat
from dtjax.data.logs.cells import objects_in
from dtjax.data.logs.log import ChatMessage, Log, Row
from dtjax.data.logs.results import result_block

NAME = "OpenTelemetry messages"
RANK = 4
_CALLS = ("tool_call", "server_tool_call")
_RESULTS = ("tool_call_response", "server_tool_call_response")
_THOUGHTS = ("reasoning", "thinking")
# The conventions say `response`. Their first examples said `result`, which some libraries follow.
_RESULT_FIELDS = ("result", "server_tool_call_response")


def recognises(row: Row) -> bool:
    """Returns whether a message has a part of these conventions."""
    messages = objects_in(row.get("messages"))
    parts = [part for message in messages for part in objects_in(message.get("parts"))]
    has_own_field = any(part.keys() & {"content", "modality"} for part in parts)
    return has_own_field or any(part.get("type") in (*_CALLS, *_RESULTS) for part in parts)


def read(row: Row) -> Log:
    """Returns the conversation in the `messages` of `row`."""
    return openai_chat.log_of(row, to_messages(openai_chat.messages_in(row)))


def to_messages(messages: list[dict[str, Any]]) -> list[ChatMessage]:
    """Returns `messages` in OpenAI's form. One that has no parts is taken to be in it already."""
    return anthropic.to_messages([_with_blocks(message) for message in messages])


def _with_blocks(message: dict[str, Any]) -> dict[str, Any]:
    if "parts" not in message:
        return message
    return {"role": message["role"], "content": [_block(part) for part in message["parts"]]}


def _block(part: dict[str, Any]) -> dict[str, Any]:
    kind = part["type"]
    if kind in _CALLS:
        arguments = part.get("arguments") or part.get("server_tool_call")
        return {"type": "tool_use", "id": part.get("id"), "name": part["name"], "input": arguments}
    if kind in _RESULTS:
        result = part[next((name for name in _RESULT_FIELDS if name in part), "response")]
        return result_block(part.get("id"), result)
    if kind in _THOUGHTS:
        return {"type": "thinking", "thinking": part.get("content") or ""}
    if kind == "text":
        return {"type": kind, "text": part["text" if "text" in part else "content"]}
    return part
