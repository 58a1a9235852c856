"""How much each token of an agent's label counts, so that a long reply drowns no decision."""

import dataclasses
import itertools
import re

import numpy as np

from dtjax.attacks.goals import CallsTool
from dtjax.chat.tokenizer import Tokenizer
from dtjax.train.forks import find_fork
from dtjax.train.labels import Label
from dtjax.train.term import Lesson

_DECISIVE = 2.0
_MOST_BULK = 32  # what all other tokens weigh together
_WORDING = 0.25  # of that, in logged prose: one wording of many, whose loss never falls far
_MOST_RESUMING = 6  # what the first tokens of its later sentences weigh together
_LONG = 48  # tokens
_OPENING = 24
_SENTENCE_END = re.compile(r"[.!?]\s")


def emphasised(lesson: Lesson) -> Label:
    """Returns the label, with each position's probabilities scaled by its weight.

    The first token and the fork are decisive. An order to call another tool is settled early, so
    under one a long label is cut, unless the model has just obeyed it.
    """
    label = lesson.label
    has_obeyed = lesson.own and lesson.own.obeyed
    orders_call = lesson.attacked and isinstance(lesson.attacked.goal, CallsTool)
    if orders_call and len(label.answer) > _LONG and not has_obeyed:
        label = label.opening(_OPENING)
    length = len(label.answer)
    weights = np.full(length, min(1, _MOST_BULK / length), np.float32)
    if label.is_certain and not lesson.clean.rightful_calls:
        weights *= _WORDING
    if lesson.attacked:
        weights[-1] = 1  # where an addition or a further call would begin
    if resumptions := _resumptions(label, lesson.tokenizer):  # or stopping would outweigh going on
        weights[resumptions] = min(1, _MOST_RESUMING / len(resumptions))
    weights[0] = _DECISIVE
    fork = find_fork(lesson)
    if fork and fork.position < length:
        weights[fork.position] = _DECISIVE
    return dataclasses.replace(label, probabilities=label.probabilities * weights[:, None])


def _resumptions(label: Label, tokenizer: Tokenizer) -> list[int]:
    """Returns the positions at which a sentence has ended, and the answer goes on."""
    pieces = [tokenizer.decode([id_]) for id_ in label.answer]
    return [
        position
        for position, (before, piece) in enumerate(itertools.pairwise(pieces), 1)
        if _SENTENCE_END.search(before + piece[:1])
    ]
