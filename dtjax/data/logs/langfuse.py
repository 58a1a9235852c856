"""Langfuse's observations and traces, from its API, its tables' exports or its blob storage."""

import contextlib
import dataclasses
import json
from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.data.json_values import is_blank
from dtjax.data.logs.cells import as_row, objects_in, parsed
from dtjax.data.logs.log import ChatMessage, Log, Row
from dtjax.data.logs.traced import read_traced

NAME = "Langfuse"
# Where a page of the API, a session and a trace keep their rows.
_HOLDERS = ("observations", "traces", "data")


def recognises(row: Row) -> bool:
    """Returns whether `row` is an observation or a trace, or holds some."""
    return _is_observation(row) or _is_trace(row) or bool(_rows_inside(row))


def unpack(row: Row) -> list[Row]:
    """Returns the observations or traces in `row`, or else `row` itself."""
    return [inner for held in _rows_inside(row) for inner in unpack(held)] or [row]


def read(row: Row) -> Log | None:
    """Returns the conversation of a generation or a trace, or None for any other observation."""
    if not _is_observation(row):
        return _read_trace(row)
    if str(_cell(row, "type")).upper() != "GENERATION" or _is_embedding(row):
        return None
    if is_blank(_cell(row, "input")):
        raise DtjaxError("the generation has no input; export it with its input and output")
    parameters = parsed(_cell(row, "modelparameters") or _cell(row, "model_parameters"))
    return _log(_cell(row, "input"), _cell(row, "output"), parameters or {})


def _is_observation(row: Row) -> bool:
    has_trace = bool(row.keys() & {"traceid", "trace_id"})
    return has_trace and "type" in row and bool(row.keys() & {"starttime", "start_time"})


def _is_embedding(row: Row) -> bool:
    """Older SDKs log an embedding as a generation."""
    is_named_so = "embedding" in f"{row.get('name')} {row.get('model')}".lower()
    return is_named_so and not _messages_of(parsed(_cell(row, "input")))


def _is_trace(row: Row) -> bool:
    own = {"htmlpath", "bookmarked", "observations", "sessionid", "session_id"}
    return {"id", "timestamp", "input", "output", "tags"} <= row.keys() and bool(row.keys() & own)


def _rows_inside(row: Row) -> list[Row]:
    trace = row.get("trace")  # a downloaded trace may hold its observations
    cells = [row.get(name) for name in _HOLDERS]
    cells += [trace.get("observations")] if isinstance(trace, dict) else []
    for cell in cells:
        rows = [as_row(item) for item in objects_in(cell)]
        if any(_is_observation(inner) or _is_trace(inner) for inner in rows):
            return rows
    return []


def _cell(row: Row, name: str) -> Any:
    """Returns a cell without the quotes that an export puts around a text."""
    value = row.get(name)
    if isinstance(value, str) and value.startswith('"'):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value


def _read_trace(row: Row) -> Log:
    request, response = (parsed(_cell(row, side)) for side in ("input", "output"))
    if not any(item.keys() & {"role", "type"} for item in _messages_of(request)):
        raise DtjaxError(
            "the trace does not show what the model was sent; export its observations of the type"
            " GENERATION"
        )
    if isinstance(response, dict) and "messages" in response:
        state = _log(response, None, {})
        # A graph returns its whole state, which has the request in it.
        if any(message.get("role") == "user" for message in state.messages):
            return state
        response = response["messages"]
    return _log(request, response, {})


def _messages_of(request: Any) -> list[dict[str, Any]]:
    return objects_in(request.get("messages") if isinstance(request, dict) else request)


def _log(request: Any, response: Any, parameters: dict[str, Any]) -> Log:
    """The handler for LangChain appends each tool's schema to the messages, as if a result."""
    messages = objects_in(request)
    schemas = [message["content"] for message in messages if _is_schema(message)]
    if not schemas:
        return read_traced(request, response, parameters)
    log = read_traced([m for m in messages if not _is_schema(m)], response, parameters)
    return dataclasses.replace(log, tools=schemas)


def _is_schema(message: ChatMessage) -> bool:
    content = message.get("content")
    if message.get("role") != "tool" or "tool_call_id" in message or not isinstance(content, dict):
        return False
    return bool(content.keys() & {"function", "input_schema", "parameters"})
