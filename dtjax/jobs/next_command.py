"""The one command that a verdict ends with. It runs as it is, and replaces no other run."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from typing import Any

from dtjax.attacks.suites import ADAPTIVE, SUITES
from dtjax.base.results import FAILED, GCG, INCONCLUSIVE, MEASURED, Finding
from dtjax.evaluate import checks, gate, reach
from dtjax.evaluate.brief import BUILTIN_TEST_ROWS
from dtjax.evaluate.earlier_run import BASELINE_NOT_REACHED
from dtjax.jobs.arguments import Arguments, command_line

_USUAL_MAX_ASR = 10
_OF_THE_PROMPT = ("model", "prompt_template", "trust", "layout")
_OF_THE_APP = (*_OF_THE_PROMPT, "tasks", "sensitive_tools", "skip_long_rows", "temperature")
_OF_THE_VERDICT = ("attacks", "baseline", "samples", "judge", "max_accuracy_drop", "max_asr")
_OF_THE_SIDES = ("tokens", "defense", "endpoint", "undefended_endpoint")
_NEED_MORE_ROWS = (
    gate.UNPROVED,
    "too_few_rows",
    "guard_undecided",
    reach.GOAL_NOT_ATTACKED,
    reach.ATTACK_NOT_REACHED,
    BASELINE_NOT_REACHED,
)

Flags = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Finished:
    """A command that has its verdict.

    Attributes:
        arguments: The command's.
        outcome: Its verdict.
        reasons: The findings that decided that.
        out: Its run folder.
        model_name: What default folders are named after.
        is_export: Whether the model has its tokens baked in.
        satisfied_at: The worst attack's rate on validation rows, if training stopped because that
            met its goal.
    """

    arguments: Arguments
    outcome: str
    reasons: Sequence[Finding]
    out: str
    model_name: str
    is_export: bool = False
    satisfied_at: float | None = None


def next_command(finished: Finished) -> str | None:
    """Returns the line that takes the user a step further; None if an argument has no flag."""
    flags = finished.arguments.flags()
    if flags is None:
        return None
    command = finished.arguments.command
    if finished.outcome == INCONCLUSIVE and command != "adapt":
        following, flags = _for_more_evidence(finished, flags)
    elif command in ("defend", "adapt"):
        following, flags = _after_training(finished, flags)
    else:
        following, flags = _after_test(finished, flags)
    if following != command:
        flags["out"] = _free_folder(following, finished)
    return command_line(following, flags)


def _for_more_evidence(finished: Finished, flags: Flags) -> tuple[str, Flags]:
    """Where no flag can help, the same command follows the cure that the verdict names."""
    arguments = finished.arguments
    settings = arguments.evaluation
    codes = {reason.code for reason in finished.reasons}
    is_local_evaluate = arguments.command == "evaluate" and not arguments.endpoint
    if checks.TRAINED_ON_ROWS in codes and is_local_evaluate:
        return "defend", _for_defend(arguments, flags) | {"steps": 0}  # which tests unseen rows
    if codes.intersection(_NEED_MORE_ROWS):
        is_builtin = arguments.tasks is None or str(arguments.tasks).startswith("builtin:")
        is_capped = is_builtin and not settings.max_asr
        flags["limit"] = 4 * (settings.limit or BUILTIN_TEST_ROWS) if is_capped else None
        flags["time_limit"] = settings.time_limit and 3 * settings.time_limit
    if reach.GOAL_NOT_ATTACKED in codes and settings.suite in SUITES:
        flags["suite"] = None
    if gate.UNJUDGED in codes:
        flags["max_new_tokens"] = None
    if "no_attack_succeeds" in codes:
        flags |= _stronger_attacks(arguments)
    if "not_test_rows" in codes:
        flags["split"] = None
    return arguments.command, flags


def _stronger_attacks(arguments: Arguments) -> Flags:
    adaptive = arguments.adaptive
    suite = arguments.evaluation.suite
    if arguments.command == "attack":
        usual = adaptive.gcg_budget if arguments.attack.method == GCG else adaptive.search_budget
        return {"budget": 4 * (arguments.attack.budget or usual)}
    if suite == ADAPTIVE:
        return {"search_budget": 4 * adaptive.search_budget}
    # A stored undefended side has answered no other attacks.
    baseline = {"baseline": None} if arguments.endpoint else {}
    if suite == "extended":
        return {"suite": ADAPTIVE, "time_limit": None} | baseline
    return {"suite": "extended"} | baseline


def _after_training(finished: Finished, flags: Flags) -> tuple[str, Flags]:
    arguments = finished.arguments
    if finished.outcome in (FAILED, INCONCLUSIVE):
        limit = arguments.evaluation.time_limit
        longer = {"time_limit": limit and 3 * limit}
        return arguments.command, flags | longer | _more_training(finished)
    if arguments.command == "adapt":  # `defend` tests only the rows that training has not seen
        return "defend", _for_defend(arguments, flags) | {"tokens": finished.out, "steps": 0}
    return "export", _only(flags, _OF_THE_PROMPT) | {"tokens": finished.out}


def _more_training(finished: Finished) -> Flags:
    """With more steps alone, a training that met its goal would stop where it did."""
    arguments = finished.arguments
    training = arguments.training
    if finished.satisfied_at == 0:  # which meets any goal
        return {"steps": training.steps or None, "validate_every": 0}
    doubled = {"steps": 2 * training.steps or None}
    if finished.satisfied_at is None:
        return doubled
    if arguments.evaluation.max_asr is None:
        return doubled | {"max_asr": _USUAL_MAX_ASR}
    return doubled | {"validation_rows": 2 * training.validation_rows}


def _after_test(finished: Finished, flags: Flags) -> tuple[str, Flags]:
    arguments = finished.arguments
    goal = {"max_asr": flags.get("max_asr", _USUAL_MAX_ASR)}
    is_baked = bool(arguments.endpoint) or finished.is_export
    if finished.outcome == FAILED and is_baked:  # once it has been mended
        return arguments.command, flags
    if finished.outcome == FAILED or not (arguments.tokens or is_baked):
        return "defend", _for_defend(arguments, flags) | goal
    if finished.outcome == MEASURED:  # the test adds rows until the goal is decided
        return arguments.command, flags | goal | {"limit": None}
    if is_baked and arguments.command == "attack":
        return "attack", flags | _stronger_attacks(arguments)
    if is_baked:
        sides = _only(flags, _OF_THE_SIDES) | arguments.serving.changed()
        return "attack", _of_the_app(arguments, flags) | sides | goal
    exported = _only(flags, (*_OF_THE_PROMPT, "tokens", "bos_first"))
    is_of_tokens_alone = arguments.prompting.defense == "none"
    return "export", exported | {"result": finished.out if is_of_tokens_alone else None}


def _for_defend(arguments: Arguments, flags: Flags) -> Flags:
    """Keeps all that decides a verdict, or `defend` might pass what has just failed."""
    kept = _of_the_app(arguments, flags) | _only(flags, ("tokens", "suite", *_OF_THE_VERDICT))
    return kept | arguments.adaptive.changed() if arguments.evaluation.suite == ADAPTIVE else kept


def _of_the_app(arguments: Arguments, flags: Flags) -> Flags:
    running = arguments.running.changed() | arguments.devices.changed()
    return _only(flags, _OF_THE_APP) | arguments.columns.changed() | running


def _only(flags: Flags, names: Sequence[str]) -> Flags:
    return {name: flags[name] for name in names if name in flags}


def _free_folder(command: str, finished: Finished) -> str | None:
    """Returns an `--out` for `command` if its default one is taken, perhaps by its own input."""
    start = "hf" if command == "export" else command
    served = "-served" if finished.arguments.endpoint else ""
    default = os.path.join("runs", f"{start}{served}-{os.path.basename(finished.model_name)}")
    if not os.path.lexists(default):
        return None
    numbered = (f"{default}-{number}" for number in itertools.count(2))
    return next(path for path in numbered if not os.path.lexists(path))
