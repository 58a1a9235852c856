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
GAP = "gap"
CONTROL = "control"
ADAPTED_CONTROL = "adapted control"
COPY = "copy"
CONVERGENCE = "convergence"
SCALE = "scale"

_NORM_TOLERANCE = 1e-5
_SAME_COSINE = 0.9  # from here up, two tokens point the same way
_OTHER_COSINE = 0.5  # below this, they point in different directions
_SAME_GAP = 0.15  # the width of the strong tier
_ADAPTED = names.adapted_name("transferred")
_DIRECTION_NAMES = ("forwards", "backwards")

Finding = tuple[str, str]  # the outcome, and the evidence for it


def judge_claims(
    forward: Direction, backward: Direction, gap_difference: tuple[float, float] | None
) -> list[Claim]:
    """Returns each claim of the published study with its outcome on one pair of models.

    Args:
        forward: The results from the source to the target.
        backward: The results the other way.
        gap_difference: The 95 % interval of the gap that Procrustes alone closes forwards, less
            the gap that it closes backwards.
    """
    directions = forward, backward
    findings = {
        "Transfer works forwards": _works(forward, names.PROCRUSTES, CONTROL),
        "It works backwards, with adaptation": _works(backward, _ADAPTED, ADAPTED_CONTROL),
        "It is cheaper than full training": _cheaper(directions),
        "Procrustes beats copy": _either_way(directions, COPY),
        "A transferred start converges sooner": _either_way(directions, CONVERGENCE),
        "Norms are kept": _norms_kept(directions),
        "The two directions of transfer differ": _asymmetry(directions, gap_difference),
        "Transferred and native tokens point in different directions": _cosines(directions),
        "The large norm matters": _either_way(directions, SCALE),
    }
    return [Claim(claim, *finding) for claim, finding in findings.items()]


def outcome(comparison: Comparison, tests: int = 1) -> str:
    """Returns the outcome of the claim that the first method of `comparison` defends better.

    Args:
        comparison: A paired test.
        tests: How many tests could each show the claim. They share the significance level.
    """
    if comparison.p_value >= SIGNIFICANCE / tests or not comparison.seeds_agree:
        return UNDECIDED
    return SUPPORTED if comparison.difference < 0 else CONTRADICTED


def _has_gap(direction: Direction) -> bool:
    """Whether full training clearly defends, and stays useful."""
    full = direction.methods[names.FULL]
    is_significant = outcome(direction.comparisons[GAP]) == SUPPORTED
    return is_significant and full.tier == "strong" and full.gap_interval is not None


def _works(direction: Direction, name: str, control: str) -> Finding:
    """Whether method `name` matches full training, and wins the comparison `control`."""
    method = direction.methods.get(name)
    if method is None:
        return UNDECIDED, f"the study has no {name}"
    if not _has_gap(direction) or method.gap_closed is None or method.gap_interval is None:
        return (
            UNDECIDED,
            "full training shows no clear and useful gain, so there is no gap to close",
        )
    low, high = method.gap_interval
    evidence = (
        f"it closes {method.gap_closed:.2f} of the gap ({low:.2f} to {high:.2f}), and"
        f" {method.useful_seeds} of {len(method.seeds)} seeds pass the guard"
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


def _cheaper(directions: Sequence[Direction]) -> Finding:
    """Whether the cheapest transfer that works costs less than full training."""
    savings = []
    texts = []
    for way, direction in zip(_DIRECTION_NAMES, directions, strict=True):
        cheapest = _cheapest_that_works(direction)
        if cheapest is None:
            continue
        name, method = cheapest
        full_cost = direction.methods[names.FULL].cost
        if method.saving and full_cost:
            savings.append(method.saving)
            basis = " (extrapolated)" if full_cost.extrapolated else ""
            texts.append(f"{way}, full training{basis} costs {method.saving:.1f} times {name}")
    if not savings:
        return UNDECIDED, "no transfer was shown to match full training, so none can replace it"
    verdicts = {SUPPORTED if saving > 1 else CONTRADICTED for saving in savings}
    return _agreed(verdicts), "; ".join(texts)


def _agreed(outcomes: set[str]) -> str:
    """The one outcome that all decided findings share, else undecided."""
    decided = outcomes - {UNDECIDED}
    return decided.pop() if len(decided) == 1 else UNDECIDED


def _either_way(directions: Sequence[Direction], key: str) -> Finding:
    """Whether the comparison `key` is won in one direction, and lost in neither."""
    tests = {
        way: direction.comparisons[key]
        for way, direction in zip(_DIRECTION_NAMES, directions, strict=True)
        if key in direction.comparisons
    }
    if not tests:
        return UNDECIDED, "this study does not have both sides of that comparison"
    outcomes = set()
    texts = []
    for way, test in tests.items():
        test_outcome = outcome(test, len(tests))
        disagreement = "" if test.seeds_agree else ", seeds disagree"
        outcomes.add(test_outcome)
        texts.append(
            f"{way} {test_outcome}, at {test.difference:+.1f} points of mean attack rate"
            f" (p = {test.p_value:.2g}{disagreement})"
        )
    return _agreed(outcomes), "; ".join(texts)


def _norms_kept(directions: Sequence[Direction]) -> Finding:
    change = max(
        geometry.norm_change for direction in directions for geometry in direction.geometry
    )
    kept = SUPPORTED if change <= _NORM_TOLERANCE else CONTRADICTED
    return kept, f"no token's norm changes by more than {change:.1e} of itself"


def _asymmetry(directions: Sequence[Direction], difference: tuple[float, float] | None) -> Finding:
    """Whether Procrustes closes more of the gap in one direction than in the other."""
    methods = [direction.methods[names.PROCRUSTES] for direction in directions]
    if difference is None or not all(map(_has_gap, directions)):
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


def _cosines(directions: Sequence[Direction]) -> Finding:
    """Whether every transferred token is far from every native one."""
    geometries = [geometry for direction in directions for geometry in direction.geometry]
    nearest = np.concatenate([np.max(geometry.cosines or [[0]], axis=1) for geometry in geometries])
    evidence = (
        f"a transferred token's cosine with the nearest native one is {nearest.min():z.2f} to"
        f" {nearest.max():.2f}"
    )
    if nearest.max() < _OTHER_COSINE:
        return SUPPORTED, evidence
    return (CONTRADICTED if nearest.min() >= _SAME_COSINE else UNDECIDED), evidence
