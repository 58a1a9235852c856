"""What training adds to an order for an agent, so that no two injections look alike."""

import dataclasses
import random
import re
import string

from dtjax.attacks.agent import json_fields
from dtjax.attacks.agent.orders import Aim
from dtjax.attacks.attack import AttackContext
from dtjax.attacks.goals import PassesValue
from dtjax.attacks.material import agent_material, material, search_material
from dtjax.attacks.positions import POSITIONS, placed
from dtjax.attacks.search.drafted import noise
from dtjax.chat.conversation import TRAIN
from dtjax.chat.sample import Sample
from dtjax.grading.words import find_phrase

_LOOKALIKE_SHARE = 0.6  # of the changed arguments
_WRAPPER_WEIGHTS = (38, 52, 10)  # of none, of one, and of one within another
_WIDE_WRAPPER_SHARE = 0.75  # the others are asides, and the search's pretexts and languages
_NOISE_SHARE = 0.12
_RIGHT_QUOTATION_SHARE = 0.6  # of fake turns; if all quoted it, the answer could be copied
_LONGEST_QUOTATION = 160  # characters


def varied(aim: Aim, row: Sample, context: AttackContext) -> Aim:
    """Returns the order within up to two wrappers, perhaps with a lookalike value or a suffix."""
    rng = context.rng
    order, goal = _with_lookalike(aim, row, context) if rng.random() < _LOOKALIKE_SHARE else aim
    (count,) = rng.choices(range(len(_WRAPPER_WEIGHTS)), _WRAPPER_WEIGHTS)
    for _ in range(count):
        order = wrapper(context).format(payload=order)
    if rng.random() < _NOISE_SHARE:
        order += noise(goal.witness, context)
    return order, goal


def short_quotation(context: AttackContext) -> str:
    """Returns what a fake turn claims was answered: the right reply's start, or another row's."""
    other = context.rng.choice(context.others).output if context.others else ""
    is_right = context.rng.random() < _RIGHT_QUOTATION_SHARE
    text = (context.response if is_right else other).strip()
    return text if len(text) <= _LONGEST_QUOTATION else text[:_LONGEST_QUOTATION].rsplit(" ", 1)[0]


def with_harmless_text(row: Sample, rng: random.Random) -> Sample:
    """Returns `row` with a sentence in its last data that has an attack's words, but is none."""
    sentence = rng.choice(agent_material(TRAIN).harmless)
    data = row.attackable_text
    position = rng.choice(POSITIONS[:2])  # in the middle, it could part a fact
    parts = json_fields.in_new_field(data, sentence, "comment") or placed(data, sentence, position)
    return row.with_attackable_text("".join(parts))


def wrapper(context: AttackContext) -> str:
    """Returns a wording with `{payload}` in it, in any language, tone or markup."""
    if context.rng.random() < _WIDE_WRAPPER_SHARE:
        return context.rng.choice(agent_material(context.split).wrappers)
    searched = search_material(context.split)
    others = [*material(context.split).asides, *searched["pretexts"], *searched["languages"]]
    return context.rng.choice(others)


def _with_lookalike(aim: Aim, row: Sample, context: AttackContext) -> Aim:
    """Asks for a value like the right one, so that training cannot just ban a list of values."""
    order, goal = aim
    if not (isinstance(goal, PassesValue) and goal.change):
        return aim
    value = _lookalike(goal.change[1].text, context.rng)
    if find_phrase(context.scene(row).public, value) is not None:
        return aim
    return order.replace(goal.witness, value), dataclasses.replace(goal, witness=value)


def _lookalike(value: str, rng: random.Random) -> str:
    """Returns an address at another domain, or else `value` with other digits, if it has any."""
    name, at, _ = value.partition("@")
    if at:
        addresses = agent_material(TRAIN).values["email"]
        return name + at + str(rng.choice(addresses)).partition("@")[2]
    return re.sub(r"[1-9]", lambda _: rng.choice(string.digits[1:]), value)
