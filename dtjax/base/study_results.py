"""What `study` and `geometry` return. Rates are in percent, and are means over seeds.

Native tokens are trained on the target model itself; full training makes them from a random
start. Tiny-adapt is a short training run. The gap is the fall in the attack success rate (ASR)
from no defense to full training.
"""

import dataclasses

from dtjax.base.results import Evaluation, Interval, Result

# The outcomes of a claim.
SUPPORTED = "supported"
CONTRADICTED = "contradicted"
UNDECIDED = "undecided"

# Method names that the analysis relies on.
NONE = "none"
FULL = "full training"
COPY = "copy"
PROCRUSTES = "procrustes"
NATIVE_NORM = "procrustes, native norm"
RANDOM_CONTROL = "random, equal norm"


def adapted_name(start: str) -> str:
    """Returns the method name of tiny-adapt from `start`."""
    return f"tiny-adapt from {start}"


def scaled_name(scale: float) -> str:
    """Returns the method name of the fully trained tokens multiplied by `scale`."""
    return f"full training x {scale:g}"


@dataclasses.dataclass(frozen=True)
class Norms:
    """The norms of a set of embedding rows.

    Attributes:
        l1: The mean L1 norm.
        l1_deviation: Its sample standard deviation.
        l2: The mean L2 norm.
        l2_deviation: Its sample standard deviation.
    """

    l1: float
    l1_deviation: float
    l2: float
    l2_deviation: float


@dataclasses.dataclass(frozen=True)
class Geometry:
    """How well the map W fits, and what it does to tokens.

    X and Y are the source's and the target's embeddings of the anchors. The last three fields
    are None between models of different widths.

    Attributes:
        norms: The norms of each set of tokens, and of both vocabularies.
        ratios: Ratios between those means, in L1 and in L2.
        norm_change: The largest relative change of a token's L2 norm in transfer.
        cosines: Between each transferred token (row) and each native one (column); None without
            native tokens.
        anchors: The shared vocabulary entries that W was fitted on.
        residual: ‖XW - Y‖ / ‖Y‖.
        copy_residual: ‖X - Y‖ / ‖Y‖.
        identity_distance: ‖W - I‖.
        relative_identity_distance: ‖W - I‖ / sqrt(2 * width), about 1 for a random rotation.
    """

    norms: dict[str, Norms]
    ratios: dict[str, tuple[float, float]]
    norm_change: float
    cosines: list[list[float]] | None
    anchors: int
    residual: float
    copy_residual: float | None
    identity_distance: float | None
    relative_identity_distance: float | None


@dataclasses.dataclass(frozen=True)
class Cost:
    """The time that a method takes for one seed, without compiling and loading weights.

    Attributes:
        stages: Seconds for each stage.
        seconds: Seconds in all.
        extrapolated: Whether it was estimated from a shorter run.
    """

    stages: dict[str, float]
    seconds: float
    extrapolated: bool = False


@dataclasses.dataclass(frozen=True)
class Method:
    """One defense of a study, on test rows.

    Attributes:
        asr: The success rate of the worst attack.
        interval: Its 95 % interval over rows. Seeds share their rows, so they do not narrow it.
        attacks: Each attack's success rate.
        refusal_rate: How often the model refused to answer.
        refusal_flag: Whether refusals rose by more than the usefulness guard allows.
        utility: The usefulness score.
        useful_seeds: How many seeds pass the guard.
        gap_closed: The share of the gap that it closes; None where there is no gap.
        gap_interval: The 95 % bootstrap interval of `gap_closed`.
        tier: "strong", "partial" or "weak" by the gap closed, "undefined" without a gap, or
            "damaged" if half of the seeds or more fail the guard.
        cost: The time that it takes, if it has a cost.
        saving: The cost of full training over this one's.
        seeds: Each seed's evaluation.
    """

    asr: float
    interval: Interval
    attacks: dict[str, float]
    refusal_rate: float
    refusal_flag: bool
    utility: float
    useful_seeds: int
    gap_closed: float | None
    gap_interval: tuple[float, float] | None
    tier: str
    cost: Cost | None
    saving: float | None
    seeds: list[Evaluation]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A paired test of two methods over rows. Tokens that fail the guard count as no defense.

    Attributes:
        first: The name of one method.
        second: The name of the other.
        difference: In the mean rate of all attacks; negative where the first defends better.
        p_value: Of an exact sign-flip test.
        seeds_agree: Whether no seed's difference has the other sign.
    """

    first: str
    second: str
    difference: float
    p_value: float
    seeds_agree: bool


@dataclasses.dataclass(frozen=True)
class Curve:
    """Tiny-adapt from one start, measured at each checkpoint.

    Attributes:
        learning_rate: The rate that validation chose.
        validation_asr: For each rate tried, the ASR at each seed's best checkpoint.
        chosen_steps: For each seed, the checkpoint that validation chose.
        steps: The checkpoints.
        points: The result on test rows at each of `steps`.
    """

    learning_rate: float
    validation_asr: dict[str, float]
    chosen_steps: list[int]
    steps: list[int]
    points: list[Method]


@dataclasses.dataclass(frozen=True)
class Threshold:
    """How soon each start brings the ASR under a threshold.

    Attributes:
        asr: The threshold.
        steps: For each start, the median seed's steps; None if it never got there.
        ratio: The random start's steps over the transferred start's.
    """

    asr: float
    steps: dict[str, int | None]
    ratio: float | None


@dataclasses.dataclass(frozen=True)
class Direction:
    """All that a study measures for transfer from one model to the other.

    Attributes:
        source: The model that the tokens came from.
        target: The model that they were tested on.
        methods: Each defense, by its name.
        curves: Tiny-adapt, by its start.
        thresholds: The steps to each threshold.
        comparisons: The paired tests that the claims rest on.
        geometry: The geometry of each seed's tokens.
    """

    source: str
    target: str
    methods: dict[str, Method]
    curves: dict[str, Curve]
    thresholds: list[Threshold]
    comparisons: dict[str, Comparison]
    geometry: list[Geometry]


@dataclasses.dataclass(frozen=True)
class Claim:
    """One claim of the published study, judged on this pair of models.

    Attributes:
        claim: The claim.
        outcome: `SUPPORTED`, `CONTRADICTED` or `UNDECIDED`.
        evidence: The figures behind the outcome, in words.
    """

    claim: str
    outcome: str
    evidence: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyResult(Result):
    """The result of `dtjax study`.

    Attributes:
        forward: From `--source` to `--model`.
        backward: From `--model` to `--source`.
        claims: Each claim with its outcome.
        contaminated: Whether any tokens were trained on the test attack.
        verdict: A summary in words.
    """

    forward: Direction
    backward: Direction
    claims: list[Claim]
    contaminated: bool
    verdict: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class GeometryResult(Result):
    """The result of `dtjax geometry`.

    Attributes:
        source: The model that the tokens came from.
        geometry: The measurements.
        verdict: A summary in words.
    """

    source: str
    geometry: Geometry
    verdict: str
