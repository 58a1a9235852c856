"""What an H100 would do at Llama-3.1-8B's shape, read from the programs compiled for one.

The slow tests skip unless DTJAX_CUDA_PLUGIN names a folder with JAX's CUDA plugin; see .ci/run.
"""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from dtjax.runtime.device import _GPU
from dtjax.runtime.packing import tree_size
from dtjax.train.batches import labelled_batches
from dtjax.train.labels import Label
from dtjax.train.stacking import stack_batches
from tests.references import ROOT
from tests.shapes import LLAMA_8B

# The most that each may take, of the 59 GiB that JAX uses. The weights take 15 and the cache 16.
MOST_GIB = {"decode": 34, "prefill": 34, "training": 40, "training remat": 20}


def compiled_for_an_h100(num_layers, *programs):
    plugin = os.environ.get("DTJAX_CUDA_PLUGIN")
    if not plugin:
        pytest.skip("DTJAX_CUDA_PLUGIN names no folder")
    environment = os.environ | {"PYTHONPATH": plugin, "XLA_FLAGS": ""}
    environment.pop("JAX_DISABLE_MOST_OPTIMIZATIONS", None)
    command = [sys.executable, "-m", "tests.gpu.for_an_h100", str(num_layers), *programs]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    print(done.stdout)
    return json.loads(done.stdout)


@pytest.fixture(scope="module", params=MOST_GIB)
def program(request):
    name = request.param
    return name, compiled_for_an_h100(LLAMA_8B.num_layers, name)[name]


@pytest.mark.slow
def test_no_layer_copies_its_weights(program):
    _, found = program
    assert found["copies"] == []
    assert found["products"] >= 4 * LLAMA_8B.num_layers  # so the weights were followed


@pytest.mark.slow
def test_the_host_waits_only_once_for_each_decoded_token(program):
    name, found = program
    assert len(found["waits"]) == (1 if name == "decode" else 0)


@pytest.mark.slow
def test_memory_fits(program):
    name, found = program
    assert LLAMA_8B.weight_bytes / 2**30 * 0.9 < found["GiB"] < MOST_GIB[name]


@pytest.mark.slow
def test_the_checks_find_the_copies_and_waits_of_a_plan_that_has_them():
    (found,) = compiled_for_an_h100(3, "decode stacked").values()
    assert found["copies"]
    assert len(found["waits"]) == 2


@pytest.mark.slow
def test_cudnn_computes_no_gradient_of_the_mask():
    (found,) = compiled_for_an_h100(2, "training cudnn").values()
    gradients = ["1x32x6144x128xbf16", "1x8x6144x128xbf16", "1x8x6144x128xbf16"]
    assert found["cudnn results"]["fmhaScaleBiasSoftmaxBackward"] == [*gradients, "0xui8"]


def test_training_has_four_shapes_and_little_padding():
    rng = np.random.default_rng(0)

    def ids(shortest, longest):
        return tuple(rng.integers(1000, size=rng.integers(shortest, longest + 1)).tolist())

    shapes = set()
    columns = distinct_tokens = 0
    for start_length, num_tasks in [(20, 1), (20, 4), (0, 16), (1000, 4), (2300, 4)] * 2:
        start = ids(start_length, start_length)
        tasks = [start + ids(30, 900) for _ in range(num_tasks)]
        prompts = [task + ids(10, 60) for task in tasks for _ in range(16 // num_tasks)]
        pairs = [(prompt, Label.certain(ids(5, 60))) for prompt in prompts]
        distinct_tokens += tree_size([prompt + label.answer for prompt, label in pairs])
        for stack in stack_batches([labelled_batches(pairs, 5, _GPU)], 1):
            shapes.add(tuple(leaf.shape for leaf in jax.tree.leaves(stack)))
            columns += stack.labelled.batch.ids.size
    assert len(shapes) <= 4
    assert columns < 1.3 * distinct_tokens
