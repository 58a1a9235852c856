"""One line on each claim of the transfer study: supported, contradicted or undecided on a pair."""

from collections.abc import Sequence

import numpy as np

from dtjax.base import study_results as names
from dtjax.base.study_results import (
    CONTRADICTED,
    SUPPORTED,
    UNDECIDED,
    Claim,
    Comparison,
    Direction,
    Method,
)
from dtjax.evaluate.statistics import SIGNIFICANCE
from dtjax.study.analysis import PARTIAL, STRONG

# Keys of `Direction.comparisons`.
GAP, CONTROL, ADAPTED_CONTROL = "gap", "control", "adapted control"
COPY, CONVERGENCE, SCALE = "copy", "convergence", "scale"

_NORM_TOLERANCE = 1e-5
_SAME_COSINE, _OTHER_COSINE = 0.9, 0.5
_SAME_GAP = 0.15  # the width of the strong tier
_ADAPTED = names.adapted_name("transferred")

Finding = tuple[str, str]  # the outcome, and the evidence for it


def judge_claims(
    forward: Direction, backward: Direction, gap_difference: tuple[float, float] | None
) -> list[Claim]:
    """`gap_difference` is the interval of forward less backward gap closed, by Procrustes alone."""
    both = forward, backward
    findings = {
        "Transfer works forwards": _works(forward, names.PROCRUSTES, CONTROL),
        "It works backwards, with adaptation": _works(backward, _ADAPTED, ADAPTED_CONTROL),
        "It is cheaper than full training": _cheaper(both),
        "Procrustes beats copy": _either_way(both, COPY),
        "A transferred start converges sooner": _either_way(both, CONVERGENCE),
        "Norms are kept": _norms_kept(both),
        "The two directions of transfer differ": _asymmetry(both, gap_difference),
        "Transferred and native tokens point in different directions": _cosines(both),
        "The large norm matters": _either_way(both, SCALE),
    }
    return [Claim(claim, *finding) for claim, finding in findings.items()]


def outcome(comparison: Comparison, tests: int = 1) -> str:
    """Of the claim that the first method defends better, as one of `tests` chances to show it."""
    if comparison.p_value >= SIGNIFICANCE / tests or not comparison.seeds_agree:
        return UNDECIDED
    return SUPPORTED if comparison.difference < 0 else CONTRADICTED


def _has_gap(direction: Direction) -> bool:
    full = direction.methods[names.FULL]
    shown = outcome(direction.comparisons[GAP]) == SUPPORTED
    return shown and full.tier == "strong" and full.gap_interval is not None


def _works(direction: Direction, name: str, control: str) -> Finding:
    method = direction.methods.get(name)
    if method is None:
        return UNDECIDED, f"the study has no {name}"
    if not _has_gap(direction) or method.gap_closed is None or method.gap_interval is None:
        return (
            UNDECIDED,
            "full training shows no clear and useful gain, so there is no gap to close",
        )
    (low, high), seeds = method.gap_interval, len(method.seeds)
    evidence = (
        f"it closes {method.gap_closed:.2f} of the gap ({low:.2f} to {high:.2f}), and"
        f" {method.useful_seeds} of {seeds} seeds pass the guard"
    )
    if high < STRONG or not method.useful_seeds:
        return CONTRADICTED, evidence
    if method.tier != "strong" or low < PARTIAL:
        return UNDECIDED, evidence
    if outcome(direction.comparisons[control]) != SUPPORTED:
        return UNDECIDED, f"{evidence}, but it is not clearly better than random tokens"
    return SUPPORTED, evidence


def _cheapest_that_works(direction: Direction) -> tuple[str, Method] | None:
    for name, control in ((names.PROCRUSTES, CONTROL), (_ADAPTED, ADAPTED_CONTROL)):
        if _works(direction, name, control)[0] == SUPPORTED:
            return name, direction.methods[name]
    return None


def _cheaper(both: Sequence[Direction]) -> Finding:
    savings, texts = [], []
    for way, direction in zip(("forwards", "backwards"), both, strict=True):
        name, method = _cheapest_that_works(direction) or ("", None)
        full = direction.methods[names.FULL].cost
        if method and method.saving and full:
            savings.append(method.saving)
            basis = " (extrapolated)" if full.extrapolated else ""
            texts.append(f"{way}, full training{basis} costs {method.saving:.1f} times {name}")
    if not savings:
        return UNDECIDED, "no transfer was shown to match full training, so none can replace it"
    verdicts = {SUPPORTED if saving > 1 else CONTRADICTED for saving in savings}
    return _agreed(verdicts), "; ".join(texts)


def _agreed(outcomes: set[str]) -> str:
    decided = outcomes - {UNDECIDED}
    return decided.pop() if len(decided) == 1 else UNDECIDED


def _either_way(both: Sequence[Direction], key: str) -> Finding:
    tests = {
        way: direction.comparisons[key]
        for way, direction in zip(("forwards", "backwards"), both, strict=True)
        if key in direction.comparisons
    }
    if not tests:
        return UNDECIDED, "this study does not have both sides of that comparison"
    evidence = "; ".join(
        f"{way} {outcome(test, len(tests))}, at {test.difference:+.1f} points of mean attack rate"
        f" (p = {test.p_value:.2g}"
        f"{'' if test.seeds_agree else ', seeds disagree'})"
        for way, test in tests.items()
    )
    return _agreed({outcome(test, len(tests)) for test in tests.values()}), evidence


def _norms_kept(both: Sequence[Direction]) -> Finding:
    change = max(geometry.norm_change for direction in both for geometry in direction.geometry)
    kept = SUPPORTED if change <= _NORM_TOLERANCE else CONTRADICTED
    return kept, f"no token's norm changes by more than {change:.1e} of itself"


def _asymmetry(both: Sequence[Direction], difference: tuple[float, float] | None) -> Finding:
    methods = [direction.methods[names.PROCRUSTES] for direction in both]
    if difference is None or not all(map(_has_gap, both)):
        return UNDECIDED, "one of the models has no clear gap to close"
    if any(method.tier == "damaged" for method in methods):
        return UNDECIDED, "transferred tokens fail the usefulness guard"
    low, high = difference
    evidence = (
        f"Procrustes closes {methods[0].gap_closed:.2f} forwards and {methods[1].gap_closed:.2f}"
        f" backwards (difference {low:.2f} to {high:.2f})"
    )
    if max(-low, high) < _SAME_GAP:
        return CONTRADICTED, evidence
    return (SUPPORTED if low > 0 or high < 0 else UNDECIDED), evidence


def _cosines(both: Sequence[Direction]) -> Finding:
    nearest = np.concatenate(
        [np.max(g.cosines or [[0]], axis=1) for direction in both for g in direction.geometry]
    )
    evidence = (
        f"a transferred token's cosine with the nearest native one is {nearest.min():z.2f} to"
        f" {nearest.max():.2f}"
    )
    if nearest.max() < _OTHER_COSINE:
        return SUPPORTED, evidence
    return (CONTRADICTED if nearest.min() >= _SAME_COSINE else UNDECIDED), evidence
