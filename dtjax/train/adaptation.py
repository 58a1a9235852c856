"""Adaptation: training given or random tokens on one model, for each seed and rate asked for."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Generic

import numpy as np
from jaxtyping import Float

from dtjax.attacks.risks import Risks
from dtjax.attacks.train_attacks import TrainAttacks
from dtjax.base.results import SweepMember, Training
from dtjax.base.settings import AdaptSettings, SweepSettings
from dtjax.chat.sample import Sample
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.checkpoint.target import Target
from dtjax.defense.tokens import Tokens
from dtjax.runs.cache import shared_cache
from dtjax.runs.folder import RunFolder
from dtjax.train.examples import Examples
from dtjax.train.loop import Trajectory, Validate, train_and_select
from dtjax.train.overrides import Overrides
from dtjax.train.provenance import trained_tokens
from dtjax.train.selection import Candidate, MeasuredT, rank
from dtjax.train.start import fresh_start, learning_rate
from dtjax.train.start_choice import StartChooser
from dtjax.train.sweep import Member, Sweep, with_each_rate


@dataclasses.dataclass(frozen=True)
class Criterion(Generic[MeasuredT]):
    """How tokens are judged during training.

    Attributes:
        validate: Measures tokens on the validation rows.
        rows: Those rows.
        undefended_asr: The worst attack's success rate on them without tokens, in percent.
        goal_asr: The rate at which training may stop early, or None.
        start_asr: A higher rate, at which given tokens are not trained at all; or None.
    """

    validate: Validate[MeasuredT]
    rows: Sequence[Sample]
    undefended_asr: float
    goal_asr: float | None
    start_asr: float | None = None


@dataclasses.dataclass(frozen=True)
class Adapted(Generic[MeasuredT]):
    """One member's chosen tokens, its training record and the tokens' validation."""

    tokens: Tokens
    member: SweepMember
    measurement: MeasuredT


class Adaptation:
    """A training job. Making one checks its inputs, and `run` does the work."""

    def __init__(
        self,
        target: Target,
        rows: Sequence[Sample],
        settings: AdaptSettings,
        overrides: Overrides = Overrides(),
        teacher: LanguageModel | None = None,
        grid: SweepSettings = SweepSettings(),
        skip_long_rows: bool = False,
        own: TrainAttacks = TrainAttacks(),
        risks: Risks = Risks(),
    ) -> None:
        """Prepares each seed's examples.

        Args:
            target: The model to train tokens for.
            rows: The training rows.
            settings: How to train.
            overrides: The caller's loss and optimizer, if any.
            teacher: The model whose answers are learned. By default it is the target.
            grid: The seeds and rates to try side by side.
            skip_long_rows: Whether to leave out rows that do not fit, rather than refuse them.
            own: The user's attacks to learn from.
            risks: What an attacker could want of the app, for the training attacks to aim at.
        """
        overrides.check(settings, grid, (settings.fresh_count(), target.model.config.width))
        self._target = target
        self._settings = settings
        self._overrides = overrides
        self._grid = grid
        self._examples = []
        for seed in grid.seeds or [settings.seed]:
            seeded = dataclasses.replace(settings, seed=seed)
            examples = Examples(
                target.model,
                target.builder,
                rows,
                seeded,
                shared_cache(),
                own=own,
                risks=risks,
                teacher=teacher,
            )
            examples.check_lengths(skip_long_rows)
            self._examples.append(examples)

    def run(
        self,
        folder: RunFolder,
        start: Tokens | None,
        criterion: Criterion[MeasuredT],
        *,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> list[Adapted[MeasuredT]]:
        """Trains, and returns each member's best validated tokens, the best member first.

        Args:
            folder: Keeps the checkpoints.
            start: The first tokens, or None for a fresh start.
            criterion: How tokens are validated, and when they are good enough.
            should_stop: Asked before each step, and must answer alike on all hosts. Once it is
                true, the tokens reached are validated and training ends.
        """
        # A fresh start is not worth measuring.
        at_start = None
        if start and self._settings.validate_every:
            with folder.stage("validate"):
                at_start = Candidate(0, start.values, criterion.validate(0, start.values))
        if at_start and at_start.meets(criterion.start_asr):
            criterion = dataclasses.replace(criterion, goal_asr=criterion.start_asr)
        is_done = at_start is not None and (at_start.meets(criterion.goal_asr) or should_stop())
        with folder.stage("train"):
            members = self._members(start, folder, will_train=not is_done)

        def validate(step: int, values: Float[np.ndarray, "k d"]) -> MeasuredT:
            return (
                at_start.measurement if at_start and not step else criterion.validate(step, values)
            )

        sweep = Sweep(self._target.model, members, folder, self._grid.sweep_chunk, self._overrides)
        interval = self._settings.validation_interval
        first = 0 if at_start else interval
        steps = [*range(first, self._settings.steps, interval), self._settings.steps]
        trajectories = train_and_select(
            sweep,
            steps,
            validate,
            folder,
            criterion.goal_asr,
            should_stop,
            heeds_jumps=bool(self._settings.validate_every),
        )
        outcomes = list(zip(members, trajectories, strict=True))
        outcomes.sort(key=lambda outcome: rank(outcome[1].best.validation))
        return [
            self._adapted(member, trajectory, start, criterion) for member, trajectory in outcomes
        ]

    def _members(self, start: Tokens | None, folder: RunFolder, will_train: bool) -> list[Member]:
        """Choosing a rate takes a trial step, which tokens that need no training are spared."""
        chosen = self._settings
        if will_train:
            chooser = StartChooser(self._target, self._examples[0], folder.stages)
            has_optimizer = bool(self._overrides.optimizer)
            chosen = chooser.choose(start, self._grid.learning_rates, has_optimizer)
        members = []
        for examples in self._examples:
            seeded = dataclasses.replace(chosen, seed=examples.settings.seed)
            values = start.values if start else fresh_start(self._target, seeded)
            for settings in with_each_rate(seeded, self._grid):
                members.append(Member(values, settings, examples))
        return members

    def _adapted(
        self,
        member: Member,
        trajectory: Trajectory[MeasuredT],
        start: Tokens | None,
        criterion: Criterion[MeasuredT],
    ) -> Adapted[MeasuredT]:
        best = trajectory.best
        training = Training(
            steps=len(trajectory.losses),
            chosen_step=best.step,
            goal_asr=criterion.goal_asr,
            goal_met=best.meets(criterion.goal_asr),
            undefended_asr=criterion.undefended_asr,
            validations=[candidate.validation for candidate in trajectory.candidates],
            losses=trajectory.losses,
        )
        rate = None
        if self._overrides.optimizer is None:
            rate = learning_rate(self._target.model.checkpoint, member.settings)
        tokens = trained_tokens(
            self._target, member, best.values, start, best.step, criterion.rows, self._overrides
        )
        return Adapted(tokens, SweepMember(member.settings.seed, rate, training), best.measurement)
