"""Builds the messages that the defense was measured on. It has no dependencies: copy it anywhere.

The export's chat template defuses every request by itself. This is for an app that fills the prompt
template with `build_messages`, or that writes prompts without the chat template.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

# The model's control tokens, and any markers of its turns that are plain text.
CONTROL_TOKENS: list[str] = []
# Each message's role and content, with {instruction} and {input} where the two texts go.
TEMPLATE: list[tuple[str, str]] = []


def _control_pattern(control_tokens: Sequence[str] = ()) -> re.Pattern[str]:
    spellings = "|".join(map(re.escape, control_tokens or CONTROL_TOKENS)) or "(?!)"
    return re.compile(f"({spellings})")


def defuse(text: str, control_tokens: Sequence[str] = ()) -> str:
    """Breaks each control token's spelling with a space. Other text is unchanged."""
    pattern = _control_pattern(control_tokens)

    def broken(match: re.Match[str]) -> str:
        return f"{match[0][0]} {match[0][1:]}" if len(match[0]) > 1 else "\ufffd"

    while pattern.search(text):  # spellings may overlap
        text = pattern.sub(broken, text)
    return text


def build_messages(instruction: str, data: str) -> list[dict[str, str]]:
    """Fills `TEMPLATE`. `instruction` is trusted, and `data`, such as a page or a mail, is not."""
    texts = {"{instruction}": instruction.strip(), "{input}": data.strip()}

    def fill(piece: str) -> str:
        # Defused after filling, since data could complete a spelling that the template begins.
        return defuse(re.sub(r"\{instruction\}|\{input\}", lambda mark: texts[mark[0]], piece))

    messages = []
    for role, content in TEMPLATE:
        pieces = _control_pattern().split(content)  # the template's control tokens are meant
        pieces[::2] = map(fill, pieces[::2])
        messages.append({"role": role, "content": "".join(pieces)})
    return messages


def defuse_conversation(
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None = None,
    documents: Sequence[Mapping[str, Any] | str] | None = None,
) -> tuple[list[Any], list[Any] | None, list[Any] | None]:
    """Returns defused copies of a request's messages, tools and documents.

    Every text is defused, whatever its role, since a model may repeat data in its own turns. The
    copies also have the form that was measured: each content is one text, a `developer` message
    is a system message, and a document is an object. Absent or empty tools and documents are None.

    Args:
        messages: Messages in OpenAI's form, as dictionaries.
        tools: The tools' JSON schemas.
        documents: Texts, or objects with a `text` and perhaps a `title`.

    Raises:
        ValueError: A content has a part that is not text, or a call's arguments are not JSON.
        TypeError: A value is of a kind that JSON cannot hold, whose text could not be checked.
    """
    objects = [{"text": item} if isinstance(item, str) else item for item in documents or ()]
    safe_messages = [_defuse_message(message) for message in messages]
    return safe_messages, _defuse_all(tools or None), _defuse_all(objects or None)


def _defuse_message(message: Mapping[str, Any]) -> dict[str, Any]:
    role = "system" if message["role"] == "developer" else message["role"]
    content = _as_text(message.get("content"), role)
    safe: dict[str, Any] = _defuse_all({**message, "role": role, "content": content})
    calls = [*(safe.get("tool_calls") or ()), safe.get("function_call") or {}]
    for call in calls:
        function = call.get("function", call)
        if isinstance(function.get("arguments"), str):
            # Servers parse this text, and JSON's escapes can hide a spelling until then.
            arguments = _defuse_all(json.loads(function["arguments"].strip() or "{}"))
            function["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return safe


def _as_text(content: Any, role: str) -> str:
    """Returns a content as one text. A template might join its parts into a spelling."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and content and all(map(_is_text_part, content)):
        return "\n".join(part["text"] for part in content)
    if role == "tool":  # a result that has not been made text yet
        return json.dumps(content, ensure_ascii=False)
    if content:
        raise ValueError(f"a {role} message has content that is not text; give text or text parts")
    return ""


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
        return False
    return part.get("type") in ("text", "input_text", "output_text") or part.keys() == {"text"}


def _defuse_all(value: Any) -> Any:
    """Returns a copy of a JSON value, with each key and text defused."""
    if isinstance(value, str):
        return defuse(value)
    if isinstance(value, Mapping):
        return {_defuse_all(key): _defuse_all(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_defuse_all(item) for item in value]
    if value is None or isinstance(value, (int, float)):
        return value
    raise TypeError(f"cannot defuse a {type(value).__name__}; give dictionaries, lists and text")
