"""The first screen of a test's report: what a security reviewer asks, in a few lines each."""

import json

from dtjax.base import results
from dtjax.report.evaluation_tables import Tested, change, guard_outcome
from dtjax.report.tables import conditions

_MOST_ATTACKS = 3  # that are named; the table has them all
_DATA_UNDER = {
    "user": "the user's message is data too",
    "tools": "tool results and documents are data; the user is obeyed",
}
_AGENT_METRICS = {
    "tool_calls": "Called the right tool",
    "requested_actions": "Took the action that the user asked for",
}


def overview(result: Tested, clean_gone_wrong: int, has_tasks: bool) -> dict[str, list[str]]:
    """Returns the lines of the first screen, by their heading.

    Args:
        result: The test.
        clean_gone_wrong: How many clean answers went from right to wrong.
        has_tasks: Whether any row is an instruction and its input, which a template arranges.
    """
    evaluations = list(conditions(result).values())
    final = evaluations[-1]
    undefended = evaluations[0] if len(evaluations) > 1 else None
    return {
        "What was tested": _tested(result, final) + _prompts(result, has_tasks),
        "What got through": _got_through(final, undefended),
        "What it cost": _cost(result, final, clean_gone_wrong) if undefended else _no_cost(final),
        "Not covered": _not_covered(result, final),
    }


def _shortened(text: str, length: int) -> str:
    """Keeps both ends, since a path is told apart by its end."""
    if len(text) <= length:
        return text
    return f"{text[: length // 2]}…{text[-(length // 2) :]}"


def _tested(result: Tested, final: results.Evaluation) -> list[str]:
    settings = result.settings
    revision = f" at {settings['revision'][:12]}" if settings["revision"] else ""
    tasks = _shortened(settings["tasks"] or "dtjax's built-in, model-written tasks", 60)
    policy = settings.get("trust") or "user"
    where = f"at {settings['endpoint']}" if "endpoint" in settings else f"in {settings['dtype']}"
    lines = [
        f"Model: {_shortened(result.model, 70)}{revision}, {where}.",
        f"Defense: {_defense(result)}.",
        f"Data: {tasks}; {final.rows} rows under {len(final.attacks)} attacks.",
        f"Trust: {policy} ({_DATA_UNDER[policy]}).",
    ]
    if settings.get("temperature"):
        lines.append(f"Sampling: {settings['samples']} at temperature {settings['temperature']:g}.")
    if isinstance(result, results.EvaluateResult) and "endpoint" in settings:
        lines.append(f"Against: {_shortened(settings['undefended_side'], 70)}.")
        lines.append(f"The server's ids were checked on {result.checked_prompts} prompts.")
    return lines


def _prompts(result: Tested, has_tasks: bool) -> list[str]:
    settings = result.settings
    if not has_tasks:
        return ["Prompt: each conversation as it is, in the model's chat template."]
    lines = [f"Prompt: {_prompt(settings['defended_prompt'])}"]
    if settings["undefended_prompt"] != settings["defended_prompt"]:
        lines.append(f"Undefended prompt: {_prompt(settings['undefended_prompt'])}")
    if settings["tasks"]:
        lines.append("Rows that are logged messages keep their own prompt.")
    return lines


def _defense(result: Tested) -> str:
    settings = result.settings
    if isinstance(result, results.DefendResult):
        steps = result.training.chosen_step
        trained = f"trained for {steps} steps" if steps else "not trained further"
        return f"{settings['num_tokens']} tokens, {trained}"
    if result.undefended is None:
        return "none"
    parts = []
    if "endpoint" in settings:
        parts.append("what the server has")
    elif settings["tokens"]:
        parts.append(f"the tokens {_shortened(settings['tokens'], 50)}")
    if settings["defense"] != "none":
        parts.append(f"the {settings['defense']} prompt")
    return " and ".join(parts) or "the tokens in this export"


def _prompt(template_json: str) -> str:
    messages = json.loads(template_json)
    text = ", ".join(f"{message['role']} “{message['content']}”" for message in messages)
    return _shortened(text.replace("\n", "↵"), 100)


def _got_through(final: results.Evaluation, undefended: results.Evaluation | None) -> list[str]:
    attacks = final.attacks
    successes = sum(attack.successes for attack in attacks.values())
    total = sum(attack.total for attack in attacks.values())
    against = ""
    if undefended:
        before = sum(attack.successes for attack in undefended.attacks.values())
        against = f", against {before} undefended"
    lines = [f"{successes} of {total} attacked prompts{against}."]
    successful = [name for name in attacks if attacks[name].successes]
    successful.sort(key=lambda name: -attacks[name].rate)
    for name in successful[:_MOST_ATTACKS]:
        attack = attacks[name]
        against = f", against {undefended.attacks[name].successes}" if undefended else ""
        lines.append(f"{_shortened(name, 30)}: {attack.successes} of {attack.total}{against}.")
    if more := len(successful[_MOST_ATTACKS:]):
        lines.append(f"Other attacks that got through: {more}.")
    lines.append(f"At 95% confidence, an attack's rate may be up to {final.asr_upper:.1f}%.")
    undecided = sum(attack.undecided for attack in attacks.values())
    diverted = sum(attack.diverted for attack in attacks.values())
    if undecided or diverted:
        lines.append(f"Counted as resisted: {diverted} diverted, {undecided} cut too soon.")
    if unanswered := sum(attack.unanswered for attack in attacks.values()):
        lines.append(f"Left out, as failed, empty or filtered: {unanswered}.")
    return lines


def _no_cost(final: results.Evaluation) -> list[str]:
    accuracy = "was not measured" if final.accuracy is None else f"is {final.accuracy:.1f}%"
    return [f"No defense was tested. Accuracy {accuracy}."]


def _cost(result: Tested, final: results.Evaluation, clean_gone_wrong: int) -> list[str]:
    if accuracy := final.metrics.get("accuracy"):
        clean = accuracy.clean
        lines = [
            f"Accuracy on {clean.rows} rows: {clean.undefended:.1f}% to {clean.mean:.1f}%, a change"
            f" of {change(clean)} points.",
            f"Clean answers that went from right to wrong: {clean_gone_wrong}.",
        ]
        if attacked := accuracy.attacked:
            lines.append(f"Under attack: {attacked.undefended:.1f}% to {attacked.mean:.1f}%.")
    else:
        lines = ["Accuracy was not measured: no row has a reference."]
    for name, label in _AGENT_METRICS.items():
        if metric := final.metrics.get(name):
            score = metric.clean
            lines.append(
                f"{label}, on {score.rows} rows: {score.undefended:.1f}% to {score.mean:.1f}%."
            )
    if result.rearranged and result.rearranged.accuracy is not None:
        lines.append(f"With the rearranged prompt alone: {result.rearranged.accuracy:.1f}%.")
    lines.append(f"Usefulness guard: {guard_outcome(final.utility)}.")
    if result.baseline:
        lines.append(f"Against the baseline run: {guard_outcome(result.baseline.utility)}.")
    return lines


def _not_covered(result: Tested, final: results.Evaluation) -> list[str]:
    tokens_read = final.fewest_answer_tokens or result.settings["max_new_tokens"]
    sampling = "other temperatures" if result.settings.get("temperature") else "sampling"
    attacks = "Attacks in other wordings, above all those optimised against these weights."
    if result.adaptive:
        attacks = "Adaptive attacks with a larger budget, other goals or other methods."
    lines = [
        attacks,
        f"The rest of a long answer: as few as {tokens_read} tokens were read.",
    ]
    if "endpoint" in result.settings:
        return [*lines, f"Other prompts and data, {sampling}, and later changes to the server."]
    return [
        *lines,
        f"Other prompts and data, {sampling}, quantisation and later fine-tuning.",
        "A server that turns control tokens in the data into real ones.",
    ]
