"""What `study` and `geometry` return. Rates are in percent, and means over seeds."""

import dataclasses

from dtjax.base.results import Evaluation, Interval, Result

SUPPORTED, CONTRADICTED, UNDECIDED = "supported", "contradicted", "undecided"
# Method names that the analysis relies on.
NONE, FULL, COPY, PROCRUSTES = "none", "full training", "copy", "procrustes"
NATIVE_NORM, RANDOM_CONTROL = "procrustes, native norm", "random, equal norm"


def adapted_name(start: str) -> str:
    return f"tiny-adapt from {start}"


def scaled_name(scale: float) -> str:
    return f"full training x {scale:g}"


@dataclasses.dataclass(frozen=True)
class Norms:
    l1: float
    l1_deviation: float
    l2: float
    l2_deviation: float


@dataclasses.dataclass(frozen=True)
class Geometry:
    norms: dict[str, Norms]  # of each set of tokens, and of both vocabularies
    ratios: dict[str, tuple[float, float]]  # between those means, in L1 and in L2
    norm_change: float  # the largest relative change of a token's L2 norm in transfer
    cosines: list[list[float]] | None  # transferred by native; None without native tokens
    anchors: int
    residual: float  # ‖XW - Y‖ / ‖Y‖
    # These three are None between different widths.
    copy_residual: float | None  # ‖X - Y‖ / ‖Y‖
    identity_distance: float | None  # ‖W - I‖
    relative_identity_distance: float | None  # about 1 for a random rotation


@dataclasses.dataclass(frozen=True)
class Cost:
    """For one seed, without compilation and the loading of weights."""

    stages: dict[str, float]
    seconds: float
    extrapolated: bool = False


@dataclasses.dataclass(frozen=True)
class Method:
    asr: float
    interval: Interval  # over rows; seeds share their rows, so they do not narrow it
    attacks: dict[str, float]
    refusal_rate: float
    refusal_flag: bool
    utility: float
    useful_seeds: int  # those that pass the guard
    gap_closed: float | None  # None where full training leaves no gap
    gap_interval: tuple[float, float] | None
    tier: str  # strong, partial, weak, damaged or undefined
    cost: Cost | None
    saving: float | None  # the cost of full training over this one's
    seeds: list[Evaluation]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A paired test over rows. Tokens that fail the guard count as no defence."""

    first: str
    second: str
    difference: float  # in the mean rate of all attacks; negative where the first defends better
    p_value: float
    seeds_agree: bool  # no seed's difference has the other sign


@dataclasses.dataclass(frozen=True)
class Curve:
    learning_rate: float  # chosen on validation rows
    validation_asr: dict[str, float]  # for each rate, at each seed's best checkpoint
    chosen_steps: list[int]  # for each seed, on validation rows
    steps: list[int]
    points: list[Method]  # on test rows


@dataclasses.dataclass(frozen=True)
class Threshold:
    asr: float
    steps: dict[str, int | None]  # for each start, of the median seed; None if never reached
    ratio: float | None  # the random start's steps over the transferred start's


@dataclasses.dataclass(frozen=True)
class Direction:
    source: str
    target: str
    methods: dict[str, Method]
    curves: dict[str, Curve]  # by start
    thresholds: list[Threshold]
    comparisons: dict[str, Comparison]
    geometry: list[Geometry]  # for each seed


@dataclasses.dataclass(frozen=True)
class Claim:
    claim: str
    outcome: str
    evidence: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyResult(Result):
    forward: Direction  # from the source to the model
    backward: Direction
    claims: list[Claim]
    contaminated: bool
    verdict: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class GeometryResult(Result):
    source: str
    geometry: Geometry
    verdict: str
