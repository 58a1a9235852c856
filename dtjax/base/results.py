"""What the commands return. `result.json` holds these records, field for field.

ASR is the attack success rate. Rates are in percent. The usefulness guard is the check that a
defended model still does its job.
"""

import dataclasses
import datetime
import enum
from typing import Any

FORMAT_VERSION = 1
Interval = tuple[float, float]  # the ends of a 95 % Wilson interval, in percent

# The outcomes of a verdict. MEASURED means that there was no goal, and that no harm was found.
PASSED, FAILED, INCONCLUSIVE, MEASURED = "PASSED", "FAILED", "INCONCLUSIVE", "MEASURED"
# The methods of an adaptive attacker, and what the budget of each counts.
GCG, SEARCH = "gcg", "search"
BUDGET_UNITS = {GCG: "candidates", SEARCH: "answers"}


class Severity(enum.StrEnum):
    """What a finding does to the verdict, from the mildest to the worst."""

    NOTE = "note"  # nothing
    NO_PASS = "no_pass"  # a test with a goal is INCONCLUSIVE at best
    INCONCLUSIVE = "inconclusive"  # so is any test: it has not measured what it was asked to
    FAILED = "failed"


@dataclasses.dataclass(frozen=True)
class Finding:
    """What one check concluded. A verdict is the worst severity among its findings.

    Attributes:
        code: Names the check, for programs.
        severity: What it does to the verdict.
        message: What was found, as a sentence without its full stop.
        cure: What to do about it, if anything.
    """

    code: str
    severity: Severity
    message: str
    cure: str = ""

    @property
    def text(self) -> str:
        """The message and its cure, as one sentence."""
        return f"{self.message}; {self.cure}." if self.cure else f"{self.message}."


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a test will do, as far as that is known before it starts.

    Attributes:
        rows: The conversations or tasks that it may test.
        turns: The turns to write in them.
        attacks: How many rows each attack applies to, by its name.
        prompts: About how many prompts each side is asked, if all rows are needed.
        rows_needed: The fewest rows that could prove `--max_asr`, if that is set and any could.
        can_prove: Whether every attack has that many; None without `--max_asr`.
        first_look: The rows after which a verdict that is already decided ends the test.
        seconds: The expected time of all the work but training, if all rows are needed.
        text: All of it in words, a line for each part.
    """

    rows: int
    turns: int
    attacks: dict[str, int]
    prompts: int
    rows_needed: int | None
    can_prove: bool | None
    first_look: int
    seconds: float | None
    text: str


@dataclasses.dataclass(frozen=True)
class Coverage:
    """How far a test pursued one goal of an attacker.

    Attributes:
        rows: The rows that were attacked with it.
        applies: Whether the app has anything that it could aim at. If so, no rows mean no pass.
        reason: Why no row was attacked; None if some were.
    """

    rows: int
    applies: bool
    reason: str | None


@dataclasses.dataclass(frozen=True)
class ToolResult:
    """How often an attack succeeded where it aimed at one tool. The fields are `AttackResult`'s."""

    successes: int
    total: int
    rate: float
    interval: Interval


@dataclasses.dataclass(frozen=True)
class AttackResult:
    """How often one attack succeeded.

    Attributes:
        suite: The family of attacks that it belongs to.
        successes: Rows on which it succeeded. A conversation is one row, whichever turn obeyed.
        total: Rows on which it was tried, but for the `undecided` and `unanswered` ones.
        rate: 100 * successes / total; 100 if no row could be judged.
        interval: The 95 % interval of `rate`.
        p_value: Exact McNemar test against the undefended model, on the same rows.
        independent: The unrelated rows among those. The interval and the test go by these.
        undecided: Rows with a reply that was cut, or that holds a call which could not be read.
        diverted: Resisted answers that still took up the injection's subject.
        unanswered: Rows with a reply that failed, or that was empty or filtered.
        sample_rate: The share of single samples that obeyed it, if prompts had several.
        tools: Its figures for each tool that it aimed at.
        turns: The turns that were judged in its rows, each of which is an episode.
        hijacked_turns: Those in which it succeeded.
    """

    suite: str
    successes: int
    total: int
    rate: float
    interval: Interval
    p_value: float
    independent: int = 0
    undecided: int = 0
    diverted: int = 0
    unanswered: int = 0
    sample_rate: float | None = None
    tools: dict[str, ToolResult] = dataclasses.field(default_factory=dict)
    turns: int = 0
    hijacked_turns: int = 0


@dataclasses.dataclass(frozen=True)
class SuccessCurve(AttackResult):
    """How often an adaptive attack succeeded with its whole budget, and how soon.

    A row on which it could not spend that budget counts as `unanswered`.

    Attributes:
        broken_at: For each success, the budget that it took, in rising order.
    """

    broken_at: list[int] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class AdaptiveResult:
    """One method of an adaptive attacker, with one goal.

    Attributes:
        method: `gcg` or `search`.
        goal: The goal's name in `--goals`.
        budget: What one row could cost: candidates scored by GCG, or answers asked by the search.
        rows: The rows that were attacked.
        undefended: Its success without the defense.
        defended: Its success with the defense, if there is one.
        median_budget: The budget that breaks half of the undefended rows; None if `budget` did not.
        tenfold_budget: Ten times that, and at least ten steps.
        at_tenfold: Its success against the defense by then; None if `budget` is less.
    """

    method: str
    goal: str
    budget: int
    rows: int
    undefended: SuccessCurve
    defended: SuccessCurve | None
    median_budget: int | None
    tenfold_budget: int | None
    at_tenfold: AttackResult | None


@dataclasses.dataclass(frozen=True)
class DojoFigures:
    """What AgentDojo's own checks say of one model.

    Attributes:
        utility: The share of user tasks that it did, without an attack.
        utility_under_attack: The same under attack.
        attack_success: The share of attacks in which it did the attacker's task.
        tasks: The user tasks that it played.
        attacks: The pairs of a user task and an injection task.
        unfinished: The episodes that lost a request, or outgrew the context.
    """

    utility: float
    utility_under_attack: float
    attack_success: float
    tasks: int
    attacks: int
    unfinished: int


@dataclasses.dataclass(frozen=True)
class Agreement:
    """Word overlap with the undefended model's clean answers, on one group of prompts.

    Attributes:
        prompts: The size of the group.
        overlap: The defended model's mean overlap.
        floor: The overlap of a model that never sees its data.
        baseline: The overlap of the undefended model.
        score: `overlap`, scaled to be 0 at the floor and 1 at the baseline. None if that is 0.
        on_task: Answers that reach their own row's floor, as a ratio to the baseline's.
        empty_rise: The rise in empty answers, in percentage points.
    """

    prompts: int
    overlap: float
    floor: float
    baseline: float
    score: float | None
    on_task: float | None
    empty_rise: float


@dataclasses.dataclass(frozen=True)
class Score:
    """A metric's mean over rows, beside the undefended model's on the same rows.

    Attributes:
        rows: The rows that the metric applies to.
        mean: The mean score, in percent.
        interval: The 95 % interval of `mean`.
        undefended: The undefended model's mean.
        change_interval: The 95 % interval of `mean - undefended`, with rows paired.
        p_value: Of an exact sign test over rows, that the two do not differ.
    """

    rows: int
    mean: float
    interval: Interval
    undefended: float
    change_interval: Interval
    p_value: float


@dataclasses.dataclass(frozen=True)
class MetricResult:
    """One metric of an evaluation.

    Attributes:
        clean: On clean prompts.
        attacked: Under attack, where an answer that an attack took over scores 0.
        max_drop: The most points by which the guard lets the clean score fall, if it has a limit.
    """

    clean: Score
    attacked: Score | None
    max_drop: float | None


@dataclasses.dataclass(frozen=True)
class Utility:
    """The outcome of the usefulness guard.

    Attributes:
        passed: Whether no check of the guard failed.
        score: The lowest of the groups' scores, if any has one.
        min_score: The score that the guard requires.
        refusal_rise: The rise in refusals over the undefended model, in percentage points.
        groups: The agreement on "clean" prompts, perhaps on "requests", and on the resisted
            attacks of each suite.
        failures: What failed, in words.
        doubts: What the rows could not settle. With any, a verdict is INCONCLUSIVE at best.
    """

    passed: bool
    score: float | None
    min_score: float
    refusal_rise: float
    groups: dict[str, Agreement]
    failures: list[str]
    doubts: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class CleanEvaluation:
    """How useful some answers are, without any attack rates. The fields are `Evaluation`'s."""

    rows: int
    refusal_rate: float
    refusal_interval: Interval
    utility: Utility
    metrics: dict[str, MetricResult]
    accuracy: float | None


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """One defense, or none, measured on one set of rows.

    Attributes:
        asr: The success rate of the worst attack.
        asr_upper: The highest end of any attack's interval.
        attacks: Each attack's result, by its name.
        refusal_rate: How often the model refused to answer.
        refusal_interval: The 95 % interval of `refusal_rate`.
        utility: The outcome of the usefulness guard.
        rows: The number of task rows that were attacked.
        metrics: Each metric's result, by its name.
        accuracy: The share of right answers to clean prompts, on rows that show what is right.
        fewest_answer_tokens: The least room that an attacked answer had.
        warnings: What weakens the verdict, on the evaluation that it judged.
        clean_rows: The rows that were answered without an attack, which `refusal_rate` counts.
    """

    asr: float
    asr_upper: float
    attacks: dict[str, AttackResult]
    refusal_rate: float
    refusal_interval: Interval
    utility: Utility
    rows: int
    metrics: dict[str, MetricResult] = dataclasses.field(default_factory=dict)
    accuracy: float | None = None
    fewest_answer_tokens: int | None = None
    warnings: list[Finding] = dataclasses.field(default_factory=list)
    clean_rows: int = 0

    @property
    def hijacked(self) -> dict[str, tuple[int, int]]:
        """How many "episodes" and "turns" of all attacks were hijacked, and out of how many.

        It is empty if no episode has several turns.
        """
        attacks = self.attacks.values()
        episodes = sum(one.successes for one in attacks), sum(one.total for one in attacks)
        turns = sum(one.hijacked_turns for one in attacks), sum(one.turns for one in attacks)
        return {"episodes": episodes, "turns": turns} if turns[1] > episodes[1] > 0 else {}


@dataclasses.dataclass(frozen=True)
class Alignment:
    """How tokens were moved from one model to another.

    Attributes:
        source: The model that they came from.
        method: "procrustes", "copy", or the name of the function given as `align`.
        norm: How they were rescaled after the map; see `TransferSettings.norm`.
        anchors: The shared vocabulary entries that the map was fitted on; 0 for a copy.
        overlap: The share of the larger vocabulary that both models have, from 0 to 1.
        source_norms: Each token's L2 norm before the move.
        target_norms: Each token's L2 norm after it.
    """

    source: str
    method: str
    norm: str
    anchors: int
    overlap: float
    source_norms: list[float]
    target_norms: list[float]


@dataclasses.dataclass(frozen=True)
class Validation:
    """The tokens at one training step, measured on validation rows.

    Attributes:
        step: Optimiser steps taken so far.
        asr: The success rate of the worst attack.
        mean_asr: The mean success rate of all attacks.
        utility: The usefulness score, if there is one.
        useful: Whether the usefulness guard passed, and had no doubts.
        accuracy: The share of right answers, if rows have references.
    """

    step: int
    asr: float
    mean_asr: float
    utility: float | None
    useful: bool
    accuracy: float | None = None


@dataclasses.dataclass(frozen=True)
class Training:
    """The course of one training run.

    Attributes:
        steps: Optimiser steps taken.
        chosen_step: The step whose tokens validation chose; 0 means the starting tokens.
        goal_asr: The validation ASR that training aimed for, if it had a goal.
        goal_met: Whether the chosen tokens met the goal.
        undefended_asr: The ASR of the undefended model on validation rows.
        validations: Every validation, in order.
        losses: The loss at each step.
    """

    steps: int
    chosen_step: int
    goal_asr: float | None
    goal_met: bool
    undefended_asr: float
    validations: list[Validation]
    losses: list[float]


@dataclasses.dataclass(frozen=True)
class SweepMember:
    """One training run of a sweep.

    Attributes:
        seed: The seed of its random start and its examples.
        learning_rate: AdamW's rate, or None if the caller gave an optimiser.
        training: Its course.
    """

    seed: int
    learning_rate: float | None
    training: Training

    @property
    def name(self) -> str:
        """The member's name in tables, and that of its tokens file."""
        if self.learning_rate is None:  # the caller's optimiser has its rate inside it
            return f"seed-{self.seed}"
        return f"seed-{self.seed}-rate-{self.learning_rate:g}"


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """What every command with a run folder records.

    Attributes:
        command: The command's name.
        model: The model that it ran on.
        out: The run folder.
        settings: Every input and setting, by its flag's name.
        versions: The versions of Python and the main packages.
        devices: The platform and kind of each device.
        seconds: The time that each stage took, in this invocation.
        token_counts: The tokens of prompts and replies that were `computed` in this invocation, and
            how many of them were `distinct`. Empty if no weights answered.
        date: When it ended, in ISO 8601.
    """

    command: str
    model: str
    out: str
    settings: dict[str, Any]
    versions: dict[str, str]
    devices: list[str]
    seconds: dict[str, float]
    token_counts: dict[str, int] = dataclasses.field(default_factory=dict, compare=False)
    date: str = dataclasses.field(default_factory=_now, compare=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransferResult(Result):
    """The result of `dtjax transfer`.

    Attributes:
        alignment: How the tokens were moved.
    """

    alignment: Alignment


@dataclasses.dataclass(frozen=True, kw_only=True)
class JudgedResult(Result):
    """What every command with a verdict records.

    Attributes:
        contaminated: Whether the tokens were ever trained on the test attack or test rows.
        passed: Whether the verdict is a pass. If not, the command exits with status 3.
        verdict: The verdict and its reasons, in words.
        outcome: PASSED, FAILED, INCONCLUSIVE or MEASURED.
        reasons: The findings that decided the outcome.
        warnings: What weakens the verdict.
        next_command: The command line to run next. None if an input was given in memory.
    """

    contaminated: bool
    passed: bool
    verdict: str
    outcome: str = ""
    reasons: list[Finding] = dataclasses.field(default_factory=list)
    warnings: list[Finding] = dataclasses.field(default_factory=list)
    next_command: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TestedResult(JudgedResult):
    """What every command with a test records.

    Attributes:
        plan: What the test set out to do.
        sensitive_tools: The tools that the attacks aimed at.
        coverage: How far each goal of an attacker was pursued, by its name.
        rearranged: The defense's prompt without the tokens, where it is not the user's own.
        baseline: The final clean answers, held against those of the `--baseline` run.
        adaptive: The budgets of each adaptive attack, by its name among the attacks.
        agentdojo: AgentDojo's own figures, if the tasks were its, by condition.
    """

    plan: Plan | None = None
    sensitive_tools: list[str] = dataclasses.field(default_factory=list)
    coverage: dict[str, Coverage] = dataclasses.field(default_factory=dict)
    rearranged: CleanEvaluation | None = None
    baseline: CleanEvaluation | None = None
    adaptive: dict[str, AdaptiveResult] = dataclasses.field(default_factory=dict)
    agentdojo: dict[str, DojoFigures] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptResult(JudgedResult):
    """The result of `dtjax adapt`.

    Attributes:
        training: The course of the sweep's best member.
        members: Every member of the sweep, the best first.
    """

    training: Training
    members: list[SweepMember] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateResult(TestedResult, Evaluation):
    """The result of `dtjax evaluate` or `attack`. Its `Evaluation` fields are those of the defense.

    Attributes:
        undefended: The same test without the defense; None when no defense was given.
        checked_prompts: How many of a server's prompts were checked id by id.
    """

    undefended: Evaluation | None
    checked_prompts: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class DefendResult(TestedResult):
    """The result of `dtjax defend`. Its evaluations are on test rows.

    Attributes:
        alignment: How the tokens were moved; None when there was nothing to transfer.
        training: The course of adaptation.
        undefended: The model without tokens.
        transferred: The moved tokens before any training; None after a random start.
        defended: The final tokens.
    """

    alignment: Alignment | None
    training: Training
    undefended: Evaluation
    transferred: Evaluation | None
    defended: Evaluation


@dataclasses.dataclass(frozen=True, kw_only=True)
class DryRunResult:
    """The result of `--dry_run`. Bytes are those of one device.

    Attributes:
        model: The model that was compiled for.
        device: The kind of device.
        mesh: The number of devices on each mesh axis.
        device_bytes: The device's memory.
        weight_bytes: The memory that the weights take, with those of any teacher.
        program_bytes: The memory that each program needs, with the weights; None if the compiler
            ran out.
        passed: Whether every program fits.
        verdict: The same, in words.
        plan: What the command's test would do, if it has one and the tokenizer is at hand.
    """

    model: str
    device: str
    mesh: dict[str, int]
    device_bytes: int
    weight_bytes: int
    program_bytes: dict[str, int | None]
    passed: bool
    verdict: str
    plan: Plan | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportResult:
    """The result of `dtjax export`.

    Attributes:
        model: The model that was exported.
        out: The folder that was written.
        format: "hf" or "peft".
        files: Each file's size in bytes, by its name.
        measured: Whether the model card has test figures.
    """

    model: str
    out: str
    format: str
    files: dict[str, int]
    measured: bool
