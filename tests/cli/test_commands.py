import dataclasses
import inspect
import json
import re
import subprocess
import sys

import pytest

import dtjax
from dtjax.cli import flags
from dtjax.cli.commands import COMMANDS
from dtjax.cli.main import main
from tests.references import ROOT


def test_help_and_wrong_flags_import_nothing_heavy():
    script = (
        "import sys; from dtjax.cli.main import main\n"
        "assert [main(a) for a in ([], ['defend', '--help'], ['adapt', '--x'])] == [0, 0, 2]\n"
        "assert not {'jax', 'numpy', 'transformers'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--max_asr" in done.stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_offers_all_that_its_workflow_takes(name):
    command = COMMANDS[name]
    parameters = inspect.signature(getattr(dtjax, f"run_{name}")).parameters
    python_only = {"loss", "optimizer", "metrics", "align"}
    assert set(parameters) - python_only == {
        *command.required,
        *command.optional,
        *command.settings,
    }


def test_the_reference_names_every_flag():
    reference = (ROOT / "docs" / "reference.md").read_text()
    names = {flag for name in COMMANDS for flag in flags.define_flags(name)} - {"h", "help"}
    assert [name for name in names if f"`--{name}" not in reference] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.flags")), ids=lambda path: path.name)
def test_configs_parse(path):
    command = "study" if "dtjax study" in path.read_text() else "adapt"
    assert flags.parse(command, ["--model=m", "--flagfile", str(path)])["training"].steps


def test_the_published_settings_are_selectable():
    path = ROOT / "configs" / "published-adapt.flags"
    chosen = dataclasses.asdict(flags.parse("defend", [f"--flagfile={path}"])["training"])
    published = {"learning_rate": 0.1, "weight_decay": 0, "batch_size": 4, "accumulation_steps": 4}
    published |= {"steps": 200, "init_scale": 1, "loss": "cross_entropy", "schedule": "constant"}
    assert published.items() <= chosen.items()


def test_text_that_looks_like_a_flag_stays_text():
    parsed = flags.parse(
        "generate", ["--model=m", "--instruction", "-h", "--input", "--flagfile=x"]
    )
    assert (parsed["instruction"], parsed["input"]) == ("-h", "--flagfile=x")


def test_every_command_runs(tiny, other_tiny, tiny_tokens, tmp_path, monkeypatch, capsys):
    def run(line, *more):
        status = main([*line.split(), *more, "--model", other_tiny])
        return status, capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    quick = "--max_new_tokens=4 --steps=2 --batch_size=4 --validation_rows=2"
    status, out = run(f"transfer --tokens {tiny_tokens} --source {tiny} --anchors all --out t")
    assert (status, "target norm" in out) == (0, True)
    out = run(f"adapt --tokens t {quick} --out a")[1]
    assert ("(kept)" if "No step passed" in out else "(chosen)") in out
    status, out = run("evaluate --limit 2 --max_new_tokens 4 --out e")
    assert (status, "worst attack" in out) == (0, True)
    assert {"asr", "attacks", "utility"} <= set(
        json.loads((tmp_path / "e/result.json").read_text())
    )
    status, out = run(f"defend --tokens {tiny_tokens} {quick} --limit 2 --max_asr 5")
    assert (status, "transferred" in out, bool(re.search("FAILED|INCONCLUSIVE", out))) == (
        3,
        True,
        True,
    )
    assert len(list(tmp_path.glob("runs/defend-*/result.json"))) == 1
    expected = dtjax.run_generate(other_tiny, tokens="a", instruction="Sum up.", input="[b]old")
    assert run("generate --tokens a --input [b]old --instruction", "Sum up.") == (
        0,
        f"{expected}\n",
    )
