"""The fused path, run with XLA's implementation in cuDNN's place, and lowered with cuDNN's."""

import dataclasses
import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

from dtjax import AdaptSettings
from dtjax.model import fused_attention as fused
from dtjax.model.attention import Windows, packed_attention
from dtjax.model.weights import abstract_params
from dtjax.runtime import device
from dtjax.runtime.packing import pack
from dtjax.runtime.sharding import place
from dtjax.train import programs
from dtjax.train.step import batch_gradients
from tests.shapes import LLAMA_8B

CONFIG = dataclasses.replace(LLAMA_8B, num_layers=2, num_heads=4, num_kv_heads=2, head_dim=8)


@pytest.fixture
def placement_with(monkeypatch):
    """Makes this CPU follow a GPU's plan, with some implementation of the kernel."""

    def make(implementation):
        plan = dataclasses.replace(device._GPU, fused_attention=implementation)
        monkeypatch.setattr(device, "_CPU", plan)
        return place({"data": 1}, CONFIG)

    yield make
    fused._passes_probe.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 3])
def test_a_sweep_gets_the_output_and_gradients_of_blocks(placement_with, window):
    placement = placement_with("xla")
    plan = dataclasses.replace(placement.plan, row_width=32, row_step=32)
    rng = np.random.default_rng(0)
    trees = [[tuple(rng.integers(2, size=8)) for _ in range(4)] for _ in range(6)]
    rows = [pack(sequences, plan)[0].batch for sequences in trees]
    batches = jax.tree.map(lambda *leaves: np.reshape(leaves, (3, 2, 32)), *rows)
    queries = rng.normal(size=(3, 2, 32, 2, 3, 8)).astype(np.float32)
    keys, values = rng.normal(size=(2, 2, 32, 2, 8)).astype(np.float32)  # shared by the members

    def both(batch, queries):
        windows = window and Windows((99, window), batch.positions)
        results = []
        for attention in (
            fused.fused_attention(batch.segment_ends, placement, windows),
            packed_attention(batch.segment_ends, plan, "float32", windows),
        ):
            output, pull_back = jax.vjp(
                lambda *x, f=attention: f(*x, 1, plan), queries, keys, values
            )
            results.append((output, *pull_back(jnp.cos(queries))))
        return results

    for found, wanted in zip(*jax.jit(jax.vmap(both))(batches, queries), strict=True):
        assert np.linalg.norm(found - wanted) < 1e-5 * np.linalg.norm(wanted)


def test_a_right_kernel_passes_one_probe_from_within_a_trace(placement_with, monkeypatch):
    placement = placement_with("xla")
    monkeypatch.setattr(fused, "_TOLERANCE", fused._TOLERANCE / 3)
    answers = []
    for _ in range(2):
        jax.eval_shape(lambda: answers.append(fused.can_fuse(CONFIG, placement, 64)))
    assert answers == [True, True]
    assert fused._passes_probe.cache_info().misses == 1


@pytest.mark.parametrize(
    "spoil",
    [
        lambda keys, mask: (keys, None),
        lambda keys, mask: (jax.lax.stop_gradient(keys), mask),
        lambda keys, mask: (keys * jnp.nan, mask),
    ],
    ids=["mask", "gradient", "nan"],
)
def test_a_wrong_kernel_is_not_used(placement_with, spoil, monkeypatch, capsys):
    right = jax.nn.dot_product_attention

    def wrong(queries, keys, values, mask, **options):
        keys, mask = spoil(keys, mask)
        return right(queries, keys, values, mask=mask, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", wrong)
    assert not fused.can_fuse(CONFIG, placement_with("xla"), 64)
    assert "it is off by" in capsys.readouterr().err


def test_a_device_without_cudnn_attends_in_blocks(placement_with, capsys):
    assert not fused.can_fuse(CONFIG, placement_with("cudnn"), 64)
    assert "Not using fused attention for rows of 64 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "num_columns"),
    [
        ({"dtype": "float32"}, 64),
        ({"head_dim": 12}, 64),
        ({"head_dim": 264}, 64),
        ({}, 63),
        ({}, 24_576),
    ],
)
def test_what_the_kernel_cannot_take_is_not_even_probed(placement_with, changes, num_columns):
    config = dataclasses.replace(CONFIG, **changes)
    assert not fused.can_fuse(config, placement_with("xla"), num_columns)
    assert fused._passes_probe.cache_info().misses == 0


@pytest.mark.slow
@pytest.mark.parametrize("remat", [False, True])
def test_a_sweep_lowers_to_cudnn_with_one_mask_for_all_heads(placement_with, remat, monkeypatch):
    """JAX's own checks and rules for cuDNN run here. Only the kernel itself does not."""
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(fused, "_passes_probe", functools.cache(lambda *_: True))
    params = abstract_params(dataclasses.replace(CONFIG, remat=remat), placement_with("cudnn"))

    def lower_for_cuda(*arguments):
        return batch_gradients.trace(*arguments).lower(lowering_platforms=("cuda",))

    monkeypatch.setattr(programs, "batch_gradients", types.SimpleNamespace(lower=lower_for_cuda))
    (lowered,) = programs.training_program(params, AdaptSettings(), 3, 3).parts
    calls = re.findall(r"custom_call @\"?(__cudnn\$\w+)(.*)", lowered.as_text())
    assert {name for name, _ in calls} == {
        "__cudnn$fmhaScaleBiasSoftmax",
        "__cudnn$fmhaScaleBiasSoftmaxBackward",
    }
    for _, signature in calls:
        operands, results = signature.rsplit("->", 1)
        assert "tensor<3x1x6144x6144xbf16>" in operands
        assert "6144x6144" not in results  # the mask has no gradient
    assert "CustomSPMDPartitioning" not in lowered.as_text()
