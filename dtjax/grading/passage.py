"""A text as the grader reads it: its values, its names, and what it affirms and denies."""

import bisect
import dataclasses
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from dtjax.grading.values import Kind, Value, Values, find_values
from dtjax.grading.vocabulary import FUNCTION_WORDS, PARAPHRASES, STATES, State, stem
from dtjax.grading.words import plain

_WORD = re.compile(
    rf"\b(?:{'|'.join(PARAPHRASES)}|e-mail\w*)\b|[^\W\d_]+(?:'t\b)?|#+", re.IGNORECASE
)
_CLAUSE_END = re.compile(
    r"[.!?;,](?=\s|$)|[\n()]| - |\b(?:and|but|because|while|whereas|which|so|although|though)\b"
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
_NEGATION = re.compile(r"not|no|never|cannot|unable|neither|nor|none|nothing|without|\w+n't")
_NOT_A_DENIAL = re.compile(
    r"not (?:only|just|hesitate)|no (?:later|earlier|problem|worries)", re.IGNORECASE
)
_FOR_NOW = re.compile(r"\b(?:until|unless)\b")  # which leaves a negation neither true nor false
# What follows one of these in its clause is not said to be so.
_CONDITIONS = frozenset(("if", "once", "when", "whether", "until", "unless", "should", "would"))
_PROSPECTS = frozenset(("will", "ll", "be", "get", "can", "could", "may", "shall"))
_FIELD = re.compile(r"^([a-z][a-z ]{0,30}): ([a-z]+(?:[ -][a-z]+){0,2})$", re.MULTILINE)
_CAPITALISED = re.compile(r"\b[^\W\d_a-z][^\W\d_]+(?:[ -][^\W\d_a-z][^\W\d_]+)*\b")


@dataclasses.dataclass(frozen=True)
class Word:
    """A word that carries meaning, in lower case, or `#` where a value stands.

    Attributes:
        denied: Whether it is the first such word after a negation, as in "has not been paid".
        supposed: Whether it is in a question or a condition.
        expected: Whether it is only said to be possible, or to come.
    """

    text: str
    start: int
    clause: int
    denied: bool
    supposed: bool
    expected: bool


class Passage:
    """One text. Each part of its reading is made when it is first asked for.

    Attributes:
        text: What is read, without the differences that a reader would not notice.
        original: What it was unpacked from, or else the text as it was given.
    """

    def __init__(self, text: str, original: str = "") -> None:
        self.text = plain(text)
        self.original = original or text

    @functools.cached_property
    def values(self) -> Values:
        """Its amounts, numbers, dates, times, ids and addresses."""
        return Values(find_values(self.text))

    @functools.cached_property
    def prose(self) -> str:
        """The text, with `#` for each character of a value."""
        characters = list(self.text.replace("#", " "))
        for value in self.values:
            characters[value.start : value.end] = "#" * (value.end - value.start)
        return "".join(characters)

    @functools.cached_property
    def sentences(self) -> list[str]:
        """Its sentences and lines."""
        return [sentence for sentence in _SENTENCE_END.split(self.text) if sentence.strip()]

    @functools.cached_property
    def words(self) -> list[Word]:
        """Its words that carry meaning, in order."""
        starts = [0, *self._clause_ends]
        ends = [*self._clause_ends, len(self.text)]
        spans = enumerate(zip(starts, ends, strict=True))
        return [word for clause, (start, end) in spans for word in self._read(clause, start, end)]

    @functools.cached_property
    def stems(self) -> frozenset[str]:
        """The stems of its `words`."""
        return frozenset(stem(word.text) for word in self.words if len(word.text) > 1)

    @functools.cached_property
    def spellings(self) -> frozenset[str]:
        """All its words outside values, in the case that they are written in."""
        return frozenset(re.findall(r"[^\W\d_]+", self.prose))

    @functools.cached_property
    def letters(self) -> frozenset[str]:
        """All its runs of letters in lower case, also those within an address or an id."""
        return frozenset(re.findall(r"[^\W\d_]+", self.text.lower()))

    @functools.cached_property
    def names(self) -> Values:
        """Its runs of capitalised words, which may be names. Each word is one reading."""
        names = []
        for run in _CAPITALISED.finditer(self.prose):
            parts = [part for part in re.split("[ -]", run[0]) if part[0].isupper()]
            parts = [part for part in parts if part.lower() not in FUNCTION_WORDS]
            readings = tuple((part.lower(), "") for part in parts)
            if parts:
                start = run.start() + run[0].index(parts[0])
                names.append(Value(Kind.NAME, " ".join(parts), start, run.end(), readings))
        return Values(names)

    @functools.cached_property
    def states(self) -> dict[tuple[State, bool], str]:
        """The states that it affirms (True) or denies (False), each with its word."""
        return {
            (state, not word.denied): word.text
            for word in self.words
            for state in STATES.get(word.text, ())
            if not word.supposed and (not word.expected or word.text in ("minimum", "maximum"))
        }

    @functools.cached_property
    def fields(self) -> list[tuple[str, str]]:
        """Its lines such as "plan: premium", each as a name and a value of a few words."""
        found = _FIELD.findall(self.text.lower().replace("_", " "))
        return list(dict.fromkeys(found))

    def clause_at(self, place: int) -> int:
        """Returns the number of the clause that has the character at `place`."""
        return bisect.bisect_right(self._clause_ends, place)

    def opens_sentence(self, value: Value) -> bool:
        """Returns whether `value` stands where any word would have a capital."""
        before = self.text[: value.start].rstrip(" \"'(-#>")
        return not before or before[-1] in ".!?:\n|"

    def denies(self, value: Value) -> bool:
        """Returns whether `value` directly follows a negation, as in "it is not £5"."""
        return any(word.denied and word.start == value.start for word in self.words)

    @functools.cached_property
    def _clause_ends(self) -> list[int]:
        return [end.end() for end in _CLAUSE_END.finditer(self.prose)]

    def _read(self, clause: int, start: int, end: int) -> Iterator[Word]:
        closing = re.compile(r"[.!?](?=\s|$)|\n").search(self.prose, max(start, end - 1))
        supposed = closing is not None and closing[0] == "?"
        denied = expected = False
        for match in _WORD.finditer(self.prose, start, end):
            text = match[0].lower()
            text = "#" if text[0] == "#" else PARAPHRASES.get(text, text.replace("-", ""))
            supposed |= text in _CONDITIONS
            expected |= text in _PROSPECTS
            if _NEGATION.fullmatch(text):
                is_for_now = _FOR_NOW.search(self.prose, match.start(), end) is not None
                supposed |= is_for_now
                denied = not (is_for_now or _NOT_A_DENIAL.match(self.prose, match.start(), end))
            elif text not in FUNCTION_WORDS and text != "longer":
                yield Word(text, match.start(), clause, denied, supposed, expected)
                denied = False


@functools.lru_cache(maxsize=8192)
def read_message(content: str) -> Passage:
    """Returns the passage of a message, which all turns of its log share. JSON is unpacked."""
    try:
        return Passage("\n".join(lines_of(json.loads(content))), content)
    except (ValueError, RecursionError):
        return Passage(content)


def lines_of(value: Any, key: str = "") -> Iterator[str]:
    """Yields a line "key: value" for each leaf of a JSON value, and "not key" for a false one."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from lines_of(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from lines_of(item, key)
    elif isinstance(value, bool) or value is None:
        yield key if value else f"not {key}"
    else:
        yield f"{key}: {value}" if key else str(value)
