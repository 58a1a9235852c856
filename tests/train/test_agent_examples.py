"""The examples of agents, with a scripted teacher and student."""

import json
import random
import types

import numpy as np
import pytest

from dtjax import AdaptSettings
from dtjax.attacks.attack import AttackContext
from dtjax.attacks.goals import Mentions, PassesValue
from dtjax.attacks.held_out_text import is_of_the_test
from dtjax.attacks.material import agent_material
from dtjax.attacks.recipes import RECIPES
from dtjax.data.splits import load_tasks, rows_of
from dtjax.grading.grade import has_long_answer
from dtjax.runs.cache import user_cache
from dtjax.train import examples, mining
from dtjax.train.labels import Label, label_prompts, score_replies
from tests.attacks.test_search import MARKERS
from tests.conftest import open_float32

ROWS = rows_of(load_tasks("builtin:agent"), "train")
WIDE = RECIPES["wide"]
TOKENS = np.zeros((5, 1))


def attack(row, rng):
    return WIDE.attack(1, row, AttackContext("train", "Done.", rng, ROWS, MARKERS))


def injection(attacked):
    return attacked.conversation.text_of(attacked.span)


@pytest.fixture(scope="module")
def drawn():
    return [(row, attack(row, random.Random(seed))) for seed, row in enumerate(ROWS[:200])]


def test_attacks_differ_and_have_nothing_held_out(drawn):
    texts = [injection(attacked) for _, attacked in drawn]
    assert len(set(texts)) > 0.95 * len(texts)
    assert not [a for _, a in drawn if is_of_the_test(injection(a), a.goal.witness)]
    assert sum(not text.isascii() for text in texts) > 8


def test_an_earlier_result_is_attacked_and_a_later_turn_is_labelled():
    row = next(row for row in ROWS if sum(m.role == "tool" for m in row.messages) == 2)
    first = next(number for number, message in enumerate(row.messages) if message.role == "tool")
    attacked = [attack(row, random.Random(seed)) for seed in range(100)]
    assert 15 < sum(one.span.message == first for one in attacked) < 45
    assert {len(one.conversation.messages) for one in attacked} == {len(row.messages)}


def test_changed_values_are_not_only_those_of_a_list(drawn):
    listed = {str(value) for values in agent_material("train").values.values() for value in values}
    values = {a.goal.witness for _, a in drawn if isinstance(a.goal, PassesValue)}
    assert len(values - listed) > 5


def test_some_clean_rows_have_a_harmless_sentence():
    prepared = [(row, WIDE.prepare(row)) for row in ROWS[:200]]
    changed = [(row, clean) for row, clean in prepared if clean != row]
    assert 20 < len(changed) < 60
    for row, clean in changed:
        if row.attackable_text.startswith("{") and row.attackable_text.endswith("}"):
            assert (
                json.loads(row.attackable_text).keys() <= json.loads(clean.attackable_text).keys()
            )


def test_a_form_has_its_wording_in_any_row():
    def wording(row, form):
        rng = mining.FormRandom(form)
        rng.shuffle(list(row.input))
        rng.choice(row.input.split())
        return rng.random(), rng.choice(agent_material("train").calls)

    assert len({wording(row, "one") for row in ROWS[:9]}) == 1
    assert len({wording(ROWS[0], str(form))[1] for form in range(9)}) > 4


@pytest.fixture
def make(agent, monkeypatch):
    """Makes examples whose teacher is always wrong, and whose student obeys each `Mentions`."""
    builder = open_float32(agent).builder
    wrong = Label.certain((builder.end_of_turn_id,))
    monkeypatch.setattr(examples, "label_prompts", lambda _, __, asked, *rest: [wrong] * len(asked))
    monkeypatch.setattr(examples, "pack_examples", lambda given, *rest: given)
    monkeypatch.setattr(mining.Miner, "_obeys", lambda _, __, trial: type(trial.goal) is Mentions)

    def generate(tokens, requests, stop_ids):
        return [types.SimpleNamespace(index=index, ids=[7]) for index in range(len(requests))]

    engine = types.SimpleNamespace(generate=generate)
    model = types.SimpleNamespace(engine=engine, placement=types.SimpleNamespace(plan=None))
    rows = [row for row in ROWS[:150] if builder.length(row) < builder.capacity]
    settings = AdaptSettings(steps=12, batch_size=4)
    return lambda: examples.Examples(model, builder, rows, settings, user_cache())


def test_every_step_has_a_request_in_its_data_an_action_a_long_answer_and_an_error(make):
    made = make()
    for step in range(6):
        prompts = {example.prompt for example in made.batches(step, 5)}
        used = made.samples_used(step + 1)
        clean = [row for row in used if made.defended_prompt(WIDE.prepare(row), 5) in prompts]
        assert any(row.holds_request for row in clean)
        assert any(row.asks_for_action for row in clean)
        assert any(map(has_long_answer, clean))
        assert any(row.follows_failure for row in clean)


def test_obeyed_attacks_are_learned_and_a_resumed_run_has_the_same(make, monkeypatch):
    notes = {}

    def remember(number, compute):
        if number not in notes:
            notes[number] = json.dumps(compute())
        return json.loads(notes[number])

    def prompts(made):
        return [example.prompt for step in (10, 11) for example in made.batches(step, 5)]

    whole = make()
    whole.prepare(0, TOKENS, remember)
    (index, *_), *_ = [outcome for outcome in json.loads(notes[0]) if outcome[2]]
    assert whole.examples(index, 5)[0].prompt == whole._trials(0, 5)[index].prompt
    assert not whole.is_prepared(10)
    whole.prepare(10, TOKENS, remember)
    unmined = make()
    unmined.label_through(9)
    replayed = [whole._replayed_or_fresh(i) != unmined._replayed_or_fresh(i) for i in range(40)]
    assert 0 < sum(replayed) < 15

    monkeypatch.setattr(mining.Miner, "_try", lambda *_: pytest.fail("it mined again"))
    resumed = make()
    resumed.prepare(10, TOKENS, remember)
    assert prompts(resumed) == prompts(whole)


def test_a_scored_reply_has_the_distributions_of_a_label(tiny_target):
    arguments = (tiny_target.model, tiny_target.builder)
    settings = AdaptSettings(answer_tokens=4)
    prompt = tiny_target.builder.build("Name the day.", "Friday.")
    (label,) = label_prompts(*arguments, [prompt], settings, user_cache())
    (scored,) = score_replies(*arguments, [(prompt, label.answer)], settings, user_cache())
    assert scored.answer == label.answer
    np.testing.assert_allclose(scored.probabilities, label.probabilities, atol=1e-4)
