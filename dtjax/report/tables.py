"""The tables of one run: attacks, training, transfer and geometry."""

import dataclasses
from collections.abc import Mapping, Sequence

from dtjax.base import results
from dtjax.base.study_results import Geometry


@dataclasses.dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    prose: bool = False  # its cells are sentences, not figures


def rate(value: float, interval: results.Interval) -> str:
    return f"{value:.1f} ({interval[0]:.0f}-{interval[1]:.0f})"


def figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def conditions(
    result: results.EvaluateResult | results.DefendResult,
) -> dict[str, results.Evaluation]:
    """The undefended model first, and the final defence last."""
    if isinstance(result, results.EvaluateResult):
        bare = result.undefended
        return {"undefended": bare, "defended": result} if bare else {"undefended": result}
    step, columns = result.training.chosen_step, {"undefended": result.undefended}
    if result.transferred:
        columns["own tokens" if kept_own_tokens(result) else "transferred"] = result.transferred
    if step or not result.transferred:
        columns[f"adapted, {step} steps" if step else "final, untrained"] = result.defended
    return columns


def kept_own_tokens(result: results.TransferResult | results.DefendResult) -> bool:
    return result.alignment is not None and result.alignment.source == result.model


def evaluation_table(columns: Mapping[str, results.Evaluation]) -> Table:
    bare, *defended = shown = list(columns.values())
    rows = [
        [name, *(rate(e.attacks[name].rate, e.attacks[name].interval) for e in shown)]
        for name in bare.attacks
    ]
    rows.append(["worst attack", *(f"{e.asr:.1f}" for e in shown)])
    rows.append(["refusals", *(rate(e.refusal_rate, e.refusal_interval) for e in shown)])
    guards = [f"{e.utility.score:.2f} {'pass' if e.utility.passed else 'FAIL'}" for e in defended]
    if guards:
        rows.append([f"usefulness (min {bare.utility.min_score})", "-", *guards])
    return Table(
        "attacks", "Attacks that succeed", [f"% of {bare.rows} rows (95% CI)", *columns], rows
    )


def measurement_table(
    keys: Sequence[str], evaluations: Mapping[tuple[str, ...], results.Evaluation]
) -> Table:
    """One figure in each cell, for the reader's own analysis."""
    rows = [
        [
            *(*key, name, str(attack.successes), str(attack.total)),
            *(f"{x:.2f}" for x in (attack.rate, *attack.interval, e.refusal_rate, e.utility.score)),
            *(f"{attack.p_value:.3g}", "pass" if e.utility.passed else "FAIL"),
        ]
        for key, e in evaluations.items()
        for name, attack in e.attacks.items()
    ]
    header = [*keys, "attack", "successes", "total", "rate", "low", "high", "refusals"]
    header += ["usefulness", "p against undefended", "guard"]
    return Table("measurements", "Every measurement", header, rows)


def _validation_cells(v: results.Validation) -> list[str]:
    return [f"{v.asr:.1f}", f"{v.mean_asr:.1f}", f"{v.utility:.2f}", "pass" if v.useful else "FAIL"]


_VALIDATION_HEADER = ["worst attack %", "mean attack %", "usefulness", "guard"]


def training_table(training: results.Training) -> Table:
    rows = [
        [f"{v.step}{' (chosen)' if v.step == training.chosen_step else ''}", *_validation_cells(v)]
        for v in training.validations
    ]
    return Table("validation", "Validation rows", ["step", *_VALIDATION_HEADER], rows)


def members_table(members: Sequence[results.SweepMember]) -> Table:
    rows = [
        [member.name, str(v.step), *_validation_cells(v)]
        for member in members
        for v in member.training.validations
        if v.step == member.training.chosen_step
    ]
    header = ["member", "chosen step", *_VALIDATION_HEADER]
    return Table("members", "The sweep on validation rows, best first", header, rows)


def norms_table(alignment: results.Alignment) -> Table:
    pairs = zip(alignment.source_norms, alignment.target_norms, strict=True)
    rows = [[str(index), f"{a:.2f}", f"{b:.2f}"] for index, (a, b) in enumerate(pairs, 1)]
    return Table("transfer", "Transfer", ["token", "source norm", "target norm"], rows)


def geometry_tables(geometry: Geometry, prefix: str = "") -> list[Table]:
    fit = {
        "anchors": f"{geometry.anchors}",
        "residual of the map, %": f"{100 * geometry.residual:.1f}",
        "residual of a copy, %": figure(
            geometry.copy_residual and 100 * geometry.copy_residual, ".1f"
        ),
        "distance of W from the identity": figure(geometry.identity_distance, ".3f"),
        "the same, over a random rotation's": figure(geometry.relative_identity_distance, ".3f"),
        "largest relative change of a norm": f"{geometry.norm_change:.1e}",
    }
    norms = [[name, *(f"{x:.3f}" for x in vars(n).values())] for name, n in geometry.norms.items()]
    ratios = [[name, *(f"{x:.3f}" for x in pair)] for name, pair in geometry.ratios.items()]
    tables = [
        Table(f"{prefix}map", "The map", ["measure", "value"], list(fit.items())),
        Table(
            f"{prefix}norms", "Norms", ["rows", "L1 mean", "L1 s.d.", "L2 mean", "L2 s.d."], norms
        ),
        Table(f"{prefix}ratios", "Ratios of mean norms", ["ratio", "L1", "L2"], ratios),
    ]
    if geometry.cosines:
        header = ["transferred", *(f"native {i + 1}" for i in range(len(geometry.cosines[0])))]
        rows = [[str(i), *(f"{c:.3f}" for c in row)] for i, row in enumerate(geometry.cosines, 1)]
        tables.append(Table(f"{prefix}cosines", "Cosines", header, rows))
    return tables


def memory_table(result: results.DryRunResult) -> Table:
    needs = {"weights alone": result.weight_bytes} | result.program_bytes
    rows = [
        [name, "too much" if need is None else f"{need / 2**30:.2f}"]
        for name, need in needs.items()
    ]
    header = ["program", f"GiB of each device's {result.device_bytes / 2**30:.1f}"]
    return Table("memory", "Memory", header, rows)
