"""Results are replaced whole or not at all, and never at the cost of an input."""

import contextlib
import dataclasses
import itertools
import json
import types

import numpy as np
import pytest
from etils import epath

from dtjax.base import storage
from dtjax.base.errors import DtjaxError
from dtjax.defense.tokens import Tokens
from dtjax.runs import replacement
from dtjax.runs.folder import open_run
from tests.runs.test_nothing_left_or_lost import files_of_at_most

MODEL = types.SimpleNamespace(name="m", embedding_fingerprint="e", weights_digest="w")


@dataclasses.dataclass
class Numbered:
    number: int


def store(out, number, command="defend", reports=None):
    """Stores a run whose every file holds `number`."""
    names = ["report.html", "answers.jsonl", f"tables/only-{number}.csv"]
    reports = dict.fromkeys(names, b"%d" % number) | (reports or {})
    tokens = Tokens(np.full((1, 2), number)) if command in ("defend", "transfer") else None
    with open_run(out, command, MODEL) as folder:
        members = {f"seed-{number}-rate-0.5": tokens} if tokens else {}
        folder.store(Numbered(number), reports, tokens, members)


def numbers_in(out):
    """The number that each result holds."""
    out = epath.Path(out)
    texts = [*out.glob("report.html"), *out.glob("answers.jsonl"), *out.glob("tables/*")]
    tokens = [*out.glob("tokens.safetensors"), *out.glob("members/*")]
    return [
        *(json.loads(file.read_bytes())["number"] for file in out.glob("result.json")),
        *(int(file.read_bytes()) for file in texts),
        *(int(Tokens.load(file).values[0, 0]) for file in tokens),
    ]


def test_a_full_disk_leaves_the_earlier_result_whole(tmp_path):
    store(tmp_path, 1)
    names = set(tmp_path.rglob("*"))
    with pytest.raises(DtjaxError, match="free some space"), files_of_at_most(2**20):
        store(tmp_path, 2, reports={"tables/large.csv": bytes(2**21)})
    assert numbers_in(tmp_path) == [1] * 6
    assert set(tmp_path.rglob("*")) == names


@contextlib.contextmanager
def stopping_at(step, out, is_killed):
    """Interrupts the change of a file that is number `step`. A killed process makes no more."""
    steps = itertools.count()

    def stopping(function):
        def call(*arguments, **options):
            number = next(steps)
            if number == step or (is_killed and number > step):
                raise KeyboardInterrupt
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        kind = type(epath.Path(out))
        for name in ("write_bytes", "replace", "unlink", "rmtree"):
            patch.setattr(kind, name, stopping(getattr(kind, name)))
        yield


def check_every_stop(root, is_killed, stride=1):
    outcomes = set()
    for step in itertools.count(0, stride):
        out = f"{root}/{step}"
        store(out, 1)
        with contextlib.suppress(KeyboardInterrupt), stopping_at(step, out, is_killed):
            store(out, 2)
            break
        found = numbers_in(out)
        if epath.Path(out, "result.json").exists() or not is_killed:
            assert found in ([1] * 6, [2] * 6)
        assert len(set(found)) <= 1
        with open_run(out, "defend", MODEL):
            outcomes.add(tuple(numbers_in(out)))
            assert not epath.Path(out, ".incoming").exists()
    assert outcomes == {(1,) * 6, (2,) * 6}


@pytest.mark.parametrize("is_killed", [True, False], ids=["killed", "interrupted"])
def test_a_run_that_stops_anywhere_leaves_one_whole_result(tmp_path, is_killed):
    check_every_stop(tmp_path, is_killed)


def test_no_list_of_files_leads_out_of_the_folder(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    names = ["../mine.txt", str(tmp_path / "mine.txt"), "tables/../../mine.txt"]
    folder = epath.Path(tmp_path / "run")
    storage.write_json(folder / ".incoming/.whole.json", {"old": names, "new": []})
    replacement.settle(folder)
    assert (tmp_path / "mine.txt").exists()


@pytest.mark.parametrize(
    "given",
    [
        "runs/evaluate-m",
        "./runs/../runs/evaluate-m/",
        "~/runs/evaluate-m/answers.jsonl",
        "runs/evaluate-m/attacks.csv",
        "runs/evaluate-m/tables/only-1.csv",
        "linked-folder",
        "linked.csv",
    ],
)
def test_an_input_is_never_replaced(tmp_path, monkeypatch, given):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    store("runs/evaluate-m", 1, "attack", {"attacks.csv": b"found"})
    (tmp_path / "linked-folder").symlink_to("runs/evaluate-m")
    (tmp_path / "linked.csv").symlink_to("runs/evaluate-m/attacks.csv")
    unread = types.SimpleNamespace(name="m")  # so the refusal comes before the weights are read
    for out in (None, "linked-folder"):
        with pytest.raises(DtjaxError, match=r"would replace it.*another --out"):
            open_run(out, "evaluate", unread, inputs=[None, given]).__enter__()


def test_other_inputs_are_let_through(tmp_path):
    store(tmp_path / "run", 1, "evaluate")
    store(tmp_path / "run-2", 1, "evaluate")
    (tmp_path / "run/tasks.csv").write_text("mine")
    inputs = [tmp_path, tmp_path / "run-2", tmp_path / "run/tasks.csv", "builtin:agent", [{}], ""]
    with open_run(tmp_path / "run", "evaluate", MODEL, inputs=inputs) as folder:
        folder.store(Numbered(2), {}, None, {})
    assert (tmp_path / "run/tasks.csv").read_text() == "mine"


def test_the_exploits_of_an_attack_outlive_a_later_test(tmp_path, capsys):
    store(tmp_path, 1, "attack", {"attacks.csv": b"found"})
    store(tmp_path, 2, "evaluate")
    (kept,) = tmp_path.glob("earlier/attacks-*.csv")
    assert kept.read_bytes() == b"found"
    assert kept.name in capsys.readouterr().err


def test_a_verdict_cannot_join_tokens_that_another_command_left(tmp_path):
    store(tmp_path, 1, "transfer")
    with pytest.raises(DtjaxError, match="holds tokens"):
        store(tmp_path, 2, "evaluate")
