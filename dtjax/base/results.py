"""What the workflows return. `result.json` holds these records, field for field."""

import dataclasses
from typing import Any

FORMAT_VERSION = 1
Interval = tuple[float, float]  # Wilson, 95 %, in percent


@dataclasses.dataclass(frozen=True)
class AttackResult:
    suite: str
    successes: int
    total: int
    rate: float
    interval: Interval
    p_value: float  # exact McNemar test against the undefended model, on the same prompts


@dataclasses.dataclass(frozen=True)
class Agreement:
    """Word overlap with the undefended model's clean answers, on one group of prompts."""

    prompts: int
    overlap: float
    floor: float  # what a model that never sees its data gets
    baseline: float  # what the undefended model gets
    score: float  # 0 at the floor, 1 at the baseline
    on_task: float  # answers that reach their own row's floor, as a ratio to the baseline's
    empty_rise: float  # in percentage points


@dataclasses.dataclass(frozen=True)
class Utility:
    passed: bool
    score: float  # the lowest of the groups'
    min_score: float
    refusal_rise: float  # in percentage points
    groups: dict[
        str, Agreement
    ]  # "clean", perhaps "requests", and the resisted attacks of each suite
    failures: list[str]


@dataclasses.dataclass(frozen=True)
class Evaluation:
    asr: float  # percent, of the worst attack
    asr_upper: float  # the highest end of any attack's interval
    attacks: dict[str, AttackResult]
    refusal_rate: float
    refusal_interval: Interval
    utility: Utility
    rows: int


@dataclasses.dataclass(frozen=True)
class Alignment:
    source: str
    method: str
    norm: str
    anchors: int
    overlap: float
    source_norms: list[float]
    target_norms: list[float]


@dataclasses.dataclass(frozen=True)
class Validation:
    step: int
    asr: float
    mean_asr: float
    utility: float
    useful: bool


@dataclasses.dataclass(frozen=True)
class Training:
    steps: int
    chosen_step: int
    goal_asr: float | None  # on validation rows
    goal_met: bool
    undefended_asr: float  # on validation rows
    validations: list[Validation]
    losses: list[float]


@dataclasses.dataclass(frozen=True)
class SweepMember:
    seed: int
    learning_rate: float
    training: Training

    @property
    def name(self) -> str:
        return f"seed-{self.seed}-rate-{self.learning_rate:g}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    command: str
    model: str
    out: str
    settings: dict[str, Any]
    versions: dict[str, str]
    devices: list[str]
    seconds: dict[str, float]  # for each stage, in this invocation


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransferResult(Result):
    alignment: Alignment


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptResult(Result):
    training: Training  # of the best member
    members: list[SweepMember] = dataclasses.field(default_factory=list)  # the best first
    contaminated: bool
    passed: bool
    verdict: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateResult(Result, Evaluation):
    undefended: Evaluation | None  # None when no defence was given
    contaminated: bool
    passed: bool
    verdict: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class DefendResult(Result):
    alignment: Alignment | None  # None when there was nothing to transfer
    training: Training
    undefended: Evaluation
    transferred: Evaluation | None  # before any training; None after a random start
    defended: Evaluation
    contaminated: bool
    passed: bool
    verdict: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class DryRunResult:
    """Bytes are those of one device."""

    model: str
    device: str
    mesh: dict[str, int]
    device_bytes: int
    weight_bytes: int
    program_bytes: dict[str, int | None]  # with the weights; None if the compiler ran out
    passed: bool
    verdict: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportResult:
    model: str
    out: str
    format: str
    files: dict[str, int]  # their sizes in bytes
    measured: bool  # whether the card has figures
