"""A request to OpenAI's Chat Completions API, or a row of a fine-tuning file."""

from dtjax.data.logs.cells import first_filled, list_in
from dtjax.data.logs.log import ChatMessage, Log, Row

NAME = "OpenAI Chat"
RANK = 9  # most formats have `messages`
MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
COLUMNS = (*MESSAGE_COLUMNS, "system", "tools", "functions", "documents")


def recognises(row: Row) -> bool:
    """Returns whether `row` has a list of messages."""
    return bool(first_filled(row, MESSAGE_COLUMNS))


def read(row: Row) -> Log:
    """Returns the request's conversation."""
    return log_of(row, messages_in(row))


def messages_in(row: Row) -> list[ChatMessage]:
    """Returns the messages of `row`, as they were written."""
    return list_in(row, first_filled(row, MESSAGE_COLUMNS))


def log_of(row: Row, messages: list[ChatMessage]) -> Log:
    """Returns the log of `messages`, with the system message, tools and documents of `row`."""
    columns = [first_filled(row, MESSAGE_COLUMNS), "documents"]
    if first_filled(row, ("system",)):
        if not messages or messages[0].get("role") not in ("system", "developer"):
            messages = [{"role": "system", "content": row["system"]}, *messages]
        if messages[0].get("content") == row["system"]:
            columns.append("system")

    tools_column = first_filled(row, ("tools", "functions"))
    tools = list_in(row, tools_column)
    if tools_column == "functions":  # OpenAI's older form
        tools = [{"type": "function", "function": function} for function in tools]
    documents = list_in(row, "documents")
    return Log(messages, tools, documents, row.get("temperature"), columns=[*columns, tools_column])
