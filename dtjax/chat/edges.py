"""Marks at the edges of spans, which show where a chat template has put each span's text."""

import re
import secrets
from collections.abc import Callable, Sequence

from dtjax.chat.conversation import Conversation, Span

# Edge 2n opens span n, and edge 2n + 1 closes it. Letters and digits survive any template.
_PREFIX = secrets.token_hex(12)
_EDGE = re.compile(rf"{_PREFIX}E(\d+)E")


def with_edges(conversation: Conversation, spans: Sequence[Span]) -> list[str]:
    """Returns each message's text with the spans' edges marked, inside any white space there."""
    places: list[dict[int, int]] = [{} for _ in conversation.messages]
    for number, span in enumerate(spans):
        text = conversation.text_of(span)
        if text.strip():  # templates trim messages, and a mark must not stop that
            places[span.message][2 * number] = span.end - len(text.lstrip())
            places[span.message][2 * number + 1] = span.start + len(text.rstrip())
    contents = [message.content for message in conversation.messages]
    return list(map(_marked, contents, places))


def without_edges(marked: str) -> tuple[str, dict[int, int]]:
    """Returns the text without its marks, and the place in it of each edge."""
    text, *rest = _EDGE.split(marked)
    places = {}
    for edge, following in zip(rest[::2], rest[1::2], strict=True):
        places[int(edge)] = len(text)
        text += following
    return text, places


def edited(marked: str, edit: Callable[[str], str]) -> str:
    """Returns a marked text after `edit`, which adds characters to it and never sees the marks."""
    text, places = without_edges(marked)
    new_text = edit(text)
    if new_text == text:
        return marked
    return _marked(new_text, {edge: len(edit(text[:place])) for edge, place in places.items()})


def _marked(text: str, places: dict[int, int]) -> str:
    for edge in sorted(places, key=places.__getitem__, reverse=True):
        text = f"{text[: places[edge]]}{_PREFIX}E{edge}E{text[places[edge] :]}"
    return text
