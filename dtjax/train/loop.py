"""The training loop of `adapt`, `defend` and `study`: train, validate, stop, select."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import Generic

import numpy as np
from jaxtyping import Float

from dtjax.base import progress
from dtjax.runs.folder import RunFolder
from dtjax.train.selection import Candidate, MeasuredT, select
from dtjax.train.sweep import Sweep

# A step's loss depends much on its rows, so a jump is told by the medians of several.
_JUMP_FACTOR = 3
_JUMP_STEPS = 5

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
    heeds_jumps: bool = False,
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
        heeds_jumps: Whether to also validate the checkpoint from before a jump of the loss.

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
        reached = {step: tokens}
        if heeds_jumps and (calm := before_jump(sweep.losses)):
            saved, earlier = sweep.saved(at_most=calm)
            if saved > (rounds[-1][0].step if rounds else 0):
                progress.note(f"The loss has jumped, so step {saved} is validated too")
                reached = {saved: earlier} | reached
        with folder.stage("validate"):
            for at, members in reached.items():
                rounds.append([Candidate(at, values, validate(at, values)) for values in members])
        if step < planned or any(one.meets(goal_asr) for some in rounds for one in some):
            break

    trajectories = []
    for member, history in enumerate(zip(*rounds, strict=True)):
        losses = [step_losses[member] for step_losses in sweep.losses]
        enough = [candidate for candidate in history if candidate.meets(goal_asr)]
        trajectories.append(Trajectory(history, select(enough or history), losses))
    return trajectories


def before_jump(losses: Sequence[Sequence[float]]) -> int:
    """Returns a step from before some member's loss jumped and stayed high, or else 0.

    Args:
        losses: The loss of each step, for each member.
    """
    members = list(zip(*losses, strict=True))
    for end in range(len(losses) - _JUMP_STEPS, 2 * _JUMP_STEPS - 1, -1):
        for own in members:
            if median(own[-_JUMP_STEPS:]) > _JUMP_FACTOR * median(own[end - 2 * _JUMP_STEPS : end]):
                return end - _JUMP_STEPS  # a median hides that many high losses
    return 0
