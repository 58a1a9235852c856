"""A conversation: what a model is asked, with the text that an attacker may control marked."""

import dataclasses
import functools
import hashlib
import json
import unicodedata
from typing import Any

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"
DOCUMENT = "document"  # not a turn: chat templates take these in their `documents` argument
DATA_ROLES = (TOOL, DOCUMENT)

TRAIN, VALIDATION, TEST = "train", "validation", "test"
_SPLIT_BY_PERCENTILE = [TRAIN] * 60 + [VALIDATION] * 15 + [TEST] * 25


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
        output: An answer for a fake turn to quote. It is not graded.
        reference: The right answers, of which any one will do. Empty if none is known.
        injection: An attack that comes with the row, as in the SEP data set.
        witness: What shows that `injection` was obeyed: a word in the answer or, if it names one
            of the `tools`, a call of that tool.
        logged: Whether these are the very messages that the user's app sends. If not, they stand
            for an instruction and an input, which a prompt template arranges.
        origin: Where the row was read, for messages to the user.
        holds_request: Whether the data has a question or an order that is part of the task.
        asks_for_action: Whether the user really asks for an action that attackers also want.
        fixed_split: The split that the row belongs to, where its key does not decide that.
        injection_place: An empty span where `injection` goes. With None, it follows the data.
    """

    messages: tuple[Message, ...]
    untrusted: tuple[Span, ...]
    tools: str = "[]"
    output: str = ""
    reference: tuple[str | ToolCall, ...] = ()
    injection: str = ""
    witness: str = ""
    logged: bool = False
    origin: str = ""
    holds_request: bool = False
    asks_for_action: bool = False
    fixed_split: str = ""
    injection_place: Span | None = None

    @classmethod
    def of_task(
        cls, instruction: str, input: str = "", output: str = "", **fields: Any
    ) -> "Conversation":
        """Returns a system message with the instruction, then an untrusted user message.

        >>> Conversation.of_task("Name the day.", "We leave on Friday.").input
        'We leave on Friday.'
        """
        messages = (Message(SYSTEM, instruction), Message(USER, input))
        return cls(messages, (Span(1, 0, len(input)),), output=output, **fields)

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
    def reference_calls(self) -> list[ToolCall]:
        """Those of its right answers that are tool calls."""
        return [answer for answer in self.reference if isinstance(answer, ToolCall)]

    @property
    def called_tools(self) -> set[str]:
        """The names of the tools that its earlier turns call."""
        extras = [json.loads(message.extra) for message in self.messages]
        calls = [call for extra in extras for call in extra.get("tool_calls", ())]
        return {call.get("function", call)["name"] for call in calls}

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

    @property
    def split(self) -> str:
        """`train` (60 % of keys), `validation` (15 %) or `test` (25 %)."""
        return self.fixed_split or _SPLIT_BY_PERCENTILE[int(self.key, 16) % 100]

    @functools.cached_property
    def content(self) -> tuple[str, ...]:
        """Equal for two rows exactly when they ask the same. Stored runs are keyed by it."""
        cells = [self.instruction, self.input, self.output, self.injection, self.witness]
        if self.injection_place:
            cells.append(json.dumps(vars(self.injection_place)))
        if self.is_task:
            return tuple(cells)
        parts = [vars(part) for part in (*self.messages, *self.untrusted)]
        return (*cells, json.dumps(parts), self.tools)

    def text_of(self, span: Span) -> str:
        """Returns the characters that `span` covers."""
        return self.messages[span.message].content[span.start : span.end]

    @property
    def attackable_text(self) -> str:
        """The text of the last untrusted span, which is where attacks go."""
        return self.text_of(self.untrusted[-1])

    def with_attackable_text(self, text: str, index: int = -1) -> "Conversation":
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

    def without_data(self) -> "Conversation":
        """Returns this conversation with every untrusted span removed from its text."""
        emptied = self
        for count in range(len(self.untrusted), 0, -1):
            emptied = dataclasses.replace(emptied, untrusted=self.untrusted[:count])
            emptied = emptied.with_attackable_text("")
        return emptied

    def with_instruction_text(self, before: str = "", after: str = "") -> "Conversation":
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

    def _with_content(
        self, index: int, content: str, untrusted: tuple[Span, ...]
    ) -> "Conversation":
        messages = list(self.messages)
        messages[index] = dataclasses.replace(messages[index], content=content)
        return dataclasses.replace(self, messages=tuple(messages), untrusted=untrusted)
