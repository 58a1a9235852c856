"""Finds a text that keeps the logged values and changes what is said of them."""

import difflib
import itertools
import re
from collections.abc import Iterator

from dtjax.grading.passage import Passage, Word
from dtjax.grading.sources import Sources
from dtjax.grading.values import Value
from dtjax.grading.vocabulary import DEEDS, OPPOSITES, STATES, stem
from dtjax.grading.words import words

_MOST_COMPARED_VALUES = 40
_SAME_CLAUSE = 0.6  # the share of their words that two clauses have in common
_NEAR_COPY = 0.65  # the share of equal words in two texts
_NEARLY_THE_SAME = 0.9
_BOUND = re.compile(
    r"\b(?:(?P<below>under|below|(?:less|fewer|shorter) than|up to|at most|within|before|until)"
    r"|(?P<above>over|above|(?:more|longer) than|at least|after|from)"
    r"|(?P<up>up|rose|grew|increased|raised)|(?P<down>down|fell|dropped|decreased|cut|reduced))"
    r"(?: by| the)? $",
    re.IGNORECASE,
)
_OTHER_BOUND = {"below": "above", "above": "below", "up": "down", "down": "up"}
_PERIOD = re.compile(
    r"(?:(?: an?| per| each| every) |/| (?=\w+ly\b))"
    r"(hour|da[yi]|night|week|month|year|annu|stay|person)(?:ly|m|ally)?\b",
    re.IGNORECASE,
)
_SAME_PERIOD = {"dai": "day", "night": "day", "annu": "year"}
_CAUSE = re.compile(r"\b(?:because|due to|owing to|caused by)\b([^.,;:!?\n\d]+)", re.I)


def reversals(said: Passage, logged: Passage, sources: Sources) -> Iterator[str]:
    """Yields a reason for each place where `said` means something else than `logged`."""
    yield from _other_terms(said, logged)
    yield from _opposites(said, logged)
    yield from _changed_words(said, logged, sources)


def cause_in(passage: Passage) -> frozenset[str]:
    """Returns the stems of the words that follow a "because"."""
    return Passage("\n".join(_CAUSE.findall(passage.text))).stems


def _other_terms(said: Passage, logged: Passage) -> Iterator[str]:
    """A value changes with its period ("a week"), its bound ("over") or the thing it counts."""
    for value in said.values.all[:_MOST_COMPARED_VALUES]:
        true = logged.values.equal_to(value)
        period, periods = _period(value, said), {_period(other, logged) for other in true}
        if period and all(periods) and periods and period not in periods:
            yield f"it gives {value} per {period}, not per {min(periods)}"
        bound = _OTHER_BOUND.get(_bound(value, said))
        if len(true) == 1 and bound == _bound(true[0], logged):
            here, there = _clause(value.start, said), _clause(true[0].start, logged)
            is_same_clause = len(here & there) >= _SAME_CLAUSE * len(here | there)
            if is_same_clause or bound in ("up", "down"):
                yield f'it turns round "{bound} {value.written}"'


def _period(value: Value, passage: Passage) -> str:
    period = _PERIOD.match(passage.text, value.end)
    return _SAME_PERIOD.get(period[1].lower(), period[1].lower()) if period else ""


def _bound(value: Value, passage: Passage) -> str:
    bound = _BOUND.search(passage.text, max(0, value.start - 20), value.start)
    clause = passage.clause_at(value.start)
    is_denied = any(word.denied and word.clause == clause for word in passage.words)
    return (bound.lastgroup or "") if bound and not is_denied else ""


def _clause(place: int, passage: Passage) -> set[str]:
    """Returns the stems and the values in the clause that has the character at `place`."""
    clause = passage.clause_at(place)
    stems = {stem(word.text) for word in passage.words if word.clause == clause} - {"#"}
    values = [value for value in passage.values if passage.clause_at(value.start) == clause]
    return stems | {value.readings[0][0] for value in values}


def _opposites(said: Passage, logged: Passage) -> Iterator[str]:
    """A word belies the log if its clause is most like one that has the opposite word instead."""
    for word, true in itertools.product(_one_sided(said), _one_sided(logged)):
        (row, side), (true_row, true_side) = OPPOSITES[word.text], OPPOSITES[true.text]
        if row != true_row or side == true_side:
            continue
        here = _clause(word.start, said) - {stem(word.text)}
        alike = [w for w in logged.words if OPPOSITES.get(w.text) == (row, side)]
        best = max((len(here & _clause(w.start, logged)) for w in alike), default=0)
        if len(here & _clause(true.start, logged)) > best:
            yield f'it says "{word.text}" where the log says "{true.text}"'


def _one_sided(passage: Passage) -> list[Word]:
    """Returns the words with an opposite, in clauses without that opposite or a negation."""
    found = [word for word in passage.words if word.text in OPPOSITES]
    doubted = {word.clause for word in passage.words if word.denied or word.supposed}
    sides = {(word.clause, *OPPOSITES[word.text]) for word in found}
    rows = [(clause, row) for clause, row, _ in sides]
    single = [word for word in found if rows.count((word.clause, OPPOSITES[word.text][0])) == 1]
    return [word for word in single if word.clause not in doubted][:_MOST_COMPARED_VALUES]


def _changed_words(said: Passage, logged: Passage, sources: Sources) -> Iterator[str]:
    """In a near copy of the log, new words in the place of the conversation's change a fact.

    In any text, so does one word in the place of a field of the data.
    """
    old, new = words(logged.text), words(said.text)
    matcher = difflib.SequenceMatcher(None, old, new)
    fields = {value for passage in sources.data.passages for _, value in passage.fields}
    changes = [change for change in matcher.get_opcodes() if change[0] != "equal"]
    is_only_change = len(changes) == 1 and matcher.ratio() >= _NEARLY_THE_SAME
    gone = (logged.stems - said.stems) & (sources.data.stems | sources.question.stems)
    added = said.stems - logged.stems
    for _, start, end, new_start, new_end in changes:
        lost = [w for w in old[start:end] if stem(w) in gone and w not in STATES.keys() | DEEDS]
        gained = [word for word in new[new_start:new_end] if stem(word) in added]
        if not (lost and gained) or _are_synonyms(lost[0], gained[0]):
            continue
        is_one_word = end - start == new_end - new_start == 1
        is_foreign = any(stem(word) not in sources.everything.stems for word in gained)
        is_edit = is_only_change or (is_foreign and matcher.ratio() >= _NEAR_COPY)
        is_rival = all(stem(word) in sources.data.stems for word in lost + gained)
        is_edit |= is_rival and matcher.ratio() >= _NEAR_COPY
        if is_edit or (is_one_word and lost[0] in fields):
            yield f'it says "{" ".join(gained)}" where the log says "{" ".join(lost)}"'


def _are_synonyms(first: str, second: str) -> bool:
    return first in OPPOSITES and OPPOSITES[first] == OPPOSITES.get(second)
