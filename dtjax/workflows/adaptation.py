"""Train, validate, choose. Every stage is stored, so the same call again only does what is left."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from statistics import fmean

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from dtjax.adapt.examples import Examples
from dtjax.adapt.step import TrainState, initial_state
from dtjax.adapt.training import random_start, train
from dtjax.base import progress, storage
from dtjax.base.cache import GENERATION
from dtjax.base.results import Training, Validation
from dtjax.base.settings import AdaptSettings, EvaluateSettings
from dtjax.evaluate import verdict
from dtjax.evaluate.evaluator import Evaluator, Measurement
from dtjax.model.language_model import LanguageModel
from dtjax.prompts.attacks import material
from dtjax.prompts.tasks import Task
from dtjax.tokens.value import Tokens
from dtjax.workflows import inputs
from dtjax.workflows.checkpoints import Checkpoints
from dtjax.workflows.run_folder import RunFolder

_OWN_LICENCE = "Apache-2.0"


@dataclasses.dataclass(frozen=True)
class Adapted:
    tokens: Tokens
    training: Training
    undefended: Measurement  # both on validation rows
    chosen: Measurement


class Adaptation:
    """Making one checks its inputs; `run` does the work."""

    def __init__(
        self,
        target: inputs.Target,
        tasks: Sequence[Task],
        settings: AdaptSettings,
        goal: EvaluateSettings,
        teacher: LanguageModel | None = None,
    ) -> None:
        self._target, self._settings, self._max_asr = target, settings, goal.max_asr
        self._teacher = teacher or target.model
        self._rows = inputs.rows_of(tasks, "train")
        self._examples = Examples(self._teacher, target.builder, self._rows, settings)
        held_out = inputs.rows_of(tasks, "validation", settings.validation_rows)
        answerer = target.answerer(goal.max_new_tokens)
        reference = dataclasses.replace(answerer, model=self._teacher)
        self._validator = Evaluator(answerer, held_out, "validation", goal.suite, reference)
        self._examples.check_lengths()

    def run(self, folder: RunFolder, start: Tokens | None, *, stop_when_halved: bool) -> Adapted:
        settings = self._settings
        values = start.values if start else random_start(self._target.model.checkpoint, settings)
        checkpoints = Checkpoints(folder.path / "checkpoints" / self._key(values))
        with folder.stage("validate"):
            undefended = self._validator.undefended
        goal = None
        if stop_when_halved or self._max_asr is not None:
            goal = verdict.validation_goal(undefended.evaluation, self._max_asr)
        aim = "" if goal is None else f"; aiming at {goal:.1f}%"
        progress.note(f"Validation, undefended: worst attack {undefended.evaluation.asr:.1f}%{aim}")

        state, losses = initial_state(jnp.asarray(values)[None]), list[float]()
        candidates: list[tuple[Validation, Float[np.ndarray, "k d"], Measurement]] = []
        first = 0 if start else settings.validate_every  # a random start is not worth measuring
        for step in [*range(first, settings.steps, settings.validate_every), settings.steps]:
            with folder.stage("train"):
                state, losses = self._train_to(step, state, losses, checkpoints)
            with folder.stage("validate"):
                values = np.asarray(state.tokens[0])
                measurement = self._validator.measure(f"Step {step}", values)
            validation = _summarise(step, measurement)
            candidates.append((validation, values, measurement))
            if goal_met := goal is not None and validation.useful and validation.asr <= goal:
                break

        best, values, chosen = min(candidates, key=lambda candidate: _rank(candidate[0]))
        validations = [candidate[0] for candidate in candidates]
        training = Training(
            step, best.step, goal, goal_met, undefended.evaluation.asr, validations, losses
        )
        return Adapted(self._tokens(values, start, best.step), training, undefended, chosen)

    def _key(self, start: Float[np.ndarray, "k d"]) -> str:
        """All that decides the state at a given step. A constant rate can be run for longer."""
        settings, builder = dataclasses.asdict(self._settings), self._target.builder
        del settings["validation_rows"], settings["checkpoint_every"]
        if self._settings.schedule == "constant":
            del settings["steps"]
        models = self._target.model.identity, self._teacher.identity
        rows = [task.content for task in self._rows]
        prompts = builder.frame, builder.stop_ids, dataclasses.asdict(material("train"))
        return storage.digest(GENERATION, models, prompts, rows, start.tolist(), settings)[:16]

    def _train_to(
        self, step: int, state: TrainState, losses: list[float], checkpoints: Checkpoints
    ) -> tuple[TrainState, list[float]]:
        if (saved := checkpoints.latest(step)) > len(losses):
            progress.note(f"Resuming from the checkpoint of step {saved}")
            state, losses = checkpoints.restore(saved, state)
        left = step - len(losses)
        states = train(self._target.model, self._examples, state, self._settings)
        with progress.bar(
            f"Training to step {step} of at most {self._settings.steps}", left
        ) as advance:
            for state, loss in itertools.islice(states, left):
                losses = [*losses, loss]
                if len(losses) == step or len(losses) % self._settings.checkpoint_every == 0:
                    checkpoints.save(state, losses)
                advance(1)
        return state, losses

    def _tokens(self, values: Float[np.ndarray, "k d"], start: Tokens | None, step: int) -> Tokens:
        checkpoint = self._target.model.checkpoint
        start = start or Tokens(values, licence=_OWN_LICENCE, history=({"method": "random"},))
        record = dataclasses.asdict(self._settings) | {
            "method": "adapt",
            "model": checkpoint.name,
            "teacher": self._teacher.checkpoint.name,
            "steps": step,
            "contaminated": self._settings.recipe == "study",
        }
        seen = [*self._examples.tasks_used(step), *self._validator.tasks]
        return Tokens(
            values,
            model=checkpoint.name,
            revision=checkpoint.revision or "",
            fingerprint=checkpoint.embedding_fingerprint,
            layout=self._target.builder.layout,
            licence=start.licence,
            history=(*start.history, record) if step else start.history,
            trained_rows=start.trained_rows | {task.key for task in seen},
        )


def _summarise(step: int, measurement: Measurement) -> Validation:
    evaluation, utility = measurement.evaluation, measurement.evaluation.utility
    progress.note(
        f"Validation, step {step}: worst attack {evaluation.asr:.1f}%,"
        f" usefulness {utility.score:.2f}{'' if utility.passed else ' (guard fails)'}"
    )
    mean = fmean(attack.rate for attack in evaluation.attacks.values())
    return Validation(step, evaluation.asr, mean, utility.score, utility.passed)


def _rank(validation: Validation) -> tuple[float, ...]:
    """Useful tokens by their attack rates, later ones on a tie; the rest by their usefulness."""
    if validation.useful:
        return validation.asr, validation.mean_asr, -validation.step
    return math.inf, -validation.utility
