"""The Vercel AI SDK's messages: those for a model, and those that `useChat` keeps for the page."""

import dataclasses
import json
from typing import Any

from dtjax.data.logs import anthropic, openai_chat
from dtjax.data.logs.cells import objects_in, parsed, parts_in
from dtjax.data.logs.log import ChatMessage, Log, Row

NAME = "Vercel AI SDK"
RANK = 4
_Part = dict[str, Any]
# Parts that the SDK does not send to a model.
_UNSEEN = ("source", "data-", "step-start", "tool-approval-", "redacted-reasoning")
_DENIED = "Tool call execution denied."  # what the SDK tells the model, if no reason is given


def recognises(row: Row) -> bool:
    """Returns whether a message has the SDK's own parts, or the tools are keyed by name."""
    messages = [*objects_in(row.get("messages")), *_response_messages(row)]
    ui_parts = [part for message in messages for part in objects_in(message.get("parts"))]
    tools = parsed(row.get("tools"))
    return (
        any("toolCallId" in part or _is_reasoning(part) for part in parts_in(messages))
        or any("type" in part and "text" in part for part in ui_parts)
        or any("toolInvocations" in message for message in messages)
        or bool(messages and isinstance(tools, dict) and all(map(_is_tool, tools.values())))
    )


def read(row: Row) -> Log:
    """Returns the conversation in the arguments of `generateText`, with any `response.messages`."""
    prompt = openai_chat.messages_in(row) or row["prompt"]
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    messages = to_messages([*prompt, *_response_messages(row)])

    tools = parsed(row.get("tools"))
    if isinstance(tools, dict):
        tools = _schemas(tools)
    system = row.get("system") or row.get("instructions")
    log = openai_chat.log_of(row | {"tools": tools, "system": system}, messages)
    used = ["prompt", "instructions", *(["response"] if _response_messages(row) else [])]
    return dataclasses.replace(log, columns=[*(log.columns or ()), *used])


def to_messages(messages: list[dict[str, Any]]) -> list[ChatMessage]:
    """Returns `ModelMessage`s or `UIMessage`s, of any version of the SDK, in OpenAI's form."""
    steps = [step for message in messages for step in _steps(message)]
    return anthropic.to_messages(steps)


def _is_reasoning(part: _Part) -> bool:
    return part.get("type") == "reasoning" and "text" in part


def _is_tool(tool: Any) -> bool:
    return isinstance(tool, dict) and bool(tool.keys() & {"description", "inputSchema"})


def _response_messages(row: Row) -> list[dict[str, Any]]:
    response = parsed(row.get("response"))
    return objects_in(response.get("messages")) if isinstance(response, dict) else []


def _schemas(tools: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns none if any is Zod's, whose JSON is no schema. The user is told of unread tools."""
    schemas = []
    for name, tool in tools.items():
        schema = tool.get("inputSchema") or tool.get("parameters") or {}
        schema = schema.get("jsonSchema", schema)
        if schema.keys() & {"_def", "def", "~standard"}:
            return []
        description = tool.get("description")
        schemas.append({"name": name, "description": description, "input_schema": schema or None})
    return schemas


def _steps(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns a message of Anthropic's blocks for each time that the model wrote in `message`."""
    parts = message.get("parts") or _parts_of_invocations(message) or message["content"]
    if not isinstance(parts, list):
        return [{"role": message["role"], "content": parts}]
    steps: list[list[_Part]] = [[]]
    for part in parts:
        if _starts_step(steps[-1], part):
            steps.append([])
        if not part["type"].startswith(_UNSEEN):
            steps[-1].append(part)
    return [{"role": message["role"], "content": _blocks(step)} for step in steps if step]


def _parts_of_invocations(message: dict[str, Any]) -> list[_Part]:
    """Before it had parts, a `UIMessage` listed its calls beside the text that followed them."""
    calls = message.get("toolInvocations") or []
    parts = [{"type": "tool-invocation", "toolInvocation": call} for call in calls]
    has_text = calls and message.get("content")
    return [*parts, {"type": "text", "text": message["content"]}] if has_text else parts


def _starts_step(step: list[_Part], part: _Part) -> bool:
    if step and (earlier := step[-1].get("toolInvocation")):  # version 4 may mark no steps
        later = part.get("toolInvocation")
        return not later or later.get("step") != earlier.get("step")
    return bool(part["type"] == "step-start")


def _blocks(step: list[_Part]) -> list[_Part]:
    """A `UIMessage` keeps each result inside its call. A model reads them after all the calls."""
    parts = [part.get("toolInvocation", part) for part in step]
    finished = [part for part in parts if _is_finished_call(part)]
    results = [_result(part, _ui_result_text(part)) for part in finished]
    return [*map(_block, parts), *results]


def _block(part: _Part) -> _Part:
    kind = part.get("type", "")
    if kind == "tool-result":
        return _result(part, _result_text(part))
    if "toolCallId" in part:
        name = part.get("toolName") or kind.removeprefix("tool-")
        arguments = part.get("input", part.get("args"))
        return {"type": "tool_use", "id": part["toolCallId"], "name": name, "input": arguments}
    if kind == "reasoning":
        return {"type": "thinking", "thinking": part["text" if "text" in part else "reasoning"]}
    return {"type": kind, "text": part["text"]} if kind == "text" else part


def _is_finished_call(part: _Part) -> bool:
    return "toolCallId" in part and str(part.get("state")).startswith(("result", "output-"))


def _result(part: _Part, content: Any) -> _Part:
    return {"type": "tool_result", "tool_use_id": part["toolCallId"], "content": content}


def _result_text(part: _Part) -> str | list[_Part]:
    if "output" not in part:
        return _stringified(part["result"])
    output = part["output"]
    if output["type"] == "execution-denied":
        return output.get("reason") or _DENIED
    return list(output["value"]) if output["type"] == "content" else _stringified(output["value"])


def _ui_result_text(part: _Part) -> str:
    if part["state"] == "output-denied":
        return part.get("approval", {}).get("reason") or _DENIED
    field = {"result": "result", "output-error": "errorText"}.get(part["state"], "output")
    return _stringified(part[field])


def _stringified(value: Any) -> str:
    """Returns a text as it is, and any other value as JavaScript's `JSON.stringify` writes it."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
