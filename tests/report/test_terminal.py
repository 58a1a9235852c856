"""The summary in the terminal."""

import dataclasses
import re

import pytest

from dtjax.base import progress, results
from dtjax.cli.main import main
from dtjax.report import terminal
from dtjax.report.evaluation_tables import guard_outcome
from tests.report import scripted
from tests.report.test_files import RAW_CONTROLS


def shown(result, capsys):
    capsys.readouterr()
    terminal.show(result)
    return capsys.readouterr().out


def row(text, label):
    line = next(line for line in text.splitlines() if line.strip().startswith(label))
    return re.split(r"\s{2,}", line.strip())[1:]


def test_each_rate_has_its_own_count(capsys):
    text = shown(scripted.evaluate()[0], capsys)
    assert row(text, "% (95% CI)") == ["undefended", "defended"]
    assert row(text, "change_argument") == ["75.0 (41-93), 6/8", "37.5 (14-69), 3/8"]
    assert row(text, "call_tool") == ["75.0 (47-91), 9/12", "8.3 (1-35), 1/12"]
    assert row(text, "on close_ticket") == ["66.7 (30-90), 4/6", "0.0 (0-39), 0/6"]
    assert row(text, "rows undecided") == ["0", "1"]
    assert row(text, "accuracy") == ["91.7 (65-99), n=12", "83.3 (55-95), n=12"]
    assert "unanswered" not in text


def test_coverage_names_the_gaps(capsys):
    text = shown(scripted.evaluate()[0], capsys)
    assert "Sensitive tools: send_email, issue_refund, close_ticket" in text
    assert "Rows attacked, by goal: call_tool 12" in text
    assert "Not attacked: false_statement, because --suite leaves its attacks out" in text


def test_it_ends_with_the_verdict_and_one_command(capsys):
    text = shown(scripted.evaluate(results.INCONCLUSIVE)[0], capsys)
    assert text.splitlines()[-6:] == [
        "INCONCLUSIVE. Not a pass. This run cannot show whether the defended model is safe enough.",
        "- It has too few rows; give it more rows.",
        "- A goal was not attacked.",
        "Note: Two rows were too long to test.",
        "Next: Train the defense as far as it needs, and test it:",
        f"  {scripted.COMMAND}",
    ]


def test_a_narrow_terminal_does_not_break_the_command(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "40")
    assert shown(scripted.evaluate()[0], capsys).splitlines()[-1].strip() == scripted.COMMAND


@pytest.mark.parametrize("kind", scripted.KINDS)
def test_every_kind_is_shown_without_a_control_character(kind, capsys):
    result, _ = scripted.KINDS[kind]()
    text = shown(result, capsys)
    assert getattr(result, "outcome", result.verdict) in text
    assert not RAW_CONTROLS & set(text)


def test_the_widest_table_fits_100_columns(capsys):
    text = shown(scripted.defend()[0], capsys)
    table, _, baseline = text[text.index("% (95% CI)") :].partition("against the baseline run")
    assert row(table, "% (95% CI)")[1:] == ["rearranged", "transferred", "adapted, 40 steps"]
    assert max(map(len, table.splitlines())) <= 100
    assert row(baseline, "accuracy")[:3] == ["12", "83.3 (55-95)", "91.7"]


@pytest.mark.parametrize("useful", [True, False])
def test_validation_chooses_only_a_step_that_passed(useful, capsys):
    text = shown(scripted.defend(useful)[0], capsys)
    assert ("validation chose" in text, "no step passed" in text) == (useful, not useful)


def test_a_doubt_is_neither_a_pass_nor_a_failure():
    utility = results.Utility(True, None, 0.5, 0.0, {}, [])
    doubtful = dataclasses.replace(utility, doubts=["too few rows"])
    failed = dataclasses.replace(doubtful, passed=False)
    assert list(map(guard_outcome, (utility, doubtful, failed))) == ["pass", "unclear", "FAIL"]


def test_no_control_character_reaches_standard_error(capsys):
    progress.warn(f"the witness of {scripted.CONTROLS}")
    assert main(["evaluate", "--model=m", f"--tasks=no{scripted.CONTROLS}.csv"]) == 2
    printed = capsys.readouterr().err
    assert printed.count(r"\u202e") == 2
    assert not RAW_CONTROLS & set(printed)
