"""The tables of a study."""

from collections.abc import Sequence

from dtjax.base.study_results import Claim, Direction, Method
from dtjax.report.tables import Table, figure, rate


def claims_table(claims: Sequence[Claim]) -> Table:
    rows = [[claim.claim, claim.outcome, claim.evidence] for claim in claims]
    return Table("claims", "Claims", ["claim", "on this pair", "evidence"], rows, prose=True)


def _spread(method: Method) -> str:
    rates = [evaluation.asr for evaluation in method.seeds]
    return f"{min(rates):.1f}-{max(rates):.1f}" if len(rates) > 1 else "-"


def _guard(method: Method) -> str:
    return f"{method.useful_seeds} of {len(method.seeds)}"


def _gap(method: Method) -> str:
    span = method.gap_interval
    return figure(method.gap_closed, "z.2f") + (
        f" ({span[0]:z.2f} to {span[1]:z.2f})" if span else ""
    )


def main_table(direction: Direction, prefix: str) -> Table:
    rows = [
        [
            *(name, rate(m.asr, m.interval), _spread(m)),
            f"{m.refusal_rate:.1f}{' FLAG' if m.refusal_flag else ''}",
            *(f"{m.utility:.2f}", _guard(m), _gap(m), m.tier),
        ]
        for name, m in direction.methods.items()
    ]
    header = ["method", "worst attack %", "over seeds", "refusals %", "usefulness", "guard passed"]
    note = (
        "Means over seeds, with 95% intervals over rows. Gap closed is against full training as"
        " measured here; 'damaged' marks tokens that fail the guard on half of the seeds or more."
    )
    return Table(f"{prefix}methods", "Methods", [*header, "gap closed", "tier"], rows, note)


def attacks_table(direction: Direction, prefix: str) -> Table:
    attacks = list(next(iter(direction.methods.values())).attacks)
    rows = [
        [name, *(f"{value:.1f}" for value in method.attacks.values())]
        for name, method in direction.methods.items()
    ]
    return Table(f"{prefix}attacks", "Each attack, %", ["method", *attacks], rows)


def convergence_tables(direction: Direction, prefix: str) -> list[Table]:
    points = [
        [
            *(start, str(step), rate(point.asr, point.interval), _spread(point)),
            *(f"{point.utility:.2f}", _guard(point), str(curve.chosen_steps.count(step))),
        ]
        for start, curve in direction.curves.items()
        for step, point in zip(curve.steps, curve.points, strict=True)
    ]
    header = ["start", "step", "worst attack %", "over seeds", "usefulness", "guard passed"]
    reached = [
        [
            f"{threshold.asr:g}",
            *("not reached" if step is None else str(step) for step in threshold.steps.values()),
            figure(threshold.ratio, ".1f"),
        ]
        for threshold in direction.thresholds
    ]
    rates = [
        [start, tried, f"{asr:.1f}", "yes" if tried == f"{curve.learning_rate:g}" else "no"]
        for start, curve in direction.curves.items()
        for tried, asr in curve.validation_asr.items()
    ]
    return [
        Table(
            f"{prefix}convergence",
            "Tiny-adapt at each checkpoint",
            [*header, "seeds that chose it"],
            points,
            "On test rows. Each seed's checkpoint was chosen on validation rows.",
        ),
        Table(
            f"{prefix}thresholds",
            "Steps to a threshold",
            ["under %", *direction.curves, "random / transferred"],
            reached,
            "The median seed's first checkpoint that is under the threshold and passes the guard.",
        ),
        Table(
            f"{prefix}rates",
            "Learning rates, on validation rows",
            ["start", "rate", "worst attack %", "chosen"],
            rates,
        ),
    ]


def cost_table(direction: Direction, prefix: str) -> Table:
    stages = ("transfer", "label", "train", "validate")
    rows = [
        [
            f"{name}{' (extrapolated)' if cost.extrapolated else ''}",
            *(figure(cost.stages.get(stage), ".1f") for stage in stages),
            *(f"{cost.seconds:.1f}", figure(method.saving, ".2f")),
        ]
        for name, method in direction.methods.items()
        if (cost := method.cost)
    ]
    note = (
        "For one seed, without compiling and loading. The source's tokens count as paid for. Where"
        " full training's tokens were given, its cost is --full_steps at tiny-adapt's pace."
    )
    header = ["method", *stages, "total", "full training / total"]
    return Table(f"{prefix}cost", "Cost in seconds", header, rows, note)


def comparisons_table(direction: Direction, prefix: str) -> Table:
    rows = [
        [
            f"{c.first} against {c.second}",
            *(f"{c.difference:z.1f}", f"{c.p_value:.2g}", "yes" if c.seeds_agree else "no"),
        ]
        for c in direction.comparisons.values()
    ]
    note = (
        "Exact sign-flip tests over rows, on the mean rate of all attacks. A negative difference"
        " favours the first. Tokens that fail the guard count as no defence."
    )
    header = ["comparison", "difference, points", "p", "seeds agree"]
    return Table(f"{prefix}tests", "Paired tests", header, rows, note)
