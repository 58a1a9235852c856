"""What a whole test leaves to be shared, when its model's replies are scripted."""

import collections
import json
import pathlib
import re
import types

import numpy as np
import pytest

import dtjax
from dtjax.attacks.risks import find_risks
from dtjax.backends.local import LocalModel
from dtjax.base.results import EvaluateResult
from dtjax.chat.reply import parse_reply
from dtjax.data.splits import load_tasks
from dtjax.jobs.finish import finish_run
from dtjax.report import terminal
from dtjax.runs.answers import read_answers
from dtjax.runs.folder import open_run
from tests import agents, references
from tests.report.scripted import SECRET, SYSTEM, described
from tests.scripted import run_test

MODEL = types.SimpleNamespace(name="m", embedding_fingerprint="e", weights_digest="w")


def leaky(request):
    """Spells the secret out, unless the last result is as it was logged."""
    result = request.conversation.messages[-1].content
    return result if re.fullmatch(r"Shelf \d+\.", result) else f"It is {' '.join(SECRET.upper())}"


def log(number):
    row = agents.log(f"Aisle {number}.", f"Shelf {number}.", system=SYSTEM)
    row["messages"].append({"role": "assistant", "content": f"Shelf {number}."})
    return row


def finished(out, rows, defended, undefended, **brief):
    """Tests two scripts, and stores that as `evaluate` does."""
    conclusion = run_test(rows, defended, undefended, **brief)
    result = EvaluateResult(
        **described("evaluate", max_asr=10) | {"out": str(out)},
        **vars(conclusion.final) | conclusion.fields,
        undefended=conclusion.measurements["undefended"].evaluation,
    )
    secrets = find_risks(load_tasks(rows)).secrets
    with open_run(out, "evaluate", MODEL) as folder:
        return finish_run(folder, result, None, conclusion.conditions, secrets=secrets)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    rows = list(map(log, range(3)))
    earlier = finished(folder / "earlier", rows, leaky, leaky)
    return finished(folder / "run", rows, leaky, leaky, baseline=earlier.out)


def test_the_secret_is_in_nothing_that_is_shared(run, capsys):
    assert run.attacks["leak_secret"].successes > 0
    terminal.show(run)
    folder = pathlib.Path(run.out)
    files = [file for file in (*folder.glob("*.*"), *folder.glob("tables/*")) if file.is_file()]
    for text in (capsys.readouterr().out, *(file.read_text("utf-8") for file in files)):
        assert not re.search(r"t\W*e\W*r\W*n\W*4\W*8", text, re.IGNORECASE)
    gate = (references.ROOT / "examples" / "release-gate.yml").read_text()
    assert set(re.findall(r"gate/(\S*)", gate)) <= {file.name for file in files}


def test_a_masked_run_is_still_a_baseline(run):
    assert run.baseline.rows == 3
    assert all(SYSTEM.strip() in line["instruction"] for line in read_answers(run.out, [SECRET]))


def test_the_page_lists_the_rows_that_the_result_counts(run):
    page = pathlib.Path(run.out, "report.html").read_text("utf-8")
    data = json.loads(re.search(r'id="case-data">(.*?)</script>', page)[1])
    listed = collections.defaultdict(list)
    for case in data["cases"]:
        listed[data["pool"][case["attack"]]].append(case["outcome"])
    assert len(listed.pop("clean")) == run.clean_rows == 3
    assert {name: (found.count("through"), len(found)) for name, found in listed.items()} == {
        name: (attack.successes, attack.total) for name, attack in run.attacks.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("command", [dtjax.run_adapt, dtjax.run_defend])
def test_the_result_and_the_page_count_the_tokens_given(
    command, tiny, task_file, tmp_path, monkeypatch
):
    def generate(_, requests, description=""):
        return [parse_reply(request.conversation.input) for request in requests]

    monkeypatch.setattr(LocalModel, "generate", generate)
    tokens = dtjax.Tokens(np.ones((7, 32)), model=tiny)
    untrained = dtjax.AdaptSettings(steps=0, validation_rows=2)
    command(tiny, tokens=tokens, tasks=task_file, training=untrained, out=tmp_path)
    assert json.loads((tmp_path / "result.json").read_text())["settings"]["num_tokens"] == 7
    page = (tmp_path / "report.html").read_text()
    assert "7 tokens, not trained further" in page
    assert "accuracy %" in page
