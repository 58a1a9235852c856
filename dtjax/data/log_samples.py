"""Makes a sample of a log's last turn, which holds all the earlier ones."""

import dataclasses
import json
import math
from collections.abc import Collection, Sequence

from dtjax.base.errors import DtjaxError
from dtjax.chat.conversation import (
    ASSISTANT,
    DATA_ROLES,
    SYSTEM,
    USER,
    Message,
    Span,
    ToolCall,
)
from dtjax.chat.reply import Reply, assemble_reply
from dtjax.chat.sample import Sample
from dtjax.data.json_values import is_blank, to_json
from dtjax.data.logs.log import Log
from dtjax.data.messages import REASONING_FIELDS, read_document, read_message
from dtjax.data.starts import starts_of
from dtjax.data.tools import read_tools


def last_turn(log: Log, origin: str) -> tuple[Sample, list[str]]:
    """Returns the last turn of `log`, and the names of its messages' fields that were not read.

    If the log does not end with the assistant, that is the turn to come, and it has no reply.
    """
    turns = []
    unread_fields = []
    for number, written in enumerate(log.messages, 1):
        message, unread = read_message(written, f"message {number} of {origin}")
        turns.append(message)
        unread_fields += [f"messages.{field}" for field in unread]
    answer = turns.pop() if turns and turns[-1].role == ASSISTANT else None
    if answer and turns and starts_of([answer]) == starts_of(turns[-1:]):
        turns.pop()  # the app added the response to the request's list before it logged both
    documents = [
        read_document(written, f"document {number} of {origin}")
        for number, written in enumerate(log.documents, 1)
    ]
    tools, hints = read_tools(log.tools, origin)
    prompt = _prompt(turns, documents, tools, origin)
    sample = dataclasses.replace(
        prompt,
        reply=logged_reply(answer, prompt.tool_names) if answer else Reply(),
        temperature=_temperature(log, origin),
        tool_hints=hints,
        logged=True,
        origin=origin,
    )
    return sample, unread_fields


def logged_reply(message: Message, tool_names: Collection[str]) -> Reply:
    """Returns an assistant's message as the reply of a model that has `tool_names`."""
    extra = json.loads(message.extra)
    functions = [call.get("function", call) for call in extra.get("tool_calls", ())]
    calls = [ToolCall(call["name"], to_json(call.get("arguments", {}))) for call in functions]
    thoughts = [extra[name] for name in REASONING_FIELDS if isinstance(extra.get(name), str)]
    return assemble_reply(_tidy(message.content), "".join(thoughts[:1]), calls, tool_names)


def _prompt(turns: list[Message], documents: Sequence[Message], tools: str, origin: str) -> Sample:
    roles = [turn.role for turn in turns]
    if roles == [SYSTEM, USER] and not documents and tools == "[]":
        # Tidied like a table's cells, so that a task has one key in every format.
        return Sample.of_task(_tidy(turns[0].content), _tidy(turns[1].content))
    if USER not in roles:
        raise DtjaxError(f"{origin} has no user message before the answer; add one")

    last_user = max(index for index, role in enumerate(roles) if role == USER)
    messages = (*turns[: last_user + 1], *documents, *turns[last_user + 1 :])
    data = [index for index, message in enumerate(messages) if message.role in DATA_ROLES]
    spans = [Span(index, 0, len(messages[index].content)) for index in data or [last_user]]
    return Sample(messages, tuple(spans), tools)


def _temperature(log: Log, origin: str) -> float | None:
    if log.temperature is None or is_blank(log.temperature):
        return None
    try:
        temperature = float(log.temperature)
    except (TypeError, ValueError):
        temperature = math.nan
    if not 0 <= temperature < math.inf:
        raise DtjaxError(f"{origin} has the temperature {log.temperature!r}; give 0 or more")
    return temperature


def _tidy(text: str) -> str:
    return text.replace("\r\n", "\n").strip()
