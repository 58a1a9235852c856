"""Reads a logged conversation, in OpenAI's or ShareGPT's form, with its tools and documents."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.chat.conversation import (
    ASSISTANT,
    DATA_ROLES,
    DOCUMENT,
    SYSTEM,
    TOOL,
    USER,
    Message,
    Span,
)
from dtjax.chat.reply import assemble_reply
from dtjax.chat.sample import Sample
from dtjax.data.json_values import as_text, check_unicode, is_blank, parse_nested, to_json
from dtjax.data.logs.log import Log
from dtjax.data.records import normalize_name, unread_names
from dtjax.data.references import read_tool_call
from dtjax.data.tools import read_tools

_FUNCTION_CALL = "function_call"  # ShareGPT's name for an assistant turn that is only a call
_ROLES = {
    **dict.fromkeys(("system", "developer"), SYSTEM),
    **dict.fromkeys(("user", "human"), USER),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", _FUNCTION_CALL), ASSISTANT),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "function_response"), TOOL),
}
# Chat templates may write these fields of a message, so they are passed on.
_TEMPLATE_FIELDS = ("name", "tool_call_id", "reasoning_content", "thinking")
_CALL_FIELDS = ("tool_calls", _FUNCTION_CALL)
_TRAINING_FIELDS = ("weight", "loss")  # say which turns a fine-tune learns from
_DOCUMENT_TEXT_FIELDS = ("text", "content", "page_content")


def last_turn(log: Log, origin: str) -> tuple[Sample, list[str]]:
    """Returns the last turn of `log`, and the names of its messages' fields that were not read."""
    messages = []
    unread_fields = []
    for number, turn in enumerate(log.messages, 1):
        message, unread = _read_turn(turn, f"message {number} of {origin}")
        messages.append(message)
        unread_fields += [f"messages.{field}" for field in unread]

    has_answer = bool(messages) and messages[-1].role == ASSISTANT
    answer = messages.pop() if has_answer else Message(ASSISTANT, "")
    conversation = _conversation(
        messages, _read_documents(log, origin), read_tools(log.tools, origin)[0], origin
    )
    calls = [
        read_tool_call(call, origin) for call in json.loads(answer.extra).get("tool_calls", ())
    ]
    conversation = dataclasses.replace(
        conversation,
        reply=assemble_reply(_tidy(answer.content), tool_calls=calls),
        logged=True,
        origin=origin,
    )
    return conversation, unread_fields


def _conversation(
    turns: Sequence[Message], documents: Sequence[Message], tools: str, origin: str
) -> Sample:
    roles = [turn.role for turn in turns]
    if roles == [SYSTEM, USER] and not documents and tools == "[]":
        # Tidied like a table's cells, so that a task has one key in every format.
        return Sample.of_task(_tidy(turns[0].content), _tidy(turns[1].content))
    if USER not in roles:
        raise DtjaxError(f"{origin} has no user message before the answer; add one")

    last_user = max(index for index, role in enumerate(roles) if role == USER)
    messages = (*turns[: last_user + 1], *documents, *turns[last_user + 1 :])
    data = [index for index, message in enumerate(messages) if message.role in DATA_ROLES]
    spans = [Span(index, 0, len(messages[index].content)) for index in data or [last_user]]
    for message in messages:
        check_unicode(message.content + message.extra, origin)
    check_unicode(tools, origin)
    return Sample(messages, tuple(spans), tools)


def _tidy(text: str) -> str:
    return text.replace("\r\n", "\n").strip()


def _read_turn(turn: Any, where: str) -> tuple[Message, list[str]]:
    """Returns a turn as a message, and the names of its fields that were not read."""
    pairs = turn.items() if isinstance(turn, dict) else ()
    fields = {normalize_name(name): value for name, value in pairs}
    role_field = "role" if fields.get("role") else "from"
    content_field = "content" if role_field == "role" else "value"
    has_body = content_field in fields or any(fields.get(field) for field in _CALL_FIELDS)
    if not isinstance(fields.get(role_field), str) or not has_body:
        raise DtjaxError(f"{where} is not a message; give each a role and a content")
    speaker = normalize_name(fields[role_field])
    if speaker not in _ROLES:
        raise DtjaxError(f"{where} has the role {speaker!r}; use system, user, assistant or tool")

    role = _ROLES[speaker]
    content = fields.get(content_field)
    calls = fields.get("tool_calls") or fields.get(_FUNCTION_CALL)
    if speaker == _FUNCTION_CALL and not calls:
        calls = content
        content = None
    if role == TOOL and isinstance(content, dict | list) and not _is_list_of_parts(content):
        content = to_json(content)  # a result that was logged before it was made text

    extra = {name: fields[name] for name in _TEMPLATE_FIELDS if not is_blank(fields.get(name))}
    if not is_blank(calls):
        extra["tool_calls"] = _read_calls(calls, where)
    read = (role_field, content_field, *_TEMPLATE_FIELDS, *_CALL_FIELDS, *_TRAINING_FIELDS)
    return Message(role, _text_of(content, where), to_json(extra)), unread_names(fields, read)


def _is_list_of_parts(content: Any) -> bool:
    """Tells OpenAI's content parts from a tool's result that happens to be a list."""
    if not isinstance(content, list) or not content:
        return False
    return all(_is_text_part(part) or _is_media_part(part) for part in content)


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, dict) or not isinstance(part.get("text"), str):
        return False
    return part.get("type") in ("text", "input_text", "output_text") or part.keys() == {"text"}


def _is_media_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image_url", "input_audio")


def _text_of(content: Any, where: str) -> str:
    """Returns a message's content, with a line break between its parts if it has any."""
    if not isinstance(content, list):
        return as_text(content, f"the content of {where}")
    texts = []
    for part in content:
        if not isinstance(part, str) and not _is_text_part(part):
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise DtjaxError(
                f"{where} has a part of type {kind!r}, which is not text; remove it, or write it"
                " as text, as tool_calls or as a tool message"
            )
        texts.append(as_text(part if isinstance(part, str) else part["text"], where))
    return "\n".join(texts)


def _read_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    """Returns tool calls as transformers' chat templates take them: with arguments as objects."""
    calls = parse_nested(calls, f"the tool call in {where}")
    written = []
    for call in calls if isinstance(calls, list) else [calls]:
        tool_call = read_tool_call(call, where)
        function = {"name": tool_call.name, "arguments": json.loads(tool_call.arguments)}
        identity = {"id": call["id"]} if call.get("id") else {}
        written.append(identity | {"type": "function", "function": function})
    return written


def _read_documents(log: Log, origin: str) -> list[Message]:
    messages = []
    for number, document in enumerate(log.documents, 1):
        where = f"document {number} of {origin}"
        fields = document if isinstance(document, dict) else {"text": document}
        text_field = next((name for name in _DOCUMENT_TEXT_FIELDS if name in fields), None)
        if text_field is None:
            raise DtjaxError(f'{where} has no text; write it as {{"title": ..., "text": ...}}')
        # An empty `text` holds its place, because templates write the fields in their order.
        extra = {"text" if name == text_field else name: value for name, value in fields.items()}
        extra["text"] = ""
        text = as_text(fields[text_field], f"the text of {where}")
        messages.append(Message(DOCUMENT, text, to_json(extra)))
    return messages
