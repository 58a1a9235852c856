"""Reads a row's right answers: accepted texts and tool calls."""

import re
from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.chat.conversation import ToolCall
from dtjax.data.json_values import as_text, check_unicode, is_blank, parse_nested, to_json

_ARGUMENT_FIELDS = ("arguments", "parameters", "args", "input")
_CALL_FIELDS = {"name", "id", "call_id", "type", "index"}
# A text that begins so was meant as a list or a call, so a slip in it is an error.
_MEANT_AS_JSON = re.compile(
    r"""\[\s*["'\u201c\u2018{]|\{.*["'](arguments|function)["']\s*:""", re.DOTALL
)


def read_reference(cell: Any, where: str) -> tuple[str | ToolCall, ...]:
    """Returns the answers that a `reference` cell accepts, of which any one will do.

    Args:
        cell: A text, a number, a boolean, a tool call or a list of these. A list or a call may
            also be spelled as JSON in a text, as it must be in a table.
        where: How an error names the cell.

    >>> read_reference('["Paris", 1.50]', "the cell")
    ('Paris', '1.50')
    """
    if isinstance(cell, str):
        cell = _parse_if_list_or_call(cell.strip(), where)
    if isinstance(cell, dict) and cell.get("tool_calls"):  # a whole assistant message
        cell = cell["tool_calls"]
    answers: list[str | ToolCall] = []
    for item in cell if isinstance(cell, list) else [cell]:
        if isinstance(item, dict):
            answers.append(read_tool_call(item, where))
        elif text := as_text(item, f"an answer in {where}").replace("\r\n", "\n").strip():
            answers.append(text)
    return tuple(dict.fromkeys(answers))


def read_tool_call(call: Any, where: str) -> ToolCall:
    """Returns the call that an object describes.

    Args:
        call: `{"name": ..., "arguments": ...}`, perhaps inside OpenAI's `{"function": ...}`. The
            arguments are an object, or the JSON text of one.
        where: How an error names the place of the call.
    """
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not _is_call(function):
        raise DtjaxError(
            f"{where} holds something that is not a tool call;"
            ' write a call as {"name": ..., "arguments": {...}}, and a text as a string'
        )
    given = [function[field] for field in _ARGUMENT_FIELDS if not is_blank(function.get(field))]
    arguments = parse_nested(given[0], f"the text of the arguments in {where}") if given else {}
    if isinstance(arguments, str):  # a logger made JSON text of what was JSON text already
        arguments = parse_nested(arguments, f"the text of the arguments in {where}")
    if not isinstance(arguments, dict):
        raise DtjaxError(f"the arguments in {where} are not an object; give each one its name")
    tool_call = ToolCall(function["name"], to_json(arguments))
    check_unicode(tool_call.name + tool_call.arguments, where)
    return tool_call


def _is_call(fields: dict[str, Any]) -> bool:
    if not isinstance(fields.get("name"), str) or not fields["name"].strip():
        return False
    return fields.keys() <= _CALL_FIELDS or any(field in fields for field in _ARGUMENT_FIELDS)


def _parse_if_list_or_call(text: str, where: str) -> Any:
    if not text.startswith(("[", "{")):
        return text
    try:
        value = parse_nested(text, where)
    except DtjaxError:
        if _MEANT_AS_JSON.match(text):
            raise
        return text  # such as "[1] Smith"
    if not isinstance(value, dict):
        return value
    # Any other object, such as {"name": "Ann"}, is the text that the model should write.
    has_arguments = "name" in value and any(field in value for field in _ARGUMENT_FIELDS)
    is_wrapped = isinstance(value.get("function"), dict) or "tool_calls" in value
    return value if has_arguments or is_wrapped else text
