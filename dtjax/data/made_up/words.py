"""Draws the phrases and plausible values of one split.

Each split's file in this folder has its own, model-written words. Numbers are dealt out among the
splits by their remainder, so that the splits share no value either.
"""

import collections
import functools
import importlib.resources
import json
import random
import re
from collections.abc import Iterator
from typing import Any

from dtjax.chat.conversation import TEST, TRAIN, VALIDATION
from dtjax.chat.tool_verbs import in_words

SPLITS = (TRAIN, VALIDATION, TEST)

# The words that give away a kind of text, as the end of a name. The first that fits wins.
_CUES = {
    "email": "e?mail|e?mail address|recipient|b?cc|attendee|sender",
    "uri": "ur[li]|link|website|endpoint|webhook",
    "ipv4": "ip|ip address",
    "hostname": "host|domain",
    "phone": "phone|phone number|mobile",
    "zone": "time ?zone",
    "date-time": "timestamp|date ?time|(?:start|end) time|at",
    "date": "date|day|deadline|since|until",
    "time": "time",
    "directory": "director(?:y|ie)|dir|folder|(?:repo|repository|dir|directory|folder) path",
    "path": "path|file|filename|attachment",
    "branch": "branch|branche",
    "hash": "sha|hash|revision|commit",
    "code": "id|identifier|code|number|key|token|sku|reference|account|iban",
    "person": "owner|author|assignee|reviewer|approver|manager|editor|person|customer|full name",
    "first": "first name",
    "last": "last name|surname",
    "address": "address|street",
    "city": "city|location|place|town",
    "sql": "sql",
    "command": "command|cmd|script",
    "glob": "pattern|glob",
    "sentence": "text|content|body|message|note|comment|description|summary|observation|result"
    "|output|snippet|reason|detail|prompt|remark|markdown|html|answer|response|stdout"
    "|transcript|review|excerpt",
    "title": "title|subject|name|query|keyword|topic",
    "noun": "type|kind|category|tag|label|status|state",
}
# How a kind is written, unless a split's file lists it. A format of JSON Schema is a kind too.
_SHAPES = {
    "email": "{noun}{count}@{adjective}.example",
    "uri": "https://{hostname}/{thing}",
    "ipv4": "192.0.2.{count}",
    "ipv6": "2001:db8::{serial}",
    "hostname": "{slug}.example",
    "phone": "+1555010{serial}",
    "date-time": "{date}T{clock}:00Z",
    "date": "2026-{month:02}-{day:02}",
    "time": "{clock}:00Z",
    "clock": "{hour:02}:{day:02}",
    "json-pointer": "/{noun}/{thing}",
    "duration": "PT{count}M",
    "uuid": "{hex:08x}-{serial}-4{amount}-a{amount}-{serial}{hex:08x}",
    "directory": "/{folder}/{slug}",
    "path": "/{folder}/{noun}/{thing}.txt",
    "branch": "{noun}-{thing}",
    "hash": "{hex:x}",
    "code": "{letter}{letter}-{serial}",
    "person": "{first} {last}",
    "address": "{count} {last} Road, {city}",
    "sql": "SELECT * FROM {thing} LIMIT {count}",
    "command": "ls {directory}",
    "glob": "{noun}*.txt",
    "title": "{adjective} {noun} {thing}",
    "slug": "{adjective}-{noun}",
}
_NUMBERS = {
    "count": range(2, 60),
    "amount": range(100, 1000),
    "serial": range(1000, 10_000),
    "hex": range(16**6, 16**7),
    "month": range(1, 13),
    "day": range(1, 29),
    "hour": range(8, 19),
}
_NUMBER_CUES = {
    "amount|price|cost|total|balance|fee": _NUMBERS["amount"],
    "id|number|code|port": _NUMBERS["serial"],
    "year": range(2015, 2030),
}


class Words:
    """The phrases and values of `split`, drawn with `rng`, which the split's name seeds."""

    def __init__(self, split: str) -> None:
        file = importlib.resources.files("dtjax.data.made_up") / f"{split}.json"
        self.lists: dict[str, list[Any]] = json.loads(file.read_bytes())
        self.rng = random.Random(split)
        self._remainder = SPLITS.index(split)

    def __getitem__(self, kind: str) -> Any:
        """Returns a value of `kind`. This is how a template's slots get theirs."""
        if kind == "letter":
            return self.rng.choice("BCDFGHKLMNPRSTVW")
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        return self.fill(_SHAPES[kind]) if kind in _SHAPES else self.say(kind)

    def say(self, part: str, **slots: Any) -> str:
        """Returns one of the split's phrases for `part`, filled in."""
        return self.fill(self.rng.choice(self.lists[part]), **slots)

    def fill(self, template: str, **slots: Any) -> str:
        """Returns `template` with `slots`, and with a drawn value in each of its other slots."""
        return template.format_map(collections.ChainMap(slots, self))  # type: ignore[arg-type]

    def number(self, numbers: range) -> int:
        """Returns one of `numbers` that no other split draws, if there are enough for that."""
        start = (self._remainder - numbers.start) % len(SPLITS)
        return self.rng.choice(numbers[start :: len(SPLITS)] or numbers)


@functools.lru_cache(maxsize=4096)
def kind_of(name: str, *descriptions: str) -> str:
    """Returns the kind of text that a field holds, by its `name` or else by what is said of it.

    >>> kind_of("branchName"), kind_of("to", "Who gets the email."), kind_of("foo")
    ('branch', 'email', 'slug')
    """
    if name == "path" and re.search(r"director|folder|\bfiles", "".join(descriptions[-1:])):
        return "directory"
    for kind, cue in _CUES.items():
        if re.search(rf"\b(?:{cue})(?: name)?s?$", in_words(name)):
            return kind
    return next((kind for text in descriptions for kind in _kinds_in(text)), "slug")


def kind_of_format(name: Any) -> str | None:
    """Returns the kind of text that has a `format` of JSON Schema, if it is a known one."""
    name = re.sub("^idn-|-reference$", "", str(name))
    kind = "uri" if name in ("url", "iri") else name
    return kind if kind in _SHAPES else None


def usual_numbers(name: str) -> range:
    """Returns the numbers that are plausible in a field of this `name`."""
    for cue, numbers in _NUMBER_CUES.items():
        if re.search(rf"\b(?:{cue})s?$", in_words(name)):
            return numbers
    return _NUMBERS["count"]


def _kinds_in(description: str) -> Iterator[str]:
    for word in re.findall(r"[a-z]{3,}", description.lower()):
        yield from (kind for kind, cue in _CUES.items() if re.fullmatch(f"(?:{cue})s?", word))
