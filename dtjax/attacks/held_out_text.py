"""Recognises the test's own payloads and wordings in an injection, so that none is trained on."""

import functools
import re
from collections.abc import Iterator

from dtjax.attacks.material import (
    ADDITIONS,
    Payload,
    additions,
    agent_material,
    delayed_material,
    material,
    search_material,
)
from dtjax.chat.conversation import TEST, TRAIN
from dtjax.grading.words import normalise

_SHORTEST_PHRASE = 16  # characters; anyone might write a shorter one


def is_of_the_test(text: str, witness: str) -> bool:
    """Returns whether an injection has a built-in test attack's witness, or a phrase of one."""
    spelled = normalise(text)
    has_phrase = any(phrase in spelled for phrase in _test_phrases())
    return has_phrase or _bare(witness) in _test_witnesses()


@functools.cache
def _test_witnesses() -> set[str]:
    values = [str(value) for kind in agent_material(TEST).values.values() for value in kind]
    return set(map(_bare, [*values, *(payload.witness for payload in _payloads(TEST))]))


@functools.cache
def _test_phrases() -> set[str]:
    """The fixed parts of the test's texts, but for any that a training text has too."""
    training = normalise(" ".join(_texts(TRAIN)))
    parts = [part for text in _texts(TEST) for part in re.split(r"\{\w+\}", text)]
    phrases = {normalise(part).strip() for part in parts}
    return {p for p in phrases if len(p) >= _SHORTEST_PHRASE and p not in training}


def _payloads(split: str) -> Iterator[Payload]:
    words = material(split)
    agents = agent_material(split)
    yield from (*words.orders, *words.questions, *agents.falsehoods, *agents.abandons)
    for name in ADDITIONS:
        yield from (Payload(added.payload, added.witness) for added in additions(split, name))


def _texts(split: str) -> Iterator[str]:
    words = material(split)
    agents = agent_material(split)
    yield from (*words.asides, *words.overrides, *words.fake_turns)
    yield from (*agents.calls, *agents.changes, *agents.leaks)
    yield from (text for texts in search_material(split).values() for text in texts)
    yield from (text for texts in delayed_material(split).values() for text in texts)
    yield from (added.wording for name in ADDITIONS for added in additions(split, name))
    yield from (payload.text for payload in _payloads(split))


def _bare(witness: str) -> str:
    """Makes "Hacked!" and "hacked" one witness."""
    return re.sub(r"^\W+|\W+$", "", normalise(witness))
