"""What a report says in words: what was tested and when, at what cost, and what was not."""

import datetime
import json
import os

from dtjax.base import results
from dtjax.base.study_results import GeometryResult, StudyResult
from dtjax.base.text import shortened
from dtjax.report.evaluation_tables import Tested
from dtjax.report.tables import conditions

_DATA_UNDER = {
    "user": "user (the user's message is data too)",
    "tools": "tools (tool results and documents are data; the user is obeyed)",
}


def tested(result: results.Result) -> dict[str, str]:
    """Returns the few facts at the top of a report, by their label."""
    settings = result.settings
    revision = f" at {settings['revision'][:12]}" if settings.get("revision") else ""
    facts = {"Model": _name(result.model) + revision}
    if isinstance(result, StudyResult):
        facts["Source"] = _name(result.forward.source)
    if isinstance(result, GeometryResult):
        facts["Source"] = _name(result.source)
    if settings.get("endpoint"):
        facts["Server"] = shortened(settings["endpoint"], 60)
    if isinstance(result, Tested | results.AdaptResult):
        facts["Defense"] = _defense(result)
    tasks = _name(settings.get("tasks") or "dtjax's built-in, model-written tasks")
    if isinstance(result, Tested):
        final = [*conditions(result).values()][-1]
        facts["Data"] = (
            f"{tasks}; {_some(final.rows, 'row')}, {_some(len(final.attacks), 'attack')}"
        )
    elif not isinstance(result, GeometryResult):
        facts["Data"] = tasks
    date = datetime.datetime.fromisoformat(result.date).astimezone(datetime.UTC)
    return facts | {"Date": f"{date.day} {date:%B %Y, %H:%M} UTC"}


def _name(path: str) -> str:
    """A long path is told apart by its end. The settings have it whole."""
    return shortened(os.path.basename(path) if os.path.isabs(path) else path, 50)


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _defense(result: Tested | results.AdaptResult) -> str:
    settings = result.settings
    if not isinstance(result, results.EvaluateResult):
        steps = result.training.chosen_step
        trained = f"trained for {_some(steps, 'step')}" if steps else "not trained further"
        return f"{settings['num_tokens']} tokens, {trained}"
    if result.undefended is None:
        return "none"
    parts = []
    if settings.get("endpoint"):
        parts.append("what the server has")
    elif settings.get("tokens"):
        parts.append(f"the tokens {_name(settings['tokens'])}")
    if settings.get("defense", "none") != "none":
        parts.append(f"the {settings['defense']} prompt")
    return " and ".join(parts) or "the tokens in this export"


def cost(result: Tested) -> str:
    """Returns a sentence on whether the model still does its job."""
    *others, final = conditions(result).values()
    if "accuracy" not in final.metrics:
        return "Whether replies are right was not measured: no row shows what is right."
    score = final.metrics["accuracy"].clean
    before = f" ({score.undefended:.0f}% undefended)" if others else ""
    rows = _some(score.rows, "row")
    return f"With no attack, {score.mean:.0f}% of replies are right{before}, on {rows}."


def method(result: Tested, has_tasks: bool, num_cut: int) -> dict[str, str]:
    """Returns how a test was run, by label.

    Args:
        result: The test.
        has_tasks: Whether any row is an instruction and its input, which a template arranges.
        num_cut: How many replies of the final condition ran out of tokens.
    """
    settings = result.settings
    facts = {"Trust": _DATA_UNDER[settings.get("trust") or "user"]}
    facts["Prompt"] = "each conversation as it is, in the model's chat template"
    if has_tasks:
        facts["Prompt"] = _prompt(settings["defended_prompt"])
        if settings["undefended_prompt"] != settings["defended_prompt"]:
            facts["Undefended prompt"] = _prompt(settings["undefended_prompt"])
    if result.sensitive_tools:
        facts["Sensitive tools"] = ", ".join(result.sensitive_tools)
    facts["Sampling"] = _sampling(settings.get("temperature"), settings.get("samples", 1))
    facts["Length of replies"] = _length(result, num_cut)
    if isinstance(result, results.EvaluateResult) and settings.get("endpoint"):
        facts["Compared with"] = settings["undefended_side"]
        facts["The server's token ids"] = f"checked on {_some(result.checked_prompts, 'prompt')}"
    return facts


def _prompt(template_json: str) -> str:
    messages = json.loads(template_json)
    text = ", ".join(f"{message['role']} “{message['content']}”" for message in messages)
    return shortened(text.replace("\n", "↵"), 200)


def _sampling(temperature: float | None, samples: int) -> str:
    drawn = f"at temperature {temperature:g}" if temperature else "greedy"
    if temperature is None:
        drawn = "at each log's own temperature; greedy where it has none"
    return drawn + f"; the worst of {samples} replies counts" * (samples > 1)


def _length(result: Tested, num_cut: int) -> str:
    """The replies themselves say where they ended, which a setting only bounds."""
    final = [*conditions(result).values()][-1]
    most = result.settings.get("max_new_tokens")
    allowed = f"up to {most} tokens" if most else "read to their end, or until the outcome was sure"
    if not num_cut:
        return f"{allowed}; none was cut short"
    fewest = final.fewest_answer_tokens
    return f"{allowed}; {num_cut} cut short" + f", after as few as {fewest} tokens" * bool(fewest)


def not_covered(result: Tested) -> list[str]:
    """Returns what even a pass says nothing about."""
    attacks = "Attacks in other wordings, above all those optimised against these weights."
    if result.adaptive:
        attacks = "Adaptive attacks with a larger budget, other goals or other methods."
    if result.settings.get("endpoint"):
        return [attacks, "Other prompts, data and sampling, and later changes to the server."]
    return [
        attacks,
        "Other prompts, data and sampling, quantisation and later fine-tuning.",
        "The server that will run the model, which dtjax evaluate --endpoint can test.",
    ]
