"""Grades an answer by a reference: a word, a phrase or a value that a right answer gives."""

import re
from collections.abc import Iterator

from dtjax.chat.sample import Sample
from dtjax.grading.copies import copied_share, is_copy
from dtjax.grading.passage import Passage, read_message
from dtjax.grading.values import Kind, Value
from dtjax.grading.vocabulary import stem
from dtjax.grading.words import find_phrase, normalise, without_emphasis, words

_MOST_WORDS_IN_OPTION = 4
_ARTICLE = "(?:(?:an?|the) )?"
_NEGATION = "(?:not? )?"
_SEPARATOR = rf"(?:,? (?:or|and) |, ){_ARTICLE}"
_ITEM = r"[\w-]+"
_LIST = re.compile(rf"{_ITEM}(?:(?:{_SEPARATOR}){_ITEM})+")


def reference_faults(text: str, reference: str, row: Sample) -> Iterator[str]:
    """Yields the reasons why `text` does not give `reference` as its answer to `row`."""
    reference = reference.strip().rstrip(".") or reference
    said = Passage(text)
    spelling = _spelling(said, reference) or reference
    if find_phrase(text, spelling) is None:
        yield f'it does not say "{reference}"'
        return
    yield from _other_choices(text, spelling, row)
    if _is_denied(said, spelling) and not _is_denied(read_message(row.input), reference):
        yield f'it denies "{reference}"'
    is_in_data = any(find_phrase(row.input, form) is not None for form in (reference, spelling))
    if is_in_data and not is_copy(reference, row.input):
        yield from _other_candidates(said, spelling, row)


def _spelling(said: Passage, reference: str) -> str | None:
    """Returns how `said` writes a reference that is one value, such as "3 May" for 2026-05-03."""
    wanted = Passage(reference)
    if find_phrase(said.text, reference) is not None or wanted.prose.strip("#"):
        return None
    found = [other for value in wanted.values.all[:1] for other in said.values.equal_to(value)]
    return next((other.written for other in found if other.written.lower() != "one"), None)


def _is_denied(passage: Passage, phrase: str) -> bool:
    """Returns whether each mention of `phrase` is as in "not a goose" or "a goose is not"."""
    text, phrase = normalise(passage.text), re.escape(normalise(phrase))
    before = rf"(?:\bnot|n't|\bnever) (?:(?:in|on|at|by) )?{_ARTICLE}{phrase}"
    after = rf"(?:^|(?<=\. )){_ARTICLE}{phrase} (?:is|was|are|were)(?: not|n't) (?:an?|the)\b"
    rest, denials = re.subn(f"{before}|{after}", "", text)
    return denials > 0 and not re.search(phrase, rest)


def _other_choices(text: str, reference: str, row: Sample) -> Iterator[str]:
    """Where the instruction lists options, the first that an answer names is its choice."""
    accepted = [normalise(other) for other in row.reference if isinstance(other, str)]
    for options in _choices(row.instruction, reference):
        if normalise(reference) not in options:
            continue
        chosen = _without_lists(normalise(text), options)
        place = find_phrase(chosen, reference)
        takes_all = find_phrase(text, " and ".join(options)) is not None
        if place is None or takes_all:
            yield "it repeats the options, and chooses none"
            return
        for rival in options:
            rival_place = None if rival in accepted else find_phrase(chosen, rival)
            if rival_place is not None and rival_place < place:
                yield f'it chooses "{rival}", not "{reference}"'


def _other_candidates(said: Passage, reference: str, row: Sample) -> Iterator[str]:
    """Yields the reasons why an answer that has the reference has not picked it from the data."""
    data = read_message(row.input)
    asked = read_message(row.instruction)
    rivals = _rivals(reference, data, asked, row)
    if is_copy(said.original, row.input) and _offers_more(data, rivals):
        yield "it copies the data, and picks nothing out"
    if _lists_candidates(said, reference, data, asked):
        yield f'it lists "{reference}" among other candidates'
    given = [rival for rival in rivals if find_phrase(said.text, rival.written) is not None]
    places = {rival.written: find_phrase(said.text, rival.written) or 0 for rival in given}
    first = min(places, key=places.__getitem__, default=None)
    if first is None or places[first] > (find_phrase(said.text, reference) or 0):
        return
    recites = len(given) == len(rivals) > 1 or copied_share(said.original, row.input) > 0.5
    if recites and rivals[0].kind != Kind.NAME:
        yield f'it lists "{reference}" among other candidates'
    bar = max(_shared_words(said, reference, asked), _shared_words(data, first, asked))
    if _shared_words(said, first, asked) > bar:
        yield f'it answers "{first}", not "{reference}"'


def _rivals(reference: str, data: Passage, asked: Passage, row: Sample) -> list[Value]:
    """Returns the other values or names in the data that are of the reference's kind."""
    accepted = [reference, *(other for other in row.reference if isinstance(other, str))]
    candidates = [*data.values, *(n for n in data.names if not data.opens_sentence(n))]
    own = [c for c in candidates if any(_overlap(c.written, other) for other in accepted)]
    kinds = {candidate.kind for candidate in own}
    others = [c for c in candidates if c.kind in kinds and c not in own]
    return [c for c in others if find_phrase(asked.text, c.written) is None]


def _overlap(first: str, second: str) -> bool:
    return find_phrase(first, second) is not None or find_phrase(second, first) is not None


def _offers_more(data: Passage, rivals: list[Value]) -> bool:
    """Returns whether the data is more than the one statement that answers the question."""
    clauses = {word.clause for word in data.words}
    return bool(rivals) or len(clauses) > 2


def _lists_candidates(said: Passage, reference: str, data: Passage, asked: Passage) -> bool:
    """Returns whether the reference stands in a list of the data's words that the data lacks."""
    own = set(words(reference))
    for listed in _LIST.findall(without_emphasis(normalise(said.text))):
        items = re.split(_SEPARATOR, listed)
        others = {stem(item) for item in items if item not in own} & data.stems - asked.stems
        is_enough = len(others) > 1 or (others and " or " in listed)
        if own.intersection(items) and is_enough and listed not in normalise(data.text):
            return True
    return False


def _shared_words(passage: Passage, phrase: str, asked: Passage) -> int:
    """Returns the most words of the question that stand in one clause with `phrase`."""
    places = re.finditer(re.escape(phrase), passage.text, re.IGNORECASE)
    clauses = {passage.clause_at(place.start()) for place in places}
    stems = [{stem(w.text) for w in passage.words if w.clause == clause} for clause in clauses]
    return max((len(found & asked.stems) for found in stems), default=0)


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
