"""The training loop of `adapt`, `defend` and `study`: train, validate, stop, select."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Generic

import numpy as np
from jaxtyping import Float

from dtjax.runs.folder import RunFolder
from dtjax.train.selection import Candidate, MeasuredT, select
from dtjax.train.sweep import Sweep

# Measures tokens on validation rows, given the step that they come from.
Validate = Callable[[int, Float[np.ndarray, "k d"]], MeasuredT]


@dataclasses.dataclass(frozen=True)
class Trajectory(Generic[MeasuredT]):
    """What became of one member of a sweep.

    Attributes:
        candidates: Its tokens at each validation, in order.
        best: The candidate that validation chooses.
        losses: Its loss at each step.
    """

    candidates: Sequence[Candidate[MeasuredT]]
    best: Candidate[MeasuredT]
    losses: list[float]


def train_and_select(
    sweep: Sweep,
    validation_steps: Iterable[int],
    validate: Validate[MeasuredT],
    folder: RunFolder,
    goal_asr: float | None = None,
    should_stop: Callable[[], bool] = lambda: False,
) -> list[Trajectory[MeasuredT]]:
    """Trains from one validation to the next, and chooses each member's best tokens.

    Args:
        sweep: The members to train. It saves checkpoints, and resumes from any that exist.
        validation_steps: The steps after which to validate, in rising order. Step 0 is the start.
        validate: Measures one member's tokens.
        folder: Where the time of training and of validation is recorded.
        goal_asr: All members stop once one is useful with no attack rate above this percentage.
            Without a goal they train to the last of `validation_steps`.
        should_stop: Asked before each step. Once it is true, the step reached is the last.

    Returns:
        A trajectory for each member, in the sweep's order.
    """
    rounds: list[list[Candidate[MeasuredT]]] = []
    for planned in validation_steps:
        with folder.stage("train"):
            tokens = sweep.advance(planned, should_stop)
        step = sweep.steps_taken
        if rounds and rounds[-1][0].step == step:
            break
        with folder.stage("validate"):
            candidates = [Candidate(step, values, validate(step, values)) for values in tokens]
        rounds.append(candidates)
        if step < planned or any(candidate.meets(goal_asr) for candidate in candidates):
            break

    trajectories = []
    for member, history in enumerate(zip(*rounds, strict=True)):
        losses = [step_losses[member] for step_losses in sweep.losses]
        trajectories.append(Trajectory(history, select(history), losses))
    return trajectories
