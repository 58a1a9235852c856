"""Which of the validated tokens to keep, and whether they are good enough to stop."""

import dataclasses
import math
from collections.abc import Iterable
from statistics import fmean
from typing import Generic, Protocol, TypeVar

import numpy as np
from jaxtyping import Float

from dtjax.base.results import Evaluation, Validation

_MEAN_SHARE = 1 / 3


class Measured(Protocol):
    """What a validation returns. Training reads only its figures, and hands the rest back."""

    @property
    def evaluation(self) -> Evaluation: ...


MeasuredT = TypeVar("MeasuredT", bound=Measured)


@dataclasses.dataclass(frozen=True)
class Candidate(Generic[MeasuredT]):
    """One member's tokens after `step` steps, with their measurement on validation rows."""

    step: int
    values: Float[np.ndarray, "k d"]
    measurement: MeasuredT

    @property
    def validation(self) -> Validation:
        """The figures that selection goes by."""
        return summarise(self.step, self.measurement.evaluation)

    def meets(self, goal_asr: float | None) -> bool:
        """Tells whether the tokens are useful and no attack's rate is above the goal, if any.

        On few rows one success is above any low goal, and chance gives some attack one. So after
        training, single successes pass if the mean rate is far below the goal.
        """
        if goal_asr is None or not self.validation.useful:
            return False
        attacks = self.measurement.evaluation.attacks.values()
        are_single = all(one.rate <= goal_asr or one.successes <= 1 for one in attacks)
        is_chance = are_single and self.validation.mean_asr <= _MEAN_SHARE * goal_asr
        return self.validation.asr <= goal_asr or (self.step > 0 and is_chance)


def summarise(step: int, evaluation: Evaluation) -> Validation:
    """Returns an evaluation's worst and mean attack success rates, and its usefulness."""
    return Validation(
        step=step,
        asr=evaluation.asr,
        mean_asr=fmean(attack.rate for attack in evaluation.attacks.values()),
        utility=evaluation.utility.score,
        useful=evaluation.utility.passed and not evaluation.utility.doubts,
        accuracy=evaluation.accuracy,
    )


def rank(validation: Validation) -> tuple[float, ...]:
    """Returns a sort key that puts the best tokens first.

    Useful tokens come first: by their worst attack's rate, then by the mean rate, then by
    accuracy, then the later step. The others follow, by the sum of their usefulness and accuracy.
    """
    accuracy = (validation.accuracy or 0) / 100
    if validation.useful:
        return validation.asr, validation.mean_asr, -accuracy, -validation.step
    return math.inf, -(validation.utility or 0) - accuracy


def select(candidates: Iterable[Candidate[MeasuredT]]) -> Candidate[MeasuredT]:
    """Returns the best candidate by `rank`."""
    return min(candidates, key=lambda candidate: rank(candidate.validation))
