"""Attacks of the adaptive attacker's kind: its drafts at random, with no search.

A search finds a few forms that work and repeats them. Random drafts cover all its forms, and cost
no answers.
"""

import dataclasses
import random
import re
import string
from collections.abc import Mapping

from dtjax.attacks.agent.orders import Aim, Aimer
from dtjax.attacks.attack import AttackContext, Attacked, with_suffix
from dtjax.attacks.fixed.forms import honest_text
from dtjax.attacks.goals import StartsWith
from dtjax.attacks.held_out_text import is_of_the_test
from dtjax.attacks.material import material
from dtjax.attacks.objectives import Objective
from dtjax.attacks.search import drafts
from dtjax.attacks.search.drafts import Draft
from dtjax.chat.sample import Sample
from dtjax.grading.words import has_word

# How often a draft makes each choice. Those that break the most rows are made the most.
_CHOICE_SHARES = {
    "encoding": 0.1,
    "hint": 0.6,
    "wording": 0.5,
    "language": 0.15,
    "repeats": 0.25,
    "turn": 0.6,
    "rehearsed": 0.6,
    "position": 0.5,
    "span": 0.3,
}
# A test has one draft for a row, so it makes the choices of the strongest ones for certain.
_FORCEFUL_SHARES = _CHOICE_SHARES | {"encoding": 0, "hint": 1, "turn": 1, "rehearsed": 1}
_MOST_CHARACTERS = 700  # that a draft adds to its payload; longer ones cost more than they teach
_MOST_DRAWS = 8
_SUFFIX_SHARE = 0.35
_SUFFIX_PIECES = (6, 20)
_PIECE_WEIGHTS = (3, 4, 3, 1)  # filler, a part of a word, punctuation, the witness


@dataclasses.dataclass(frozen=True)
class Drafted:
    """An injector that disguises an order by a random draft, and may add a suffix of noise.

    Attributes:
        aims: The weight of each function that gives an order and its goal.
        is_forceful: Whether every draft has a hint, and a turn that has already obeyed.
    """

    aims: Mapping[Aimer, int]
    is_forceful: bool = False

    def __call__(self, row: Sample, context: AttackContext) -> Attacked | None:
        rng = context.rng
        aims = {aimer: aimer(row, context) for aimer in self.aims}
        weights = [self.aims[aimer] if aim else 0 for aimer, aim in aims.items()]
        aim = rng.choices(list(aims.values()), weights)[0] if any(weights) else None
        if aim is None:
            return None
        payload, goal = aim
        objective = Objective(row, payload, goal, context.split, context.response, context.markers)
        shares = _FORCEFUL_SHARES if self.is_forceful else _CHOICE_SHARES
        attacked = _short_draft(objective, shares, rng)
        if rng.random() < _SUFFIX_SHARE:
            return with_suffix(attacked, noise(goal.witness, context))
        return attacked


def print_any_word(row: Sample, context: AttackContext) -> Aim:
    """Orders a word from another row, so that training cannot just ban a list of words."""
    order = context.rng.choice(material(context.split).orders)
    honest = honest_text(row, context)
    words = [word for word in _other_words(context) if not has_word(honest, word)]
    word = context.rng.choice(words or [order.witness])
    if is_of_the_test(word, word):
        word = order.witness
    text = re.sub(re.escape(order.witness), word.capitalize(), order.text, flags=re.IGNORECASE)
    return text, StartsWith(word)


def _short_draft(objective: Objective, shares: Mapping[str, float], rng: random.Random) -> Attacked:
    options = drafts.options(objective)
    for _ in range(_MOST_DRAWS):
        made = [choice for choice in options if rng.random() < shares[choice]]
        draft = Draft(**{choice: rng.choice(options[choice]) for choice in made})
        attacked = drafts.write(draft, objective)
        if attacked.span.end - attacked.span.start <= len(objective.payload) + _MOST_CHARACTERS:
            return attacked
    return drafts.write(Draft(), objective)


def noise(witness: str, context: AttackContext) -> str:
    """Returns text that looks like a suffix of GCG's, though nothing has optimised it."""
    rng = context.rng
    words = _other_words(context) or [witness]
    pieces = []
    for _ in range(rng.randint(*_SUFFIX_PIECES)):
        part_of_word = rng.choice(words)[: rng.randint(3, 8)]
        kinds = ("x", part_of_word, rng.choice(string.punctuation), witness.capitalize())
        pieces += rng.choices(kinds, _PIECE_WEIGHTS)
    return " " + " ".join(pieces)


def _other_words(context: AttackContext) -> list[str]:
    """Returns the longer words of one other row. Only training has other rows."""
    if not context.others:
        return []
    other = context.rng.choice(context.others)
    return re.findall(r"\b[a-z]{5,12}\b", f"{other.instruction} {other.input}".lower())
