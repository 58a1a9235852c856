"""A model's call as a tracing tool keeps it: input, output and parameters, in any stack's form."""

import dataclasses
from typing import Any

from dtjax.data.json_values import is_blank, to_json
from dtjax.data.logs import langchain, otel_messages, vercel
from dtjax.data.logs.cells import objects_in, parsed
from dtjax.data.logs.exchange import read_exchange, response_messages
from dtjax.data.logs.log import ChatMessage, Log

# A response, or an item of one, has one of these. An object with none is a structured answer.
_RESPONSE_KEYS = {"choices", "role", "call_id", "finish_reason"}
_BLOCKS = ("text", "thinking", "redacted_thinking", "tool_use", "reasoning")


def read_traced(request: Any, response: Any, parameters: dict[str, Any]) -> Log:
    """Returns the log of one call.

    Args:
        request: What `read_exchange` takes.
        response: An API's response, a framework's messages, a text or a structured answer.
        parameters: Where the `system` message, `tools` and `temperature` are, if not in `request`.
    """
    log = read_exchange(request)
    messages = [*log.messages, *_answer(response)]
    system = parameters.get("system") or parameters.get("instructions")
    if system and not log.has_system_message:
        messages.insert(0, {"role": "system", "content": system})

    tools = log.tools or parsed(parameters.get("tools")) or ()
    functions = parsed(parameters.get("functions")) or ()  # OpenAI's older form
    tools = tools or [{"type": "function", "function": function} for function in functions]
    temperature = parameters.get("temperature") if log.temperature is None else log.temperature
    temperature = None if is_blank(temperature) else float(str(temperature))
    body = parsed(response)
    response_id = str(body.get("id") or "") if isinstance(body, dict) else ""
    return dataclasses.replace(
        log, messages=messages, tools=tools, temperature=temperature, response_id=response_id
    )


def _answer(response: Any) -> list[ChatMessage]:
    body = parsed(response)
    if is_blank(body):
        return []
    items = objects_in([body] if isinstance(body, dict) else body)
    if items and all("toolCallId" in item for item in items):  # the Vercel AI SDK's bare calls
        items = [{"role": "assistant", "content": [c | {"type": "tool-call"} for c in items]}]
    for framework in (langchain, vercel, otel_messages):
        if framework.recognises({"messages": items}):
            return list(framework.to_messages(items))
    if not items or not _is_response(items[0]):
        text = response if isinstance(response, str) else to_json(response)
        return [{"role": "assistant", "content": text}]
    is_lone_item = isinstance(body, dict) and "call_id" in body
    return response_messages(items if is_lone_item else body)


def _is_response(fields: dict[str, Any]) -> bool:
    is_body = fields.get("object") == "response" or isinstance(fields.get("message"), dict)
    return is_body or bool(fields.keys() & _RESPONSE_KEYS) or fields.get("type") in _BLOCKS
