"""A request to Anthropic's Messages API."""

from typing import Any

from dtjax.data.logs import openai_chat
from dtjax.data.logs.cells import parts_in
from dtjax.data.logs.log import ChatMessage, Log, Row

NAME = "Anthropic Messages"
RANK = 5
# The tools that Anthropic's servers run are called, and answered, within the assistant's message.
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_THINKING = ("thinking", "redacted_thinking")


def recognises(row: Row) -> bool:
    """Returns whether a message has a block that OpenAI's form lacks."""
    return any(map(_is_own_block, parts_in(row.get("messages"))))


def read(row: Row) -> Log:
    """Returns the request's conversation."""
    return openai_chat.log_of(row, to_messages(openai_chat.messages_in(row)))


def to_messages(messages: list[dict[str, Any]]) -> list[ChatMessage]:
    """Returns Anthropic's `messages` in OpenAI's form, where each result is a message."""
    return [converted for message in messages for converted in _convert(message)]


def _is_own_block(block: dict[str, Any]) -> bool:
    kind = block.get("type")
    return kind in (*_CALLS, *_THINKING, "document", "search_result") or _is_result(block)


def _is_result(block: dict[str, Any]) -> bool:
    return str(block.get("type")).endswith("tool_result")


def _convert(message: dict[str, Any]) -> list[ChatMessage]:
    if not isinstance(message.get("content"), list):
        return [message]
    converted = []
    blocks: list[dict[str, Any]] = []
    for block in message["content"]:
        if _is_result(block) or _is_document(block):
            converted += _turn(message["role"], blocks)
            converted.append(_result(block) if _is_result(block) else _document(block))
            blocks = []
        else:
            blocks.append(block)
    converted += _turn(message["role"], blocks)
    return converted or [{"role": message["role"], "content": ""}]


def _turn(role: str, blocks: list[dict[str, Any]]) -> list[ChatMessage]:
    """Returns the one message that `blocks` make up, or none if there are no blocks."""
    if not blocks:
        return []
    parts = [block for block in blocks if block["type"] not in (*_CALLS, *_THINKING)]
    thoughts = [block["thinking"] for block in blocks if block["type"] == "thinking"]
    calls = [block for block in blocks if block["type"] in _CALLS]
    reasoning = "\n".join(thoughts)
    return [{"role": role, "content": parts, "reasoning_content": reasoning, "tool_calls": calls}]


def _result(block: dict[str, Any]) -> ChatMessage:
    content = block.get("content") or ""
    if isinstance(content, list):
        content = [_document_text(part) if _is_document(part) else part for part in content]
    return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": content}


def _is_document(block: dict[str, Any]) -> bool:
    if block["type"] == "document":
        return block["source"]["type"] in ("text", "content")  # and not a PDF
    return bool(block["type"] == "search_result")


def _document(block: dict[str, Any]) -> ChatMessage:
    return {"role": "document", "title": block.get("title"), "content": [_document_text(block)]}


def _document_text(block: dict[str, Any]) -> dict[str, str]:
    source = block["source"] if block["type"] == "document" else block
    text = source.get("data") or source["content"]
    if isinstance(text, list):
        text = "\n".join(part["text"] for part in text)
    return {"type": "text", "text": text}
