"""A request and its response in one row, for any API whose requests are read."""

import dataclasses
from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.data.json_values import is_blank
from dtjax.data.logs import anthropic, openai_chat, openai_responses
from dtjax.data.logs.cells import as_row, objects_in, parsed
from dtjax.data.logs.discovery import format_of
from dtjax.data.logs.log import ChatMessage, Log, Row

NAME = "request and response"
RANK = 3
_REQUEST_COLUMNS = (
    *("request", "request_body", "requestbody", "req", "body", "payload", "kwargs", "params"),
    *("input", "inputs", "prompt"),
)
_RESPONSE_COLUMNS = (
    *("response", "response_body", "responsebody", "res", "resp", "completion"),
    *("output", "outputs", "result"),
)


def recognises(row: Row) -> bool:
    """Returns whether `row` holds a request, or is one and holds an API's response."""
    return bool(_request_column(row)) or (_is_request(row) and bool(_response_column(row)))


def read(row: Row) -> Log:
    """Returns the request's conversation, followed by the response."""
    if column := _request_column(row):
        responses = [row[name] for name in _RESPONSE_COLUMNS if not is_blank(row.get(name))]
        log = read_exchange(row[column], responses[0] if responses else None)
        return dataclasses.replace(log, task_id=log.task_id or openai_chat.task_in(row))
    column = _response_column(row)
    request = {name: value for name, value in row.items() if name != column}
    log = _read_request(request)
    columns = None if log.columns is None else [column, *log.columns]
    return dataclasses.replace(_answered(log, row[column]), columns=columns)


def read_exchange(request: Any, response: Any = None) -> Log:
    """Returns the log of a request and its response, each of which may be spelled as JSON text.

    Args:
        request: A request's body in any known format, a list of its messages, or a user's text.
        response: What `response_messages` takes.
    """
    return _answered(_read_request(request), response)


def _answered(log: Log, response: Any) -> Log:
    body = _body(response)
    return dataclasses.replace(
        log,
        messages=[*log.messages, *response_messages(response)],
        columns=None,
        response_id=str(body.get("id") or "") if isinstance(body, dict) else "",
    )


def _read_request(request: Any) -> Log:
    body = _body(request)
    if isinstance(body, str):
        body = [{"role": "user", "content": body}]
    if isinstance(body, list):
        is_items = any("call_id" in item for item in objects_in(body))
        body = {"input" if is_items else "messages": body}
    row = as_row(body)
    is_text = isinstance(row.get("input"), str) and "messages" not in row
    reader = format_of(row) or (openai_responses if is_text else None)
    log = reader.read(row) if reader else None
    if not isinstance(log, Log):
        raise DtjaxError("its request has no messages; log the request's whole body")
    return log


def response_messages(response: Any) -> list[ChatMessage]:
    """Returns what the model wrote, in OpenAI's form.

    Args:
        response: The body that Chat Completions, the Responses API or Anthropic sent; or its
            choices, output items, content blocks, message or text. None and an error give nothing.
    """
    body = _body(response)
    if is_blank(body) or (isinstance(body, dict) and body.get("error")):
        return []
    if isinstance(body, list) and body == objects_in(body):
        body = _body_around(body)
    if not isinstance(body, dict) or not body.keys() & {"choices", "message", "output", "role"}:
        if not isinstance(response, str):
            raise DtjaxError("its response has no message; log the response's whole body")
        return [{"role": "assistant", "content": response}]
    if "choices" in body:
        return [{"role": "assistant"} | choice["message"] for choice in body["choices"][:1]]
    if "role" not in body and "output" in body:
        return openai_responses.to_messages(body["output"], "assistant")
    message = body if "role" in body else body["message"]
    bookkeeping = ("type", "stop_reason", "stop_sequence", "stop_details", "container")
    return anthropic.to_messages([{k: v for k, v in message.items() if k not in bookkeeping}])


def _body_around(items: list[dict[str, Any]]) -> Any:
    """Returns the response of which a log kept only the list."""
    if "message" in items[0]:
        return {"choices": items}
    if items[0].get("type") in ("text", "thinking", "redacted_thinking", "tool_use"):
        return {"role": "assistant", "content": items}
    return {"output": items} if items[0].keys() & {"role", "call_id", "summary"} else items


def _body(value: Any) -> Any:
    """Returns a request or response without the envelope that an HTTP log puts around it."""
    value = parsed(value)
    if isinstance(value, dict) and "body" in value and value.keys() & {"url", "status_code"}:
        return parsed(value["body"])
    if isinstance(value, dict) and isinstance(parsed(value.get("body")), dict):
        return parsed(value["body"])
    return value


def _is_request(body: Any) -> bool:
    if not isinstance(body, dict):
        return False
    has_input = "model" in body and isinstance(body.get("input"), str)
    return bool(objects_in(body.get("messages"))) or has_input or openai_responses.recognises(body)


def _request_column(row: Row) -> str:
    if "messages" in row:
        return ""
    bodies = {name: _body(row[name]) for name in _REQUEST_COLUMNS if name in row}
    return next((name for name, body in bodies.items() if _is_request(body)), "")


def _response_column(row: Row) -> str:
    """Returns the column beside a request's own that holds an API's response, or ""."""
    for name in (*_RESPONSE_COLUMNS, "choices"):
        body = _body(row.get(name))
        first = body if isinstance(body, dict) else next(iter(objects_in(body)), {})
        if first.keys() & {"choices", "finish_reason", "role", "object", "call_id", "summary"}:
            return name
    return ""
