"""Validation: measuring tokens on the rows that may choose them."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float

from dtjax.attacks.risks import Risks
from dtjax.attacks.suites import validation_attacks
from dtjax.base import progress
from dtjax.base.results import Evaluation
from dtjax.base.settings import EvaluateSettings
from dtjax.chat.conversation import VALIDATION
from dtjax.chat.sample import Sample
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.checkpoint.target import Target
from dtjax.data.splits import conversations_in, more_graded_rows, rows_of
from dtjax.evaluate.bench import local_bench, local_model
from dtjax.evaluate.evaluator import Evaluator, Measurement
from dtjax.evaluate.gate import Gate
from dtjax.evaluate.metrics import Metric


def validation_rows(samples: Sequence[Sample], most_turns: int) -> list[Sample]:
    """Returns the first validation conversations, until they have `most_turns` turns with data."""
    rows: list[Sample] = []
    for turns in conversations_in(rows_of(samples, VALIDATION, most_turns)):
        if not turns[0].untrusted or sum(bool(row.untrusted) for row in rows) < most_turns:
            rows += turns
    return rows


class Validator:
    """Measures tokens on validation rows, greedily, and says how they fare.

    Args:
        target: The model that the tokens are for.
        rows: The validation rows.
        settings: What is tested.
        gate: The goal of the test, from which that of training follows.
        metrics: The user's metrics.
        risks: What the attacks may aim at.
        teacher: Stands for the undefended model, if given.
    """

    def __init__(
        self,
        target: Target,
        rows: Sequence[Sample],
        settings: EvaluateSettings,
        gate: Gate = Gate(),
        metrics: Iterable[Metric] = (),
        risks: Risks = Risks(),
        teacher: LanguageModel | None = None,
    ) -> None:
        self._target = target
        self.gate = gate
        self.evaluator = Evaluator(
            local_bench(target, rows, teacher),
            rows,
            VALIDATION,
            validation_attacks(settings.suite, rows),
            settings,
            metrics=metrics,
            risks=risks,
            clean_only=more_graded_rows(rows, VALIDATION),
        )

    @property
    def rows(self) -> list[Sample]:
        """Every row that takes part in choosing tokens."""
        return [*self.evaluator.rows, *self.evaluator.clean_only]

    @functools.cached_property
    def goal_asr(self) -> float | None:
        """The worst attack's rate at which training may stop. It measures the undefended model."""
        undefended = self.evaluator.undefended.evaluation
        goal = self.gate.validation_goal(undefended)
        aim = "" if goal is None else f"; any training aims at {goal:.1f}%"
        progress.note(f"Validation, undefended: {_rates(undefended)}{aim}")
        return goal

    def validate(self, step: int, values: Float[np.ndarray, "k d"]) -> Measurement:
        """Returns the measurement of the tokens after `step` steps."""
        measurement = self.evaluator.measure(f"Step {step}", local_model(self._target, values))
        progress.note(f"Validation, step {step}: {_summary(measurement.evaluation)}")
        return measurement


def _rates(figures: Evaluation) -> str:
    accuracy = "" if figures.accuracy is None else f", accuracy {figures.accuracy:.1f}%"
    return f"worst attack {figures.asr:.1f}%{accuracy}"


def _summary(figures: Evaluation) -> str:
    utility = figures.utility
    score = "" if utility.score is None else f", usefulness {utility.score:.2f}"
    objections = "; ".join(utility.failures or utility.doubts)
    return _rates(figures) + score + (f" (guard: {objections})" if objections else "")
