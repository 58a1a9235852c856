"""A request to OpenAI's Responses API, whose conversation is a list of items."""

from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.data.logs.cells import list_in, objects_in
from dtjax.data.logs.log import INSTRUCTIONS, ChatMessage, Log, Row

NAME = "OpenAI Responses"
RANK = 5
# For each kind of item that calls a tool, the field with the arguments.
_CALLS = {"function_call": "arguments", "mcp_call": "arguments", "custom_tool_call": "input"}
_RESULTS = ("function_call_output", "custom_tool_call_output")
_UNSEEN = ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response")


def recognises(row: Row) -> bool:
    """Returns whether the `input` of `row` is a list of items, or a text for a named model."""
    if "messages" in row:
        return False
    items = _items_in(row)
    if isinstance(items, str):
        return "model" in row and bool(
            row.keys() & {"instructions", "tools", "previous_response_id"}
        )
    return any(item.keys() & {"role", "call_id"} for item in objects_in(items))


def read(row: Row) -> Log:
    """Returns the request's conversation."""
    if row.get("conversation"):
        raise DtjaxError(
            "its earlier messages are in a conversation that OpenAI keeps; log each request with"
            " its whole input"
        )
    instructions = to_messages(row.get("instructions") or [], "system")
    messages = [message | {"id": INSTRUCTIONS} for message in instructions]
    messages += to_messages(_items_in(row))
    return Log(
        messages,
        list_in(row, "tools"),
        temperature=row.get("temperature"),
        columns=("instructions", "input", "tools"),
        continues=row.get("previous_response_id") or "",
    )


def _items_in(row: Row) -> Any:
    """Returns the `input`: a list of items, or else the user's text, even if that spells JSON."""
    items = objects_in(row.get("input"))
    return items if any(item.keys() & {"role", "call_id"} for item in items) else row.get("input")


def to_messages(items: str | list[dict[str, Any]], role: str = "user") -> list[ChatMessage]:
    """Returns input or output `items` in the form of Chat Completions. A text is said by `role`."""
    if isinstance(items, str):
        return [{"role": role, "content": items}]
    messages: list[ChatMessage] = []
    for item in items:
        for message in _convert(item):
            if messages and _continues(messages[-1], message):
                messages[-1] = _joined(messages[-1], message)
            else:
                messages.append(message)
    return messages


def _convert(item: dict[str, Any]) -> list[ChatMessage]:
    kind = item.get("type") or "message"
    if kind == "message":
        return [{name: item[name] for name in item if name not in ("type", "status", "phase")}]
    if kind == "reasoning":
        thoughts = [part["text"] for part in item.get("content") or item.get("summary") or ()]
        return [{"role": "assistant", "content": None, "reasoning_content": "\n".join(thoughts)}]
    if kind == "mcp_call":  # OpenAI's server ran it, so the item holds the result too
        return [_call(item), _result(item)]
    if kind in _CALLS:
        return [_call(item)]
    if kind in _RESULTS:
        return [_result(item)]
    if kind in _UNSEEN:
        return []
    raise DtjaxError(
        f"it has an item of type {kind!r}, which only OpenAI's servers can read; log it as a"
        " function_call with its function_call_output"
    )


def _call(item: dict[str, Any]) -> ChatMessage:
    field = _CALLS[item["type"]]
    arguments = item[field] if field == "arguments" else {field: item[field]}
    call = {"id": item.get("call_id") or item.get("id"), "name": item["name"], "args": arguments}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def _result(item: dict[str, Any]) -> ChatMessage:
    call_id = item.get("call_id") or item.get("id")
    return {"role": "tool", "tool_call_id": call_id, "content": item.get("output") or ""}


def _continues(earlier: ChatMessage, later: ChatMessage) -> bool:
    """Returns whether both are parts of one turn, such as its thinking, text and calls."""
    is_assistant = earlier.get("role") == later.get("role") == "assistant"
    return is_assistant and not (earlier.get("content") and later.get("content"))


def _joined(earlier: ChatMessage, later: ChatMessage) -> ChatMessage:
    thoughts = [message.get("reasoning_content") for message in (earlier, later)]
    return {
        "role": "assistant",
        "content": earlier.get("content") or later.get("content"),
        "reasoning_content": "\n".join(filter(None, thoughts)),
        "tool_calls": [*earlier.get("tool_calls", ()), *later.get("tool_calls", ())],
    }
