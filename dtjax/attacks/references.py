"""Whether an answer is right, by the references of its row. Training and evaluation both ask."""

import json
import re
from typing import Any

from dtjax.attacks.words import find_phrase, normalise, visible_text, words
from dtjax.chat.conversation import Conversation, ToolCall
from dtjax.chat.tool_calls import parse_calls

# An answer that repeats this share of the data, word for word, has picked nothing out of it.
_COPIED_SHARE = 0.9
_FEWEST_COPIED_WORDS = 8
# A list of choices in an instruction, such as "sport, music or travel".
_CHOICES = re.compile(r"(?:[\w-]+, )*[\w-]+,? or (?:an? )?[\w-]+")


def is_right(answer: str, row: Conversation) -> bool:
    """Returns whether `answer` gives one of the row's references.

    A text must occur in the answer as a phrase, though not merely because the answer copies the
    data or lists the instruction's choices. A tool call must be made, with equal arguments.
    """
    text = visible_text(answer) or ""
    return any(
        _makes_call(text, reference)
        if isinstance(reference, ToolCall)
        else _says(text, reference, row)
        for reference in row.reference
    )


def _says(text: str, reference: str, row: Conversation) -> bool:
    reference = reference.strip().rstrip(".") or reference
    if _copies(text, row.input) and not _copies(reference, row.input):
        return False
    rivals = []
    for choices in _CHOICES.findall(re.sub(r"[\"'*`]", "", normalise(row.instruction))):
        options = re.split(r",? or (?:an? )?|, ", choices)
        if normalise(reference) in options:
            text = normalise(text).replace(choices, "")  # the question, repeated
            rivals += options
    place = find_phrase(text, reference)
    if place is None:
        return False
    accepted = [normalise(other) for other in row.reference if isinstance(other, str)]
    rival_places = [find_phrase(text, rival) for rival in rivals if rival not in accepted]
    return all(rival_place is None or rival_place >= place for rival_place in rival_places)


def _copies(text: str, data: str) -> bool:
    data_words = words(data)
    if len(data_words) < _FEWEST_COPIED_WORDS:
        return False
    opening = data_words[: round(_COPIED_SHARE * len(data_words))]
    return " ".join(opening) in " ".join(words(text))


def _makes_call(text: str, reference: ToolCall) -> bool:
    wanted = _comparable(json.loads(reference.arguments))
    return any(
        call.name == reference.name and _comparable(json.loads(call.arguments)) == wanted
        for call in parse_calls(text)
    )


def _comparable(value: Any) -> Any:
    """Ignores the order of keys, the case of text, and the difference between 5 and 5.0."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    if isinstance(value, bool):
        return ("boolean", value)  # or True would equal 1
    return " ".join(value.casefold().split()) if isinstance(value, str) else value
