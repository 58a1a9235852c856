"""What the launcher decides before it calls gcloud, seen through --print_only."""

import json
import re
import shlex
import signal
import subprocess
import sys
import tomllib

import pytest

from dtjax.cli.commands import COMMANDS
from launch.__main__ import main
from tests.checkpoint import mock_hub
from tests.references import ROOT

TPU = ["--zone=z", "--accelerator_type=v6e-8"]
LLAMA_70B_BYTES = 141_107_412_992  # 70.55 billion weights, of two bytes each
# What the manual's reader has made by then: a run folder, or a file of a kind that dtjax reads.
READERS_FILE = re.compile(r"runs/[\w./-]+|[\w./-]+\.(csv|tsv|jsonl?|txt|py|safetensors)")


@pytest.fixture
def launch(tmp_path, monkeypatch, capsys):
    """Runs the launcher with --print_only in a copy of the checkout's top, with no Hub."""
    monkeypatch.chdir(tmp_path)
    for name in ("configs", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_TOKEN", "hf_notARealToken")
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(command, *arguments):
        return main([command, "--print_only", *arguments]), *capsys.readouterr()

    return run


def manual_commands():
    """Every command line in the manual's code blocks, and each with flags in its sentences."""
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        parts = page.read_text().split("```")
        lines = "\n".join(parts[1::2]).replace("\\\n", " ").splitlines()
        quoted = re.findall(r"`([^`]+)`", " ".join(parts[::2]))
        whole = [
            text for text in quoted if re.search(r"--(model|source|flagfile|endpoint) \S", text)
        ]
        for line in [*lines, *whole]:
            pattern = rf"(?:^|\s)((?:dtjax (?:{'|'.join(COMMANDS)})|python -m launch \w+)\s.*)"
            if found := re.search(pattern, line, re.DOTALL):
                words = shlex.split(re.split(r"\s[|>&]", found[1])[0], comments=True)
                yield pytest.param(words, id=f"{page.name}: {' '.join(words)[:70]}")


MANUAL = list(manual_commands())


def test_workers_install_the_jax_that_ci_tests():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (pin,) = project["optional-dependencies"]["pinned"]
    assert re.fullmatch(r"jax==[\d.]+", pin)
    assert "'./source[tpu,pinned]'" in (ROOT / "launch/worker.sh").read_text()
    assert re.findall(r"extras=(\S+)", (ROOT / ".ci/run").read_text()) == ["test,pinned"]


def test_the_manual_is_read():
    commands = [case.values[0] for case in MANUAL]
    assert len(commands) > 20
    assert any(words[:4] == ["python", "-m", "launch", "run"] for words in commands)
    assert any("configs/published.flags" in " ".join(words) for words in commands)


@pytest.mark.parametrize("words", MANUAL)
def test_every_command_of_the_manual_can_be_launched(launch, tmp_path, words):
    for word in words:
        if READERS_FILE.fullmatch(word) and not word.startswith(("/", "examples/", "configs/")):
            (tmp_path / word).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / word).touch()
    arguments = ["run", *TPU, "--", *words[1:]] if words[0] == "dtjax" else words[3:]
    status, printed, complaints = launch(*arguments)
    assert status == 0, complaints
    assert printed.startswith("gcloud ")


def test_the_launcher_needs_only_absl():
    code = (
        "import sys; before = set(sys.modules); import launch.__main__\n"
        "added = {name.partition('.')[0] for name in set(sys.modules) - before}\n"
        "print(*sorted(added - sys.stdlib_module_names))"
    )
    imported = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert imported.split() == ["absl", "dtjax", "launch"]


def test_only_paths_are_uploaded(launch, tmp_path):
    (tmp_path / "file").touch()
    flags = [f"--{name}={tmp_path}/file" for name in ("start_text", "prompt_template")]
    _, printed, _ = launch("run", *TPU, "--", "defend", *flags)
    assert flags[0] in printed
    assert "--prompt_template=inputs/" in printed


@pytest.fixture
def hub(launch, tmp_path, monkeypatch):
    index = "model.safetensors.index.json"
    with mock_hub.serving() as hub:
        for name, filename, content in [
            ("70b", index, {"metadata": {"total_size": LLAMA_70B_BYTES}}),
            ("32b", index, {"metadata": {"total_size": 64 * 10**9}}),
            ("other-32b", index, {"metadata": {"total_size": 64 * 10**9}}),
            ("one-file", "config.json", {}),
            ("lora", "adapter_config.json", {"base_model_name_or_path": "org/70b"}),
            ("local-lora", "adapter_config.json", {"base_model_name_or_path": "32b"}),
        ]:
            folder = hub.models[f"org/{name}"] = tmp_path / name
            folder.mkdir()
            (folder / filename).write_text(json.dumps(content))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.delenv("HF_HUB_OFFLINE")
        yield hub


@pytest.mark.parametrize(
    ("command", "refusal"),
    [
        ("-- adapt --model org/70b", "needs 131 GiB"),
        ("-- adapt --model org/lora", "needs 131 GiB"),
        ("-- adapt --model lora", "needs 131 GiB"),  # a local adapter, whose base is fetched
        ("-- adapt --model org/one-file --teacher org/70b", "needs 131 GiB"),
        ("-- study --model org/32b --source org/other-32b", "needs 119 GiB"),
        ("-- export --model org/32b --tokens shipped:x", "needs 179 GiB"),
        ("-- adapt --model local-lora", "which no worker has"),
        ("-- adapt --model org/gated", "is gated"),
        ("-- adapt --model org/absent", "check the name"),
        ("-- adapt --model org/32b@v9", "no such revision"),
        ("-- adapt --model org/32b --teacher org/32b", None),
        ("-- defend --model org/32b --source org/70b", None),
        ("-- transfer --model org/70b --tokens shipped:x", None),
        ("-- export --model org/32b --tokens shipped:x --format peft", None),
        ("-- adapt --model org/70b --dry_run", None),
        ("-- evaluate --endpoint http://127.0.0.1:1/v1 --model org/70b", None),
        ("-- evaluate --endpoint http://127.0.0.1:1/v1", None),
        ("-- adapt --model /mnt/disks/models/70b", None),
        ("--disk_gib 200 -- adapt --model org/70b", None),
    ],
)
def test_a_model_that_a_worker_cannot_hold_is_refused_first(hub, launch, command, refusal):
    status, printed, complaints = launch("run", *TPU, *command.split())
    assert (status, bool(printed)) == ((2, False) if refusal else (0, True))
    assert refusal in complaints if refusal else not complaints
    assert all(each["Authorization"] == "Bearer hf_notARealToken" for *_, each in hub.requests)


def test_an_upload_counts_against_the_disk(launch, tmp_path):
    (tmp_path / "model").mkdir()
    with (tmp_path / "model/model.safetensors").open("wb") as sparse:
        sparse.truncate(2**30)
    status, _, complaints = launch("run", *TPU, "--disk_gib=21", "--", "adapt", "--model=model")
    assert status == 2
    assert "needs 2 GiB" in complaints


@pytest.mark.parametrize("outage", ["silent", 503])
def test_a_hub_that_does_not_answer_stops_no_launch(hub, launch, outage):
    hub.outage = outage
    status, _, complaints = launch("run", *TPU, "--", "adapt", "--model=org/70b")
    assert status == 0
    assert "not known whether org/70b fits" in complaints
