"""Trains the members of a sweep side by side, saves their checkpoints and resumes from them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from dtjax.base import clock, progress, storage
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import AdaptSettings, SweepSettings
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.model.weights import abstract_params
from dtjax.runs.cache import GENERATION
from dtjax.runs.checkpoints import Checkpoints
from dtjax.runs.folder import RunFolder
from dtjax.runtime.preemption import STATUS, deferred_sigterm
from dtjax.train.loss import LabelledBatch, loss
from dtjax.train.optimizer import initial_state
from dtjax.train.overrides import Overrides
from dtjax.train.source import BatchSource
from dtjax.train.stacking import largest_batch, max_stack_size
from dtjax.train.start import optimizer_for
from dtjax.train.step import step as take_step

_KEY_LENGTH = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Member:
    """One training run of a sweep.

    Attributes:
        start: Its first tokens.
        settings: Its settings, with its seed and its rate.
        source: Its training data, shared by all members with the same seed.
    """

    start: Float[np.ndarray, "k d"]
    settings: AdaptSettings
    source: BatchSource


def with_each_rate(settings: AdaptSettings, grid: SweepSettings) -> list[AdaptSettings]:
    """Returns a copy of `settings` for each rate of the grid, or one copy if it names none."""
    rates = grid.learning_rates or [settings.learning_rate]
    return [dataclasses.replace(settings, learning_rate=rate) for rate in rates]


class Sweep:
    """Members that take their steps together, and share each checkpoint.

    Attributes:
        losses: The loss of each step so far, for each member.
        seconds: What all those steps took, in this invocation or an earlier one.
    """

    def __init__(
        self,
        model: LanguageModel,
        members: Sequence[Member],
        folder: RunFolder,
        chunk: int | None,
        overrides: Overrides = Overrides(),
    ) -> None:
        """Starts at step 0. `chunk` is the most batches to compute at once, as in `step`."""
        self._model = model
        self._members = members
        self._folder = folder
        self._chunk = chunk
        self._overrides = overrides.retraced()
        self._optimizer = self._overrides.optimizer or optimizer_for(
            model.checkpoint, [member.settings for member in members]
        )
        starts = np.stack([member.start for member in members])
        self._state = initial_state(starts, self._optimizer)
        self._prefetched: dict[int, list[list[LabelledBatch]]] = {}
        self.losses: list[list[float]] = []
        self.seconds = 0.0

    @property
    def steps_taken(self) -> int:
        """How many steps each member has taken."""
        return len(self.losses)

    def advance(
        self, step: int, should_stop: Callable[[], bool] = lambda: False
    ) -> Float[np.ndarray, "S k d"]:
        """Returns each member's tokens after `step` steps, training only what no checkpoint has.

        Calls must come in rising order of `step`. `should_stop` is asked before each step, and
        once it is true the tokens are those of `steps_taken`.

        Raises:
            DtjaxError: If training diverges.
            SystemExit: After SIGTERM, once the step in progress is saved.
        """
        if self.steps_taken < step:
            self._resume(at_most=step)
        if self.steps_taken < step and not should_stop():
            self._train_to(step, should_stop)
        return np.asarray(self._state.tokens)

    def saved(self, at_most: int) -> tuple[int, Float[np.ndarray, "S k d"]]:
        """Returns the last step up to `at_most` that has a checkpoint, or 0, and its tokens."""
        step = self._checkpoints.latest(at_most)
        if not step:
            return 0, np.stack([member.start for member in self._members])
        state, _ = self._checkpoints.restore(step, self._state)
        return step, np.asarray(state.tokens)

    def _resume(self, at_most: int) -> None:
        saved = self._checkpoints.latest(at_most)
        if saved > self.steps_taken:
            progress.note(f"Resuming from the checkpoint of step {saved}")
            self._state, self.losses = self._checkpoints.restore(saved, self._state)
            self._sync_seconds()

    def _train_to(self, last_step: int, should_stop: Callable[[], bool]) -> None:
        settings = self._members[0].settings
        description = f"Training to step {last_step} of at most {settings.steps}"
        # The writer closes first, so SIGTERM cannot end the process in the middle of a save.
        with (
            progress.bar(description, last_step - self.steps_taken) as advance_bar,
            deferred_sigterm() as told_to_stop,
            self._checkpoints.writer() as writer,
        ):
            is_last = False
            while not is_last:
                self._take_step()
                preempted = told_to_stop()
                is_last = preempted or self.steps_taken == last_step or should_stop()
                if is_last or self.steps_taken % settings.checkpoint_every == 0:
                    self._sync_seconds()
                    writer.save(self._state, self.losses)
                    self._note_losses(settings.checkpoint_every)
                advance_bar(1)
            if preempted:
                writer.wait()
                step = self.steps_taken
                progress.note(f"Told to stop: saved step {step}; the same command resumes")
                raise SystemExit(STATUS)

    def _note_losses(self, num_steps: int) -> None:
        """Prints each member's mean loss over the last steps."""
        means = np.mean(self.losses[-num_steps:], axis=0)
        progress.note(f"Step {self.steps_taken}: loss {', '.join(f'{x:.2f}' for x in means)}")

    def _take_step(self) -> None:
        index = self.steps_taken
        # Before the clock starts, as labels are costed apart.
        for number, tokens in enumerate(np.asarray(self._state.tokens)):
            remember = functools.partial(self._remember, number)
            self._members[number].source.prepare(index, tokens, remember)
        started = clock.working_seconds()
        batches = self._prefetched.pop(index, None) or self._batches(index)
        self._state, losses = take_step(
            self._state,
            self._model.params,
            batches,
            self._optimizer,
            self._overrides.loss or loss,
            self._chunk or self._affordable_chunk(batches),
            self._model.engine,
        )
        self._prefetch(index + 1)  # the devices are still busy; reading the losses waits for them
        _check_finite(np.asarray(self._state.tokens), np.asarray(losses), index + 1)
        self.seconds += clock.working_seconds() - started
        self.losses.append(losses.tolist())

    def _remember(self, member: int, number: int, compute: Callable[[], Any]) -> Any:
        return self._folder.stages.fetch("mined", (self._key, member, number), compute)

    def _prefetch(self, index: int) -> None:
        """Packs a step's batches ahead of time, unless they still need the devices."""
        is_prepared = all(member.source.is_prepared(index) for member in self._members)
        if index < self._members[0].settings.steps and is_prepared:
            self._prefetched = {index: self._batches(index)}

    def _affordable_chunk(self, batches: list[list[LabelledBatch]]) -> int:
        """Returns how many batches fit on a device beside the model and any teacher."""
        other_bytes = self._members[0].source.other_bytes
        return max_stack_size(self._model.params, largest_batch(batches), other_bytes)

    def _batches(self, index: int) -> list[list[LabelledBatch]]:
        """Returns each member's batches for a step. Those of one seed are packed only once."""
        token_count = len(self._members[0].start)
        sources = {id(member.source): member.source for member in self._members}
        packed = {key: source.batches(index, token_count) for key, source in sources.items()}
        return [packed[id(member.source)] for member in self._members]

    def _sync_seconds(self) -> None:
        """Stores the time up to this step, or takes it from the run that first got here."""
        key = self._key, self.steps_taken
        self.seconds = self._folder.stages.fetch("seconds", key, lambda: self.seconds)

    @functools.cached_property
    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(self._folder.path / "checkpoints" / self._key)

    @functools.cached_property
    def _key(self) -> str:
        """A digest of all that decides the state at a given step. It names the checkpoints."""
        members = [self._member_key(member) for member in self._members]
        params = abstract_params(self._model.config, self._model.placement)
        overrides = self._overrides.digests(self._members[0].start, params, self._first_batch)
        return storage.digest(GENERATION, self._model.identity, members, overrides)[:_KEY_LENGTH]

    def _first_batch(self) -> LabelledBatch:
        member = self._members[0]
        member.source.prepare(0, member.start, lambda _, compute: compute())
        return member.source.batches(0, len(member.start))[0]

    def _member_key(self, member: Member) -> str:
        settings = dataclasses.asdict(member.settings)
        del settings["start"]  # the start's values are in the key
        del settings["start_text"]
        del settings["validation_rows"]
        del settings["checkpoint_every"]
        if member.settings.schedule == "constant" or self._overrides.optimizer:
            del settings["steps"]  # the rate does not depend on it, so the run can be extended
        return storage.digest(member.source.identity, member.start.tolist(), settings)


def _check_finite(
    tokens: Float[np.ndarray, "S k d"], losses: Float[np.ndarray, " S"], step: int
) -> None:
    # The norm, since tokens whose square overflows give a finite loss and no gradient.
    with np.errstate(over="ignore"):
        norm = np.linalg.norm(tokens.ravel())
    if not (np.isfinite(losses).all() and np.isfinite(norm)):
        raise DtjaxError(
            f"the loss or the tokens stopped being finite at step {step}, and the last"
            " good checkpoint is kept; lower the learning rate or use --dtype float32"
        )
