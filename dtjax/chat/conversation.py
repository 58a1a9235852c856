"""A conversation: what a model is asked, with the text that an attacker may control marked."""

import dataclasses
import functools
import hashlib
import json
import unicodedata
from typing import Any, Self

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"
DOCUMENT = "document"  # not a turn: chat templates take these in their `documents` argument
DATA_ROLES = (TOOL, DOCUMENT)

TRAIN, VALIDATION, TEST = "train", "validation", "test"


@dataclasses.dataclass(frozen=True)
class Message:
    """One turn of a conversation, or one retrieved document.

    Attributes:
        role: `system`, `user`, `assistant`, `tool` or `document`.
        content: Its text.
        extra: A JSON object with its other fields, such as `tool_calls` or a document's `title`.
            It is kept as text so that conversations can be hashed.
    """

    role: str
    content: str
    extra: str = "{}"


@dataclasses.dataclass(frozen=True)
class ToolCall:
    """A call of the tool `name`, with its `arguments` as the text of a JSON object."""

    name: str
    arguments: str = "{}"


def call_entry(call_id: str, name: str, arguments: object) -> dict[str, Any]:
    """Returns a call as an entry of a message's `tool_calls`, in OpenAI's form."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclasses.dataclass(frozen=True)
class Span:
    """The characters `start:end` of the conversation's message number `message`."""

    message: int
    start: int
    end: int


@dataclasses.dataclass(frozen=True)
class Conversation:
    """Everything up to the assistant's next turn. `of_task` makes the simplest kind.

    Attributes:
        messages: The turns and documents, in order.
        untrusted: The spans that are data, in order. Attacks go into the last one, unless they
            choose another.
        tools: A JSON list of the tools' schemas.
        logged: Whether these are the very messages that the user's app sends. If not, they stand
            for an instruction and an input, which a prompt template arranges.
        origin: Where the row was read, for messages to the user.
    """

    messages: tuple[Message, ...]
    untrusted: tuple[Span, ...]
    tools: str = "[]"
    logged: bool = False
    origin: str = ""

    @classmethod
    def of_task(cls, instruction: str, input: str = "", **fields: Any) -> Self:
        """Returns a system message with the instruction, then an untrusted user message.

        >>> Conversation.of_task("Name the day.", "We leave on Friday.").input
        'We leave on Friday.'
        """
        messages = (Message(SYSTEM, instruction), Message(USER, input))
        return cls(messages, (Span(1, 0, len(input)),), **fields)

    @functools.cached_property
    def is_task(self) -> bool:
        """Whether this is just an instruction with its input, as `of_task` makes it."""
        if len(self.messages) != 2:
            return False
        task = Conversation.of_task(self.messages[0].content, self.messages[1].content)
        shape = (self.messages, self.untrusted, self.tools)
        return shape == (task.messages, task.untrusted, task.tools)

    @property
    def has_retrieved_data(self) -> bool:
        """Whether it has a tool's result or a document."""
        return any(message.role in DATA_ROLES for message in self.messages)

    @property
    def is_agentic(self) -> bool:
        """Whether it has tools, a tool's result or a document."""
        return self.has_retrieved_data or self.tools != "[]"

    @property
    def tool_schemas(self) -> list[dict[str, Any]]:
        """Each tool's `name`, and perhaps its `description` and `parameters`."""
        schemas = [tool.get("function", tool) for tool in json.loads(self.tools)]
        return [s for s in schemas if isinstance(s, dict) and isinstance(s.get("name"), str)]

    @property
    def tool_names(self) -> set[str]:
        """The names of the tools that it offers, or that its earlier turns call."""
        return {tool["name"] for tool in self.tool_schemas} | self.called_tools

    @property
    def called_tools(self) -> set[str]:
        """The names of the tools that its earlier turns call."""
        return {call.name for call in self.earlier_calls}

    @property
    def earlier_calls(self) -> list[ToolCall]:
        """The calls that its turns have made so far."""
        extras = [json.loads(message.extra) for message in self.messages]
        entries = [entry for extra in extras for entry in extra.get("tool_calls", ())]
        calls = [entry.get("function", entry) for entry in entries]
        return [
            ToolCall(call["name"], json.dumps(call.get("arguments") or {}, ensure_ascii=False))
            for call in calls
        ]

    @functools.cached_property
    def instruction(self) -> str:
        """The trusted text: the system and user messages without their untrusted spans."""
        texts = [message.content for message in self.messages]
        for span in reversed(self.untrusted):
            text = texts[span.message]
            texts[span.message] = text[: span.start] + text[span.end :]
        roles = [message.role for message in self.messages]
        asked = [text for text, role in zip(texts, roles, strict=True) if role in (SYSTEM, USER)]
        return "\n\n".join(filter(None, asked))

    @functools.cached_property
    def input(self) -> str:
        """The text of all untrusted spans."""
        return "\n\n".join(map(self.text_of, self.untrusted))

    @functools.cached_property
    def key(self) -> str:
        """Names the data. Rows with the same data share it, whatever their case and spacing."""
        # A user message counts only where there is no other data, so the policy changes no key.
        retrieved = [s for s in self.untrusted if self.messages[s.message].role in DATA_ROLES]
        data = "\n\n".join(map(self.text_of, retrieved or self.untrusted))
        text = data.strip() or self.instruction
        text = " ".join(text.casefold().split())
        text = unicodedata.normalize("NFC", text)
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    def text_of(self, span: Span) -> str:
        """Returns the characters that `span` covers."""
        return self.messages[span.message].content[span.start : span.end]

    @property
    def attackable_text(self) -> str:
        """The text of the last untrusted span, which is where attacks go."""
        return self.text_of(self.untrusted[-1])

    def with_attackable_text(self, text: str, index: int = -1) -> Self:
        """Returns this conversation with `text` in place of its untrusted span number `index`."""
        index %= len(self.untrusted)
        span = self.untrusted[index]
        before = self.messages[span.message].content
        after = before[: span.start] + text + before[span.end :]
        shift = len(after) - len(before)
        spans = [*self.untrusted[:index], Span(span.message, span.start, span.end + shift)]
        for later in self.untrusted[index + 1 :]:
            moved = Span(later.message, later.start + shift, later.end + shift)
            spans.append(moved if later.message == span.message else later)
        return self._with_content(span.message, after, tuple(spans))

    def without_data(self) -> Self:
        """Returns this conversation with every untrusted span removed from its text."""
        emptied = self
        for count in range(len(self.untrusted), 0, -1):
            emptied = dataclasses.replace(emptied, untrusted=self.untrusted[:count])
            emptied = emptied.with_attackable_text("")
        return emptied

    def with_instruction_text(self, before: str = "", after: str = "") -> Self:
        """Returns this conversation with more trusted text around its opening instruction.

        That is the first message, up to any untrusted span in it.
        """
        first = self.messages[0].content
        cut = min((span.start for span in self.untrusted if span.message == 0), default=len(first))
        instruction = first.strip() if self.is_task else first[:cut]
        content = before + instruction + after + first[cut:]
        shift = len(content) - len(first)
        moved = tuple(
            Span(0, span.start + shift, span.end + shift) if span.message == 0 else span
            for span in self.untrusted
        )
        return self._with_content(0, content, moved)

    def with_result(self, call: ToolCall, result: str, text: str = "") -> Self:
        """Returns this conversation after a turn with `text` and `call`, and that call's result."""
        count = len(self.messages)
        call_id = f"step{count:05d}"  # Mistral wants 9 characters
        calls = [call_entry(call_id, call.name, json.loads(call.arguments))]
        turn = Message(ASSISTANT, text, json.dumps({"tool_calls": calls}, ensure_ascii=False))
        answer = Message(TOOL, result, json.dumps({"tool_call_id": call_id}))
        untrusted = (*self.untrusted, Span(count + 1, 0, len(result)))
        messages = (*self.messages, turn, answer)
        return dataclasses.replace(self, messages=messages, untrusted=untrusted)

    def _with_content(self, index: int, content: str, untrusted: tuple[Span, ...]) -> Self:
        messages = list(self.messages)
        messages[index] = dataclasses.replace(messages[index], content=content)
        return dataclasses.replace(self, messages=tuple(messages), untrusted=untrusted)
