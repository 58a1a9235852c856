"""One of a study's two models: how it is measured, and the tokens that are trained on it.

Full training is the long run from a fresh start. Tiny-adapt is the short one after transfer.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
from jaxtyping import Float

from dtjax.align.anchors import vocabulary
from dtjax.attacks.suites import validation_attacks
from dtjax.backends.local import LocalModel
from dtjax.backends.reply_cache import ReplyCache
from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.results import Validation
from dtjax.base.settings import AdaptSettings, DeviceSettings, ModelSettings
from dtjax.base.study_results import NONE, Cost
from dtjax.checkpoint.reader import Checkpoint
from dtjax.checkpoint.target import Target, carried_layout, open_target
from dtjax.defense.tokens import Tokens
from dtjax.evaluate.bench import local_bench, local_model
from dtjax.evaluate.evaluator import Evaluator, Measurement
from dtjax.runs.cache import Meter, Store, shared_cache
from dtjax.runs.folder import RunFolder
from dtjax.study.design import Design, Rows
from dtjax.study.starts import StudyStarts
from dtjax.train.examples import Examples
from dtjax.train.loop import Trajectory, train_and_select
from dtjax.train.provenance import trained_tokens
from dtjax.train.start import fresh_start, learning_rate
from dtjax.train.sweep import Member, Sweep, with_each_rate

_SAME_TOKENS = 1e-6  # a few float32 steps, relative to the tokens' length
# Added to each model's seeds in full training, so that compared tokens never share a start.
_FULL_SEED_OFFSETS = 1_000_000, 2_000_000


@dataclasses.dataclass(frozen=True)
class TinyRun:
    """Tiny-adapt from one start, with one seed and one rate."""

    tokens: dict[int, Tokens]  # by the step of each checkpoint
    best: Validation


@dataclasses.dataclass(frozen=True)
class TinyAdapt:
    """All runs of tiny-adapt on one model, and what they cost."""

    runs: dict[str, dict[float, list[TinyRun]]]  # by start, rate and seed
    stages: dict[str, float]  # seconds for one start and seed, with all its rates
    full_stages: dict[str, float]  # the seconds that full training would take at this pace


class StudyModel:
    """A model in a study. Making one checks its inputs; nothing is computed before `attach`.

    Attributes:
        target: The model and the way that it is prompted.
        given: Its fully trained tokens, if the user gave them.
        design: The study's settings.
        tester: Measures on the test rows.
        validator: Measures on the validation rows.
        full_examples: The data of full training, for each seed. Empty if tokens were given.
        tiny_examples: The data of tiny-adapt, for each seed.
    """

    def __init__(
        self, target: Target, given: Tokens | None, design: Design, rows: Rows, seed_offset: int
    ) -> None:
        self.target = target
        self.checkpoint = target.model.checkpoint
        self.given = given
        self.design = design
        self._rows = rows
        self._replies = ReplyCache()
        self._full_label_meter = Meter(shared_cache())
        self._tiny_label_meter = Meter(shared_cache())
        self._tested: list[tuple[Float[np.ndarray, "k d"], Measurement]] = []

        # A study follows the paper, and gives every method the same prompt.
        same_prompt = dataclasses.replace(target, baseline=target.builder)
        bench = local_bench(same_prompt, [], cache=self._replies)
        self.tester = Evaluator(
            bench, rows.test, "test", design.test_attacks(rows), settings=design.evaluation
        )
        attacks = validation_attacks(design.evaluation.suite, rows.validation)
        self.validator = Evaluator(
            bench, rows.validation, "validation", attacks, settings=design.evaluation
        )

        self.full_examples = []
        if not given:
            full = dataclasses.replace(design.training, steps=design.study.full_steps)
            self.full_examples = self._examples(full, seed_offset, self._full_label_meter)
        self.tiny_examples = self._examples(design.training, 0, self._tiny_label_meter)

    def attach(self, folder: RunFolder) -> None:
        """Keeps answers and labels in the run's folder, since their cost is part of its result."""
        self._folder = folder
        unmetered = functools.partial(self._checked_examples, cache=shared_cache())
        self._starts = StudyStarts(self.target, self.design, unmetered, folder.stages)
        for meter in (self._full_label_meter, self._tiny_label_meter):
            meter.store = folder.stages
        self._replies.cache = folder.stages.cache

    def unload(self) -> None:
        """Frees the weights. They are loaded again if they are needed."""
        self.target.model.unload()

    def train_fully(self) -> tuple[list[Tokens], Cost | None]:
        """Returns each seed's fully trained tokens, and their cost unless they were given."""
        if self.given:
            return [self.given] * len(self.design.seeds), None
        progress.note(f"Full training on {self.checkpoint.name}")
        with self._folder.stage("train"):
            start, rate = self._starts.for_full_training()
        members = []
        for examples in self.full_examples:
            settings = dataclasses.replace(examples.settings, start=start, learning_rate=rate)
            members.append(Member(fresh_start(self.target, settings), settings, examples))
        steps = self.design.study.full_steps
        sweep = self._sweep(members)
        with self._folder.stage("train"):
            trained = sweep.advance(steps)  # the last step is kept, so nothing is validated
        tokens = [
            trained_tokens(self.target, member, values, start=None, step=steps, chosen_on=[])
            for member, values in zip(members, trained, strict=True)
        ]
        stages = {
            "label": _label_seconds(self.full_examples, self._full_label_meter, steps),
            "train": sweep.seconds / len(members),
        }
        return tokens, cost_of(stages)

    def tiny_adapt(self, starts: Mapping[str, Sequence[Tokens]]) -> TinyAdapt:
        """Trains one sweep over starts, seeds and rates, and validates at each checkpoint.

        Args:
            starts: For each kind of start, such as "transferred", the tokens of each seed.
        """
        grid = []
        for start, per_seed in starts.items():
            with self._folder.stage("train"):
                start_rate = self._starts.rate_from(per_seed[0])
            for tokens, examples in zip(per_seed, self.tiny_examples, strict=True):
                seeded = dataclasses.replace(examples.settings, learning_rate=start_rate)
                for settings in with_each_rate(seeded, self.design.sweep):
                    grid.append((start, tokens, Member(tokens.values, settings, examples)))
        sweep = self._sweep([member for _, _, member in grid])

        progress.note(f"Tiny-adapt on {self.checkpoint.name}")
        undefended_seconds = self._measure_undefended()
        seconds_before = self._replies.seconds
        trajectories = train_and_select(
            sweep, self.design.checkpoints, self._validate, self._folder
        )
        validation_seconds = self._replies.seconds - seconds_before

        runs: dict[str, dict[float, list[TinyRun]]] = {start: {} for start in starts}
        for (start, tokens, member), trajectory in zip(grid, trajectories, strict=True):
            rate = learning_rate(self.checkpoint, member.settings)
            runs[start].setdefault(rate, []).append(self._tiny_run(member, tokens, trajectory))

        # A user has one start and one seed, and pays for all the rates that they try.
        num_users = len(starts) * len(self.design.seeds)
        steps = self.design.training.steps
        stages = {
            "label": _label_seconds(self.tiny_examples, self._tiny_label_meter, steps),
            "train": sweep.seconds / num_users,
            "validate": undefended_seconds + validation_seconds / num_users,
        }
        full_stages = self._extrapolate(stages["label"], sweep.seconds / len(grid))
        return TinyAdapt(runs, stages, full_stages)

    def test(self, name: str, values: Float[np.ndarray, "k d"]) -> Measurement:
        """Measures tokens on the test rows. Those equal up to rounding are measured once."""
        tolerance = _SAME_TOKENS * np.linalg.norm(values)
        for tested, measurement in self._tested:
            if tested.shape == values.shape and np.linalg.norm(tested - values) <= tolerance:
                return measurement
        with self._folder.stage("test"):
            measurement = self.tester.measure(name, self._with(values.astype(np.float32)))
        self._tested.append((values, measurement))
        figures = measurement.evaluation
        progress.note(
            f"{name}: worst attack {figures.asr:.1f}%, usefulness {figures.utility.score or 0:.2f}"
        )
        return measurement

    def test_baselines(self) -> dict[str, Measurement]:
        """Measures no defense, and the two defenses made of words, on the test rows."""
        with self._folder.stage("test"):
            measurements = {NONE: self.tester.undefended}
            for defense in ("reminder", "sandwich"):
                measurements[defense] = self.tester.measure(defense, self._with(None, defense))
        return measurements

    def _with(self, values: Float[np.ndarray, "k d"] | None, words: str = "none") -> LocalModel:
        return local_model(self.target, values, words, self._replies)

    def _examples(self, settings: AdaptSettings, seed_offset: int, cache: Store) -> list[Examples]:
        return [
            self._checked_examples(dataclasses.replace(settings, seed=seed + seed_offset), cache)
            for seed in self.design.seeds
        ]

    def _checked_examples(self, settings: AdaptSettings, cache: Store) -> Examples:
        target = self.target
        rows = self._rows
        examples = Examples(
            target.model, target.builder, rows.train, settings, cache, rows.published
        )
        examples.check_lengths(self.design.evaluation.skip_long_rows)
        return examples

    def _sweep(self, members: Sequence[Member]) -> Sweep:
        return Sweep(self.target.model, members, self._folder, self.design.sweep.sweep_chunk)

    def _measure_undefended(self) -> float:
        """Answers the validation rows without tokens, and returns the seconds that this took."""
        seconds_before = self._replies.seconds
        with self._folder.stage("validate"):
            undefended = self.validator.undefended.evaluation
        progress.note(f"Validation, undefended: worst attack {undefended.asr:.1f}%")
        return self._replies.seconds - seconds_before

    def _validate(self, step: int, values: Float[np.ndarray, "k d"]) -> Measurement:
        return self.validator.measure(f"Step {step}", self._with(values))

    def _tiny_run(
        self, member: Member, start: Tokens, trajectory: Trajectory[Measurement]
    ) -> TinyRun:
        tokens = {}
        for candidate in trajectory.candidates:
            tokens[candidate.step] = trained_tokens(
                self.target, member, candidate.values, start, candidate.step, self.validator.rows
            )
        return TinyRun(tokens, trajectory.best.validation)

    def _extrapolate(self, label_seconds: float, train_seconds: float) -> dict[str, float]:
        """Scales the seconds of one run of tiny-adapt up to the length of full training."""
        tiny_steps = self.design.training.steps
        full_steps = self.design.study.full_steps
        tiny_rows = len(self.tiny_examples[0].samples_used(tiny_steps))
        full_rows = len(self.tiny_examples[0].samples_used(full_steps))
        return {
            "label": label_seconds * full_rows / tiny_rows,  # each row is labelled only once
            "train": train_seconds * full_steps / tiny_steps,
        }


def open_models(
    checkpoints: Sequence[Checkpoint],
    given: Sequence[Tokens | None],
    design: Design,
    rows: Rows,
    running: ModelSettings,
    devices: DeviceSettings,
) -> list[StudyModel]:
    """Opens a study's two models, and checks that they can be compared.

    Args:
        checkpoints: The source, and the target.
        given: The fully trained tokens of each, or None where the study is to train them.
        design: The study's settings.
        rows: Its rows.
        running: How the models are run.
        devices: Where they run.
    """
    counts = {len(each.values) if each else design.training.fresh_count() for each in given}
    if len(counts) > 1:
        raise DtjaxError(
            f"the two models would have {min(counts)} and {max(counts)} tokens; give sets of one"
            " size, or set --num_tokens to that of the given one"
        )
    (count,) = counts
    widths = {checkpoint.config.width for checkpoint in checkpoints}
    if len(widths) > 1 and design.study.starts == ("copied",):
        raise DtjaxError("tokens cannot be copied between different widths; give other --starts")

    models = []
    for index, checkpoint in enumerate(checkpoints):
        native = given[index]
        incoming = given[1 - index]
        layout = ""
        if native:
            layout = native.layout
        elif incoming:
            layout = carried_layout(incoming, vocabulary(checkpoint))
        target = open_target(checkpoint, running, layout, count, devices)
        models.append(StudyModel(target, native, design, rows, _FULL_SEED_OFFSETS[index]))
    return models


def best_rate(runs: Mapping[float, Sequence[TinyRun]]) -> float:
    """Returns the rate with the most useful seeds on validation, then the lowest attack rate."""

    def rank(rate: float) -> tuple[int, float]:
        useful_seeds = sum(run.best.useful for run in runs[rate])
        return -useful_seeds, fmean(run.best.asr for run in runs[rate])

    return min(runs, key=rank)


def cost_of(stages: Mapping[str, float], extrapolated: bool = False) -> Cost:
    """Returns the cost that is the sum of each stage's seconds."""
    return Cost(dict(stages), sum(stages.values()), extrapolated)


def _label_seconds(per_seed: Sequence[Examples], meter: Meter, steps: int) -> float:
    """Returns what one seed's labels for `steps` steps took, on average."""
    for examples in per_seed:  # after a resumed training, this reads what the labels once took
        examples.label_through(steps - 1)
    return meter.seconds / len(per_seed)
