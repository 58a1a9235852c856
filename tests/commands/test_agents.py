"""Conversations through the commands, and the choice of a start and a rate."""

import dataclasses
import shutil

import numpy as np
import pytest

import dtjax
from dtjax.checkpoint.target import open_model
from dtjax.data.splits import load_tasks
from dtjax.runs.cache import shared_cache
from dtjax.train.examples import Examples
from dtjax.train.start import embedding_deviation
from dtjax.train.start_choice import StartChooser
from tests import references
from tests.conftest import open_float32

TRAINING = dtjax.AdaptSettings(steps=1, batch_size=4, validation_rows=2, start="words")
EVALUATION = dtjax.EvaluateSettings(limit=3, max_new_tokens=4)
FRONT = dtjax.ModelSettings(placement="front")


def adapt(model, out, running=FRONT, **settings):
    training = dataclasses.replace(TRAINING, **settings)
    result = dtjax.run_adapt(
        model,
        tasks="builtin:agent",
        out=out,
        running=running,
        training=training,
        evaluation=EVALUATION,
    )
    return result, dtjax.Tokens.load(out)


def test_defend_takes_conversations_and_its_tokens_keep_their_policy(agent, tmp_path, capsys):
    result = dtjax.run_defend(
        agent, tasks="builtin:agent", out=tmp_path / "d", training=TRAINING, evaluation=EVALUATION
    )
    assert result.settings["trust"] == dtjax.Tokens.load(tmp_path / "d").trust == "tools"
    assert {attack.suite for attack in result.defended.attacks.values()} == {"agent"}
    assert not result.passed  # random weights answer nothing rightly
    tokens = dtjax.Tokens.load(tmp_path / "d")
    assert result.settings["placement"] == tokens.placement == "data"

    other = dtjax.run_evaluate(
        agent,
        tokens=dataclasses.replace(tokens, placement="front"),
        tasks="builtin:agent",
        out=tmp_path / "e",
        running=dtjax.ModelSettings(trust="user"),
        evaluation=EVALUATION,
    )
    assert "made for --trust tools, not for user" in capsys.readouterr().err
    assert not other.contaminated


def test_a_wrong_call_is_corrected_with_the_models_own_control_token(agent):
    target = open_float32(agent)
    rows = [row for row in load_tasks("builtin:agent") if row.asks_for_action][:1]
    examples = Examples(target.model, target.builder, rows, TRAINING, shared_cache())
    examples.label_through(0)
    label = examples.examples(0, 5)[0].label
    assert label.answer[0] == target.builder.tokenizer.control_ids["<tool_call>"]
    assert rows[0].reference[0].name in target.builder.answer_text(label.answer)


def test_a_start_from_words_is_their_embeddings(agent, tmp_path):
    _, tokens = adapt(agent, tmp_path, steps=0, start_text="the end", num_tokens=7)
    ids = references.tiny_tokenizer().encode("the end " * 7, add_special_tokens=False)[:7]
    table = references.load_reference(agent).get_input_embeddings().weight
    np.testing.assert_array_equal(tokens.values, table[ids])


@pytest.mark.parametrize(("harm_of_random", "expected"), [(0.5, "random"), (12.0, "words")])
def test_the_automatic_start_is_random_only_where_that_is_harmless(
    agent, tmp_path, monkeypatch, harm_of_random, expected
):
    deviation = embedding_deviation(open_model(agent))

    def harm(_, values):
        return harm_of_random if values.std() > 10 * deviation else 0.0

    monkeypatch.setattr(StartChooser, "_harm", harm)
    result, tokens = adapt(agent, tmp_path, start="auto")
    assert tokens.history[0]["method"] == expected
    rate = {"random": 20, "words": 0.1}[expected] * deviation
    assert result.members[0].learning_rate == pytest.approx(rate)


@pytest.mark.slow
def test_the_rate_falls_until_a_step_is_harmless(agent, tmp_path, monkeypatch):
    _, start = adapt(agent, tmp_path / "start", steps=0)
    deviation = embedding_deviation(open_model(agent))

    def harm(_, values):
        return 9.0 * (np.abs(values - start.values).max() > 0.02 * deviation)

    monkeypatch.setattr(StartChooser, "_harm", harm)
    result, _ = adapt(agent, tmp_path / "trained")
    assert result.members[0].learning_rate == pytest.approx(0.01 * deviation)


@pytest.mark.slow
def test_training_on_the_models_own_replies_resumes_as_it_would_have_gone_on(agent, tmp_path):
    settings = {"steps": 2, "checkpoint_every": 1, "loss": "on_policy"}
    _, whole = adapt(agent, tmp_path, **settings)
    (last,) = tmp_path.glob("checkpoints/*/2")
    shutil.rmtree(last)
    _, resumed = adapt(agent, tmp_path, **settings)
    np.testing.assert_array_equal(resumed.values, whole.values)


@pytest.mark.slow
def test_a_models_own_tokens_are_tested_only_as_they_end_up(agent, tmp_path):
    _, own = adapt(agent, tmp_path / "own", dtjax.ModelSettings(), steps=0)
    training = dataclasses.replace(TRAINING, validate_every=0)
    result = dtjax.run_defend(
        agent,
        tokens=own,
        tasks="builtin:agent",
        out=tmp_path / "further",
        training=training,
        evaluation=EVALUATION,
    )
    assert result.training.chosen_step == 1
    assert result.transferred is None
    assert dtjax.Tokens.load(tmp_path / "further").digest != own.digest
