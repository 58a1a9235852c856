"""Eight simulated devices against one."""

import subprocess
import sys
import types

import numpy as np
import pytest

from dtjax.runtime.sharding import _suitable_sizes
from tests import references
from tests.conftest import SLOW, quick_compiler, slow_except
from tests.shapes import LLAMA_8B, LLAMA_70B

# For each mesh, a device's share of the weights and of the KV cache. The model has two KV heads.
MESHES = {
    "data=8": (1, 1 / 8),
    "fsdp=8": (1 / 8, 1 / 8),
    "tensor=8": (1 / 8, 1),
    "data=2,fsdp=2,tensor=2": (1 / 4, 1 / 8),
}
QUICK_MESH = "data=2,fsdp=2,tensor=2"
CASES = slow_except(MESHES, QUICK_MESH)


@pytest.fixture(scope="module")
def measured(tiny, other_tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("meshes")
    meshes = ["data=1", *MESHES] if SLOW else ["data=1", QUICK_MESH]
    command = [sys.executable, "-m", "tests.runtime.on_a_mesh", tiny, other_tiny, out, *meshes]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=references.ROOT, env=quick_compiler()
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stderr.count("2 KV heads do not divide among 8 tensor shards") == meshes.count(
        "tensor=8"
    )
    return {mesh: np.load(out / f"{mesh}.npz") for mesh in meshes}


@pytest.mark.parametrize("mesh", CASES)
def test_a_mesh_computes_what_one_device_does(measured, mesh):
    ours, one = measured[mesh], measured["data=1"]
    for name in ("procrustes", "logits", "losses", "gradients", "change"):
        assert np.linalg.norm(ours[name] - one[name]) < 1e-4 * np.linalg.norm(one[name]), name
    assert ours["answers"].tolist() == one["answers"].tolist()


@pytest.mark.parametrize("mesh", CASES)
def test_a_device_holds_and_reads_only_its_share(measured, mesh):
    weights, cache = MESHES[mesh]
    assert measured[mesh]["weight share"] == pytest.approx(weights, rel=0.03)
    assert (measured[mesh]["largest read"], measured[mesh]["cache share"]) == (weights, cache)


@pytest.mark.parametrize(
    ("config", "kind", "count", "expected"),
    [
        (LLAMA_8B, "TPU v5", 4, (4, 1, 1)),
        (LLAMA_8B, "TPU v5 lite", 8, (2, 1, 4)),
        (LLAMA_70B, "TPU v5 lite", 64, (2, 4, 8)),
        (LLAMA_70B, "TPU v5 lite", 8, (1, 1, 8)),
    ],
)
def test_the_default_mesh_splits_weights_only_as_memory_demands(config, kind, count, expected):
    chips = [types.SimpleNamespace(platform="tpu", device_kind=kind)] * count
    assert tuple(_suitable_sizes(config, chips).values()) == expected
