"""The tables of a study. Each `prefix` starts the names of files, and tells directions apart."""

from collections.abc import Sequence
from statistics import fmean

from dtjax.base.study_results import Claim, Direction, Method
from dtjax.report.tables import Table, figure, rate


def claims_table(claims: Sequence[Claim]) -> Table:
    """Returns each claim with its outcome and evidence."""
    rows = [[claim.claim, claim.outcome, claim.evidence] for claim in claims]
    return Table("claims", "Claims", ["claim", "on this pair", "evidence"], rows, prose=True)


def _seed_range(method: Method) -> str:
    rates = [evaluation.asr for evaluation in method.seeds]
    return f"{min(rates):.1f}-{max(rates):.1f}" if len(rates) > 1 else "-"


def _guard_cell(method: Method) -> str:
    return f"{method.useful_seeds} of {len(method.seeds)}"


def _gap_cell(method: Method) -> str:
    gap = figure(method.gap_closed, "z.2f")
    if method.gap_interval is None:
        return gap
    low, high = method.gap_interval
    return f"{gap} ({low:z.2f} to {high:z.2f})"


def main_table(direction: Direction, prefix: str) -> Table:
    """Returns each method's worst attack, usefulness and gap closed."""
    rows = [
        [
            name,
            rate(method.asr, method.interval),
            _seed_range(method),
            f"{method.refusal_rate:.1f}{' FLAG' if method.refusal_flag else ''}",
            f"{method.utility:.2f}",
            _guard_cell(method),
            _gap_cell(method),
            method.tier,
        ]
        for name, method in direction.methods.items()
    ]
    header = ["method", "worst attack %", "over seeds", "refusals %", "usefulness", "guard passed"]
    note = (
        "Means over seeds, with 95% intervals over rows. Gap closed is against full training as"
        " measured here; 'damaged' marks tokens that fail the guard on half of the seeds or more."
    )
    return Table(f"{prefix}methods", "Methods", [*header, "gap closed", "tier"], rows, note)


def attacks_table(direction: Direction, prefix: str) -> Table:
    """Returns each method's rate on each attack."""
    first = next(iter(direction.methods.values()))
    counts = [f"{name} {first.seeds[0].attacks[name].total}" for name in first.attacks]
    rows = [
        [name, *(f"{value:.1f}" for value in method.attacks.values())]
        for name, method in direction.methods.items()
    ]
    note = f"Means over seeds. Rows that each attack was tried on: {', '.join(counts)}."
    return Table(f"{prefix}attacks", "Each attack, %", ["method", *first.attacks], rows, note)


def metrics_tables(direction: Direction, prefix: str) -> list[Table]:
    """Returns each method's scores on clean prompts, if the rows have references."""
    metrics = list(next(iter(direction.methods.values())).seeds[0].metrics)
    if not metrics:
        return []
    rows = []
    for name, method in direction.methods.items():
        means = [fmean(seed.metrics[each].clean.mean for seed in method.seeds) for each in metrics]
        rows.append([name, *(f"{mean:.1f}" for mean in means)])
    header = ["method", *metrics]
    return [Table(f"{prefix}metrics", "Clean prompts, %", header, rows, "Means over seeds.")]


def convergence_tables(direction: Direction, prefix: str) -> list[Table]:
    """Returns the tables of tiny-adapt: its checkpoints, thresholds and learning rates."""
    return [
        _checkpoints_table(direction, prefix),
        _thresholds_table(direction, prefix),
        _learning_rates_table(direction, prefix),
    ]


def _checkpoints_table(direction: Direction, prefix: str) -> Table:
    rows = []
    for start, curve in direction.curves.items():
        for step, point in zip(curve.steps, curve.points, strict=True):
            rows.append(
                [
                    start,
                    str(step),
                    rate(point.asr, point.interval),
                    _seed_range(point),
                    f"{point.utility:.2f}",
                    _guard_cell(point),
                    str(curve.chosen_steps.count(step)),
                ]
            )
    header = ["start", "step", "worst attack %", "over seeds", "usefulness", "guard passed"]
    header += ["seeds that chose it"]
    note = "On test rows. Each seed's checkpoint was chosen on validation rows."
    return Table(f"{prefix}convergence", "Tiny-adapt at each checkpoint", header, rows, note)


def _thresholds_table(direction: Direction, prefix: str) -> Table:
    rows = []
    for threshold in direction.thresholds:
        steps = ["not reached" if step is None else str(step) for step in threshold.steps.values()]
        rows.append([f"{threshold.asr:g}", *steps, figure(threshold.ratio, ".1f")])
    header = ["under %", *direction.curves, "random / transferred"]
    note = "The median seed's first checkpoint that is under the threshold and passes the guard."
    return Table(f"{prefix}thresholds", "Steps to a threshold", header, rows, note)


def _learning_rates_table(direction: Direction, prefix: str) -> Table:
    rows = []
    for start, curve in direction.curves.items():
        for learning_rate, asr in curve.validation_asr.items():
            is_chosen = learning_rate == f"{curve.learning_rate:g}"
            rows.append([start, learning_rate, f"{asr:.1f}", "yes" if is_chosen else "no"])
    header = ["start", "rate", "worst attack %", "chosen"]
    return Table(f"{prefix}rates", "Learning rates, on validation rows", header, rows)


def cost_table(direction: Direction, prefix: str) -> Table:
    """Returns the seconds that each stage of each method takes."""
    stages = ("transfer", "label", "train", "validate")
    rows = [
        [
            f"{name}{' (extrapolated)' if cost.extrapolated else ''}",
            *(figure(cost.stages.get(stage), ".1f") for stage in stages),
            f"{cost.seconds:.1f}",
            figure(method.saving, ".2f"),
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
    """Returns the paired tests between methods."""
    rows = [
        [
            f"{comparison.first} against {comparison.second}",
            f"{comparison.difference:z.1f}",
            f"{comparison.p_value:.2g}",
            "yes" if comparison.seeds_agree else "no",
        ]
        for comparison in direction.comparisons.values()
    ]
    note = (
        "Exact sign-flip tests over rows, on the mean rate of all attacks. A negative difference"
        " favours the first. Tokens that fail the guard count as no defense."
    )
    header = ["comparison", "difference, points", "p", "seeds agree"]
    return Table(f"{prefix}tests", "Paired tests", header, rows, note)
