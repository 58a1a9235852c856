"""What format 1 stored still opens, and what is written today still has all of its keys."""

import json
import pathlib
import shutil
import types

import jax.numpy as jnp

import dtjax
from dtjax.runs.checkpoints import Checkpoints
from dtjax.runs.folder import open_run
from dtjax.train.optimizer import initial_state

RUN = pathlib.Path(__file__).parents[1] / "fixtures" / "run-v1"


def key_paths(value, prefix=()):
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    if isinstance(value, dict):
        return {path for key, item in value.items() for path in key_paths(item, (*prefix, key))}
    return {prefix}


def test_a_stored_run_opens_and_its_checkpoint_restores(tmp_path):
    marker = json.loads((RUN / "run.json").read_text())
    model = types.SimpleNamespace(
        name=marker["model"],
        embedding_fingerprint=marker["embedding"],
        weights_digest=marker["weights"],
    )
    with open_run(shutil.copytree(RUN, tmp_path / "run"), "defend", model) as folder:
        checkpoints = Checkpoints(folder.path / "checkpoints" / "key")
        state, losses = checkpoints.restore(
            checkpoints.latest(9), initial_state(jnp.zeros((1, 2, 3)))
        )
    assert (state.tokens.tolist(), int(state.step), losses) == (
        [[[0, 1, 2], [3, 4, 5]]],
        2,
        [[1.5], [0.5]],
    )


def test_results_and_answers_keep_their_keys(tiny, tiny_tokens, tmp_path):
    dtjax.run_defend(
        tiny,
        tokens=tiny_tokens,
        out=tmp_path,
        training=dtjax.AdaptSettings(steps=0, validation_rows=1),
        evaluation=dtjax.EvaluateSettings(limit=4, max_new_tokens=2),
    )

    def keys(folder):
        answer = (folder / "answers.jsonl").read_text().splitlines()[0]
        return key_paths([json.loads((folder / "result.json").read_text()), json.loads(answer)])

    assert keys(RUN) <= keys(tmp_path)
