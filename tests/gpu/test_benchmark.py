"""The GPU benchmark, at a tiny shape on the CPU."""

import os
import subprocess
import sys

import pytest

from tests.references import ROOT

# A GPU machine with JAX, Flax, PyTorch and PEFT need not have these. Other libraries may use them.
BLOCKER = """
import builtins

ABSENT = {"gguf", "hatchling", "httpx2", "openai", "pooch"}
real_import = builtins.__import__

def checked_import(name, globals=None, *args, **keywords):
    importer = (globals or {}).get("__name__", "")
    if name.split(".")[0] in ABSENT and importer.startswith(("dtjax", "tests", "__main__")):
        raise ModuleNotFoundError(f"{importer} imports {name}")
    return real_import(name, globals, *args, **keywords)

builtins.__import__ = checked_import
"""


@pytest.mark.slow
def test_both_sides_agree_without_a_download_or_the_packages_for_servers(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BLOCKER)
    quick = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.benchmarks.accelerator", "--tiny"],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=os.environ | quick | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"},
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("| gradients' cosine 1.0000 |") == 2
    assert done.stdout.count("| 100% of first tokens |") == 2
