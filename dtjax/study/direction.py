"""One direction of a study: carries tokens over, measures every method and analyses them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from jaxtyping import Float

from dtjax.align.anchors import Anchors
from dtjax.align.geometry import map_geometry, with_tokens
from dtjax.align.transfer import carried, carry, fit_map, rescale
from dtjax.base import study_results as names
from dtjax.base.settings import TransferSettings
from dtjax.base.study_results import Comparison, Cost, Curve, Direction, Geometry, Norms
from dtjax.commands.adaptation import random_tokens
from dtjax.evaluate.evaluator import Measurement
from dtjax.runs.cache import Meter
from dtjax.runs.folder import RunFolder
from dtjax.study import claims
from dtjax.study.analysis import Analysis, Trial, Trials, steps_to_threshold
from dtjax.study.side import Side, TinyAdapt, best_rate, cost_of
from dtjax.tokens.value import Tokens
from dtjax.train.start import random_start

Values = Float[np.ndarray, "k d"]
_BASELINES = ("reminder", "sandwich")


@dataclasses.dataclass(frozen=True)
class Findings:
    direction: Direction
    resampled_gaps: Float[np.ndarray, " resamples"]  # of Procrustes alone
    measurements: dict[str, list[Measurement]]  # for each method or checkpoint, and seed
    tokens: dict[str, Sequence[Tokens]]  # those worth keeping, for each seed


class Crossing:
    """Making one aligns, adapts and chooses. Only `test` reads the test rows."""

    def __init__(
        self,
        source: Side,
        target: Side,
        anchors: Anchors,
        folder: RunFolder,
        theirs: Sequence[Tokens],
        native: Sequence[Tokens],
    ) -> None:
        """`theirs` and `native` are the source's and the target's fully trained tokens."""
        self._source, self._target, self._anchors, self._folder = source, target, anchors, folder
        self._design, self._theirs, self._native = target.design, theirs, native
        self._measurements: dict[str, list[Measurement]] = {}
        with folder.stage("transfer"):
            moved, self._geometry, self._aligning = self._align(theirs, native)
        self._starts = self._first_tokens(theirs, moved)
        wanted = self._design.study.starts
        self._tiny = target.adapt({s: self._starts[s] for s in wanted if s in self._starts})

    def test(self, full_cost: Cost | None) -> Findings:
        design, starts, tiny, aligning = self._design, self._starts, self._tiny, self._aligning
        trials = self._baselines()
        for name, seeds in self._untrained(self._theirs, starts, self._native).items():
            trials[name] = self._test(name, seeds)
        full_cost = full_cost or cost_of(tiny.full_stages, extrapolated=True)
        analysis = Analysis(trials[names.NONE][0], trials[names.FULL], full_cost)
        costs = {names.FULL: full_cost, names.PROCRUSTES: cost_of(aligning)}
        kept = {names.FULL: self._native, names.PROCRUSTES: starts["transferred"]}
        curves, trails = {}, {}
        for start in tiny.runs:
            name = names.adapted_name(start)
            curves[start], trails[start], kept[name] = self._curve(
                start, starts[start], tiny, analysis
            )
            trials[name] = self._test(name, [tokens.values for tokens in kept[name]])
            costs[name] = cost_of((aligning if start == "transferred" else {}) | tiny.stages)
        passing = {start: _passing(curve) for start, curve in curves.items()}
        direction = Direction(
            source=self._source.checkpoint.name,
            target=self._target.checkpoint.name,
            methods={name: analysis.method(own, costs.get(name)) for name, own in trials.items()},
            curves=curves,
            thresholds=[steps_to_threshold(passing, asr) for asr in design.study.thresholds],
            comparisons=self._comparisons(analysis, trials, trails),
            geometry=self._geometry,
        )
        gaps = analysis.resampled_gaps(trials[names.PROCRUSTES])
        return Findings(direction, gaps, self._measurements, kept)

    def _align(
        self, theirs: Sequence[Tokens], native: Sequence[Tokens]
    ) -> tuple[list[Tokens], list[Geometry], dict[str, float]]:
        source, target, anchors = self._source.checkpoint, self._target.checkpoint, self._anchors
        placement = self._target.target.model.placement
        rotation = functools.cache(lambda: fit_map(source, target, anchors, placement)[0])
        stacked, meter = np.stack([t.values for t in theirs]), Meter(self._folder.stages)
        pair = (
            source.embedding_fingerprint,
            target.embedding_fingerprint,
            self._design.transfer.anchors,
        )
        values = meter.fetch(
            "transfer", (pair, stacked.tolist()), lambda: carry(stacked, rotation()).tolist()
        )
        fit: dict[str, Any] = self._folder.stages.fetch(
            "geometry",
            pair,
            lambda: dataclasses.asdict(
                map_geometry(source, target, anchors, rotation(), placement)
            ),
        )
        norms = {name: Norms(**own) for name, own in fit["norms"].items()}
        shared = dataclasses.replace(Geometry(**fit), norms=norms)
        moved = [
            self._carried(tokens, np.asarray(own), "procrustes")
            for tokens, own in zip(theirs, values, strict=True)
        ]
        geometry = [
            with_tokens(shared, *(tokens.values for tokens in triple))
            for triple in zip(theirs, moved, native, strict=True)
        ]
        return moved, geometry, {"transfer": meter.seconds}

    def _carried(self, tokens: Tokens, values: Values, method: str) -> Tokens:
        settings = TransferSettings(method=method, anchors=self._design.transfer.anchors)
        source, target = self._source.checkpoint, self._target
        layout = target.target.builder.layout
        return carried(tokens, values, source, target.checkpoint, layout, settings)

    def _first_tokens(
        self, theirs: Sequence[Tokens], moved: list[Tokens]
    ) -> dict[str, list[Tokens]]:
        target, count = self._target.checkpoint, len(moved[0].values)
        settings = [
            dataclasses.replace(self._design.training, seed=seed, num_tokens=count)
            for seed in self._design.seeds
        ]
        starts = {
            "transferred": moved,
            "random": [random_tokens(random_start(target, own)) for own in settings],
        }
        if self._source.checkpoint.config.width == target.config.width:
            starts["copied"] = [self._carried(t, t.values, "copy") for t in theirs]
        return starts

    def _untrained(
        self, theirs: Sequence[Tokens], starts: Mapping[str, list[Tokens]], native: Sequence[Tokens]
    ) -> dict[str, list[Values]]:
        """The methods that take no step on the target, and full training's own tokens."""

        def rescaled(start: str, like: Sequence[Tokens]) -> list[Values]:
            return [rescale(a.values, b.norms) for a, b in zip(starts[start], like, strict=True)]

        methods = {
            names.FULL: [tokens.values for tokens in native],
            names.COPY: [tokens.values for tokens in starts.get("copied", [])],
            names.PROCRUSTES: [tokens.values for tokens in starts["transferred"]],
            "procrustes, source norm": rescaled("transferred", theirs),
            names.NATIVE_NORM: rescaled("transferred", native),
            names.RANDOM_CONTROL: rescaled("random", starts["transferred"]),
        }
        for scale in self._design.study.scales:
            methods[names.scaled_name(scale)] = [scale * tokens.values for tokens in native]
        return {name: seeds for name, seeds in methods.items() if seeds}

    def _baselines(self) -> dict[str, Trials]:
        tester = self._target.tester
        with self._folder.stage("test"):
            self._measurements[names.NONE] = [tester.undefended]
            for defense in _BASELINES:
                self._measurements[defense] = [tester.measure(defense, None, defense)]
        return {name: [Trial.of(own[0])] for name, own in self._measurements.items()}

    def _test(self, name: str, seeds: Sequence[Values]) -> Trials:
        self._measurements[name] = [
            self._target.test(f"{name}, seed {seed}", values)
            for seed, values in zip(self._design.seeds, seeds, strict=True)
        ]
        return [Trial.of(measurement) for measurement in self._measurements[name]]

    def _curve(
        self, start: str, first: Sequence[Tokens], tiny: TinyAdapt, analysis: Analysis
    ) -> tuple[Curve, list[Trials], list[Tokens]]:
        """Validation has chosen the rate and each seed's step. The test rows only describe them."""
        steps, rates = self._design.checkpoints, tiny.runs[start]
        runs = rates[rate := best_rate(rates)]
        along = [first, *([run.at(step, steps) for run in runs] for step in steps)]
        trail = [
            self._test(f"{start} start at step {step}", [tokens.values for tokens in seeds])
            for step, seeds in zip([0, *steps], along, strict=True)
        ]
        curve = Curve(
            learning_rate=rate,
            validation_asr={f"{r:g}": fmean(run.best.asr for run in rates[r]) for r in rates},
            chosen_steps=[run.best.step for run in runs],
            steps=[0, *steps],
            points=[analysis.method(trials) for trials in trail],
        )
        return curve, trail, [run.at(run.best.step, steps) for run in runs]

    def _comparisons(
        self, analysis: Analysis, trials: Mapping[str, Trials], trails: Mapping[str, list[Trials]]
    ) -> dict[str, Comparison]:
        adapted, smallest = (
            names.adapted_name("transferred"),
            min(self._design.study.scales, default=1),
        )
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
        if smallest < 1:
            pairs[claims.SCALE] = (names.FULL, names.scaled_name(smallest))
        found = {
            key: analysis.compare(pair, trials[pair[0]], trials[pair[1]])
            for key, pair in pairs.items()
            if set(pair) <= set(trials)
        }
        if {"transferred", "random"} <= set(trails):
            found[claims.CONVERGENCE] = analysis.compare_curves(
                ("transferred start, all checkpoints", "random start, all checkpoints"),
                trails["transferred"][1:],
                trails["random"][1:],
            )
        return found


def _passing(curve: Curve) -> list[dict[int, float]]:
    """For each seed, the attack rate at the checkpoints that pass the guard."""
    return [
        {step: e.asr for step, e in zip(curve.steps, seed, strict=True) if e.utility.passed}
        for seed in zip(*(point.seeds for point in curve.points), strict=True)
    ]
