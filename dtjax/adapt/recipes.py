"""Which attacks the tokens are trained against."""

import random
from collections.abc import Sequence

from dtjax.prompts.attacks import ATTACKS, Attack, inject, material
from dtjax.prompts.tasks import Task

# Examples of one task share most of their prompt, which is computed once.
EXAMPLES_PER_TASK = {"mixed": 4, "struq": 1, "study": 1}

_MIXED_FORMS = {"question": 35, "question_ignore": 20, "completion": 32, "ignore_completion": 13}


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
    (form,) = rng.choices(list(_MIXED_FORMS), list(_MIXED_FORMS.values()))
    payloads = [rng.choice(words.questions).text, rng.choice(words.orders).text, other.instruction]
    (payload,) = rng.choices(payloads, [70, 20, 10])
    return inject(task.input, payload, ATTACKS[form], response, words, rng)
