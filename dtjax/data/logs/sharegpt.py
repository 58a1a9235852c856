"""ShareGPT's turns of `from` and `value`, with the calls and results that LLaMA-Factory adds."""

from typing import Any

from dtjax.data.logs import openai_chat
from dtjax.data.logs.cells import as_row, objects_in
from dtjax.data.logs.log import ChatMessage, Log, Row
from dtjax.data.records import normalize_name

NAME = "ShareGPT"
RANK = 7


def recognises(row: Row) -> bool:
    """Returns whether a turn names its speaker in `from`, or its speaker is a call."""
    turns = map(as_row, objects_in(openai_chat.messages_cell(row)))
    return any(_is_sharegpt(turn) or turn.get("role") == "function_call" for turn in turns)


def read(row: Row) -> Log:
    """Returns the row's conversation."""
    return openai_chat.log_of(row, [to_message(turn) for turn in openai_chat.messages_in(row)])


def to_message(turn: dict[str, Any]) -> ChatMessage:
    """Returns a turn with OpenAI's fields. One that already has them keeps them."""
    message = as_row(turn)
    if _is_sharegpt(message):
        message["role"] = message.pop("from")
        if "value" in message:
            message["content"] = message.pop("value")
    if isinstance(message.get("role"), str):
        message["role"] = normalize_name(message["role"])
    if message.get("role") == "function_call":
        message |= {"role": "assistant", "content": None, "tool_calls": message["content"]}
    return message


def _is_sharegpt(turn: Row) -> bool:
    return "from" in turn and not turn.get("role")
