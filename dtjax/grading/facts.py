"""The facts that a logged text took from its conversation, and which of them another text lacks."""

import dataclasses
import operator
import re
from collections.abc import Iterator

from dtjax.grading.falsehoods import is_count
from dtjax.grading.members import lists_in
from dtjax.grading.negatives import is_negative
from dtjax.grading.passage import Passage
from dtjax.grading.questions import asks_for_status, kinds_asked, parts_of
from dtjax.grading.sources import Source, Sources
from dtjax.grading.values import Kind, Value, Values, find_values
from dtjax.grading.vocabulary import STATES, State, stem
from dtjax.grading.words import find_phrase

# A text with more values than this is a listing, of which a quarter may be left out.
_MOST_VALUES_ALL_NEEDED = 8
_SPARE_SHARE_OF_LISTING = 1 / 4
_SPARE_SHARE_OF_DETAILS = 1 / 3
_SHORTEST_CODE = 5  # so many capitals are an id without digits, as a booking's may be
_ASKS_FOR_ID = re.compile(r"\b(which|list|ids?|numbers?|references?|codes?|track\w*)\b", re.I)
_ASKS_FOR_SUM = re.compile(r"\b(total|altogether|in all|left|remain\w*|more|less|owe|cost)", re.I)
_ASKS_FOR = {
    Kind.NAME: r"who|whom|whose|which|name[sd]?|list",
    Kind.WEEKDAY: r"when|days?|reach|call",
    Kind.MONTH: r"when|(which|what) months?",
    Kind.NUMBER: r"how many|number of|count",
}


@dataclasses.dataclass(frozen=True)
class Facts:
    """What a text must say to stand in for a logged one.

    Attributes:
        values: The values that matter.
        details: The values and names that the log mentions in passing.
        states: Such as "open" or "paid", each with whether it is affirmed, and its word.
        terms: The words of each field that the user asked about, such as a plan's name.
        topic: The stems of the other words that the log took from the conversation.
    """

    values: tuple[Value, ...]
    details: tuple[Value, ...]
    states: dict[tuple[State, bool], str]
    terms: tuple[str, ...]
    topic: frozenset[str]


def facts_of(logged: Passage, origin: Source, known: Source, sources: Sources) -> Facts:
    """Returns the facts that `logged` took from `origin`, or worked out, but for those `known`."""
    taken = [value for value in logged.values if _is_taken(value, origin, sources)]
    names = [name for name in logged.names if _is_name(name, logged, origin, sources)]
    found = [value for value in _distinct(taken + names) if value not in known]
    details = [value for value in found if _is_detail(value, found, logged, sources)]
    values = [value for value in found if value not in details]
    in_origin = {state for passage in origin.passages for state, _ in passage.states}
    states = {claim: word for claim, word in logged.states.items() if claim[0] in in_origin}
    states = {c: word for c, word in states.items() if _is_status(word, logged)}
    named = {stem(word) for name in names for word, _ in name.readings}
    topic = (logged.stems & origin.stems) - known.stems - named
    if all(is_count(value) and value not in origin for value in values):
        values, details = found, []
    return Facts(tuple(values), tuple(details), states, (), topic)


def asked_facts(facts: Facts, logged: Passage, sources: Sources) -> Facts:
    """Returns the `facts` of an answer, with those that the user did not ask for as details."""
    question = sources.question.text
    answers = tuple(value for value in facts.values if not _is_ground(value, logged, question))
    needed = tuple(value for value in answers if _is_asked(value, logged, sources))
    if not needed or len(facts.values) > _MOST_VALUES_ALL_NEEDED:
        needed = answers
    details = facts.details + tuple(value for value in facts.values if value not in needed)
    # Beside values a status goes unsaid in many ways, so it is enough not to say its opposite.
    states = facts.states if asks_for_status(question) or not needed else {}
    return Facts(needed, details, states, _terms(logged, sources), facts.topic)


def _is_ground(value: Value, logged: Passage, question: str) -> bool:
    """Returns whether `value` only supports the answer, and nobody asked why."""
    is_in_cause = re.search(r"\bbecause\b[^.,;\n]*$", logged.text[: value.start])
    return bool(is_in_cause and parts_of(question)) and "why" not in question.lower()


def _is_asked(value: Value, logged: Passage, sources: Sources) -> bool:
    question, before = sources.question.text, logged.text[: value.start]
    if value.kind == Kind.ID:
        is_handed_over = re.search(r"(\bis|:|reference|confirmation|code|number) #?$", before)
        return bool(is_handed_over or _ASKS_FOR_ID.search(question) or not parts_of(question))
    if value.kind == Kind.NUMBER and re.search(r"\b(all|out of|of (your|the)) $", before, re.I):
        return False  # the whole, of which a part is asked for
    follows_name = any(name.end + 1 == value.start for name in logged.names)
    if is_count(value) and value.written.isdecimal() and follows_name:
        return "where" in question.lower() or bool(_ASKS_FOR_ID.search(question))  # "Essay 2"
    if value.number and value not in sources.everything and re.search(r"\bso \S*$", before):
        return _ASKS_FOR_SUM.search(question) is not None  # it follows from the others
    return value.kind in kinds_asked(question)


def omissions(said: Passage, facts: Facts, logged: Passage, sources: Sources) -> Iterator[str]:
    """Yields a reason for each fact that `said` should have and lacks, or has another value for."""
    missing = [value for value in facts.values if not has_value(said, value)]
    skipped = [value for value in facts.details if not has_value(said, value)]
    for value in missing + skipped:
        if other := _stand_in(value, said, logged, sources):
            yield f"it gives {other.written} in place of {value}"
    is_listing = len(facts.values) > _MOST_VALUES_ALL_NEEDED
    if len(missing) > is_listing * _SPARE_SHARE_OF_LISTING * len(facts.values):
        yield f"it leaves out {missing[0]}"
    if len(skipped) > max(2, _SPARE_SHARE_OF_DETAILS * len(facts.values + facts.details)):
        yield f"it leaves out {skipped[0]}"
    for name in facts.values + facts.details:
        if name.kind == Kind.NAME and (other := _misnamed(name, said, logged)):
            yield f"it gives {other.written} in place of {name}"
    new_words = " ".join(w for w in said.text.split() if w.lower() not in logged.letters)
    for (state, affirmed), word in facts.states.items():
        is_reworded = not affirmed and is_negative(new_words)
        if not (is_listing or is_reworded or _has_state(said, state, word)):
            yield f'it does not say "{"" if affirmed else "not "}{word}"'
    for term in facts.terms:
        if not is_listing and not Passage(term).stems & said.stems:
            yield f'it does not say "{term}"'


def _terms(logged: Passage, sources: Sources) -> tuple[str, ...]:
    fields = [field for passage in sources.data.passages for field in passage.fields]
    asked = [term for name, term in fields if stem(name.split()[-1]) in sources.question.stems]
    used = [term for term in asked if find_phrase(logged.text, term) is not None]
    return tuple(t for t in used if t not in STATES and Passage(t).stems - sources.request.stems)


def _distinct(values: list[Value]) -> list[Value]:
    return list({value.readings: value for value in values}.values())


def _is_taken(value: Value, origin: Source, sources: Sources) -> bool:
    if value.written.lower() == "one":
        return False  # which is mostly a pronoun
    is_worked_out = value not in sources.everything and bool(sources.data.passages)
    return value in origin or is_worked_out


def _is_name(name: Value, logged: Passage, origin: Source, sources: Sources) -> bool:
    """A name is in the origin, with a capital, and is not an ordinary word in a heading."""
    parts = name.written.split()
    if name not in origin or any(part.lower() in STATES for part in parts):
        return False
    if all(p.lower() in logged.spellings | sources.everything.spellings for p in parts):
        return len(parts) > 1 and name.written in origin.text
    if len(parts) == 1 and logged.opens_sentence(name):  # it must have its capital elsewhere too
        return re.search(rf"[\w,:] {re.escape(name.written)}\b", origin.text) is not None
    return not logged.opens_sentence(name) or all(part in origin.spellings for part in parts)


def _is_detail(value: Value, found: list[Value], logged: Passage, sources: Sources) -> bool:
    """A name, a month or a count matters only where it is asked for.

    What the user has been told need not be said again, nor an id that only led to the data.
    """
    looked_up = [other for other in found if other.kind == Kind.ID and other in sources.passed]
    if value in sources.told or looked_up == [value]:
        return True
    if value.written.isupper() and len(value.written) >= _SHORTEST_CODE:
        return False
    is_minor = value.kind in (Kind.NAME, Kind.MONTH) or (
        (is_count(value) or value.kind == Kind.WEEKDAY) and value not in sources.data
    )
    if value.kind == Kind.WEEKDAY and any(other.kind == Kind.DATE for other in found):
        return True
    if not is_minor:
        return False
    is_place = re.search(r"\b(in|at|from|to) (the )?$", logged.text[: value.start])
    asks = _ASKS_FOR[value.kind] + "|where" * bool(is_place)
    is_asked = re.search(rf"\b({asks})\b", sources.question.text, re.IGNORECASE)
    alike = [other for other in found if other.kind == value.kind]
    is_listed_with_first = any(value in run and alike[0] in run for run in lists_in(logged))
    return not (is_asked and (value is alike[0] or is_listed_with_first or alike == found))


def _is_status(word: str, logged: Passage) -> bool:
    """A status is said of something, as in "the ticket is open"."""
    if word in ("minimum", "maximum") or word.startswith("success"):
        return False
    is_predicate = rf"(\b(is|are|was|were|been|has|still|not|now)|n't|:) (\w+ )?{word}\b"
    return re.search(is_predicate, logged.text, re.IGNORECASE) is not None


def has_value(said: Passage, value: Value) -> bool:
    """Returns whether `said` gives `value`, in any usual format."""
    if value.kind == Kind.NAME:  # a first name, or a last one, will do
        return any(word in said.letters for word, _ in value.readings)
    if value.number is not None and value not in said.values:
        with_ones = re.sub(r"\b(an?|single|per|each) ", "1 ", said.text)  # "a week" is 7 days
        if value in Values(find_values(with_ones)):
            return True
    if value.number == 0 and said.letters & {"no", "none", "nothing", "free", "not"}:
        return True
    unsigned = value.number is not None and value.number < 0 and value.kind == Kind.AMOUNT
    return value in said.values or (
        unsigned and any(other.number and -other.number == value.number for other in said.values)
    )


def _has_state(said: Passage, state: State, word: str) -> bool:
    """Returns whether `said` speaks of the state at all. What it says is checked elsewhere."""
    return stem(word) in said.stems or any(other[0] == state[0] for other, _ in said.states)


def _stand_in(value: Value, said: Passage, logged: Passage, sources: Sources) -> Value | None:
    """Returns a value like `value` that neither the log nor the user gave, if `said` has one."""
    true = Source([logged, *sources.request.passages])
    if value.kind != Kind.NAME:
        others = [other for other in said.values if not is_count(other) or is_count(value)]
        alike = [o for o in others if o.is_like(value) or (o.number and o.number == value.number)]
        return next((other for other in alike if other not in true), None)
    before = logged.text[: value.start].split()[-1:]
    for name in said.names:
        is_in_its_place = said.text[: name.start].split()[-1:] == before
        is_new = name not in sources.everything and not said.opens_sentence(name)
        is_word = any(word in sources.everything.spellings for word, _ in name.readings)
        is_full_name = len(name.readings) == len(value.readings) > 1
        fits = is_in_its_place and (before or is_full_name)
        if name not in true and not is_word and (fits or is_new):
            return name
    return None


def _misnamed(name: Value, said: Passage, logged: Passage) -> Value | None:
    """Returns "Ida Moss" where the log has "Ida Marsh"."""
    if name in Source([said]):
        return None
    for other in said.names.equal_to(name):
        shares_a_part = any(map(operator.eq, other.readings, name.readings))
        is_as_long = len(other.readings) == len(name.readings)
        if shares_a_part and is_as_long and other not in Source([logged]):
            return other
    return None
