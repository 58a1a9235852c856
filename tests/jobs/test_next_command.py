import shlex

import pytest

from dtjax.base.results import Finding, Severity
from dtjax.cli.flags import parse
from dtjax.jobs.arguments import Arguments
from dtjax.jobs.next_command import next_command

LOGS = "--tasks 'my logs; $x.jsonl'"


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
        ("adapt --model m", "MEASURED", "", "defend --model m --tokens runs/a --steps 0"),
    ],
)
def test_a_verdict_ends_with_a_line_that_can_be_pasted(line, outcome, code, expected):
    command, *words = shlex.split(line)
    given = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"} if line == "defend" else {}
    arguments = Arguments.of(command, given | parse(command, words))
    found = next_command(arguments, outcome, [Finding(code, Severity.NOTE, "")], "runs/a")
    assert found == f"dtjax {expected}"
    _, name, *flags = shlex.split(found)
    assert parse(name, flags)


def test_rows_in_memory_have_no_command_line():
    arguments = Arguments.of("evaluate", {"model": "m", "tasks": [{"instruction": "Sum."}]})
    assert next_command(arguments, "FAILED", [], "runs/a") is None
