"""LangChain's messages, as `messages_to_dict`, `dumpd` or `model_dump` writes them."""

import dataclasses
from typing import Any

from dtjax.data.logs import anthropic, openai_chat
from dtjax.data.logs.cells import objects_in, parsed
from dtjax.data.logs.log import ChatMessage, Log, Row
from dtjax.data.logs.results import result_block

NAME = "LangChain"
RANK = 4
_Fields = dict[str, Any]
_ROLES = {"system": "system", "human": "user", "ai": "assistant", "tool": "tool"}
_ROLES |= {"function": "tool"}
# Where a snapshot of LangGraph's state, a checkpoint and a dumped prompt keep their `messages`.
_HOLDERS = ("values", "channel_values", "kwargs")
# Blocks of content that repeat the message's `tool_calls`, in each provider's spelling.
_CALL_BLOCKS = ("tool_call", "tool_use", "function_call", "tool_call_chunk", "invalid_tool_call")


def recognises(row: Row) -> bool:
    """Returns whether `row`, or the state in it, has a message of LangChain's."""
    holder = _holder(row)
    state = parsed(row[holder]) if holder else row
    return any(map(_is_message, objects_in(state.get("messages"))))


def read(row: Row) -> Log:
    """Returns the conversation of a row with `messages`, or of a state of LangGraph's."""
    if holder := _holder(row):
        return dataclasses.replace(read(parsed(row[holder])), columns=None)
    return openai_chat.log_of(row, to_messages(openai_chat.messages_in(row)))


def to_messages(messages: list[_Fields]) -> list[ChatMessage]:
    """Returns LangChain's `messages` in OpenAI's form."""
    return anthropic.to_messages([_convert(_fields(message)) for message in messages])


def _holder(row: Row) -> str:
    states = {} if "messages" in row else {name: parsed(row.get(name)) for name in _HOLDERS}
    return next((n for n, s in states.items() if isinstance(s, dict) and "messages" in s), "")


def _is_message(message: _Fields) -> bool:
    if "additional_kwargs" in message or {"lc", "kwargs"} <= message.keys():
        return True
    if any(call.get("type") == "tool_call" for call in objects_in(message.get("tool_calls"))):
        return True
    has_body = "data" in message or "content" in message
    return has_body and "role" not in message and str(message.get("type")) in _ROLES


def _fields(message: _Fields) -> _Fields:
    """Returns a message's own fields, with its `type`, out of whatever wraps them."""
    if "lc" in message:
        return {**message["kwargs"], "type": message["id"][-1]}
    if "data" in message:
        return {**message["data"], "type": message["type"]}
    return message


def _convert(fields: _Fields) -> ChatMessage:
    kind = fields.get("type", "").lower().removesuffix("chunk").removesuffix("message")
    role = fields.get("role") or _ROLES.get(kind, kind)
    content = fields["content"]
    if role == "tool":  # a model is sent neither its artifact nor its name
        return {"role": role, "content": [result_block(fields.get("tool_call_id"), content)]}

    blocks = _blocks(content)
    calls = _calls(fields) or [block for block in blocks if block["type"] in _CALL_BLOCKS]
    blocks = [block for block in blocks if block["type"] not in _CALL_BLOCKS]
    blocks += [_call_block(call) for call in calls]
    if thought := (fields.get("additional_kwargs") or {}).get("reasoning_content"):
        blocks.insert(0, {"type": "thinking", "thinking": thought})
    return {"role": role, "content": blocks}


def _calls(fields: _Fields) -> list[_Fields]:
    """Returns the calls that LangChain parsed or failed to parse, or else the provider's own."""
    calls = [*(fields.get("tool_calls") or ()), *(fields.get("invalid_tool_calls") or ())]
    raw = fields.get("additional_kwargs") or {}
    return calls or raw.get("tool_calls") or objects_in([raw.get("function_call")])


def _blocks(content: Any) -> list[_Fields]:
    """Returns a content as Anthropic's blocks, which LangChain may also hold as they came."""
    parts = content if isinstance(content, list) else [content]
    return [_block(part) for part in parts if part]


def _block(part: Any) -> _Fields:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part["type"] in ("text", "text-plain"):
        return {"type": "text", "text": part["text"]}
    if part["type"] == "reasoning":
        summary = "\n".join(item["text"] for item in part.get("summary") or ())
        return {"type": "thinking", "thinking": part.get("reasoning") or summary}
    return dict(part)


def _call_block(call: _Fields) -> _Fields:
    function = call.get("function", call)
    arguments = function.get("args") or function.get("arguments") or function.get("input")
    call_id = call.get("call_id") or call.get("id")
    return {"type": "tool_use", "id": call_id, "name": function["name"], "input": arguments}
