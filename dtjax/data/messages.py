"""Reads one logged message, in OpenAI's form, or one retrieved document."""

import json
from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.chat.conversation import ASSISTANT, DOCUMENT, SYSTEM, TOOL, USER, Message
from dtjax.data.json_values import as_text, check_unicode, is_blank, parse_nested, to_json
from dtjax.data.records import normalize_name, unread_names
from dtjax.data.references import read_tool_call

_ROLES = {
    **dict.fromkeys(("system", "developer"), SYSTEM),
    **dict.fromkeys(("user", "human"), USER),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model"), ASSISTANT),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "function_response"), TOOL),
    "document": DOCUMENT,
}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# Chat templates may write these fields, or a server may want them back, so they are passed on.
_KEPT_FIELDS = ("name", "tool_call_id", "title", "extra_content", *REASONING_FIELDS)
_KEPT_CALL_FIELDS = ("extra_content",)  # Gemini refuses a call without the signature in it
_CALL_FIELDS = ("tool_calls", "function_call")
_TRAINING_FIELDS = ("weight", "loss")  # say which turns a fine-tune learns from
_READ_FIELDS = ("role", "content", "refusal", *_KEPT_FIELDS, *_CALL_FIELDS, *_TRAINING_FIELDS)

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_MEDIA_TYPES = ("image", "image_url", "input_image", "input_audio", "input_file")
_PART_TEXT_FIELDS = ("text", "content", "value", "refusal")
_DOCUMENT_TEXT_FIELDS = ("text", "content", "page_content")


def read_message(written: Any, where: str) -> tuple[Message, list[str]]:
    """Returns a logged message, and the names of its fields that were not read.

    Args:
        written: The message as it was logged.
        where: How an error names it.
    """
    pairs = written.items() if isinstance(written, dict) else ()
    fields = {normalize_name(name): value for name, value in pairs}
    role = _role_of(fields, where)
    content = fields.get("content") if is_blank(fields.get("refusal")) else fields["refusal"]
    if role == TOOL and isinstance(content, dict | list) and not _is_list_of_parts(content):
        content = to_json(content)  # a result that was logged before it was made text

    extra = {name: fields[name] for name in _KEPT_FIELDS if not is_blank(fields.get(name))}
    calls = fields.get("tool_calls") or fields.get("function_call")
    if not is_blank(calls):
        extra["tool_calls"] = _read_calls(calls, where)
    message = Message(role, _text_of(content, where), to_json(extra))
    check_unicode(message.extra, where)
    return message, unread_names(fields, _READ_FIELDS) + _unread_in_parts(content)


def read_document(written: Any, where: str) -> Message:
    """Returns a document that was logged as a text, or as an object with a text."""
    fields = written if isinstance(written, dict) else {"text": written}
    text_field = _field_with_text(fields, _DOCUMENT_TEXT_FIELDS)
    if text_field is None:
        raise DtjaxError(f'{where} has no text; write it as {{"title": ..., "text": ...}}')
    # An empty `text` holds its place, because templates write the fields in their order.
    extra = {"text" if name == text_field else name: value for name, value in fields.items()}
    extra["text"] = ""
    check_unicode(to_json(extra), where)
    return Message(DOCUMENT, as_text(fields[text_field], f"the text of {where}"), to_json(extra))


def _role_of(fields: dict[str, Any], where: str) -> str:
    has_body = "content" in fields or any(fields.get(name) for name in (*_CALL_FIELDS, "refusal"))
    if not isinstance(fields.get("role"), str) or not has_body:
        raise DtjaxError(f"{where} is not a message; give each a role and a content")
    speaker = normalize_name(fields["role"])
    if speaker not in _ROLES:
        raise DtjaxError(f"{where} has the role {speaker!r}; use system, user, assistant or tool")
    return _ROLES[speaker]


def _field_with_text(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """Returns the first of `names` that is filled, or else the first that is there at all."""
    present = [name for name in names if name in fields]
    filled = [name for name in present if not is_blank(fields[name])]
    return next(iter(filled or present), None)


def _text_in_part(part: Any) -> str | None:
    """Returns the text of a part of a message's content, or None if it is no text part."""
    if not isinstance(part, dict):
        return None
    if part.get("type") not in _TEXT_TYPES and part.keys() != {"text"}:
        return None
    text = part.get(_field_with_text(part, _PART_TEXT_FIELDS))
    return text if isinstance(text, str) else None


def _is_list_of_parts(content: Any) -> bool:
    """Tells content parts from a tool's result that happens to be a list."""
    if not isinstance(content, list) or not content:
        return False
    return all(_text_in_part(part) is not None or _is_media_part(part) for part in content)


def _is_media_part(part: Any) -> bool:
    if not isinstance(part, dict) or part.get("type") not in _MEDIA_TYPES:
        return False
    return part["type"] != "image" or bool(part.keys() & {"source", "data", "image"})


def _text_of(content: Any, where: str) -> str:
    """Returns a message's content, with a line break between its parts if it has any."""
    if not isinstance(content, list):
        return as_text(content, f"the content of {where}")
    texts = []
    for part in content:
        text = part if isinstance(part, str) else _text_in_part(part)
        if text is None:
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise DtjaxError(
                f"{where} has a part of type {kind!r}, which is not text; remove it, or write it"
                ' as {"type": "text", "text": ...}, as tool_calls or as a tool message'
            )
        texts.append(as_text(text, where))
    return "\n".join(texts)


def _unread_in_parts(content: Any) -> list[str]:
    parts = content if isinstance(content, list) else []
    return [
        f"content.{name}"
        for part in parts
        if isinstance(part, dict)
        for name in unread_names(part, ("type", _field_with_text(part, _PART_TEXT_FIELDS) or ""))
    ]


def _read_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    """Returns tool calls as transformers' chat templates take them: with arguments as objects."""
    calls = parse_nested(calls, f"the tool call in {where}")
    written = []
    for call in calls if isinstance(calls, list) else [calls]:
        tool_call = read_tool_call(call, where)
        function = {"name": tool_call.name, "arguments": json.loads(tool_call.arguments)}
        identity = {"id": call["id"]} if call.get("id") else {}
        kept = {name: call[name] for name in _KEPT_CALL_FIELDS if call.get(name)}
        written.append(identity | {"type": "function", "function": function} | kept)
    return written
