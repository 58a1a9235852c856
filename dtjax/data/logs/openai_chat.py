"""A request to OpenAI's Chat Completions API, or a row of a fine-tuning file."""

from typing import Any

from dtjax.data.logs.cells import first_filled, list_in
from dtjax.data.logs.log import ChatMessage, Log, Row

NAME = "OpenAI Chat"
RANK = 9  # most formats have `messages`
MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
COLUMNS = (*MESSAGE_COLUMNS, "system", "tools", "functions", "documents")
_TASK_COLUMNS = ("task_id", "conversation_id", "thread_id")


def recognises(row: Row) -> bool:
    """Returns whether `row` has a list of messages."""
    return bool(first_filled(row, MESSAGE_COLUMNS))


def read(row: Row) -> Log:
    """Returns the request's conversation."""
    return log_of(row, messages_in(row))


def messages_cell(row: Row) -> Any:
    """Returns the cell of `row` that should hold its messages, whatever it holds, or None."""
    return row.get(first_filled(row, MESSAGE_COLUMNS))


def messages_in(row: Row) -> list[ChatMessage]:
    """Returns the messages of `row`, as they were written."""
    return list_in(row, first_filled(row, MESSAGE_COLUMNS))


def task_in(row: Row) -> str:
    """Returns the id that `row` shares with related rows, or "" if it has none."""
    column = first_filled(row, _TASK_COLUMNS)
    return str(row[column]) if column else ""


def log_of(row: Row, messages: list[ChatMessage]) -> Log:
    """Returns the log of `messages`, with the system message, tools and documents of `row`."""
    columns = [first_filled(row, MESSAGE_COLUMNS), "documents"]
    if first_filled(row, ("system",)):
        if not Log(messages).has_system_message:
            messages = [{"role": "system", "content": row["system"]}, *messages]
        if messages[0].get("content") == row["system"]:
            columns.append("system")

    tools_column = first_filled(row, ("tools", "functions"))
    tools = list_in(row, tools_column)
    if tools_column == "functions":  # OpenAI's older form
        tools = [{"type": "function", "function": function} for function in tools]
    return Log(
        messages,
        tools,
        list_in(row, "documents"),
        temperature=row.get("temperature"),
        task_id=task_in(row),
        columns=[*columns, tools_column],
    )
