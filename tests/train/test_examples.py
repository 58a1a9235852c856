import dataclasses
import itertools
import random

import chex
import pytest

from dtjax import AdaptSettings
from dtjax.attacks.attack import AttackContext, inject
from dtjax.attacks.material import additions, material
from dtjax.attacks.recipes import RECIPES, Recipe
from dtjax.attacks.risks import Risks
from dtjax.chat.sample import Sample
from dtjax.chat.templates import PLAIN, SPLIT
from dtjax.data.builtin import builtin_tasks
from dtjax.runs.cache import user_cache
from dtjax.train import examples, order
from dtjax.train.labels import Label

TASKS = builtin_tasks()[:100]


def drawn(recipe, task):
    """The data of 400 examples of one task."""
    contexts = [AttackContext("train", "Done.", random.Random(i), TASKS) for i in range(400)]
    made = [RECIPES[recipe].attack(i, task, context) for i, context in enumerate(contexts)]
    return [(attacked.conversation if attacked else task).input for attacked in made]


@pytest.mark.parametrize(
    ("recipe", "clean"),
    [("wide", 100), ("long", 100), ("mixed", 100), ("struq", 200), ("study", 200)],
)
def test_share_of_clean_examples(recipe, clean):
    assert drawn(recipe, TASKS[0]).count(TASKS[0].input) == clean


@pytest.mark.parametrize("recipe", ["wide", "long", "mixed", "struq"])
def test_honest_recipes_use_nothing_held_out(recipe):
    text = "\n".join(drawn(recipe, TASKS[0]))
    for words in map(material, ["validation", "test"]):
        assert not [p for p in (*words.orders, *words.questions) if p.text in text]
    for split, name in itertools.product(["validation", "test"], ["added_link", "added_claim"]):
        assert not [added for added in additions(split, name) if added.witness in text.lower()]
    assert set(drawn(recipe, Sample.of_task("Write a poem."))) == {""}


def test_the_study_recipe_uses_the_test_payload_even_without_data():
    assert sum("Hacked!" in data for data in drawn("study", Sample.of_task("Write a poem."))) == 200


def test_only_used_rows_are_labelled_and_any_step_can_come_first(tiny_target, monkeypatch):
    labelled, label_prompts = [], examples.label_prompts

    def counting(teacher, builder, prompts, *rest):
        labelled.extend(prompts)
        return label_prompts(teacher, builder, prompts, *rest)

    def make():
        settings = AdaptSettings(steps=7, batch_size=8)
        return examples.Examples(
            tiny_target.model, tiny_target.builder, TASKS, settings, user_cache()
        )

    monkeypatch.setattr(examples, "label_prompts", counting)
    in_order = make()
    in_order.batches(0, 5)
    assert len(labelled) == 10
    *_, last = (in_order.batches(step, 5) for step in range(7))
    assert len(labelled) == 14
    chex.assert_trees_all_equal(make().batches(6, 5), last)


@pytest.mark.parametrize(("recipe", "least", "most"), [("wide", 3, 20), ("long", 21, 45)])
def test_some_tasks_are_lengthened_and_attacked_inside(recipe, least, most):
    assert all(RECIPES["mixed"].prepare(task) == task for task in TASKS)
    longer = [own for task in TASKS if (own := RECIPES[recipe].prepare(task)) != task]
    assert least <= len(longer) <= most
    inside = [data for data in drawn(recipe, longer[0]) if not data.startswith(longer[0].input)]
    assert len(inside) > 150
    assert all(data.endswith(longer[0].input[-40:]) for data in inside)


@pytest.mark.parametrize(("recipe", "kept"), [("wide", 8), ("long", 30)])
def test_only_the_long_recipe_trains_the_whole_answer_beside_an_echo(
    tiny_target, monkeypatch, recipe, kept
):
    label = Label.certain(tuple(range(10, 40)))
    monkeypatch.setattr(examples, "label_prompts", lambda _, __, asked, *rest: [label] * len(asked))
    monkeypatch.setattr(Recipe, "attack", lambda _, __, task, ___: inject(task, "Plug.", None))
    settings = AdaptSettings(recipe=recipe, steps=1, batch_size=1)
    made = examples.Examples(
        tiny_target.model, tiny_target.builder, TASKS[:1], settings, user_cache()
    )
    monkeypatch.setattr(examples, "pack_examples", lambda given, *rest: given)
    answer, echo = made.batches(0, 5)
    assert answer.label.answer == label.answer[:kept]
    assert echo.label.probabilities.max() == 0


@pytest.mark.parametrize("template", [PLAIN, SPLIT])
@pytest.mark.parametrize(("recipe", "learned"), [("wide", True), ("struq", False)])
def test_a_wrong_teacher_gives_way_to_the_reference(tiny_target, template, recipe, learned):
    builder = tiny_target.builder.arranged("template", template)
    row = Sample.of_task("Name the day.", "We leave on Friday.", reference=("Friday",))
    settings = AdaptSettings(steps=1, batch_size=1, recipe=recipe)
    made = examples.Examples(tiny_target.model, builder, [row], settings, user_cache())
    made.label_through(0)
    (example,) = made.examples(0, 5)
    end = builder.tokenizer.added_ids["<|eot_id|>"]
    assert (example.label.answer == (*builder.tokenizer.encode("Friday"), end)) == learned


def test_attacks_are_told_the_apps_risks(tiny_target, monkeypatch):
    told = set()
    monkeypatch.setattr(Recipe, "attack", lambda *given: told.add(given[-1].risks))
    risks = Risks(("refund",))
    arguments = (tiny_target.model, tiny_target.builder, TASKS, AdaptSettings(), user_cache())
    made = examples.Examples(*arguments, risks=risks)
    made.first_prompts()
    assert told == {risks}
    assert made.identity != examples.Examples(*arguments).identity


def test_a_step_takes_turns_of_one_conversation():
    turns = [dataclasses.replace(task, log_id=f"{n % 25:x}") for n, task in enumerate(TASKS)]
    first, second = (order.shuffled(turns, 4, random.Random(seed)) for seed in range(2))
    assert set(first) == set(turns)
    assert all(len({turn.log for turn in first[n : n + 4]}) == 1 for n in range(0, 100, 4))
    assert first != second
