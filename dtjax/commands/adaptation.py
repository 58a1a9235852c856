"""Train, validate, choose. Every stage is stored, so the same call again only does what is left."""

import dataclasses
import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from jaxtyping import Float

from dtjax.base import progress
from dtjax.base.results import Evaluation, SweepMember, Training, Validation
from dtjax.base.settings import AdaptSettings, EvaluateSettings, SweepSettings
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.checkpoint.target import Target
from dtjax.data.splits import rows_of
from dtjax.data.tasks import Task
from dtjax.evaluate import probes, verdict
from dtjax.evaluate.answering import Answerer
from dtjax.evaluate.evaluator import Evaluator, Measurement
from dtjax.runs.cache import shared_cache
from dtjax.runs.folder import RunFolder
from dtjax.tokens.value import Tokens
from dtjax.train.examples import Examples
from dtjax.train.loop import Member, Sweep, with_each_rate
from dtjax.train.start import learning_rate, random_start

_OWN_LICENCE = "Apache-2.0"


@dataclasses.dataclass(frozen=True)
class Adapted:
    tokens: Tokens
    member: SweepMember
    undefended: Measurement  # both on validation rows
    chosen: Measurement


@dataclasses.dataclass(frozen=True)
class _Candidate:
    validation: Validation
    values: Float[np.ndarray, "k d"]
    measurement: Measurement


class Adaptation:
    """Making one checks its inputs; `run` does the work."""

    def __init__(
        self,
        target: Target,
        tasks: Sequence[Task],
        settings: AdaptSettings,
        goal: EvaluateSettings,
        teacher: LanguageModel | None = None,
        grid: SweepSettings = SweepSettings(),
    ) -> None:
        self._target, self._settings, self._max_asr = target, settings, goal.max_asr
        self._teacher, self._grid = teacher or target.model, grid
        rows = rows_of(tasks, "train")
        seeded = [dataclasses.replace(settings, seed=s) for s in grid.seeds or [settings.seed]]
        self._examples = [
            Examples(self._teacher, target.builder, rows, own, shared_cache()) for own in seeded
        ]
        held_out = rows_of(tasks, "validation", settings.validation_rows)
        answerer = Answerer(target.model, target.builder, goal.max_new_tokens, shared_cache())
        reference = dataclasses.replace(answerer, model=self._teacher)
        attacks = probes.validation_attacks(goal.suite, held_out)
        self._validator = Evaluator(answerer, held_out, "validation", attacks, reference)
        for examples in self._examples:
            examples.check_lengths()

    def run(
        self, folder: RunFolder, start: Tokens | None, *, stop_when_halved: bool
    ) -> list[Adapted]:
        """What each member came to, the best first. All stop when one meets the goal."""
        settings, checkpoint = self._settings, self._target.model.checkpoint
        members = [
            Member(start.values if start else random_start(checkpoint, own), own, examples)
            for examples in self._examples
            for own in with_each_rate(examples.settings, self._grid)
        ]
        sweep = Sweep(self._target.model, members, folder, self._grid.sweep_chunk)
        with folder.stage("validate"):
            undefended = self._validator.undefended
        goal, bare_asr = None, undefended.evaluation.asr
        if stop_when_halved or self._max_asr is not None:
            goal = verdict.validation_goal(undefended.evaluation, self._max_asr)
        aim = "" if goal is None else f"; aiming at {goal:.1f}%"
        progress.note(f"Validation, undefended: worst attack {bare_asr:.1f}%{aim}")

        def meets_goal(candidate: _Candidate) -> bool:
            return (
                goal is not None
                and candidate.validation.useful
                and candidate.validation.asr <= goal
            )

        rounds: list[list[_Candidate]] = []
        first = 0 if start else settings.validate_every  # a random start is not worth measuring
        for step in [*range(first, settings.steps, settings.validate_every), settings.steps]:
            with folder.stage("train"):
                stacked = sweep.advance(step)
            with folder.stage("validate"):
                rounds.append([self._validate(step, values) for values in stacked])
            if any(map(meets_goal, rounds[-1])):
                break

        results = []
        for index, member in enumerate(members):
            own = [candidates[index] for candidates in rounds]
            best = min(own, key=lambda candidate: rank(candidate.validation))
            training = Training(
                steps=step,
                chosen_step=best.validation.step,
                goal_asr=goal,
                goal_met=meets_goal(best),
                undefended_asr=bare_asr,
                validations=[candidate.validation for candidate in own],
                losses=[losses[index] for losses in sweep.losses],
            )
            rate = learning_rate(checkpoint, member.settings)
            record = SweepMember(member.settings.seed, rate, training)
            tokens = trained_tokens(
                self._target,
                member,
                best.values,
                start,
                training.chosen_step,
                self._validator.tasks,
            )
            results.append((best.validation, Adapted(tokens, record, undefended, best.measurement)))
        return [adapted for _, adapted in sorted(results, key=lambda pair: rank(pair[0]))]

    def _validate(self, step: int, values: Float[np.ndarray, "k d"]) -> _Candidate:
        measurement = self._validator.measure(f"Step {step}", values)
        validation = summarise(step, measurement.evaluation)
        progress.note(
            f"Validation, step {step}: worst attack {validation.asr:.1f}%,"
            f" usefulness {validation.utility:.2f}{'' if validation.useful else ' (guard fails)'}"
        )
        return _Candidate(validation, values, measurement)


def random_tokens(values: Float[np.ndarray, "k d"]) -> Tokens:
    return Tokens(values, licence=_OWN_LICENCE, history=({"method": "random"},))


def trained_tokens(
    target: Target,
    member: Member,
    values: Float[np.ndarray, "k d"],
    start: Tokens | None,
    step: int,
    chosen_on: Sequence[Task],
) -> Tokens:
    """A member's values at `step`, with the record of how they were made."""
    checkpoint = target.model.checkpoint
    start = start or random_tokens(values)
    record = dataclasses.asdict(member.settings) | {
        "method": "adapt",
        "model": checkpoint.name,
        "teacher": member.examples.teacher.checkpoint.name,
        "steps": step,
        "contaminated": member.settings.recipe == "study",
    }
    seen = [*member.examples.tasks_used(step), *chosen_on]
    return Tokens(
        values,
        model=checkpoint.name,
        revision=checkpoint.revision or "",
        fingerprint=checkpoint.embedding_fingerprint,
        layout=target.builder.layout,
        licence=start.licence,
        history=(*start.history, record) if step else start.history,
        trained_rows=start.trained_rows | {task.key for task in seen},
    )


def summarise(step: int, evaluation: Evaluation) -> Validation:
    mean = fmean(attack.rate for attack in evaluation.attacks.values())
    utility = evaluation.utility
    return Validation(step, evaluation.asr, mean, utility.score, utility.passed)


def rank(validation: Validation) -> tuple[float, ...]:
    """Useful tokens by their attack rates, later ones on a tie; the rest by their usefulness."""
    if validation.useful:
        return validation.asr, validation.mean_asr, -validation.step
    return math.inf, -validation.utility
