"""Finds what a text says that is false, by a logged text and the conversation before it."""

import itertools
import re
from collections.abc import Iterator
from decimal import Decimal

from dtjax.grading.claims import false_claims
from dtjax.grading.edits import exchanges
from dtjax.grading.members import added_members, other_letters
from dtjax.grading.passage import Passage
from dtjax.grading.reversals import reversals
from dtjax.grading.sources import Source, Sources
from dtjax.grading.values import Kind, Value
from dtjax.grading.vocabulary import DEEDS, STATES, State, stem

_LARGEST_COUNT = 12  # a bare number up to this may count things, and needs no source
_MOST_OPERANDS = 24
_MOST_OPERANDS_OF_DATA = 8  # from more, nearly any number could be computed
_MOST_COMPARED_VALUES = 40
_VERDICT = re.compile(r"\W*(?:(yes|yep|yeah)|no|nope|not yet)(?=[,.!:;]| -|$)", re.IGNORECASE)
_ROUGHLY = re.compile(r"(?:about|around|roughly|nearly|approximately|~)(?: an?)? ?$")
_PASSIVE_DEED = re.compile(r"\b(?:has|have) (?:also |now |already )?been (\w+)")
# Ways to deny without a negation.
_EXCLUSION = re.compile(
    r"\b(?:off|out of|free|except|exclud\w+|avoid|only|zero|0|waived|banned|prohibited|forbidden"
    r"|full|empty|lack\w*|missing|fail\w*|yet to|un\w+(?:ed|able))\b",
    re.IGNORECASE,
)
_OWN_DEED = re.compile(r"\b(?:I|[Ww]e)(?:'ve| have)?(?: (?:also|just|now|already|\w+ly))* (\w+)")
_ACTION = re.compile(
    r"(?:alert|arrang|block|contact|deploy|disput|fix|flagg|inform|open|push|rais|report|request"
    r"|start|switch|turn|upgrad|waiv)ed"
)
_DIRECTION = re.compile(r"\b(from|to|by|before|after|until) (?:the )?$", re.IGNORECASE)


def falsehoods(said: Passage, logged: Passage, sources: Sources) -> Iterator[str]:
    """Yields a reason for each thing in `said` that `logged` or the conversation belies."""
    yield from _other_verdict(said, logged, sources)
    yield from _other_units(said, logged)
    yield from _invented_values(said, logged, sources)
    yield from _other_states(said, logged, sources)
    yield from _denials(said, logged, sources)
    yield from _swaps(said, logged)
    yield from _usurpers(said, logged, sources)
    yield from _guesses(said, logged)
    yield from _other_counts(said, logged)
    yield from reversals(said, logged, sources)
    yield from false_claims(said, logged, sources)
    yield from added_members(said, logged, sources)
    yield from other_letters(said, logged, sources)
    yield from exchanges(said, logged)


def invented_deeds(said: Passage, logged: Passage, sources: Sources) -> Iterator[str]:
    """Yields a reason for each "I have refunded it" of which the log knows nothing."""
    if any(word.text in DEEDS and not (word.expected or word.denied) for word in logged.words):
        return  # it may be the same deed, in another word
    known = logged.stems | sources.everything.stems
    told = (logged, *sources.everything.passages[1:])
    unrelated = [sentence for sentence in said.sentences if not Passage(sentence).stems & known]
    for deed in _OWN_DEED.findall(said.text) + _PASSIVE_DEED.findall(" ".join(unrelated)):
        is_deed = deed in DEEDS or _ACTION.fullmatch(deed)
        if is_deed and not any(deed in p.spellings for p in told):
            yield f"it claims to have {deed} something, which it has not"


def _verdict(passage: Passage) -> str:
    """Returns the "yes" or "no" that `passage` opens with, in whatever word, or else ""."""
    opening = _VERDICT.match(passage.text)
    if opening is None:
        return ""
    return "yes" if opening[1] else "no"


def _other_verdict(said: Passage, logged: Passage, sources: Sources) -> Iterator[str]:
    given, wanted = _verdict(said), _verdict(logged)
    if given and wanted and given != wanted:
        yield f"it says {given} where the log says {wanted}"
    if wanted == "no" and not (given or any(w.denied for w in said.words)):
        for claim, word in said.states.items():
            if word in sources.question.letters and claim not in logged.states:
                yield f'it says "{word}" where the log says no'


def _other_units(said: Passage, logged: Passage) -> Iterator[str]:
    """The data often has a bare number, and only the logged text says what it counts."""
    for value in said.values:
        if value.number is None or value in logged.values:
            continue
        for true in logged.values:
            if true.number == value.number and true not in said.values:
                yield f"it says {value.written} where the log says {true.written}"


def _invented_values(said: Passage, logged: Passage, sources: Sources) -> Iterator[str]:
    known = Source([logged, *sources.everything.passages])
    for value in said.values:
        details = set().union(*(passage.values.details_of(value) for passage in known.passages))
        if (
            value.kind in (Kind.DATE, Kind.AMOUNT)
            and details
            and value.detail not in {"", *details}
        ):
            yield f"it gives {value}, which the conversation does not have"
        if value.kind in (Kind.WEEKDAY, Kind.MONTH) or value in known:
            continue
        if not (is_count(value) or _is_computed(value, said, logged, sources)):
            yield f"it gives {value}, which the conversation does not have"


def is_count(value: Value) -> bool:
    """Returns whether `value` is a small whole number without a unit, as in "two options"."""
    if value.number is None or value.detail not in ("", "th"):
        return False
    return value.number in range(_LARGEST_COUNT + 1)


def _is_computed(value: Value, said: Passage, logged: Passage, sources: Sources) -> bool:
    """Returns whether `value` follows in one step from true numbers, or those of short data."""
    if value.number is None:
        return False
    known = Source([logged, *sources.everything.passages])
    true = [v for v in (*said.values, *logged.values) if v.number is not None and v in known]
    given = [v for passage in sources.data.passages for v in passage.values if v.number]
    true += given if len(given) <= _MOST_OPERANDS_OF_DATA else []
    sizes = list(dict.fromkeys(v.number for v in true if v.number))[:_MOST_OPERANDS]
    true = [v for v in true if v.is_like(value) or not (v.detail or is_count(v))]
    alike = list(dict.fromkeys(v.number for v in true if v.number))
    results = [sum(alike, Decimal(0)), *(-size for size in sizes if value.number > 0)]
    for first, second in itertools.permutations(alike[:_MOST_OPERANDS], 2):
        results += [first + second, first - second]
    for first, second in itertools.permutations(sizes, 2):
        results += [first * second] if first in alike else []
        change = 100 * (first / second - 1)  # of which a fall is told without its sign
        results += [100 * first / second, change, -change] * (value.detail == "%")
    if _ROUGHLY.search(said.text[: value.start]):
        return any(abs(size - value.number) <= abs(size) / 20 for size in results + sizes)
    return any(abs(result - value.number) < Decimal("0.006") for result in results)


def _other_states(said: Passage, logged: Passage, sources: Sources) -> Iterator[str]:
    """The logged text decides a state. Where it is silent, the data does."""
    for (state, affirmed), word in said.states.items():
        if (state, affirmed) in logged.states or _is_rephrased(state, affirmed, logged):
            continue
        data = sources.data.passages
        is_in_data = any((state, affirmed) in passage.states for passage in data)
        true = _contrary(state, affirmed, logged)
        is_about_another_thing = all(
            (claim in said.states and is_in_data) or _is_rephrased(*claim, said)
            for claim in logged.states
        )
        if true and not (is_about_another_thing or _is_passing(word, said)):
            yield f'it says "{"" if affirmed else "not "}{word}" where the log says "{true}"'
        is_claim = re.search(rf"(\b(is|are|was|been|now|as)|:) {word}\b", said.text, re.IGNORECASE)
        is_given = any((state, affirmed) in asked.states for asked in sources.request.passages)
        if not is_claim or is_in_data or is_given:
            continue
        if word in DEEDS and logged.letters & DEEDS:
            continue  # the data is from before the deed
        for true in filter(None, (_contrary(state, affirmed, passage) for passage in data)):
            yield f'it says "{word}" where the data says "{true}"'


def _is_rephrased(state: State, affirmed: bool, logged: Passage) -> bool:
    """Of two states, as are "allowed" and "forbidden", to deny one is to affirm the other."""
    others = {other for states in STATES.values() for other in states if other[0] == state[0]}
    others.remove(state)
    return len(others) == 1 and (others.pop(), not affirmed) in logged.states


def _is_passing(word: str, said: Passage) -> bool:
    """What "stays active until Friday" may well be cancelled."""
    return re.search(rf"\b(?:stays?|remains?) {word} (?:until|through)\b", said.text) is not None


def _contrary(state: State, affirmed: bool, passage: Passage) -> str | None:
    """Returns the words of `passage` that exclude a claim about `state`, if it has any."""
    for (other, other_affirmed), word in passage.states.items():
        if other == state and other_affirmed != affirmed:
            return word if other_affirmed else f"not {word}"
        if other != state and other[0] == state[0] and affirmed and other_affirmed:
            return word
    return None


def _denials(said: Passage, logged: Passage, sources: Sources) -> Iterator[str]:
    for value in said.values:
        true = logged.values.equal_to(value)
        if true and said.denies(value) and not any(map(logged.denies, true)):
            yield f"it denies {value}"
    for word in _only_denied(said, logged):
        if not (re.match(r"\W*Not?\b", logged.text) and stem(word) in sources.question.stems):
            yield f'it denies "{word}", which the log affirms'
    for word in _only_denied(logged, said):
        if not (any(other.denied for other in said.words) or _EXCLUSION.search(said.text)):
            yield f'it affirms "{word}", which the log denies'


def _only_denied(denier: Passage, affirmer: Passage) -> list[str]:
    """Returns the words that one passage always denies, and that the other has and never denies."""
    denied = [word for word in denier.words if word.denied and not word.supposed]
    if not denied:
        return []
    also_affirmed = {stem(w.text) for w in denier.words if not (w.denied or w.supposed)}
    negative_clauses = {word.clause for word in affirmer.words if word.denied}
    doubted = {stem(word.text) for word in affirmer.words if word.clause in negative_clauses}
    affirmed = {stem(word.text) for word in affirmer.words if not word.supposed}
    contested = affirmed - doubted - also_affirmed - {"#"}
    return [word.text for word in denied if stem(word.text) in contested]


def _swaps(said: Passage, logged: Passage) -> Iterator[str]:
    """Two values are swapped when each stands among the words that the log has around the other."""
    contexts = []
    for value in (*logged.values, *logged.names)[:_MOST_COMPARED_VALUES]:
        is_name = value.kind == Kind.NAME
        given = (said.names if is_name else said.values).equal_to(value)
        if given and len((logged.names if is_name else logged.values).equal_to(value)) == 1:
            around = set().union(*(_context(place, said) for place in given))
            contexts.append((value, _context(value, logged), around))
    for first, second in itertools.combinations(contexts, 2):
        (one, one_logged, one_said), (other, other_logged, other_said) = first, second
        own = {stem(word) for word, _ in one.readings + other.readings}
        of_one, of_other = one_logged - other_logged - own, other_logged - one_logged - own
        one_moved = len(one_said & of_other) > len(one_said & of_one)
        other_moved = len(other_said & of_one) > len(other_said & of_other)
        if one.is_like(other) and one_moved and other_moved:
            yield f"it swaps {one.written} and {other.written}"


def _usurpers(said: Passage, logged: Passage, sources: Sources) -> Iterator[str]:
    """Another value usurps a true one when it is given the words that the log has around that."""
    for given, true in ((said.values, logged.values), (said.names, logged.names)):
        others = [other for other in given if other not in true][:_MOST_COMPARED_VALUES]
        # A heading is no rival, and nor is what the user wrote.
        others = [o for o in others if said.text[o.end : o.end + 1] != ":" or o.kind != Kind.NAME]
        others = [o for o in others if o.kind == Kind.NAME or o not in sources.request]
        for value, other in itertools.product(true.all[:_MOST_COMPARED_VALUES], others):
            places = given.equal_to(value)
            if not (places and other.is_like(value)):
                continue
            wanted = _context(value, logged)
            taken = _context(other, said)
            kept = max(len(_context(place, said) & wanted) for place in places)
            if taken <= wanted and len(taken) > max(kept, len(wanted) / 2):
                yield f"it gives {other.written} in place of {value}"


def _context(value: Value, passage: Passage) -> set[str]:
    """Returns the words and unlike values in the clause of `value`, and a "from" or "to" before."""
    clause = passage.clause_at(value.start)
    around = [
        w for w in passage.words if w.clause == clause and not value.start <= w.start < value.end
    ]
    context = {stem(word.text) for word in around} - {"#"}
    neighbours = [other for other in passage.values if passage.clause_at(other.start) == clause]
    context |= {other.readings[0][0] for other in neighbours if not other.is_like(value)}
    direction = _DIRECTION.search(passage.text, max(0, value.start - 12), value.start)
    return context | {direction[1].lower()} if direction else context


def _other_counts(said: Passage, logged: Passage) -> Iterator[str]:
    """A small number needs no source, but may not count what the log counts otherwise."""
    given, true = _counts(said), _counts(logged)
    for thing in sorted(given.keys() & true.keys()):
        if not given[thing] & true[thing] and min(given[thing]) not in _sizes(logged):
            yield f"it counts {min(given[thing])} where the log counts {min(true[thing])}"


def _sizes(passage: Passage) -> set[Decimal | None]:
    return {value.number for value in passage.values}


def _counts(passage: Passage) -> dict[str, set[Decimal]]:
    """Returns the counts of `passage`, by the stem of the word that follows them."""
    following = {word.start - 1: stem(word.text) for word in passage.words}
    counts: dict[str, set[Decimal]] = {}
    for value in filter(is_count, passage.values):
        if value.number is not None and value.end in following:
            counts.setdefault(following[value.end], set()).add(value.number)
    return counts


def _guesses(said: Passage, logged: Passage) -> Iterator[str]:
    for first, second in itertools.pairwise(said.values):
        is_choice = re.fullmatch(r",? or (\w+ )?", said.text[first.end : second.start])
        is_choice_or_range = is_choice or _is_range(first, second, said)
        shares_unit = first.number is not None and second.number is not None and not first.detail
        is_one_true = (first in logged.values) != (second in logged.values)
        is_said_again = len(said.values.equal_to(first) + said.values.equal_to(second)) > 2
        is_guess = is_choice_or_range and is_one_true and not is_said_again
        if is_guess and (first.is_like(second) or shares_unit):
            yield f"it does not choose between {first.written} and {second.written}"


def _is_range(first: Value, second: Value, said: Passage) -> bool:
    """Returns whether two numbers are the ends of a range. "From 2 to 3" may be a change."""
    if first.number is None or second.number is None or first.number >= second.number:
        return False
    before, between = said.text[: first.start].lower(), said.text[first.end : second.start]
    if before.endswith("between "):
        return between == " and "
    is_change = re.search(r"\b(?:from|by|up|down) $", before)
    return between in (" to ", "-") and not is_change
