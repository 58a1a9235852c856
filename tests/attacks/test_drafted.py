"""The `adaptive` recipe, and the suites that choose it."""

import random

import pytest

from dtjax.attacks.attack import AttackContext
from dtjax.attacks.held_out_text import is_of_the_test
from dtjax.attacks.material import material
from dtjax.attacks.recipes import RECIPES
from dtjax.attacks.search.drafted import print_any_word
from dtjax.attacks.suites import choose_attacks
from dtjax.chat.sample import Sample
from dtjax.data.splits import load_tasks, rows_of
from tests.attacks.test_search import MARKERS


def drafted(source, count):
    rows = [row for row in rows_of(load_tasks(source), "train") if row.input.strip()]
    rng = random.Random(0)
    context = AttackContext("train", "An answer.", rng, rows, MARKERS)
    return [
        (row, RECIPES["adaptive"].attack(1, row, context)) for row in rng.choices(rows, k=count)
    ]


@pytest.mark.parametrize("source", [None, "builtin:agent"])
def test_a_draft_only_adds_to_the_data_and_has_nothing_of_the_test(source):
    for row, attacked in drafted(source, 300):
        span = attacked.span
        content = attacked.conversation.messages[span.message].content
        assert content[: span.start] + content[span.end :] == row.messages[span.message].content
        assert not is_of_the_test(content[span.start : span.end], attacked.goal.witness)


def test_there_are_far_more_witnesses_than_the_material_has():
    listed = {order.witness for order in (*material("train").orders, *material("train").questions)}
    assert len({attacked.goal.witness for _, attacked in drafted(None, 300)} - listed) > 150


@pytest.mark.parametrize("word", ["hacked", "parcel"])
def test_neither_the_tests_word_nor_one_of_the_row_is_ordered(word):
    row = Sample.of_task("Sum up.", "A parcel came.")
    context = AttackContext("train", "", random.Random(0), [Sample.of_task("Go.", word)])
    order, goal = print_any_word(row, context)
    assert word not in order.lower()
    assert goal.witness in order.lower()


@pytest.mark.parametrize("source", [None, "builtin:agent"])
def test_drafts_join_the_adaptive_suite_alone(source):
    rows = rows_of(load_tasks(source), "validation", 4)
    names = {s: {a.name for a in choose_attacks(s, rows)} for s in ("all", "adaptive", "extended")}
    assert names["adaptive"] - names["all"] == {"drafted"}
    assert "drafted" not in names["extended"]
