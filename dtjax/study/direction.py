"""The test of one direction of a study: measures every method on the test rows, and compares."""

import dataclasses
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
from jaxtyping import Float

from dtjax.align.maps import rescale
from dtjax.base import study_results as names
from dtjax.base.study_results import Comparison, Cost, Curve, Direction
from dtjax.defense.tokens import Tokens
from dtjax.evaluate.evaluator import Measurement
from dtjax.study import claims
from dtjax.study.analysis import Analysis, Trial, Trials, steps_to_threshold
from dtjax.study.model import TinyRun, best_rate, cost_of
from dtjax.study.preparation import Prepared

Values = Float[np.ndarray, "k d"]


@dataclasses.dataclass(frozen=True)
class Findings:
    """What the test of one direction found."""

    direction: Direction
    resampled_gaps: Float[np.ndarray, " resamples"]  # the gap that Procrustes alone closes
    measurements: dict[str, list[Measurement]]  # for each method or checkpoint, and seed
    tokens: dict[str, Sequence[Tokens]]  # those worth keeping, for each method and seed


class DirectionTest:
    """Tests prepared tokens. Validation has made every choice, and the test rows only describe."""

    def __init__(self, prepared: Prepared) -> None:
        self._prepared = prepared
        self._model = prepared.target
        self._design = prepared.target.design
        self._measurements: dict[str, list[Measurement]] = {}

    def run(self, full_cost: Cost | None) -> Findings:
        """Measures and analyses every method.

        Args:
            full_cost: What full training on the target took. If its tokens were given, this is
                None, and the cost is extrapolated from tiny-adapt.
        """
        prepared = self._prepared
        tiny_adapt = prepared.tiny_adapt
        trials = self._test_baselines()
        for method, per_seed in self._methods_without_adaptation().items():
            trials[method] = self._test(method, per_seed)

        full_cost = full_cost or cost_of(tiny_adapt.full_stages, extrapolated=True)
        analysis = Analysis(trials[names.NONE][0], trials[names.FULL], full_cost)
        transfer_stage = {"transfer": prepared.transfer_seconds}
        costs = {names.FULL: full_cost, names.PROCRUSTES: cost_of(transfer_stage)}
        kept = {
            names.FULL: prepared.native_tokens,
            names.PROCRUSTES: prepared.starts["transferred"],
        }
        curves = {}
        checkpoint_trials = {}
        for start, runs_by_rate in tiny_adapt.runs.items():
            method = names.adapted_name(start)
            rate = best_rate(runs_by_rate)
            runs = runs_by_rate[rate]
            checkpoint_trials[start] = self._test_checkpoints(start, runs)
            curves[start] = Curve(
                learning_rate=rate,
                validation_asr=_validation_asr(runs_by_rate),
                chosen_steps=[run.best.step for run in runs],
                steps=[0, *self._design.checkpoints],
                points=[analysis.method(point) for point in checkpoint_trials[start]],
            )
            kept[method] = [run.tokens[run.best.step] for run in runs]
            trials[method] = self._test(method, _values(kept[method]))
            earlier_stages = transfer_stage if start == "transferred" else {}
            costs[method] = cost_of(earlier_stages | tiny_adapt.stages)

        useful_asr = {start: _asr_where_useful(curve) for start, curve in curves.items()}
        thresholds = self._design.study.thresholds
        direction = Direction(
            source=prepared.source.checkpoint.name,
            target=prepared.target.checkpoint.name,
            methods={name: analysis.method(trials[name], costs.get(name)) for name in trials},
            curves=curves,
            thresholds=[steps_to_threshold(useful_asr, threshold) for threshold in thresholds],
            comparisons=self._compare(analysis, trials, checkpoint_trials),
            geometry=prepared.geometry,
        )
        gaps = analysis.resampled_gaps(trials[names.PROCRUSTES])
        return Findings(direction, gaps, self._measurements, kept)

    def _methods_without_adaptation(self) -> dict[str, list[Values]]:
        """Returns each seed's tokens for full training, and for the methods that take no step."""
        starts = self._prepared.starts
        native = self._prepared.native_tokens
        transferred = starts["transferred"]
        methods = {names.FULL: _values(native)}
        if "copied" in starts:
            methods[names.COPY] = _values(starts["copied"])
        methods[names.PROCRUSTES] = _values(transferred)
        methods["procrustes, source norm"] = _rescaled(transferred, self._prepared.source_tokens)
        methods[names.NATIVE_NORM] = _rescaled(transferred, native)
        methods[names.RANDOM_CONTROL] = _rescaled(starts["random"], transferred)
        for scale in self._design.study.scales:
            methods[names.scaled_name(scale)] = [scale * tokens.values for tokens in native]
        return methods

    def _test_baselines(self) -> dict[str, Trials]:
        trials: dict[str, Trials] = {}
        for name, measurement in self._model.test_baselines().items():
            self._measurements[name] = [measurement]
            trials[name] = [Trial.of(measurement)]
        return trials

    def _test(self, name: str, per_seed: Sequence[Values]) -> Trials:
        self._measurements[name] = [
            self._model.test(f"{name}, seed {seed}", values)
            for seed, values in zip(self._design.seeds, per_seed, strict=True)
        ]
        return [Trial.of(measurement) for measurement in self._measurements[name]]

    def _test_checkpoints(self, start: str, runs: Sequence[TinyRun]) -> list[Trials]:
        """Tests each seed's run at step 0 and at every checkpoint."""
        tokens_at = {0: self._prepared.starts[start]}
        for step in self._design.checkpoints:
            tokens_at[step] = [run.tokens[step] for run in runs]
        return [
            self._test(f"{start} start at step {step}", _values(per_seed))
            for step, per_seed in tokens_at.items()
        ]

    def _compare(
        self,
        analysis: Analysis,
        trials: Mapping[str, Trials],
        checkpoint_trials: Mapping[str, list[Trials]],
    ) -> dict[str, Comparison]:
        """Returns the paired tests that the claims and the report need, where both sides exist."""
        adapted = names.adapted_name("transferred")
        pairs = {
            claims.GAP: (names.FULL, names.NONE),
            "transfer": (names.PROCRUSTES, names.NONE),
            claims.CONTROL: (names.PROCRUSTES, names.RANDOM_CONTROL),
            claims.COPY: (names.PROCRUSTES, names.COPY),
            "norm": (names.NATIVE_NORM, names.PROCRUSTES),
            claims.ADAPTED_CONTROL: (adapted, names.RANDOM_CONTROL),
            "adapted start": (adapted, names.adapted_name("random")),
            "adapted gap": (adapted, names.FULL),
        }
        smallest_scale = min(self._design.study.scales, default=1)
        if smallest_scale < 1:
            pairs[claims.SCALE] = (names.FULL, names.scaled_name(smallest_scale))
        comparisons = {}
        for key, (first, second) in pairs.items():
            if first in trials and second in trials:
                comparisons[key] = analysis.compare((first, second), trials[first], trials[second])
        if "transferred" in checkpoint_trials and "random" in checkpoint_trials:
            comparisons[claims.CONVERGENCE] = analysis.compare_curves(
                ("transferred start, all checkpoints", "random start, all checkpoints"),
                checkpoint_trials["transferred"][1:],  # without step 0
                checkpoint_trials["random"][1:],
            )
        return comparisons


def _values(per_seed: Sequence[Tokens]) -> list[Values]:
    return [tokens.values for tokens in per_seed]


def _rescaled(per_seed: Sequence[Tokens], like: Sequence[Tokens]) -> list[Values]:
    """Returns each seed's tokens with the norms of that seed's tokens in `like`."""
    return [
        rescale(tokens.values, reference.norms)
        for tokens, reference in zip(per_seed, like, strict=True)
    ]


def _validation_asr(runs_by_rate: Mapping[float, Sequence[TinyRun]]) -> dict[str, float]:
    """Returns each rate's mean attack success rate, at each seed's best checkpoint."""
    means = {}
    for rate, runs in runs_by_rate.items():
        means[f"{rate:g}"] = fmean(run.best.asr for run in runs)
    return means


def _asr_where_useful(curve: Curve) -> list[dict[int, float]]:
    """Returns, for each seed, the attack success rate at the steps where its tokens are useful."""
    per_seed: list[dict[int, float]] = [{} for _ in curve.chosen_steps]
    for step, point in zip(curve.steps, curve.points, strict=True):
        for asr_by_step, evaluation in zip(per_seed, point.seeds, strict=True):
            if evaluation.utility.passed:
                asr_by_step[step] = evaluation.asr
    return per_seed
