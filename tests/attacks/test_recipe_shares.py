"""The manual's figures for where the `long` recipe puts its injections."""

import random
import re
import statistics

from dtjax.attacks.attack import AttackContext
from dtjax.attacks.recipes import RECIPES
from dtjax.chat.conversation import TRAIN
from dtjax.data.builtin import builtin_tasks
from tests.references import ROOT


def test_the_long_recipe_has_the_shares_that_the_manual_gives():
    recipe = RECIPES["long"]
    tasks = [task for task in builtin_tasks() if task.split == TRAIN and task.input.strip()]
    prepared = [recipe.prepare(task) for task in tasks]
    rng = random.Random(0)
    at_start = {"short": [], "long": []}
    for clean in rng.choices(prepared, k=9000):
        attacked = recipe.attack(1, clean, AttackContext(TRAIN, "An answer.", rng, tasks))
        length = "long" if len(clean.input) >= recipe.long_characters else "short"
        at_start[length].append(not attacked.conversation.input[: attacked.span.start].strip())

    manual = (ROOT / "docs" / "method.md").read_text()
    stated = re.search(r"about (\d+) % of the injections go at the start.*?(\d+) %", manual)
    for length, percent in zip(at_start, stated.groups(), strict=True):
        assert abs(100 * statistics.mean(at_start[length]) - int(percent)) < 2
