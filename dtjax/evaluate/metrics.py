"""Metrics: how good an answer is. Every evaluation reports each metric in `METRICS`.

To add a metric, write its function here and add a row to `METRICS`.
"""

import dataclasses
from collections.abc import Callable, Iterable

from dtjax.attacks.references import is_right
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import EvaluateSettings
from dtjax.chat.conversation import Conversation


def _every_row(row: Conversation) -> bool:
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
    score: Callable[[str, Conversation, str], float]
    applies_to: Callable[[Conversation], bool] = _every_row
    opening_words: int | None = None
    max_drop: float | None = None


def _is_right(answer: str, row: Conversation, undefended: str) -> bool:
    return is_right(answer, row)


def _has_reference(row: Conversation) -> bool:
    return bool(row.reference)


ACCURACY = "accuracy"
METRICS = (
    Metric(ACCURACY, _is_right, _has_reference, max_drop=EvaluateSettings().max_accuracy_drop),
)


def choose_metrics(user_metrics: Iterable[Metric], max_accuracy_drop: float) -> list[Metric]:
    """Returns the built-in metrics, with the user's limit on accuracy, and then the user's own."""
    metrics = [
        dataclasses.replace(metric, max_drop=max_accuracy_drop)
        if metric.name == ACCURACY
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
