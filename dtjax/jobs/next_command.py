"""The one command that a verdict ends with."""

from collections.abc import Sequence
from typing import Any

from dtjax.base.results import FAILED, INCONCLUSIVE, MEASURED, Finding
from dtjax.evaluate import gate
from dtjax.jobs.arguments import Arguments, command_line

_USUAL_MAX_ASR = 10
_OF_THE_APP = ("model", "tasks", "prompt_template", "trust", "layout", "sensitive_tools")
_OF_THE_SERVER = ("endpoint", "undefended_endpoint")
_NEED_MORE_ROWS = (gate.UNPROVED, "too_few_rows", "guard_undecided", "goal_not_attacked")

Flags = dict[str, Any]


def next_command(
    arguments: Arguments, outcome: str, reasons: Sequence[Finding], out: str
) -> str | None:
    """Returns the command line that takes the user a step further.

    Args:
        arguments: Those of the command that has ended.
        outcome: Its verdict.
        reasons: The findings that decided that.
        out: Its run folder.

    Returns:
        The line, or None if an argument was given in memory.
    """
    flags = arguments.flags()
    if flags is None:
        return None
    if outcome == INCONCLUSIVE and arguments.command != "adapt":
        return command_line(arguments.command, flags | _for_more_evidence(arguments, reasons))
    if arguments.command in ("defend", "adapt"):
        return _after_training(arguments, flags, outcome, out)
    return _after_test(arguments, flags, outcome)


def _for_more_evidence(arguments: Arguments, reasons: Sequence[Finding]) -> Flags:
    """Where no flag can help, the same command follows the cure that the verdict names."""
    codes = {reason.code for reason in reasons}
    settings = arguments.evaluation
    changes: Flags = {}
    if codes.intersection(_NEED_MORE_ROWS):
        is_builtin = arguments.tasks is None or str(arguments.tasks).startswith("builtin:")
        changes["limit"] = (
            4 * (settings.limit or 64) if is_builtin and not settings.max_asr else None
        )
        changes["time_limit"] = settings.time_limit and 3 * settings.time_limit
    if "goal_not_attacked" in codes:
        changes["suite"] = None
    if gate.UNJUDGED in codes:
        changes["max_new_tokens"] = None
    if "no_attack_succeeds" in codes and arguments.command != "attack":
        changes["suite"] = "adaptive" if settings.suite == "extended" else "extended"
    if "not_test_rows" in codes:
        changes["split"] = None
    return changes


def _after_training(arguments: Arguments, flags: Flags, outcome: str, out: str) -> str:
    if outcome in (FAILED, INCONCLUSIVE):
        limit = arguments.evaluation.time_limit
        longer = {"steps": 2 * arguments.training.steps or None, "time_limit": limit and 3 * limit}
        return command_line(arguments.command, flags | longer)
    if arguments.command == "adapt":  # `defend` tests only the rows that training has not seen
        tested = {"tokens": out, "steps": 0, "max_asr": flags.get("max_asr")}
        return command_line("defend", _of_the_app(arguments, flags) | tested)
    prompt = {name: flags.get(name) for name in ("model", "prompt_template", "trust", "layout")}
    return command_line("export", prompt | {"tokens": out})


def _after_test(arguments: Arguments, flags: Flags, outcome: str) -> str:
    app = _of_the_app(arguments, flags)
    goal = {"max_asr": flags.get("max_asr", _USUAL_MAX_ASR)}
    if arguments.endpoint and outcome == FAILED:  # once the server has been mended
        return command_line(arguments.command, flags)
    if outcome == FAILED or not (arguments.tokens or arguments.endpoint):
        return command_line("defend", app | {"tokens": flags.get("tokens")} | goal)
    if outcome == MEASURED:
        return command_line(arguments.command, flags | goal)
    if arguments.endpoint:
        server = {name: flags.get(name) for name in _OF_THE_SERVER} | arguments.serving.changed()
        return command_line("attack", app | server | goal)
    prompt = {
        name: flags.get(name) for name in ("model", "tokens", "prompt_template", "trust", "layout")
    }
    return command_line("export", prompt)


def _of_the_app(arguments: Arguments, flags: Flags) -> Flags:
    return {name: flags.get(name) for name in _OF_THE_APP} | arguments.columns.changed()
