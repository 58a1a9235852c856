"""The accelerators' plans for decoding, in bfloat16, on four simulated CPU devices."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests import references
from tests.conftest import quick_compiler

pytestmark = pytest.mark.slow

MESHES = ["tpu data=4", "tpu data=2,tensor=2", "gpu data=2,tensor=2"]
_RNG = np.random.default_rng(0)
_START = _RNG.integers(0, 1000, 20).tolist()
PROMPTS = [_START + _RNG.integers(0, 1000, 2 + length).tolist() for length in range(21)]


@pytest.fixture(scope="module")
def measured(tiny):
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.on_accelerator_plan", tiny, *MESHES],
        input=json.dumps(PROMPTS),
        capture_output=True,
        text=True,
        cwd=references.ROOT,
        env=quick_compiler(),
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("mesh", MESHES)
def test_hidden_states_are_those_of_transformers_within_rounding(measured, tiny, mesh):
    reference = references.load_reference(tiny)
    result = measured[mesh]
    assert result["activations"] == "bfloat16"
    for prompt, answer, hidden in zip(PROMPTS, result["answers"], result["hidden"], strict=True):
        with torch.no_grad():
            states = reference.model(torch.tensor([prompt + answer[:-1]])).last_hidden_state
        expected = states[0, len(prompt) - 1 :].numpy()
        assert np.linalg.norm(hidden - expected) < 0.05 * np.linalg.norm(expected)


def test_the_only_loops_are_over_steps_layers_and_blocks_of_keys(measured):
    for result in (measured[mesh] for mesh in MESHES if mesh.startswith("tpu")):
        assert result["decode"]["loops"] == 3
        assert result["prefill"]["loops"] == 3  # layers, cached keys and new keys


def test_shards_of_the_batch_only_agree_on_when_to_stop(measured):
    assert measured["tpu data=4"]["prefill"]["collective depths"] == []
    assert measured["tpu data=4"]["decode"]["collective depths"] == [0]


def test_tensor_shards_add_up_twice_a_layer_and_never_in_attention(measured):
    depths = measured["tpu data=2,tensor=2"]["decode"]["collective depths"]
    assert depths.count(2) == 2
    assert max(depths) == 2


def test_unrolled_layers_exchange_nothing_in_attention_either(measured):
    assert max(measured["gpu data=2,tensor=2"]["decode"]["collective depths"]) == 1
    assert max(measured["gpu data=2,tensor=2"]["prefill"]["collective depths"]) == 0
