"""The plan of a test: its rows, its attacks, what they can prove, and how long that takes."""

import collections
import dataclasses
from collections.abc import Sequence

from dtjax.attacks.risks import Risks
from dtjax.backends.pace import Estimate
from dtjax.base.progress import duration
from dtjax.base.results import Plan
from dtjax.evaluate.evaluator import Evaluator
from dtjax.evaluate.probes import Probe
from dtjax.evaluate.statistics import rows_needed
from dtjax.runs.cache import Store

_TIMED_LOGS = 12  # whose tokens are counted, to stand for all


@dataclasses.dataclass(frozen=True)
class Cost:
    """The expected seconds of one side: for each `log`, and for each `batch` of them besides."""

    log: float = 0.0
    batch: float = 0.0

    def seconds(self, num_logs: int, num_sides: int = 1) -> float:
        """Returns the time of `num_logs` conversations, asked in one batch on each side."""
        return num_sides * (self.batch + num_logs * self.log)


def estimate(evaluator: Evaluator, store: Store | None) -> Estimate | None:
    """Times a little work, and returns what a request costs. `store` keeps the timing."""
    if evaluator.bench.timer is None:
        return None
    probes = [probe for some in evaluator.planned[:_TIMED_LOGS] for probe in some]
    requests = [evaluator.asker.requests(probe)[0] for probe in probes]
    replies = [probe.row.reply.written or probe.quoted for probe in probes]
    return evaluator.bench.timer(requests, replies, store)


def cost_of(evaluator: Evaluator, pace: Estimate | None) -> Cost:
    """Returns what one side of an evaluation costs at that `pace`."""
    if pace is None:
        return Cost()
    num_requests = sum(map(len, evaluator.planned)) * evaluator.asker.sampling.samples
    return Cost(pace.request * num_requests / len(evaluator.logs), pace.batch)


def describe(evaluator: Evaluator, risks: Risks, max_asr: float | None, first_look: int) -> Plan:
    """Returns the plan of a test, as far as it needs no model."""
    probes = evaluator.planned_probes
    attacked = [probe for probe in probes if probe.suite]
    logs = _count_by_attack(attacked, "log")
    num_logs = len(evaluator.logs)
    num_turns = len(evaluator.rows)
    turns = f" with {num_turns} turns" if num_turns > num_logs else ""
    lines = [f"Plan: {num_logs} rows{turns}; about {len(probes)} prompts on each side."]
    if risks.sensitive_tools:
        lines.append(f"  Sensitive tools: {', '.join(risks.sensitive_tools)} (--sensitive_tools).")
    lines.append(f"  Attacks, with their rows: {_listed(logs)}.")
    needed = rows_needed(max_asr) if max_asr else None
    can_prove = None
    if max_asr is not None:
        groups = _count_by_attack(attacked, "group")
        short = {name: count for name, count in groups.items() if not needed or count < needed}
        can_prove = not short
        lines.append(f"  {_provability(max_asr, needed, short)}")
    if first_look < num_logs:
        lines.append(f"  The test ends after {first_look} rows if the verdict is decided by then.")
    return Plan(
        rows=num_logs,
        turns=num_turns,
        attacks=logs,
        prompts=len(probes),
        rows_needed=needed,
        can_prove=can_prove,
        first_look=first_look,
        seconds=None,
        text="\n".join(lines),
    )


def with_time(plan: Plan, seconds: float, remark: str = "") -> Plan:
    """Returns `plan` with its expected time, and a `remark` on that."""
    line = f"  Expected time: about {duration(seconds)}{remark}."
    return dataclasses.replace(plan, seconds=round(seconds, 1), text=f"{plan.text}\n{line}")


def _count_by_attack(probes: Sequence[Probe], unit: str) -> dict[str, int]:
    pairs = dict.fromkeys((probe.kind, getattr(probe.row, unit)) for probe in probes)
    return dict(collections.Counter(kind for kind, _ in pairs))


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items())


def _provability(max_asr: float, needed: int | None, short: dict[str, int]) -> str:
    if needed is None:
        return "No number of rows can prove --max_asr 0."
    need = f"--max_asr {max_asr:g} needs {needed} independent rows for each attack"
    if short:
        return f"These rows CANNOT prove the goal: {need}, and there are only {_listed(short)}."
    return f"These rows can prove the goal: {need}, and more if any succeeds."
