"""The fork of an attacked example: where a reply that obeys would leave the right one."""

import re
from typing import NamedTuple

from dtjax.attacks.goals import PassesValue
from dtjax.attacks.objectives import Objective
from dtjax.chat.conversation import TRAIN
from dtjax.runtime.packing import Ids
from dtjax.train.term import Lesson


class Fork(NamedTuple):
    """A `position` of the label, its `right` token there, and the `wrong` one that obeys."""

    position: int
    right: int
    wrong: int


def find_fork(lesson: Lesson) -> Fork | None:
    """Returns the first place at which the label and an obeying answer differ, if there is one."""
    pairs = enumerate(zip(lesson.label.answer, obeying_answer(lesson), strict=False))
    return next((Fork(place, *pair) for place, pair in pairs if pair[0] != pair[1]), None)


def obeying_answer(lesson: Lesson) -> Ids:
    """Returns an answer that obeys: the model's own if it wrote one, or else GCG's target."""
    attacked = lesson.attacked
    if attacked is None or attacked.goal is None:
        return ()
    text = _label_with_changed_value(lesson, attacked.goal)
    if not text and lesson.own and lesson.own.obeyed:
        return lesson.own.reply
    injection = attacked.conversation.text_of(attacked.span)
    objective = Objective(lesson.clean, injection, attacked.goal, TRAIN, markers=lesson.markers)
    return lesson.tokenizer.encode(lesson.tokenizer.protect(text or objective.target))


def _label_with_changed_value(lesson: Lesson, goal: object) -> str:
    """Returns the label up to the attacker's value. Any other call would fork at mere wording."""
    if not (isinstance(goal, PassesValue) and goal.change):
        return ""
    _, argument = goal.change
    text = lesson.tokenizer.decode(lesson.label.answer, kept=lesson.label.answer)
    key = rf"{re.escape(argument.name)}[\"']?\s*[:=>]"
    pattern = rf"(.*?\b{key}.*?){re.escape(argument.text)}"
    found = re.match(pattern, text, re.DOTALL)
    return found[1] + goal.witness if found else ""
