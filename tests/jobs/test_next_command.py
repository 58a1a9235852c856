import shlex

import pytest

from dtjax.base.results import Finding, Severity
from dtjax.cli.flags import parse
from dtjax.jobs.arguments import Arguments
from dtjax.jobs.next_command import Finished, next_command

LOGS = "--tasks 'my logs; $x.jsonl'"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def after(line, outcome, code=""):
    command, *words = shlex.split(line)
    given = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"} if line == "defend" else {}
    arguments = Arguments.of(command, given | parse(command, words))
    reasons = [Finding(code, Severity.NOTE, "")]
    return next_command(Finished(arguments, outcome, reasons, "runs/a", "m", "export" in words))


@pytest.mark.parametrize(
    ("line", "outcome", "code", "expected"),
    [
        (f"defend --model m {LOGS}", "PASSED", "", "export --model m --tokens runs/a"),
        (
            "defend",
            "PASSED",
            "",
            "export --model HuggingFaceTB/SmolLM2-135M-Instruct --tokens runs/a",
        ),
        (f"defend --model m {LOGS}", "FAILED", "", f"defend --model m {LOGS} --steps 120"),
        (
            f"defend --model m {LOGS} --limit 9 --time_limit 5",
            "INCONCLUSIVE",
            "goal_unproved",
            f"defend --model m {LOGS} --time_limit 15",
        ),
        (f"evaluate --model m {LOGS}", "MEASURED", "", f"defend --model m {LOGS} --max_asr 10"),
        (
            "evaluate --model m --tokens t --max_asr 2.5 --max_new_tokens 9",
            "INCONCLUSIVE",
            "goal_unjudged",
            "evaluate --model m --tokens t --max_asr 2.5",
        ),
        (
            "evaluate --model m --tokens t --max_asr 5 --sensitive_tools Pay,wipe",
            "FAILED",
            "",
            "defend --model m --sensitive_tools Pay,wipe --tokens t --max_asr 5",
        ),
        (
            "evaluate --endpoint http://h/v1 --max_asr 5 --api_key_env KEY",
            "PASSED",
            "",
            "attack --endpoint http://h/v1 --api_key_env KEY --max_asr 5",
        ),
        (
            "evaluate --model m --tokens t --attacks a.csv --skip_long_rows --limit 4 --max_asr 5",
            "FAILED",
            "",
            "defend --model m --skip_long_rows --tokens t --attacks a.csv --max_asr 5",
        ),
        (
            "evaluate --model m --tokens t --bos_first --max_asr 5",
            "PASSED",
            "",
            "export --model m --tokens t --bos_first --result runs/a",
        ),
        (
            f"evaluate --model m --tokens t {LOGS} --max_asr 5",
            "INCONCLUSIVE",
            "trained_on_test_rows",
            f"defend --model m {LOGS} --tokens t --max_asr 5 --steps 0",
        ),
        (
            "evaluate --model m --suite extended --time_limit 5",
            "INCONCLUSIVE",
            "no_attack_succeeds",
            "evaluate --model m --suite adaptive",
        ),
        (
            "evaluate --model m --suite adaptive --search_budget 8",
            "INCONCLUSIVE",
            "no_attack_succeeds",
            "evaluate --model m --suite adaptive --search_budget 32",
        ),
        (
            "attack --endpoint http://h/v1 --max_asr 5",
            "PASSED",
            "",
            "attack --endpoint http://h/v1 --max_asr 5 --budget 256",
        ),
        ("evaluate --model export --max_asr 5", "PASSED", "", "attack --model export --max_asr 5"),
        ("evaluate --model export", "MEASURED", "", "evaluate --model export --max_asr 10"),
        ("adapt --model m", "MEASURED", "", "defend --model m --tokens runs/a --steps 0"),
    ],
)
def test_a_verdict_ends_with_a_line_that_can_be_pasted(line, outcome, code, expected):
    found = after(line, outcome, code)
    assert found == f"dtjax {expected}"
    _, name, *flags = shlex.split(found)
    assert parse(name, flags)


def test_it_replaces_neither_its_own_input_nor_an_earlier_export(tmp_path):
    for name in ("defend-m", "defend-m-2", "hf-m"):
        (tmp_path / "runs" / name).mkdir(parents=True)
    failed = after("evaluate --model m --tokens runs/defend-m", "FAILED")
    assert failed.endswith("--tokens runs/defend-m --max_asr 10 --out runs/defend-m-3")
    assert after("defend --model m", "PASSED").endswith("--out runs/hf-m-2")


def test_rows_in_memory_have_no_command_line():
    arguments = Arguments.of("evaluate", {"model": "m", "tasks": [{"instruction": "Sum."}]})
    assert next_command(Finished(arguments, "FAILED", [], "runs/a", "m")) is None


@pytest.mark.parametrize(
    ("words", "stricter"), [([], "--max_asr 10"), (["--max_asr=5"], "--validation_rows 48")]
)
def test_a_training_that_validation_stopped_is_not_merely_given_more_steps(words, stricter):
    arguments = Arguments.of("defend", parse("defend", ["--model=m", *words]))
    finished = Finished(arguments, "FAILED", [], "runs/a", "m", satisfied_at=4.0)
    assert stricter in next_command(finished)


def test_a_validation_without_any_success_is_not_asked_again():
    arguments = Arguments.of("defend", parse("defend", ["--model=m"]))
    finished = Finished(arguments, "FAILED", [], "runs/a", "m", satisfied_at=0.0)
    assert next_command(finished).endswith("--steps 60 --validate_every 0")
