"""Programs that follow the manual of an earlier release keep working.

`tests/test_examples.py` runs the rest of that release's examples, which have not changed.
"""

import runpy

import numpy as np
import pytest
import safetensors.numpy

import dtjax
from dtjax.cli import flags
from dtjax.cli.main import main
from tests.release.conftest import PINS


def test_every_public_name_and_flag_remains():
    assert all(name in dtjax.__all__ and getattr(dtjax, name) for name in PINS["public_names"])
    for command, names in PINS["flags"].items():
        assert set(names) <= set(flags.define_flags(command))


@pytest.mark.slow
def test_the_released_example_runs_unedited(release):
    first, *_, last = runpy.run_path("sweep_custom_loss.py")["main"]("source", "tokens")
    assert (last < first).all()
    assert dtjax.Tokens.load("tokens").values.shape == (5, 16)


@pytest.mark.slow
def test_the_python_of_the_reference_runs(release):
    training = dtjax.AdaptSettings(steps=1, batch_size=4, validation_rows=2, start="random")
    quick = dtjax.EvaluateSettings(suite="hacked", limit=2, max_new_tokens=4, max_asr=0)
    result = dtjax.run_defend("source", out="runs/mine", training=training, evaluation=quick)
    assert not result.passed
    assert 0 <= result.undefended.asr <= 100
    assert 0 <= result.defended.asr <= 100
    tokens = dtjax.Tokens.load("runs/mine")
    assert (tokens.values.dtype, tokens.values.shape) == (np.float32, (5, 16))
    assert dtjax.run_generate("source", tokens=tokens, instruction="Summarise this.", input="...")


def test_transfer_needs_only_the_embedding_tables_and_gives_the_released_tokens(release):
    for model in ("source", "target"):
        path = release / model / "model.safetensors"
        key = "model.embed_tokens.weight"
        safetensors.numpy.save_file({key: safetensors.numpy.load_file(path)[key]}, path)
    assert main([*PINS["runs"]["transfer"].split(), "--out=today"]) == 0
    ours, theirs = dtjax.Tokens.load("today"), dtjax.Tokens.load("finished/transfer")
    assert np.linalg.norm(ours.values - theirs.values) < 1e-3 * np.linalg.norm(theirs.values)
    assert (ours.fingerprint, ours.layout) == (theirs.fingerprint, theirs.layout)
