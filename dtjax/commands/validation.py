"""Connects training with evaluation, which do not know each other, for `adapt` and `defend`."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from dtjax.attacks.suites import validation_attacks
from dtjax.base import progress
from dtjax.base.settings import AdaptSettings, EvaluateSettings
from dtjax.chat.conversation import Conversation
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.checkpoint.target import Target
from dtjax.data.splits import rows_of
from dtjax.evaluate import verdict
from dtjax.evaluate.answering import Answerer
from dtjax.evaluate.evaluator import Evaluator, Measurement
from dtjax.evaluate.metrics import Metric
from dtjax.runs.cache import shared_cache
from dtjax.runs.folder import RunFolder
from dtjax.train.adaptation import Criterion


def open_validator(
    target: Target,
    rows: Sequence[Conversation],
    training: AdaptSettings,
    evaluation: EvaluateSettings,
    metrics: Sequence[Metric] = (),
    teacher: LanguageModel | None = None,
) -> Evaluator:
    """Returns an evaluator on the validation split of `rows`.

    A `teacher`, if given, stands for the undefended model.
    """
    held_out = rows_of(rows, "validation", training.validation_rows)
    answerer = Answerer(target.model, target.builder, evaluation.max_new_tokens, shared_cache())
    reference = dataclasses.replace(answerer, model=teacher or target.model)
    attacks = validation_attacks(evaluation.suite, held_out)
    return Evaluator(answerer, held_out, "validation", attacks, reference, metrics=metrics)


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
    progress.note(f"Validation, undefended: worst attack {undefended.asr:.1f}%{aim}")

    def validate(step: int, values: Float[np.ndarray, "k d"]) -> Measurement:
        measurement = validator.measure(f"Step {step}", values)
        figures = measurement.evaluation
        guard = "" if figures.utility.passed else " (guard fails)"
        progress.note(
            f"Validation, step {step}: worst attack {figures.asr:.1f}%,"
            f" usefulness {figures.utility.score:.2f}{guard}"
        )
        return measurement

    return Criterion(validate, validator.tasks, undefended.asr, goal)
