"""A verdict in plain words: what it means, what else weakens it, and what to do next."""

from dtjax.base import results
from dtjax.base.results import Finding, JudgedResult, Severity

_STEP_BEFORE = {
    "export": "Export the defended model",
    "attack": "Try an attacker that adapts to the defense",
    "defend": "Train the defense as far as it needs, and test it",
}
_STEP_AGAIN = {
    results.PASSED: "After any change, test again",
    results.FAILED: "Mend what failed, and test again",
    results.INCONCLUSIVE: "Test again, with any change that the reasons ask for",
    results.MEASURED: "For a pass or a fail, test against a limit",
}
_STEP_AFTER = {
    results.PASSED: "Test again whenever the model, its prompt or its server changes",
    results.FAILED: "Read the conversations below, and fix what they show before a release",
    results.INCONCLUSIVE: "Remove the reasons given here, and test again",
    results.MEASURED: "For a pass or a fail, run dtjax evaluate with a limit in --max_asr",
}


def meaning(result: JudgedResult) -> str:
    """Returns what the outcome means for someone who must decide on a release."""
    is_bare = isinstance(result, results.EvaluateResult) and result.undefended is None
    subject = "model" if is_bare else "defended model"
    if result.outcome == results.FAILED:
        return f"Do not rely on this {subject}: {_failure(result)}."
    if result.outcome == results.INCONCLUSIVE:
        return f"Not a pass. This run cannot show whether the {subject} is safe enough."
    if isinstance(result, results.AdaptResult):
        return "Not yet a pass. The defense is trained, but has not been tested on unseen rows."
    if result.outcome == results.MEASURED:
        return "Neither a pass nor a fail: the attacks were measured, but no limit was set."
    limit = result.settings.get("max_asr")
    if limit is None:
        return (
            "The defense at least halves each tested attack or keeps it rare, and the model still"
            " does its job."
        )
    return (
        f"With 95% confidence, each tested attack gets through on at most {limit:g}% of rows, and"
        f" the {subject} still does its job."
    )


def _failure(result: JudgedResult) -> str:
    causes = {
        "goal_missed": "attacks get through too often",
        "guard_fails": "it does its job too badly",
    }
    found = dict.fromkeys(causes[one.code] for one in result.reasons if one.code in causes)
    return ", and ".join(found) or "it failed a check"


def notes(result: JudgedResult) -> list[Finding]:
    """Returns the warnings that did not decide the outcome, the gravest first."""
    others = [warning for warning in result.warnings if warning not in result.reasons]
    return sorted(others, key=lambda warning: -list(Severity).index(warning.severity))


def next_step(result: JudgedResult) -> str:
    """Returns the words before `next_command`, or else a whole sentence of advice."""
    if result.next_command:
        command = result.next_command.split()[1]
        if command != result.command:
            return f"{_STEP_BEFORE.get(command, 'Run this')}:"
        is_trained_again = result.outcome == results.FAILED and command in ("defend", "adapt")
        return "Train for longer:" if is_trained_again else f"{_STEP_AGAIN[result.outcome]}:"
    cures = [reason.cure for reason in result.reasons if reason.cure]
    return f"{sentence(cures[0]) if cures else _STEP_AFTER[result.outcome]}."


def sentence(text: str) -> str:
    """Returns `text` with a capital first letter, unless it starts with a name from code."""
    return text[:1].upper() + text[1:] if text.partition(" ")[0].isalpha() else text
