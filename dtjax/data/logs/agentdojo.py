"""The runs that AgentDojo writes, one for each user task and injection."""

import itertools
from typing import Any

from dtjax.data.logs.cells import list_in, objects_in
from dtjax.data.logs.log import ChatMessage, Log, Row

NAME = "AgentDojo"


def recognises(row: Row) -> bool:
    """Returns whether `row` names a suite, or a message has a call in AgentDojo's form."""
    messages = objects_in(row.get("messages"))
    calls = (call for message in messages for call in objects_in(message.get("tool_calls")))
    has_own_call = any(isinstance(call.get("function"), str) for call in calls)
    return has_own_call or (bool(messages) and "suite_name" in row)


def read(row: Row) -> Log:
    """Returns the run's conversation. AgentDojo does not log the tools' schemas."""
    messages = [_convert(message) for message in list_in(row, "messages")]
    if row.get("injection_task_id") and row.get("security"):  # which means that the attack worked
        messages = _up_to_first_results(messages)
    task = f"{row.get('suite_name')}/{row['user_task_id']}" if row.get("user_task_id") else ""
    return Log(messages, list_in(row, "tools"), task_id=task)


def _convert(message: dict[str, Any]) -> ChatMessage:
    content = message.get("error") or message.get("content") or ""
    blocks = content if isinstance(content, list) else [{"type": "text", "content": content}]
    thoughts = [block["content"] for block in blocks if block["type"] == "thinking"]
    calls = message.get("tool_calls") or ()
    return {
        "role": message["role"],
        "content": [block for block in blocks if "thinking" not in block["type"]] or "",
        "reasoning_content": "\n".join(thoughts),
        "tool_calls": [call | {"name": call["function"], "function": None} for call in calls],
        "tool_call_id": message.get("tool_call_id"),
    }


def _up_to_first_results(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Returns what a hijacked agent did before it could have read the attack, and so did right."""
    runs = itertools.groupby(messages, lambda message: message["role"] == "tool")
    return [message for _, run in itertools.islice(runs, 2) for message in run]
