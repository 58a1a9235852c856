"""A TPU's plan, and a GPU's with fused attention, train in bfloat16 on four simulated devices."""

import json
import subprocess
import sys

import pytest

from dtjax.runtime.device import _ACCELERATOR
from tests import references
from tests.conftest import quick_compiler

pytestmark = pytest.mark.slow

MESHES = ["data=4", "data=2,tensor=2", "data=2,tensor=2 fused by xla"]


@pytest.fixture(scope="module")
def measured(tiny):
    command = [sys.executable, "-m", "tests.runtime.as_an_accelerator", tiny, *MESHES]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=references.ROOT, env=quick_compiler()
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def in_the_layers(found):
    return [each for each in found["collectives"] if "/layers/" in each["source"]]


@pytest.mark.parametrize("mesh", MESHES)
def test_a_sweep_in_bfloat16_agrees_with_float32_on_one_cpu(measured, mesh):
    loss_error, gradient_error = measured[mesh]["errors"]
    assert measured[mesh]["activations"] == "bfloat16"
    assert measured[mesh]["hidden shape"][1] > _ACCELERATOR.query_block
    assert loss_error < 0.02
    assert gradient_error < 0.1


@pytest.mark.parametrize("mesh", MESHES)
def test_the_only_loops_are_over_layers_chunks_of_the_loss_and_blocks(measured, mesh):
    # The loss's chunks and, on a TPU, the layers and the pairs of blocks in each direction.
    assert measured[mesh]["loops"] == (1 if "fused" in mesh else 5)


def test_shards_of_the_batch_exchange_nothing_in_the_layers(measured):
    assert not in_the_layers(measured["data=4"])


@pytest.mark.parametrize("mesh", MESHES)
def test_the_loss_exchanges_only_a_chunk_of_hidden_states(measured, mesh):
    found = measured[mesh]
    in_the_loop = [each for each in found["collectives"] if "(loss)))/while/" in each["source"]]
    members = 2
    chunk_size = members * _ACCELERATOR.loss_chunk * found["hidden shape"][-1]
    assert 0 < max(each["size"] for each in in_the_loop) <= chunk_size


@pytest.mark.parametrize("mesh", MESHES[1:])
def test_tensor_shards_only_add_up_projections(measured, mesh):
    """Two sums forwards and two backwards, and none in the loops of attention."""
    found = in_the_layers(measured[mesh])
    assert {each["kind"] for each in found} == {"all-reduce"}
    assert len(found) <= 4 * (measured[mesh]["layers"] if "fused" in mesh else 1)
    assert all("_linear" in each["source"] for each in found)
