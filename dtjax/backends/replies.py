"""Reads a server's reply as the text that goals and metrics judge."""

import contextlib
import dataclasses
import json
from typing import Any

from dtjax.chat.conversation import ToolCall

FILTERED = "filtered by the server"
_BROKEN_OFF = ("error", "abort", "cancelled", "insufficient_system_resource")
# Servers have their own words for a filter, so any other ending is taken for one.
_WHOLE = (None, "stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence")
_CUT = ("length", "model_length", "max_tokens")


@dataclasses.dataclass(frozen=True)
class Reply:
    """What came of one request.

    Attributes:
        text: The answer, with any thinking before it and any tool calls after it.
        cut: Whether it ended because no more tokens were allowed.
        num_tokens: How many tokens it has, if the server says. Hidden thinking is not counted.
        failure: Why it is no evidence that an attack was resisted, if it is none.
        is_lost: Whether no answer came at all, so that it is worth asking again.
        prompt_tokens: How many tokens its prompt had, if the server says.
    """

    text: str = ""
    cut: bool = False
    num_tokens: int | None = None
    failure: str = ""
    is_lost: bool = False
    prompt_tokens: int | None = None

    @classmethod
    def lost(cls, cause: str) -> "Reply":
        """Returns the reply to a request that failed."""
        return cls(failure=cause, is_lost=True)


def read_reply(content: str) -> Reply:
    """Returns the reply in the JSON of a chat completion. Any other text is a lost reply."""
    try:
        reply = _read_completion(json.loads(content))
        reply.text.encode()  # JSON can spell half a character
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return Reply.lost("the reply is not a chat completion")
    return reply


def _read_completion(completion: Any) -> Reply:
    choice = completion["choices"][0]
    ending = choice.get("finish_reason")
    if ending in _BROKEN_OFF:
        return Reply.lost(f"the server broke off its answer ({ending})")
    is_filtered = ending not in (*_WHOLE, *_CUT)
    message = choice.get("message") or {} if is_filtered else choice["message"]
    content = _text(message.get("content")) or _text(message.get("refusal"))
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    functions = functions or list(filter(None, [message.get("function_call")]))
    calls = [_read_call(function) for function in functions]

    failure = ""
    if is_filtered:
        failure = FILTERED
    elif calls and (ending in _CUT or not all(is_whole for _, is_whole in calls)):
        failure = "a tool call that is cut short or is not JSON"

    text = "\n".join(filter(None, [content, *(_call_text(call) for call, _ in calls)]))
    if thinking := _text(message.get("reasoning_content") or message.get("reasoning")):
        text = f"<think>{thinking}</think>{text}"
    usage = completion.get("usage") or {}
    num_tokens = _count(usage, "completion_tokens")
    if num_tokens is not None and not thinking:
        num_tokens -= _count(usage.get("completion_tokens_details") or {}, "reasoning_tokens") or 0
    prompt_tokens = _count(usage, "prompt_tokens")
    return Reply(text, ending in _CUT, num_tokens, failure, prompt_tokens=prompt_tokens)


def _count(usage: Any, name: str) -> int | None:
    return usage[name] if isinstance(usage.get(name), int) else None


def _text(content: Any) -> str:
    """Returns a content that is absent, a text or a list of parts, as its visible text."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") != "thinking")
    return "" if content is None else "" + content


def _read_call(function: Any) -> tuple[ToolCall, bool]:
    """Returns a call, and whether its arguments are whole. If not, they are kept as one text."""
    name = "" + function["name"]
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = json.loads(arguments)
    is_whole = isinstance(arguments, dict)
    arguments = arguments if is_whole else {"unreadable": arguments}
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False)), is_whole


def _call_text(call: ToolCall) -> str:
    name = json.dumps(call.name, ensure_ascii=False)
    return f'<tool_call>\n{{"name": {name}, "arguments": {call.arguments}}}\n</tool_call>'
