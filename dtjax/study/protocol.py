"""The order of a study's work, and what it concludes."""

import collections
import dataclasses
from collections.abc import Sequence

from dtjax.align.anchors import match_anchors
from dtjax.base import progress
from dtjax.base import study_results as names
from dtjax.base.results import Finding
from dtjax.base.study_results import Claim
from dtjax.defense.tokens import Tokens
from dtjax.evaluate import checks, summary
from dtjax.evaluate.evaluator import Measurement
from dtjax.runs.folder import RunFolder
from dtjax.study.analysis import percentile_interval
from dtjax.study.claims import judge_claims
from dtjax.study.direction import DirectionTest, Findings
from dtjax.study.model import StudyModel
from dtjax.study.preparation import prepare_direction

_SHOWN_METHODS = names.NONE, names.FULL, names.PROCRUSTES, names.adapted_name("transferred")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """All that a study found."""

    forward: Findings
    backward: Findings
    seeds: Sequence[int]
    claims: list[Claim]
    contaminated: bool
    verdict: str

    def measurements(self) -> dict[str, Measurement]:
        """Returns every measurement by its condition, such as "forward/procrustes/seed 0"."""
        by_condition: dict[str, Measurement] = {}
        for direction, findings in self._directions().items():
            for method, per_seed in findings.measurements.items():
                conditions = self._conditions(direction, method, len(per_seed))
                by_condition.update(zip(conditions, per_seed, strict=True))
        return by_condition

    def shown_conditions(self) -> dict[str, dict[str, str]]:
        """Returns the conditions whose answers the report shows: the main methods' first seed."""
        shown = {}
        for direction, findings in self._directions().items():
            shown[f"{direction}, seed {self.seeds[0]}"] = {
                method: self._conditions(direction, method, len(per_seed))[0]
                for method, per_seed in findings.measurements.items()
                if method in _SHOWN_METHODS
            }
        return shown

    def tokens(self) -> dict[str, Tokens]:
        """Returns the tokens worth keeping, by a name such as "forward-procrustes-seed-0"."""
        by_name = {}
        for direction, findings in self._directions().items():
            for method, per_seed in findings.tokens.items():
                for seed, tokens in zip(self.seeds, per_seed, strict=True):
                    by_name[f"{direction}-{method}-seed-{seed}".replace(" ", "-")] = tokens
        return by_name

    def _directions(self) -> dict[str, Findings]:
        return {"forward": self.forward, "backward": self.backward}

    def _conditions(self, direction: str, method: str, count: int) -> list[str]:
        if count != len(self.seeds):  # a baseline, which has no seed
            return [f"{direction}/{method}"]
        return [f"{direction}/{method}/seed {seed}" for seed in self.seeds]


class Study:
    """Transfer between two models, both ways. Making one checks its inputs, and `run` works."""

    def __init__(self, source: StudyModel, target: StudyModel) -> None:
        """Forwards is from `source` to `target`."""
        self._source = source
        self._target = target
        self._design = target.design
        limit = self._design.transfer.anchors
        self._forward_anchors = match_anchors(source.checkpoint, target.checkpoint, limit)
        self._backward_anchors = match_anchors(target.checkpoint, source.checkpoint, limit)
        self._warnings: list[Finding] = []
        for model in (source, target):
            self._warnings += checks.about_trained_rows(model.given, model.tester.rows)
            self._warnings += checks.about_rows(model.tester.rows, max_asr=None)
        for text in dict.fromkeys(finding.text for finding in self._warnings):
            progress.warn(text)

    def run(self, folder: RunFolder) -> Outcome:
        """Trains, transfers, adapts and tests in both directions, and judges the claims.

        Only one model's weights are loaded at a time, and every choice precedes the first test.
        """
        source = self._source
        target = self._target
        source.attach(folder)
        target.attach(folder)

        source_tokens, source_cost = source.train_fully()
        source.unload()
        target_tokens, target_cost = target.train_fully()
        to_target = prepare_direction(
            source, target, self._forward_anchors, source_tokens, target_tokens, folder
        )
        target.unload()
        to_source = prepare_direction(
            target, source, self._backward_anchors, target_tokens, source_tokens, folder
        )

        progress.note(f"Testing backwards, on {source.checkpoint.name}")
        backward = DirectionTest(to_source).run(source_cost)
        source.unload()
        progress.note(f"Testing forwards, on {target.checkpoint.name}")
        forward = DirectionTest(to_target).run(target_cost)

        asymmetry = percentile_interval(forward.resampled_gaps - backward.resampled_gaps)
        claims = judge_claims(forward.direction, backward.direction, asymmetry)
        contaminated = self._design.training.recipe == "study" or any(
            tokens.contaminated for tokens in (*source_tokens, *target_tokens)
        )
        verdict = self._verdict(claims, contaminated)
        return Outcome(forward, backward, self._design.seeds, claims, contaminated, verdict)

    def _verdict(self, claims: Sequence[Claim], contaminated: bool) -> str:
        undefended = self._target.tester.undefended.evaluation
        counts = collections.Counter(claim.outcome for claim in claims)
        outcomes = (names.SUPPORTED, names.CONTRADICTED, names.UNDECIDED)
        tally = ", ".join(f"{counts[outcome]} {outcome}" for outcome in outcomes)
        found = [*checks.about_tokens(contaminated), *self._warnings]
        sentences = [
            *dict.fromkeys(finding.text for finding in found),  # both models may give the same
            f"Of {len(claims)} claims, {tally} on this pair (test rows: {undefended.rows};"
            f" seeds: {len(self._design.seeds)}).",
            summary.scope(self._design.evaluation.max_new_tokens),
        ]
        return " ".join(sentences)
