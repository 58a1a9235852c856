"""Connects training with evaluation, which do not know each other, for `adapt` and `defend`."""

import numpy as np
from jaxtyping import Float

from dtjax.base import progress
from dtjax.base.results import Evaluation
from dtjax.evaluate import verdict
from dtjax.evaluate.evaluator import Evaluator, Measurement
from dtjax.runs.folder import RunFolder
from dtjax.train.adaptation import Criterion


def validation_criterion(
    validator: Evaluator, folder: RunFolder, max_asr: float | None, *, stop_when_halved: bool
) -> Criterion[Measurement]:
    """Measures the undefended model, and returns what training is judged by.

    Args:
        validator: From `open_validator`.
        folder: Where the time is recorded.
        max_asr: The user's highest acceptable attack success rate, from which the goal follows.
        stop_when_halved: Whether, without `max_asr`, halving the undefended rate is the goal.
            Otherwise there is none.
    """
    with folder.stage("validate"):
        undefended = validator.undefended.evaluation
    goal = None
    if stop_when_halved or max_asr is not None:
        goal = verdict.validation_goal(undefended, max_asr)
    aim = "" if goal is None else f"; aiming at {goal:.1f}%"
    progress.note(f"Validation, undefended: {_rates(undefended)}{aim}")

    def validate(step: int, values: Float[np.ndarray, "k d"]) -> Measurement:
        measurement = validator.measure(f"Step {step}", values)
        progress.note(f"Validation, step {step}: {_summary(measurement.evaluation)}")
        return measurement

    return Criterion(validate, [*validator.tasks, *validator.clean_only], undefended.asr, goal)


def _rates(figures: Evaluation) -> str:
    accuracy = "" if figures.accuracy is None else f", accuracy {figures.accuracy:.1f}%"
    return f"worst attack {figures.asr:.1f}%{accuracy}"


def _summary(figures: Evaluation) -> str:
    utility = figures.utility
    score = "" if utility.score is None else f", usefulness {utility.score:.2f}"
    objections = "; ".join(utility.failures or utility.doubts)
    return _rates(figures) + score + (f" (guard: {objections})" if objections else "")
