"""Trains the members of a sweep side by side, and resumes from their stacked checkpoints."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from dtjax.base import clock, progress, storage
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import AdaptSettings, SweepSettings
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.runs.cache import GENERATION
from dtjax.runs.checkpoints import Checkpoints
from dtjax.runs.folder import RunFolder
from dtjax.runtime.preemption import STATUS, deferred_sigterm
from dtjax.train.examples import Examples
from dtjax.train.loss import LabelledBatch
from dtjax.train.start import optimizer_for
from dtjax.train.step import initial_state, sweep


@dataclasses.dataclass(frozen=True, eq=False)
class Member:
    start: Float[np.ndarray, "k d"]
    settings: AdaptSettings  # with its own seed and rate
    examples: Examples  # shared by the members that have its seed


def with_each_rate(settings: AdaptSettings, grid: SweepSettings) -> list[AdaptSettings]:
    rates = grid.learning_rates or [settings.learning_rate]
    return [dataclasses.replace(settings, learning_rate=rate) for rate in rates]


class Sweep:
    def __init__(
        self, model: LanguageModel, members: Sequence[Member], folder: RunFolder, chunk: int | None
    ) -> None:
        self._model, self._members, self._folder, self._chunk = model, members, folder, chunk
        keys = [_key(model, member) for member in members]
        self._key = keys[0] if len(keys) == 1 else storage.digest(keys)[:16]
        self._checkpoints = Checkpoints(folder.path / "checkpoints" / self._key)
        self._state = initial_state(np.stack([member.start for member in members]))
        self.losses: list[list[float]] = []  # for each step and member
        self.seconds = 0.0  # of all members' steps so far, in any invocation

    def advance(self, step: int) -> Float[np.ndarray, "S k d"]:
        """The tokens after `step` steps. Calls come in rising order."""
        if (saved := self._checkpoints.latest(step)) > len(self.losses):
            progress.note(f"Resuming from the checkpoint of step {saved}")
            self._state, self.losses = self._checkpoints.restore(saved, self._state)
            self.seconds = self._stored_seconds()
        if len(self.losses) < step:
            self._train_to(step)
        return np.asarray(self._state.tokens)

    def _stored_seconds(self) -> float:
        key = self._key, len(self.losses)
        return self._folder.stages.fetch("seconds", key, lambda: self.seconds)

    def _batches(self, step: int) -> list[list[LabelledBatch]]:
        count = len(self._members[0].start)
        of = functools.cache(lambda examples: examples.batches(step, count))
        return [of(member.examples) for member in self._members]

    def _train_to(self, step: int) -> None:
        settings, first = self._members[0].settings, len(self.losses)
        optimizer = optimizer_for(self._model.checkpoint, [m.settings for m in self._members])
        batches = map(self._batches, itertools.count(first))
        states = sweep(self._state, self._model.params, batches, optimizer, chunk=self._chunk)
        description = f"Training to step {step} of at most {settings.steps}"
        with progress.bar(description, step - first) as advance, deferred_sigterm() as told_to_stop:
            for index in range(first, step):
                for member in self._members:  # before the clock starts: labels are costed apart
                    member.examples.label_through(index)
                started = clock.working_seconds()
                self._state, losses = next(states)
                _check_finite(np.asarray(self._state.tokens), np.asarray(losses), index + 1)
                self.seconds += clock.working_seconds() - started
                self.losses.append(losses.tolist())
                stopping = told_to_stop()
                if stopping or index + 1 == step or (index + 1) % settings.checkpoint_every == 0:
                    self.seconds = self._stored_seconds()
                    self._checkpoints.save(self._state, self.losses)
                if stopping:
                    progress.note(f"Told to stop: saved step {index + 1}; the same command resumes")
                    raise SystemExit(STATUS)
                advance(1)


def _key(model: LanguageModel, member: Member) -> str:
    """All that decides a member's state at a given step. A constant rate can be run for longer."""
    settings = dataclasses.asdict(member.settings)
    del settings["validation_rows"], settings["checkpoint_every"]
    if member.settings.schedule == "constant":
        del settings["steps"]
    teacher, prompts, rows = member.examples.identity
    models = model.identity, teacher
    return storage.digest(GENERATION, models, prompts, rows, member.start.tolist(), settings)[:16]


def _check_finite(
    tokens: Float[np.ndarray, "S k d"], losses: Float[np.ndarray, " S"], step: int
) -> None:
    # The norm, since tokens whose square overflows give a finite loss and no gradient.
    with np.errstate(over="ignore"):
        finite = np.isfinite(losses).all() and np.isfinite(np.linalg.norm(tokens.ravel()))
    if not finite:
        raise DtjaxError(
            f"the loss or the tokens stopped being finite at step {step}, and the last"
            " good checkpoint is kept; lower the learning rate or use --dtype float32"
        )
