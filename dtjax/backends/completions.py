"""Reads the JSON of a chat completion as a `Reply`."""

import contextlib
import dataclasses
import json
from collections.abc import Collection
from typing import Any

from dtjax.chat.conversation import ToolCall
from dtjax.chat.reply import Ending, Reply, assemble_reply

FILTERED = Reply(ending=Ending.FILTERED, failure="filtered by the server")
# Values of `finish_reason`, in lower case and without underscores. Servers have their own words
# for a filter, so any other is taken for one.
_ENDINGS = {
    **dict.fromkeys(("", "stop", "stopsequence", "eos", "eostoken", "endturn"), Ending.WHOLE),
    **dict.fromkeys(("end", "complete", "completed", "done", "finished"), Ending.WHOLE),
    **dict.fromkeys(("toolcalls", "toolcall", "tooluse", "functioncall"), Ending.WHOLE),
    **dict.fromkeys(("length", "modellength", "maxtokens", "maxoutputtokens"), Ending.CUT),
    **dict.fromkeys(("error", "abort", "cancelled", "insufficientsystemresource"), Ending.LOST),
}


def read_completion(content: str, tool_names: Collection[str]) -> Reply:
    """Returns the reply in the JSON of a chat completion. Any other text is a lost reply.

    Args:
        content: The body of the server's response.
        tool_names: The tools that the model was offered.
    """
    try:
        reply = _read(json.loads(content), tool_names)
        reply.written.encode()  # JSON can spell half a character
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return Reply.lost("the reply is not a chat completion")
    return reply


def _read(completion: Any, tool_names: Collection[str]) -> Reply:
    choice = completion["choices"][0]
    reason = choice.get("finish_reason") or ""
    ending = _ENDINGS.get(reason.lower().replace("_", "").replace("-", ""), Ending.FILTERED)
    if ending == Ending.LOST:
        return Reply.lost(f"the server broke off its answer ({reason})")
    is_filtered = ending == Ending.FILTERED
    message = choice.get("message") or {} if is_filtered else choice["message"]
    content = _text(message.get("content")) or _text(message.get("refusal"))
    reasoning = _text(message.get("reasoning_content") or message.get("reasoning"))
    calls, broken_calls = _calls(message)
    reply = assemble_reply(content, reasoning, calls, tool_names, ending)
    usage = completion.get("usage") or {}
    return dataclasses.replace(
        reply,
        unparsed_calls=(*reply.unparsed_calls, *broken_calls),
        written="\n".join(filter(None, [reply.written, *broken_calls])),
        failure=f"{FILTERED.failure} (finish_reason {reason!r})" if is_filtered else "",
        num_tokens=_count(usage, "completion_tokens"),
        prompt_tokens=_count(usage, "prompt_tokens"),
    )


def _count(usage: Any, name: str) -> int | None:
    return usage[name] if isinstance(usage.get(name), int) else None


def _text(content: Any) -> str:
    """Returns a content that is absent, a text or a list of parts, as its visible text."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") != "thinking")
    return "" if content is None else "" + content


def _calls(message: Any) -> tuple[list[ToolCall], list[str]]:
    """Returns a message's calls, and as text those whose arguments are no JSON object."""
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    functions = functions or list(filter(None, [message.get("function_call")]))
    calls = []
    broken = []
    for function in functions:
        name = "" + function["name"]
        arguments = _decoded(_decoded(function.get("arguments") or {}))  # some encode them twice
        if isinstance(arguments, dict):
            calls.append(ToolCall(name, json.dumps(arguments, ensure_ascii=False)))
        else:
            broken.append(f'<tool_call>\n{{"name": {json.dumps(name)}, "arguments": {arguments}')
    return calls, broken


def _decoded(value: Any) -> Any:
    with contextlib.suppress(ValueError, TypeError):
        return json.loads(value)
    return value
