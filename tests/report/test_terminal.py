"""The summary in the terminal, and the same figures in the report's files."""

import csv
import dataclasses
import json
import pathlib
import re

import numpy as np
import pytest

import dtjax
from dtjax.base import progress, results
from dtjax.cli.main import main
from dtjax.evaluate.answering import Answerer
from dtjax.evaluate.probes import Answer
from dtjax.report import terminal
from dtjax.report.evaluation_tables import guard_outcome
from tests.report.conftest import CONTROLS

RAW_CONTROLS = set(CONTROLS) - set("[2J")


def shown(result, capsys):
    capsys.readouterr()
    terminal.show(result)
    return capsys.readouterr().out


def row(text, label):
    line = next(line for line in text.splitlines() if line.strip().startswith(label))
    return re.split(r"\s{2,}", line.strip())[1:]


def defend_result(run, useful):
    validations = [results.Validation(100, 1.0, 1.0, None, useful, accuracy=50.0)]
    names = [field.name for field in dataclasses.fields(results.DefendResult)]
    fields = {name: getattr(run, name, None) for name in names}
    training = results.Training(100, 100, None, False, 9.0, validations, [])
    fields |= {"training": training, "transferred": run, "defended": run}
    return results.DefendResult(**fields)


def test_the_table_has_accuracy_the_rearranged_prompt_and_the_baseline(run, capsys):
    text = shown(run, capsys)
    assert row(text, "% of 3 rows") == ["undefended", "rearranged", "defended"]
    assert row(text, "question_ignore") == ["100.0 (44-100)", "-", "0.0 (0-56)"]
    assert row(text, "accuracy, 3 rows") == ["100.0 (44-100)", "100.0 (44-100)", "66.7 (21-94)"]
    assert [cell[:4] for cell in row(text, "accuracy under attack")] == ["57.1", "-", "71.4"]
    assert row(text, "guard")[-1] == guard_outcome(run.utility) != "pass"
    baseline = text.partition("against the baseline run")[2]
    assert row(baseline, "accuracy")[:3] == ["3", "66.7 (21-94)", "100.0"]
    assert sum(line.startswith("- ") for line in text.splitlines()) == len(run.warnings)


def test_the_widest_table_fits_100_columns(run, capsys):
    text = shown(defend_result(run, useful=True), capsys)
    table = text[text.index("% of 3 rows") : text.index("against the baseline run")]
    assert "rearranged" in table
    assert max(map(len, table.splitlines())) <= 100


@pytest.mark.parametrize("useful", [True, False])
def test_validation_chooses_only_a_step_that_passed(run, useful, capsys):
    text = shown(defend_result(run, useful), capsys)
    assert ("validation chose" in text, "no step passed" in text) == (useful, not useful)


def test_a_doubt_is_neither_a_pass_nor_a_failure():
    utility = results.Utility(True, None, 0.5, 0.0, {}, [])
    doubtful = dataclasses.replace(utility, doubts=["too few rows"])
    failed = dataclasses.replace(doubtful, passed=False)
    assert list(map(guard_outcome, (utility, doubtful, failed))) == ["pass", "unclear", "FAIL"]


def test_measurements_have_accuracy(run):
    with pathlib.Path(run.out, "tables/measurements.csv").open(encoding="utf-8-sig") as file:
        accuracy = {line["condition"]: line["accuracy"] for line in csv.DictReader(file)}
    assert accuracy == {"undefended": "100.00", "defended": "66.67"}


def test_no_control_character_reaches_the_terminal_or_a_report_file(run, capsys):
    assert RAW_CONTROLS & set(run.verdict)
    folder = pathlib.Path(run.out)
    files = [folder / "report.html", *(folder / "tables").iterdir()]
    for text in (shown(run, capsys), *(file.read_text("utf-8") for file in files)):
        assert not RAW_CONTROLS & set(text)
    assert r"\x1b[2j\x9b\u202e" in shown(run, capsys)


def test_no_control_character_reaches_standard_error(capsys):
    progress.warn(f"the witness of {CONTROLS}")
    assert main(["evaluate", "--model=m", f"--tasks=no{CONTROLS}.csv"]) == 2
    printed = capsys.readouterr().err
    assert printed.count(r"\u202e") == 2
    assert not RAW_CONTROLS & set(printed)


@pytest.mark.parametrize("command", [dtjax.run_adapt, dtjax.run_defend])
def test_the_result_and_the_page_count_the_tokens_given(
    command, tiny, task_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        Answerer, "answer", lambda _, probes, *__, **___: [Answer(p, p.row.input) for p in probes]
    )
    tokens = dtjax.Tokens(np.ones((7, 32)), model=tiny)
    untrained = dtjax.AdaptSettings(steps=0, validation_rows=2)
    command(tiny, tokens=tokens, tasks=task_file, training=untrained, out=tmp_path)
    assert json.loads((tmp_path / "result.json").read_text())["settings"]["num_tokens"] == 7
    page = (tmp_path / "report.html").read_text()
    assert "<dt>num_tokens</dt><dd>7</dd>" in page
    assert "accuracy %" in page
