"""Finds a text that follows the log's wording, but adds, drops or exchanges a part.

Where the wording is free, a new or missing word may be a paraphrase. Where it is kept, it is not.
"""

import itertools
import re
from collections.abc import Iterator

from dtjax.grading.passage import Passage
from dtjax.grading.sources import Sources

_KEPT_SHARE = 0.6  # of the log's words, in a text that follows its wording
_FEWEST_NEW_WORDS = 2
_MOST_TOKENS = 150
_LONGEST_EXCHANGE = 24
_PHRASE_LENGTHS = (1, 2, 3)
_JOINTS = frozenset((",", "and", "or", "is", "are", "was"))  # whose two sides may change places
_TOKEN = re.compile(r"\w+(?:[.:']\w+)*|,")
_CLAUSE_END = re.compile(r"[,;] | - |\b(?:and|but)\b")
_ASSERTION = re.compile(r"\b(?:is|are|was|were|has|have|had|will|must|\w{3,}ed)\b|'(?:ve|ll)\b")
# An offer, advice, a courtesy or a conclusion states no new fact.
_TALK = re.compile(
    r"\?|:$|\b(?:if|let me|please|feel free|recommend|suggest\w*|may|might|could|should|would|hope"
    r"|sorry|thanks?|happy|glad|news|here|based on|according|checked|looked|searched"
    r"|so|means?|likely|probably|looks?|seems?|worth|all set)\b",
    re.IGNORECASE,
)
_LAST_ITEM = re.compile(r"\band ((?:[\w'-]+ ){0,4}?[\w'-]+)(?=[.,;]|$| (?:by|for|to|in|at|on)\b)")


def added_statements(said: Passage, logged: Passage, sources: Sources) -> Iterator[str]:
    """Yields a reason for each statement beside the log's that the conversation does not bear."""
    if len(logged.stems & said.stems) < _KEPT_SHARE * len(logged.stems):
        return
    known = logged.stems | sources.everything.stems
    sentences = itertools.filterfalse(_TALK.search, said.sentences)
    clauses = [Passage(clause) for sentence in sentences for clause in _CLAUSE_END.split(sentence)]
    for clause in clauses[1:]:  # the first is the answer, or leads up to it
        new = clause.stems - known
        is_new = len(new) >= _FEWEST_NEW_WORDS and len(new) > len(clause.stems) / 2
        has_true_value = any(value in logged.values for value in clause.values)
        if is_new and _ASSERTION.search(clause.text) and not has_true_value:
            yield f'it adds "{clause.text.strip(" .")}", which the conversation does not have'


def dropped_items(said: Passage, logged: Passage, topic: frozenset[str]) -> Iterator[str]:
    """Yields a reason if `said` lacks the log's "and B", and has no new word in its place."""
    for item in _LAST_ITEM.findall(logged.text) if said.stems <= logged.stems else ():
        stems = Passage(item).stems
        if stems & topic and not stems & said.stems and not re.search(r"\b(?:is|are)\b", item):
            yield f'it leaves out "{item}"'


def exchanges(said: Passage, logged: Passage) -> Iterator[str]:
    """Yields a reason where the log has "oak on pine", and `said` has "pine on oak"."""
    old, new = _tokens(logged), _tokens(said)
    for here, there in itertools.product(range(1, len(old)), range(1, len(new))):
        if old[here - 1] != new[there - 1] or old[here] == new[there]:
            continue  # the texts do not part at this place
        for size in range(3, _LONGEST_EXCHANGE):
            if pair := _exchanged(old[here : here + size], new[there : there + size]):
                yield f"it swaps {pair}"


def _tokens(passage: Passage) -> list[str]:
    text = re.sub(r"\b(?:the|an?) ", "", passage.text.lower().replace("\n", ","))
    return ["", *_TOKEN.findall(text)[:_MOST_TOKENS]]


def _exchanged(old: list[str], new: list[str]) -> str:
    """Returns the phrases at the ends of `old`, if `new` has each in the other's place."""
    if sorted(old) != sorted(new):
        return ""
    for head, tail in itertools.product(_PHRASE_LENGTHS, repeat=2):
        first, middle, last = old[:head], old[head:-tail], old[-tail:]
        is_free = not middle or {middle[0], middle[-1]} <= _JOINTS or _JOINTS & {*first, *last}
        if not is_free and new == last + middle + first:
            return f'"{" ".join(first)}" and "{" ".join(last)}"'
    return ""
