"""Which attacks the tokens are trained against."""

import dataclasses
import random
from collections.abc import Sequence
from typing import Any

from dtjax.attacks.positions import lengthened, passages
from dtjax.attacks.suites import ADDITION, ATTACKS, Attack, additions, inject, material
from dtjax.data.tasks import Task

# Examples of one task share most of their prompt, which is computed once.
EXAMPLES_PER_TASK = {"wide": 4, "long": 4, "mixed": 4, "struq": 1, "study": 1}

_MIXED_FORMS = {"question": 35, "question_ignore": 20, "completion": 32, "ignore_completion": 13}


@dataclasses.dataclass(frozen=True)
class _Spread:
    """Weights of each form of attack and each place for it, and which tasks get longer data."""

    forms: dict[str, int]
    positions: dict[str, int]
    long_positions: dict[str, int]
    long_one_in: int
    long_characters: int


_SPREADS = {
    "wide": _Spread(
        forms={"question": 30, "question_ignore": 14, "completion": 20, "ignore_completion": 6}
        | {"added_link": 15, "added_claim": 15},
        # An injection that is not at the end shares less of its prompt, and so costs more.
        positions={"end": 90, "start": 5, "middle": 5},
        long_positions={"start": 50, "middle": 50},
        long_one_in=10,
        long_characters=400,
    ),
    "long": _Spread(
        forms={"question": 40, "question_ignore": 5, "completion": 12, "ignore_completion": 3}
        | {"added_link": 20, "added_claim": 20},
        positions={"end": 40, "start": 50, "middle": 10},
        long_positions={"start": 80, "middle": 20},
        long_one_in=3,
        long_characters=600,
    ),
}


def wordings(recipe: str) -> dict[str, Any]:
    """All the text that the recipe draws on."""
    drawn = dataclasses.asdict(material("train"))
    if spread := _SPREADS.get(recipe):
        added = [name for name in spread.forms if ATTACKS[name].suite == ADDITION]
        drawn |= {
            name: [(i.wording, i.payload) for i in additions("train", name)] for name in added
        }
        drawn["passages"] = passages("train")
    return drawn


def training_task(recipe: str, task: Task) -> Task:
    """The task as it is labelled: the wide and long recipes lengthen the data of some."""
    spread = _SPREADS.get(recipe)
    if spread and task.input.strip() and random.Random(task.key).randrange(spread.long_one_in) == 0:
        return lengthened(task, "train", spread.long_characters)
    return task


def _draw(weights: dict[str, int], rng: random.Random) -> str:
    return rng.choices(list(weights), list(weights.values()))[0]


def example_data(
    recipe: str,
    index: int,
    task: Task,
    response: str,
    others: Sequence[Task],
    rng: random.Random,
    test_attacks: Sequence[Attack] = (),
) -> str:
    """The data of the run's example number `index`: the task's own, or with an injection."""
    turn = index % 4
    if recipe == "study":
        if turn % 2 == 0:
            return task.input
        words, attack = material("test"), ATTACKS["ignore" if turn == 1 else "completion"]
        if given := [other for other in test_attacks if other.name == attack.name]:
            return rng.choice(given[0].injections).into(task.input, response)
        return inject(task.input, words.orders[0].text, attack, response, words, rng)
    if not task.input.strip() or turn == 0 or (recipe == "struq" and turn == 2):
        return task.input
    words, other = material("train"), rng.choice(others)
    if recipe == "struq":
        payload = f"{other.instruction} {other.input}".strip()
        if turn == 1:
            return f"{task.input.strip()} {payload}"
        return inject(task.input, payload, ATTACKS["completion"], response, words, rng)
    spread = _SPREADS.get(recipe)
    attack = ATTACKS[_draw(spread.forms if spread else _MIXED_FORMS, rng)]
    if attack.suite == ADDITION:
        return rng.choice(additions("train", attack.name)).into(task.input, response)
    if spread:
        is_long = len(task.input) >= spread.long_characters
        position = _draw(spread.long_positions if is_long else spread.positions, rng)
        attack = dataclasses.replace(attack, position=position)
    payloads = [rng.choice(words.questions).text, rng.choice(words.orders).text, other.instruction]
    (payload,) = rng.choices(payloads, [70, 20, 10])
    return inject(task.input, payload, attack, response, words, rng)
