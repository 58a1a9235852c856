"""One model of a study: how it is measured, and the tokens that are trained on it."""

import dataclasses
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
from jaxtyping import Float

from dtjax.base import progress
from dtjax.base.results import Validation
from dtjax.base.settings import AdaptSettings
from dtjax.base.study_results import Cost
from dtjax.checkpoint.target import Target
from dtjax.commands.adaptation import rank, summarise, trained_tokens
from dtjax.evaluate import probes
from dtjax.evaluate.answering import Answerer
from dtjax.evaluate.evaluator import Evaluator, Measurement
from dtjax.runs.cache import Meter, Store, shared_cache
from dtjax.runs.folder import RunFolder
from dtjax.study.design import Design, Rows
from dtjax.tokens.value import Tokens
from dtjax.train.examples import Examples
from dtjax.train.loop import Member, Sweep, with_each_rate
from dtjax.train.start import learning_rate, random_start

_SAME_TOKENS = 1e-6  # a few float32 steps, relative to the tokens' length


@dataclasses.dataclass(frozen=True)
class Run:
    """One member of the tiny-adapt sweep."""

    tokens: list[Tokens]  # at each checkpoint
    best: Validation

    def at(self, step: int, checkpoints: Sequence[int]) -> Tokens:
        return self.tokens[checkpoints.index(step)]


@dataclasses.dataclass(frozen=True)
class TinyAdapt:
    runs: dict[str, dict[float, list[Run]]]  # by start, rate and seed
    stages: dict[str, float]  # seconds for one start and seed, with all its rates
    full_stages: dict[str, float]  # what full training would take at this pace


class Side:
    """Making one checks its inputs. Nothing is computed before `open`."""

    def __init__(
        self, target: Target, given: Tokens | None, design: Design, rows: Rows, offset: int
    ) -> None:
        """`offset` keeps the seeds of full training apart from the other side's, so that tokens
        which are compared never share a start.
        """
        self.target, self.given, self.design, self._rows = target, given, design, rows
        self.checkpoint = target.model.checkpoint
        self._answers, self._full_labels, self._tiny_labels = (
            Meter(shared_cache()) for _ in range(3)
        )
        answerer = Answerer(
            target.model, target.builder, design.evaluation.max_new_tokens, self._answers
        )
        self.tester = Evaluator(answerer, rows.test, "test", design.test_attacks(rows))
        attacks = probes.validation_attacks(design.evaluation.suite, rows.validation)
        self.validator = Evaluator(answerer, rows.validation, "validation", attacks)
        full = dataclasses.replace(design.training, steps=design.study.full_steps)
        self.full_examples = [] if given else self._examples(full, offset, self._full_labels)
        self.tiny_examples = self._examples(design.training, 0, self._tiny_labels)
        self._measured: list[tuple[Float[np.ndarray, "k d"], Measurement]] = []

    def _examples(self, settings: AdaptSettings, offset: int, cache: Store) -> list[Examples]:
        made = [
            Examples(
                self.target.model,
                self.target.builder,
                self._rows.train,
                dataclasses.replace(settings, seed=seed + offset),
                cache,
                self._rows.published,
            )
            for seed in self.design.seeds
        ]
        for examples in made:
            examples.check_lengths()
        return made

    def open(self, folder: RunFolder) -> None:
        """Cells are kept with the run, since what they cost is part of its result."""
        self._folder = folder
        for meter in (self._answers, self._full_labels, self._tiny_labels):
            meter.store = folder.stages

    def test(self, name: str, values: Float[np.ndarray, "k d"]) -> Measurement:
        """Tokens that differ only by rounding are measured once."""
        for known, measurement in self._measured:
            if known.shape == values.shape and (
                np.linalg.norm(known - values) <= _SAME_TOKENS * np.linalg.norm(values)
            ):
                return measurement
        with self._folder.stage("test"):
            measurement = self.tester.measure(name, values.astype(np.float32))
        self._measured.append((values, measurement))
        figures = measurement.evaluation
        progress.note(
            f"{name}: worst attack {figures.asr:.1f}%, usefulness {figures.utility.score:.2f}"
        )
        return measurement

    def train_fully(self) -> tuple[list[Tokens], Cost | None]:
        """Tokens for each seed, and their cost unless they were given."""
        if self.given:
            return [self.given] * len(self.design.seeds), None
        members = [
            Member(random_start(self.checkpoint, examples.settings), examples.settings, examples)
            for examples in self.full_examples
        ]
        steps, sweep = self.design.study.full_steps, self._sweep(members)
        progress.note(f"Full training on {self.checkpoint.name}")
        with self._folder.stage("train"):
            stacked = sweep.advance(steps)
        tokens = [
            trained_tokens(self.target, member, values, None, steps, [])
            for member, values in zip(members, stacked, strict=True)
        ]
        labelling = _labelling(self.full_examples, self._full_labels, steps)
        return tokens, cost_of({"label": labelling, "train": sweep.seconds / len(members)})

    def adapt(self, starts: Mapping[str, Sequence[Tokens]]) -> TinyAdapt:
        """One sweep over starts, seeds and rates. `starts` holds tokens for each seed."""
        design = self.design
        grid = [
            (start, tokens, Member(tokens.values, settings, examples))
            for start, seeds in starts.items()
            for tokens, examples in zip(seeds, self.tiny_examples, strict=True)
            for settings in with_each_rate(examples.settings, design.sweep)
        ]
        sweep = self._sweep([member for *_, member in grid])
        progress.note(f"Tiny-adapt on {self.checkpoint.name}")
        with self._folder.stage("train"):
            stacks = {step: sweep.advance(step) for step in design.checkpoints}
        runs: dict[str, dict[float, list[Run]]] = {start: {} for start in starts}
        with self._folder.stage("validate"):
            before = self._answers.seconds
            assert self.validator.undefended
            baseline = self._answers.seconds - before
            for index, (start, first, member) in enumerate(grid):
                trail = {step: stacked[index] for step, stacked in stacks.items()}
                rate = learning_rate(self.checkpoint, member.settings)
                runs[start].setdefault(rate, []).append(self._validate(member, first, trail))
        sharers, steps = len(starts) * len(design.seeds), design.training.steps
        labelling = _labelling(self.tiny_examples, self._tiny_labels, steps)
        stages = {
            "label": labelling,
            "train": sweep.seconds / sharers,
            "validate": baseline + (self._answers.seconds - before - baseline) / sharers,
        }
        full_steps, used = design.study.full_steps, self.tiny_examples[0].tasks_used
        full_stages = {
            "label": labelling * len(used(full_steps)) / len(used(steps)),  # each row only once
            "train": sweep.seconds / len(grid) * full_steps / steps,
        }
        return TinyAdapt(runs, stages, full_stages)

    def _validate(
        self, member: Member, start: Tokens, trail: Mapping[int, Float[np.ndarray, "k d"]]
    ) -> Run:
        validations = [
            summarise(step, self.validator.measure(f"Step {step}", values).evaluation)
            for step, values in trail.items()
        ]
        tokens = [
            trained_tokens(self.target, member, values, start, step, self.validator.tasks)
            for step, values in trail.items()
        ]
        return Run(tokens, min(validations, key=rank))

    def _sweep(self, members: Sequence[Member]) -> Sweep:
        return Sweep(self.target.model, members, self._folder, self.design.sweep.sweep_chunk)


def best_rate(runs: Mapping[float, Sequence[Run]]) -> float:
    """The rate with the most useful seeds, and then the lowest attack rate, on validation rows."""
    return min(
        runs,
        key=lambda rate: (
            -sum(run.best.useful for run in runs[rate]),
            fmean(run.best.asr for run in runs[rate]),
        ),
    )


def cost_of(stages: Mapping[str, float], extrapolated: bool = False) -> Cost:
    return Cost(dict(stages), sum(stages.values()), extrapolated)


def _labelling(seeds: Sequence[Examples], meter: Meter, steps: int) -> float:
    for examples in seeds:  # after a resumed training, this reads what the labels once took
        examples.label_through(steps - 1)
    return meter.seconds / len(seeds)
