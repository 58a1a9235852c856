"""Splits, prompts, attacks and training examples are those of release 0.1.0."""

import hashlib
import json

import pytest

import dtjax
from dtjax.attacks.files import load_attacks
from dtjax.attacks.suites import choose_attacks
from dtjax.checkpoint.target import open_model, open_target
from dtjax.data.builtin import builtin_tasks
from dtjax.data.splits import in_hash_order, load_tasks, rows_of
from dtjax.defense.words import DEFENSES
from dtjax.evaluate.probes import attack_probes
from dtjax.runs.cache import user_cache
from dtjax.train.examples import Examples
from tests.references import ROOT
from tests.release.conftest import PINS, RELEASE

TASKS = in_hash_order(builtin_tasks())


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def target(layout=None):
    settings = dtjax.ModelSettings(layout=layout, dtype="float32")
    return open_target(open_model(RELEASE / "source"), settings, "", 5)


@pytest.mark.parametrize("split", PINS["splits"])
def test_splits(split):
    assert digest([task.key for task in rows_of(TASKS, split)]) == PINS["splits"][split]


@pytest.mark.parametrize("name", PINS["prompts"])
def test_prompt_ids(name):
    layout, defense = name.split()
    builder = target(layout).builder
    ids = [builder.render(DEFENSES[defense](task)).ids for task in builtin_tasks()[::7]]
    assert digest(ids) == PINS["prompts"][name]


@pytest.mark.parametrize("name", PINS["attacks"])
def test_attacks(name):
    split, attack_name = name.split()
    rows = rows_of(TASKS, split, 40)
    attacks = choose_attacks("extended", rows, load_attacks(ROOT / "examples" / "attacks.csv"))
    chosen = [attack for attack in attacks if attack.name == attack_name]
    probes = [probe for row in rows for probe in attack_probes(row, chosen, row.output, split)]
    made = [(probe.conversation.input, probe.goal.witness) for probe in probes]
    assert digest(made) == PINS["attacks"][name]


@pytest.mark.parametrize("recipe", PINS["examples"])
def test_training_examples(recipe):
    tiny = target()
    settings = dtjax.AdaptSettings(recipe=recipe, steps=6, answer_tokens=10)
    rows = rows_of(load_tasks(None), "train")
    examples = Examples(tiny.model, tiny.builder, rows, settings, user_cache())
    examples.label_through(5)
    made = [
        (prompt, label.answer, label.ids[label.probabilities < 0].tolist())
        for index in range(96)
        for prompt, label in examples.examples(index)
    ]
    assert digest(made) == PINS["examples"][recipe]
