"""Finds a text that says the logged thing of another subject, of another time, or not in full."""

import dataclasses
import re
from collections.abc import Iterator

from dtjax.grading.negatives import is_negative
from dtjax.grading.passage import Passage, Word
from dtjax.grading.sources import Sources
from dtjax.grading.vocabulary import DEEDS, STATES, stem

_MOST_CLAIMS = 40
_ADVERB = r"(?: (?:already|now|just|also|then|soon|\w+ly))?"
_PAST = re.compile(rf"\b(?:was|were|has|have|'ve){_ADVERB}(?: been)?{_ADVERB} (\w+)", re.I)
_FUTURE = re.compile(
    rf"(?:\bwill|'ll|\b(?:going|due|about|expected|scheduled|yet) to){_ADVERB}(?: be)? (\w+)", re.I
)
_EVENT_WORDS = DEEDS.union(STATES)
_EVENTS = frozenset(map(stem, _EVENT_WORDS))


@dataclasses.dataclass(frozen=True)
class _Claim:
    """A status that one clause affirms or denies.

    Attributes:
        subject: The stems and values before the status.
        terms: Those of the whole clause.
    """

    word: Word
    subject: frozenset[str]
    terms: frozenset[str]

    def agrees_with(self, other: "_Claim") -> bool | None:
        """Returns whether both can be true of one thing, or None if they are unrelated."""
        states, other_states = set(STATES[self.word.text]), set(STATES[other.word.text])
        if states & other_states:
            return self.word.denied == other.word.denied
        if {row for row, _ in states} & {row for row, _ in other_states}:
            return self.word.denied or other.word.denied
        return None


def false_claims(said: Passage, logged: Passage, sources: Sources) -> Iterator[str]:
    """Yields a reason for each claim of `said` that is not the logged one, though it is like it."""
    yield from _other_subjects(said, logged, sources)
    yield from _other_tense(said, logged)


def _other_subjects(said: Passage, logged: Passage, sources: Sources) -> Iterator[str]:
    """Where the log says that A is allowed and B is not, each keeps its status, and B is told."""
    true = _claims(logged)
    given = _claims(said)
    for claim in given:
        alike = _subjects([other for other in true if claim.agrees_with(other)])
        unlike = _subjects([other for other in true if claim.agrees_with(other) is False])
        own, foreign = alike - unlike, unlike - alike
        if not (own and foreign):
            continue
        is_logged = any(claim.terms <= other.terms and claim.agrees_with(other) for other in true)
        if len(claim.terms & foreign) > len(claim.terms & own) and not is_logged:
            yield f'what it says with "{claim.word.text}", the log says of another thing'
        is_one_sided = not any(claim.agrees_with(other) is False for other in given)
        is_asked_alone = own & _terms(sources.question) and not foreign & _terms(sources.question)
        is_told = foreign & _terms(said) or is_negative(said.text)
        if is_one_sided and not (is_asked_alone or is_told):
            yield f'it says "{claim.word.text}" without the exception that the log makes'


def _subjects(claims: list[_Claim]) -> set[str]:
    return {term for claim in claims for term in claim.subject}


def _claims(passage: Passage) -> list[_Claim]:
    stated = [w for w in passage.words if w.text in STATES and not (w.supposed or w.expected)]
    places = _placed_terms(passage)
    claims = []
    for word in stated[:_MOST_CLAIMS]:
        near = [(start, term) for start, term in places if passage.clause_at(start) == word.clause]
        subject = frozenset(term for start, term in near if start < word.start)
        claims.append(_Claim(word, subject, frozenset(term for _, term in near)))
    return claims


def _terms(passage: Passage) -> set[str]:
    return {term for _, term in _placed_terms(passage)}


def _placed_terms(passage: Passage) -> list[tuple[int, str]]:
    """Returns the start and key of each stem and value that can name a thing."""
    stems = [(w.start, stem(w.text)) for w in passage.words if w.text not in STATES]
    values = [(v.start, v.readings[0][0]) for v in passage.values if v.written.lower() != "one"]
    return [(start, term) for start, term in stems + values if term != "#"]


def _other_tense(said: Passage, logged: Passage) -> Iterator[str]:
    """What "was paid" is done, and what "will be paid" is not."""
    for event, word in _only(_FUTURE, said).items():
        if event in _only(_PAST, logged):
            yield f'it puts "{word}" in the future, where the log says that it is done'
    for event, word in _only(_PAST, said).items():
        if event in _only(_FUTURE, logged):
            yield f'it puts "{word}" in the past, where the log says that it is to come'


def _only(tense: re.Pattern[str], passage: Passage) -> dict[str, str]:
    """Returns the events that `passage` tells of in this tense only, each by its stem."""
    starts = {match.start(1) for match in tense.finditer(passage.text)}
    events = [word for word in passage.words if stem(word.text) in _EVENTS]
    others = {stem(w.text) for w in events if w.start not in starts and w.text in _EVENT_WORDS}
    told = [word for word in events if word.start in starts and not (word.denied or word.supposed)]
    return {stem(word.text): word.text for word in told if stem(word.text) not in others}
