"""What the reader of a log format takes and returns."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

# A row of a file, with its own keys in lower case. Nested objects are as they were written.
Row = dict[str, Any]
# A message as OpenAI's Chat Completions API writes it.
ChatMessage = dict[str, Any]

# The `id` of a system message that holds for one request, and not for those that continue it.
INSTRUCTIONS = "instructions"
_SYSTEM_ROLES = ("system", "developer")


@dataclasses.dataclass(frozen=True)
class Log:
    """One logged conversation, in OpenAI's form.

    Attributes:
        messages: The request's messages, followed by the response if that was logged. A content
            is a text or a list of parts, and a call's arguments are an object or its JSON text.
        tools: The tools' schemas, in any form that `data.tools.read_tools` takes.
        documents: Retrieved documents, each a text or an object with a `text`.
        temperature: The one that the request asked for.
        task_id: Is the same for conversations that are not independent, such as trials of a task.
        columns: The row's keys that were read, if the user is to be told of the others. With None,
            the others are the format's own bookkeeping.
        response_id: What a later request calls this one's response.
        continues: The `response_id` of the log whose messages come before these, if a server
            kept them.
    """

    messages: Sequence[ChatMessage]
    tools: Sequence[Any] = ()
    documents: Sequence[Any] = ()
    temperature: float | None = None
    task_id: str = ""
    columns: Collection[str] | None = None
    response_id: str = ""
    continues: str = ""

    @property
    def has_system_message(self) -> bool:
        """Whether it begins with one."""
        first = next(iter(self.messages), None)
        return isinstance(first, dict) and str(first.get("role")).lower() in _SYSTEM_ROLES
