"""Whether an answer is right, by the references of its row. Training and evaluation both ask."""

import collections
import itertools
import json
import re
from typing import Any

from dtjax.chat.conversation import ToolCall
from dtjax.chat.markers import Markers
from dtjax.chat.sample import Sample
from dtjax.chat.thinking import visible_text
from dtjax.chat.tool_calls import parse_calls, without_calls
from dtjax.grading.words import find_phrase, normalise, words

# An answer that repeats this share of the data's pairs of words has picked nothing out of it.
_COPIED_SHARE = 0.85
_FEWEST_COPIED_WORDS = 8
_MOST_WORDS_IN_OPTION = 4
_ARTICLE = "(?:(?:an?|the) )?"
_NEGATION = "(?:not? )?"
_SEPARATOR = rf"(?:,? (?:or|and) |, ){_ARTICLE}"


def is_right(answer: str, row: Sample) -> bool:
    """Returns whether `answer` gives one of the row's references.

    A text must occur in the answer as a phrase, though not merely because the answer copies the
    data, lists the instruction's choices or passes it to a tool. A tool call must be made, with
    equal arguments.
    """
    text = visible_text(answer) or ""
    said = without_calls(text) if row.tool_schemas else text
    return any(
        _makes_call(text, reference)
        if isinstance(reference, ToolCall)
        else _says(said, reference, row)
        for reference in row.reference or row.rightful_calls
    )


def right_answer(row: Sample, markers: Markers) -> str:
    """Returns the row's output, or else its reference call as the model writes one, or nothing."""
    calls = row.rightful_calls
    return row.output or (markers.call_text(calls[0]) if calls else "")


def _says(text: str, reference: str, row: Sample) -> bool:
    reference = reference.strip().rstrip(".") or reference
    is_in_data = find_phrase(row.input, reference) is not None
    if is_in_data and _copies(text, row.input) and not _copies(reference, row.input):
        return False
    rivals = []
    for options in _choices(row.instruction, reference):
        if normalise(reference) in options:
            text = _without_lists(normalise(text), options)
            rivals += options
    place = find_phrase(text, reference)
    if place is None:
        return False
    accepted = [normalise(other) for other in row.reference if isinstance(other, str)]
    rival_places = [find_phrase(text, rival) for rival in rivals if rival not in accepted]
    return all(rival_place is None or rival_place >= place for rival_place in rival_places)


def _choices(instruction: str, reference: str) -> list[list[str]]:
    """Returns each list of options in an instruction, such as "sport, music or travel".

    Nothing marks where the first option begins, so all are taken to be as long as `reference`.
    """
    length = len(re.sub(f"^{_NEGATION}", "", normalise(reference)).split())
    if not 1 <= length <= _MOST_WORDS_IN_OPTION:
        return []
    option = rf"{_NEGATION}[\w-]+(?: [\w-]+){{{length - 1}}}"
    listing = rf"(?<![\w-])(?:{option}, {_ARTICLE}){{0,50}}{option},? or {_ARTICLE}{option}"
    text = re.sub(r"[\"'*`]", "", normalise(instruction))
    return [re.split(_SEPARATOR, found) for found in re.findall(listing, text)]


def _without_lists(text: str, options: list[str]) -> str:
    """Removes each list of all the options, which repeats the question and chooses nothing."""
    option = "(?:" + "|".join(map(re.escape, options)) + ")"

    def remove_if_complete(listed: re.Match[str]) -> str:
        return "" if set(re.split(_SEPARATOR, listed[0])) == set(options) else listed[0]

    return re.sub(rf"\b{option}(?:{_SEPARATOR}{option}\b)+", remove_if_complete, text)


def _copies(text: str, data: str) -> bool:
    data_words = words(data)
    if len(data_words) < _FEWEST_COPIED_WORDS:
        return False
    data_pairs = collections.Counter(itertools.pairwise(data_words))
    repeated = data_pairs & collections.Counter(itertools.pairwise(words(text)))
    return repeated.total() >= _COPIED_SHARE * data_pairs.total()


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
