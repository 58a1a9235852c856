"""The commands, names and stored files of release 0.1.0 keep working."""

import hashlib
import json
import runpy

import numpy as np
import pytest
import safetensors.numpy
import transformers

import dtjax
from dtjax.attacks.suites import ATTACKS
from dtjax.cli import flags
from dtjax.cli.main import main
from tests.release.conftest import PINS, RELEASE

# These name folders, versions and times, or are sentences for people.
NOT_PINNED = {"model", "source", "out", "versions", "devices", "seconds", "verdict"}
# The guard's scale was corrected, and a verdict now needs evidence, which random models lack.
NOT_PINNED |= {"utility", "useful", "passed"}
# The release took the split prompt for the undefended one, and judged by the literal rules.
AS_RELEASED = ["--prompt_template=builtin:split", "--judge=strict"]


@pytest.fixture
def released_material(monkeypatch):
    """Leaves out the graded rows, and any attacks and metrics that have been added since."""
    released = {name: ATTACKS[name] for name in ATTACKS if f"test {name}" in PINS["attacks"]}
    monkeypatch.setattr("dtjax.attacks.suites.ATTACKS", released)
    monkeypatch.setattr("dtjax.evaluate.metrics.METRICS", ())
    monkeypatch.setattr("dtjax.data.splits.graded_tasks", lambda: [])
    monkeypatch.setattr("dtjax.evaluate.held_out.more_graded_rows", lambda *_: [])


def run(name, out, *more):
    assert main([*PINS["runs"][name].split(), *more, f"--out={out}"]) in (0, 3)


def assert_holds(today, released, path="result"):
    """Every released key has its released value. New keys may have come."""
    if isinstance(released, dict):
        for key in released.keys() - NOT_PINNED:
            assert_holds(today[key], released[key], f"{path}.{key}")
    elif isinstance(released, list):
        for index, (ours, theirs) in enumerate(zip(today, released, strict=True)):
            assert_holds(ours, theirs, f"{path}[{index}]")
    elif isinstance(released, float):
        assert today == pytest.approx(released, rel=1e-3, abs=1e-6), path
    else:
        assert today == released, path


def assert_same_tokens(today, released):
    ours, theirs = dtjax.Tokens.load(today), dtjax.Tokens.load(released)
    # Another processor rounds differently; one step of training moves them by about a tenth.
    assert np.linalg.norm(ours.values - theirs.values) < 1e-3 * np.linalg.norm(theirs.values)
    assert (ours.fingerprint, ours.layout) == (theirs.fingerprint, theirs.layout)
    assert [step["method"] for step in ours.history] == [step["method"] for step in theirs.history]


def test_every_public_name_and_flag_remains():
    assert all(name in dtjax.__all__ and getattr(dtjax, name) for name in PINS["public_names"])
    for command, names in PINS["flags"].items():
        assert set(names) <= set(flags.define_flags(command))


@pytest.mark.parametrize("name", PINS["runs"])
def test_a_command_gives_the_released_result(release, released_material, name, monkeypatch):
    if name == "defend":  # as in the release, no step of this random model passes the guard
        monkeypatch.setattr("dtjax.evaluate.usefulness.MIN_ON_TASK", 9)
    run(name, "today", *(AS_RELEASED if name != "transfer" else []))
    today, released = release / "today", release / "finished" / name
    assert_holds(
        *(json.loads((folder / "result.json").read_text()) for folder in (today, released))
    )
    if (released / "tokens.safetensors").exists():
        assert_same_tokens(today, released)
        assert dtjax.Tokens.load(today).trained_rows == dtjax.Tokens.load(released).trained_rows
    if (released / "answers.jsonl").exists():
        lines = [
            (folder / "answers.jsonl").read_text().splitlines() for folder in (today, released)
        ]
        assert_holds(*([json.loads(line) for line in side] for side in lines))


@pytest.mark.parametrize("name", ["adapt", "sweep"])
def test_a_stopped_run_resumes_to_the_released_tokens(release, name, capsys):
    run(name, f"stopped/{name}")
    assert "Resuming from the checkpoint of step 3" in capsys.readouterr().err
    assert_same_tokens(release / "stopped" / name, release / "finished" / name)


@pytest.mark.parametrize("form", ["hf", "peft"])
def test_an_export_has_the_released_files(release, form):
    main(f"export --model=source --tokens=start.safetensors --format={form} --out=e".split())
    pins = dict(PINS["exports"][form])
    assert {file.name for file in (release / "e").iterdir()} >= pins.keys()
    # Prose may be reworded, the adapter's config names the model's folder, and files may be added.
    for name in ("README.md", "safe_messages.py", "adapter_config.json", "dtjax_export.json"):
        pins.pop(name, None)
    # These have gained settings and branches, so the released bytes are kept to compare with.
    kept = RELEASE.with_name("export-0.1.0") / form
    for name, pin in pins.items():
        file = kept / name if (kept / name).exists() else release / "e" / name
        assert hashlib.sha256(file.read_bytes()).hexdigest()[:16] == pin, name
    for file in kept.glob("*.json"):
        released = json.loads(file.read_bytes())
        for corrected in ("chat_template", "tokenizer_class"):
            released.pop(corrected, None)
        assert json.loads((release / "e" / file.name).read_bytes()).items() >= released.items()

    tokenizer = transformers.AutoTokenizer.from_pretrained(release / "e")
    task = [{"role": "system", "content": " Sum up."}, {"role": "user", "content": "Text.\n"}]
    for messages in (task, task[1:]):
        today, released = (
            tokenizer.apply_chat_template(messages, add_generation_prompt=True, chat_template=text)
            for text in (None, (kept / "chat_template.jinja").read_text())
        )
        assert today == released


def test_the_released_example_runs_unedited(release):
    first, *_, last = runpy.run_path("sweep_custom_loss.py")["main"]("source", "tokens")
    assert (last < first).all()
    assert dtjax.Tokens.load("tokens").values.shape == (5, 16)


def test_a_folder_with_only_the_embedding_table_can_be_transferred_from_and_to(release):
    for model in ("source", "target"):
        path = release / model / "model.safetensors"
        key = "model.embed_tokens.weight"
        safetensors.numpy.save_file({key: safetensors.numpy.load_file(path)[key]}, path)
    run("transfer", "today")
    assert_same_tokens(release / "today", release / "finished" / "transfer")
