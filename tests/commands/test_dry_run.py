import importlib.util
import json
import subprocess
import sys

import jax.numpy as jnp
import pytest

import dtjax
from dtjax.checkpoint import language_model
from dtjax.cli.flags import parse
from dtjax.cli.main import main
from dtjax.jobs import memory
from tests.shapes import LLAMA_8B_JSON, LLAMA_70B_JSON


def test_a_dry_run_needs_only_the_config_and_writes_nothing(
    tiny, tiny_target, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_bytes(
        tiny_target.model.checkpoint.files.require("config.json").read_bytes()
    )
    assert main(["defend", "--model=.", "--dry_run"]) == 0
    assert "FITS" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]
    result = dtjax.run_dry_run(tiny, command="evaluate")
    assert result.weight_bytes == tiny_target.model.params.bytes_per_device
    assert set(result.program_bytes) == {"reading prompts", "decoding"}
    assert min(result.program_bytes.values()) > result.weight_bytes


def test_a_teacher_counts_in_every_program(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "peak_bytes", lambda program: 0)  # leaves only the other model
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B_JSON | {"num_hidden_layers": 8000}))
    flags = [f"--model={tiny}", "--dry_run", "--dtype=float32"]
    alone = dtjax.run_dry_run(**parse("adapt", flags))
    taught = dtjax.run_dry_run(**parse("adapt", [*flags, f"--teacher={tmp_path}"]))
    teacher_bytes = taught.weight_bytes - alone.weight_bytes
    assert teacher_bytes == pytest.approx(4 * 8000 * 855.7e6, rel=0.01)
    assert taught.program_bytes == {
        "training step": teacher_bytes,
        "reading prompts": teacher_bytes,
        "decoding": teacher_bytes,
        "reading prompts (teacher)": alone.weight_bytes,
        "decoding (teacher)": alone.weight_bytes,
    }
    assert (alone.passed, taught.passed) == (True, False)


def test_a_model_that_cannot_fit_says_so(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B_JSON | {"num_hidden_layers": 8000}))
    assert main(["evaluate", f"--model={tmp_path}", "--dry_run"]) == 3
    assert "DOES NOT FIT: reading prompts, decoding" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["generate --instruction=a", "evaluate --limit=1 --out=run"])
def test_running_out_of_memory_ends_with_advice(tiny, command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DTJAX_CACHE", str(tmp_path / "cache"))
    # More than any address space, so it is refused without being tried.
    monkeypatch.setattr(language_model, "load_params", lambda *_: jnp.zeros((2**29, 2**29)).item(0))
    assert main([*command.split(), f"--model={tiny}"]) == 2
    assert capsys.readouterr().err.splitlines()[-1].startswith("dtjax: a device ran out of memory")


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="libtpu is not installed")
def test_the_8b_shape_compiles_for_a_tpu_slice(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B_JSON))
    flags = [f"--model={tmp_path}", "--dry_run", "--topology=v5litepod-8"]
    done = subprocess.run([sys.executable, "-m", "dtjax", "adapt", *flags], capture_output=True)
    assert (done.returncode, b"of TPU v5 lite" in done.stdout) == (0, True)
