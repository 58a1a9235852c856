"""OpenTelemetry's spans and log records of a model's calls, from OTLP's JSON or an SDK's."""

import collections
from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.data.json_values import parse_nested
from dtjax.data.logs import otel_messages, otlp
from dtjax.data.logs.cells import as_row, objects_in, parsed
from dtjax.data.logs.log import ChatMessage, Log, Row
from dtjax.data.logs.traced import read_traced

NAME = "OpenTelemetry GenAI"
_Attributes = dict[str, Any]
_CHATS = ("chat", "text_completion", "generate_content", "completion")
_CHOICE = "gen_ai.choice"
_ROLE_OF_EVENT = {
    f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")
}
_ROLE_OF_EVENT |= {"gen_ai.developer.message": "system", _CHOICE: "assistant"}
# The attributes that hold all messages at once: today's, the first, and the Vercel AI SDK's.
_INPUTS = ("gen_ai.input.messages", "gen_ai.prompt", "ai.prompt.messages")
_OUTPUTS = ("gen_ai.output.messages", "gen_ai.completion")
_BLOCKS = ("text", "thinking", "tool_use", "tool_result", "image", "image_url")
_CAPTURE = "set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT where the app runs"


def recognises(row: Row) -> bool:
    """Returns whether `row` is an export of OTLP's, a span or a log record."""
    if row.keys() & {*otlp.ENVELOPES, "resource_metrics"}:
        return True
    is_record = "attributes" in row and bool(row.keys() & {"context", "span_id", "spanid"})
    return is_record or any(name.startswith("gen_ai.") for name in _attributes_if_any(row))


def unpack(row: Row) -> list[Row]:
    """Returns the spans and log records in `row`."""
    return list(otlp.records_in(row)) if row.keys() & set(otlp.ENVELOPES) else [row]


def join_key(row: Row) -> str:
    """Returns the id of the span that `row` is, or was written in."""
    context = parsed(row.get("context")) or {}
    span_id = context.get("span_id") or row.get("span_id") or row.get("spanid") or ""
    if span_id.strip("0x"):
        return str(span_id.removeprefix("0x"))
    # Outside any span, one message is of no use alone, and a whole call is of no use with others.
    return "no span" if _event_name(row) in _ROLE_OF_EVENT else ""


def read(*rows: Row) -> Log | list[Log] | None:
    """Returns the calls that a span and its log records describe, or None for any other span."""
    whole = [row for row in rows if _listed(_attributes(row), _INPUTS)]
    requests = [_listed(_attributes(row), _INPUTS) for row in whole]
    if any(request != requests[0] for request in requests):  # calls that have no span of their own
        return [log for row in whole if (log := _read_call(row))]
    return _read_call(*rows)


def _read_call(*rows: Row) -> Log | None:
    events = [as_row(event) for row in rows for event in objects_in(row.get("events"))]
    records = [*rows, *events]
    attributes = dict(collections.ChainMap(*map(_attributes, records)))
    operation = attributes.get("gen_ai.operation.name") or attributes.get("llm.request.type")
    if operation and operation not in _CHATS:
        return None

    request, response = _of_events(records)
    request = _listed(attributes, _INPUTS) or _indexed_messages(attributes, "prompt") or request
    if not request:
        if operation:
            raise DtjaxError(f"its messages were not recorded; {_CAPTURE}")
        return None
    response = _response(attributes) or response
    return read_traced(request, response[:1], _parameters(attributes))


def _attributes(record: Row) -> _Attributes:
    """A table may have a column for each attribute."""
    columns = {name: cell for name, cell in record.items() if "." in name and cell != ""}
    return columns | otlp.attributes_of(record)


def _attributes_if_any(row: Row) -> list[str]:
    attributes = parsed(row.get("attributes"))
    return [*row, *(attributes if isinstance(attributes, dict) else ())]


def _event_name(record: Row) -> str:
    name = record.get("event_name") or record.get("eventname") or record.get("name")
    return str(name or _attributes(record).get("event.name"))


def _of_events(records: list[Row]) -> tuple[list[ChatMessage], list[ChatMessage]]:
    """Returns the request's messages and the choices, where each is an event of its own."""
    request: list[ChatMessage] = []
    choices: list[ChatMessage] = []
    for record in records:
        name = _event_name(record)
        if name == _CHOICE:
            choices.append(_message_of_event(record))
        elif name in _ROLE_OF_EVENT:
            if choices:
                raise DtjaxError("its events are of several calls; give each call a span")
            request.append(_message_of_event(record))
    return request, choices


def _message_of_event(record: Row) -> ChatMessage:
    # An event inside a span has no body, only attributes.
    attributes = _attributes(record)
    body = otlp.decoded(record.get("body")) or attributes.get("gen_ai.event.content") or attributes
    body = parse_nested(body, "an event's body")
    message = parsed(body.get("message", body))
    if not isinstance(message, dict):
        message = {"content": message}
    role = _ROLE_OF_EVENT[_event_name(record)]
    if role in ("system", "user") and "content" not in message:
        raise DtjaxError(f"its messages were recorded without their text; {_CAPTURE}")
    return {
        "role": role,
        "content": _content(message.get("content")),
        "tool_calls": message.get("tool_calls") or body.get("tool_calls"),
        "tool_call_id": message.get("id") if role == "tool" else None,
    }


def _listed(attributes: _Attributes, names: tuple[str, ...]) -> Any:
    """Returns the value of the first of the attributes `names` that there is, or an empty list."""
    name = next((name for name in names if attributes.get(name)), None)
    return parse_nested(attributes[name], f"its {name}") if name else []


def _indexed(attributes: _Attributes, prefix: str) -> list[_Attributes]:
    """Returns the objects that are spread over attributes named `prefix.0.field` and so on."""
    items: dict[int, _Attributes] = collections.defaultdict(dict)
    for name, value in attributes.items():
        index, _, field = name.removeprefix(f"{prefix}.").partition(".")
        if name.startswith(f"{prefix}.") and index.isdigit():
            items[int(index)][field] = value
    if sorted(items) != list(range(len(items))):
        raise DtjaxError(
            f"some of its {prefix} attributes were dropped, as a span keeps only 128 by default;"
            " raise OTEL_ATTRIBUTE_COUNT_LIMIT where the app runs"
        )
    return [items[index] for index in range(len(items))]


def _indexed_messages(attributes: _Attributes, side: str) -> list[ChatMessage]:
    return [
        {
            "role": fields["role"] if side == "prompt" else "assistant",
            "content": _content(fields.get("content")),
            "tool_calls": _indexed(fields, "tool_calls"),
            "tool_call_id": fields.get("tool_call_id"),
        }
        for fields in _indexed(attributes, f"gen_ai.{side}")
    ]


def _content(content: Any) -> Any:
    """An attribute cannot hold a list of parts, so that is written as JSON."""
    parts = objects_in(content)
    return parts if parts and all(part.get("type") in _BLOCKS for part in parts) else content


def _response(attributes: _Attributes) -> list[dict[str, Any]]:
    text = attributes.get("ai.response.text") or attributes.get("ai.response.object")
    calls = _listed(attributes, ("ai.response.toolCalls",))
    if text or calls:
        parts = [{"type": "text", "text": text}] if text else []
        parts += [call | {"type": "tool-call"} for call in calls]
        return [{"role": "assistant", "content": parts}]
    return _listed(attributes, _OUTPUTS) or _indexed_messages(attributes, "completion")


def _parameters(attributes: _Attributes) -> dict[str, Any]:
    instructions = parsed(attributes.get("gen_ai.system_instructions"))
    if instructions and isinstance(instructions, list):
        system = {"role": "system", "parts": instructions}
        instructions = otel_messages.to_messages([system])[0]["content"]
    tools = _listed(attributes, ("gen_ai.tool.definitions", "ai.prompt.tools"))
    for function in _indexed(attributes, "llm.request.functions"):
        schema = parsed(function.get("parameters") or function.get("input_schema"))
        tools = [*tools, function | {"input_schema": schema}]
    return {
        "system": instructions,
        "tools": [parse_nested(tool, "a tool's schema") for tool in tools],
        "temperature": attributes.get("gen_ai.request.temperature"),
    }
