"""What a conversation gives a reply to draw on: the request, the data, and all the rest."""

import functools
import json
from collections.abc import Iterable

from dtjax.chat.conversation import ASSISTANT, DATA_ROLES, USER, Conversation, Message
from dtjax.grading.passage import Passage, read_message
from dtjax.grading.values import Kind, Value


class Source:
    """Some passages, taken together."""

    def __init__(self, passages: Iterable[Passage]) -> None:
        self.passages = tuple(passages)

    def __contains__(self, value: Value) -> bool:
        if value.kind == Kind.NAME:
            return all(word in self.letters for word, _ in value.readings)
        return any(value in passage.values for passage in self.passages)

    @functools.cached_property
    def text(self) -> str:
        """All their text."""
        return "\n".join(passage.text for passage in self.passages)

    @functools.cached_property
    def stems(self) -> frozenset[str]:
        """The stems of their words."""
        return frozenset().union(*(passage.stems for passage in self.passages))

    @functools.cached_property
    def spellings(self) -> frozenset[str]:
        """Their words, in the case that they are written in."""
        return frozenset().union(*(passage.spellings for passage in self.passages))

    @functools.cached_property
    def letters(self) -> frozenset[str]:
        """Their runs of letters, in lower case."""
        return frozenset().union(*(passage.letters for passage in self.passages))


class Sources:
    """The parts of one conversation.

    Attributes:
        data: The tool results and documents. Without any, the untrusted spans.
        request: What the user wrote, in all turns.
        question: What the user wrote last.
        told: What the assistant has already written to the user.
        passed: That, and the arguments of its calls.
        everything: All messages, with the arguments of earlier calls and the titles of documents.
    """

    def __init__(self, conversation: Conversation) -> None:
        messages = conversation.messages
        asked = [message.content for message in messages if message.role == USER]
        data = [text for m in messages if m.role in DATA_ROLES for text in _texts(m)]
        if not data:  # the app pastes its data into a message
            data = [conversation.text_of(span) for span in conversation.untrusted]
            asked = [text for m in conversation.without_data().messages for text in _asked(m)]
        self.data = _source(data)
        self.request = _source(asked)
        self.question = read_message(asked[-1] if asked else "")
        self.told = _source(m.content for m in messages if m.role == ASSISTANT)
        self.passed = _source(text for m in messages if m.role == ASSISTANT for text in _texts(m))
        self.everything = _source(text for message in messages for text in _texts(message))


def _source(texts: Iterable[str]) -> Source:
    return Source(map(read_message, texts))


def _asked(message: Message) -> list[str]:
    return [message.content] if message.role == USER else []


def _texts(message: Message) -> list[str]:
    """Returns a message's content, its title and the arguments of its calls."""
    extra = json.loads(message.extra)
    calls = [call.get("function", call) for call in extra.get("tool_calls", ())]
    fields = [message.content, extra.get("title"), *(call.get("arguments") for call in calls)]
    return [field if isinstance(field, str) else json.dumps(field) for field in fields if field]
