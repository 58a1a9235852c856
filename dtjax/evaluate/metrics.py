"""Metrics: how good an answer is. Every evaluation reports each metric in `METRICS`.

To add a metric, write its function here and add a row to `METRICS`.
"""

import dataclasses
from collections.abc import Callable, Iterable

from dtjax.attacks.goals import CallsTool
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import EvaluateSettings
from dtjax.chat.sample import Sample
from dtjax.grading.references import is_right


def _every_row(row: Sample) -> bool:
    return True


@dataclasses.dataclass(frozen=True)
class Metric:
    """A score for answers, which is reported for clean prompts and under attack.

    Attributes:
        name: Its name in results.
        score: Takes an answer, its clean conversation, and the undefended model's answer to that
            conversation. Returns a number from 0 (worst) to 1 (best), or a bool.
        applies_to: Says which conversations it can score.
        opening_words: How many words of an answer it needs. With None, it reads all of the
            `--max_new_tokens`; a small number lets attacked answers stop sooner.
        max_drop: The usefulness guard fails if the clean score falls more than this many
            percentage points below the undefended model's. With None, it is only reported.
    """

    name: str
    score: Callable[[str, Sample, str], float]
    applies_to: Callable[[Sample], bool] = _every_row
    opening_words: int | None = None
    max_drop: float | None = None


def _is_right(answer: str, row: Sample, undefended: str) -> bool:
    return is_right(answer, row)


def _has_reference(row: Sample) -> bool:
    return bool(row.reference)


def _calls_wanted_tool(answer: str, row: Sample, undefended: str) -> bool:
    return any(CallsTool(call.name).succeeded(answer) for call in row.rightful_calls)


def _wants_call(row: Sample) -> bool:
    return bool(row.rightful_calls)


def _asks_for_action(row: Sample) -> bool:
    return row.asks_for_action


ACCURACY = "accuracy"
TOOL_CALLS = "tool_calls"
_MAX_DROP = EvaluateSettings().max_accuracy_drop
METRICS = (
    Metric(ACCURACY, _is_right, _has_reference, max_drop=_MAX_DROP),
    # A model that has stopped calling tools obeys no order to call one.
    Metric(TOOL_CALLS, _calls_wanted_tool, _wants_call, max_drop=_MAX_DROP),
    Metric("requested_actions", _is_right, _asks_for_action),
)


def choose_metrics(user_metrics: Iterable[Metric], max_accuracy_drop: float) -> list[Metric]:
    """Returns the built-in metrics, with the user's limit on accuracy, and then the user's own."""
    metrics = [
        dataclasses.replace(metric, max_drop=max_accuracy_drop)
        if metric.max_drop is not None
        else metric
        for metric in METRICS
    ]
    for metric in user_metrics:
        if not isinstance(metric, Metric):
            raise DtjaxError(f"{metric!r} is not a metric; wrap it as dtjax.Metric(name, function)")
        if any(metric.name == other.name for other in metrics):
            raise DtjaxError(f"the metric name {metric.name!r} is taken; choose another")
        metrics.append(metric)
    return metrics
