"""What a table is, and those of training, transfer and geometry."""

import dataclasses
from collections.abc import Iterable, Sequence

from dtjax.base import results
from dtjax.base.study_results import Geometry

_VALIDATION_HEADER = ["worst attack %", "mean attack %", "usefulness", "guard", "accuracy %"]


@dataclasses.dataclass(frozen=True)
class Table:
    """A table whose cells are already text.

    Attributes:
        name: The name of its files, without an ending.
        title: Its heading.
        header: The name of each column.
        rows: The cells.
        note: A sentence or two to print under it.
        prose: Whether its cells are sentences, not figures.
    """

    name: str
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    prose: bool = False


def rate(value: float, interval: results.Interval) -> str:
    """Formats a percentage with its interval, as "12.5 (6-23)"."""
    return f"{value:.1f} ({interval[0]:.0f}-{interval[1]:.0f})"


def counted_rate(attack: results.AttackResult | results.ToolResult) -> str:
    """Formats an attack's rate with its interval and its own count, as "12.5 (6-23), 8/64"."""
    if not attack.total:
        return "no reply"
    return f"{rate(attack.rate, attack.interval)}, {attack.successes}/{attack.total}"


def figure(value: float | None, form: str) -> str:
    """Formats `value` by the format specification `form`, or None as a dash."""
    return "-" if value is None else format(value, form)


def conditions(
    result: results.EvaluateResult | results.DefendResult,
) -> dict[str, results.Evaluation]:
    """Returns each evaluation by its column title: the undefended first, the final one last."""
    if isinstance(result, results.EvaluateResult):
        if result.undefended is None:
            return {"undefended": result}
        return {"undefended": result.undefended, "defended": result}
    columns = {"undefended": result.undefended}
    if result.transferred:
        # If they are also the final tokens, `defended` has the adaptive attacks on them too.
        moved = result.transferred if result.training.chosen_step else result.defended
        label = "own tokens" if kept_own_tokens(result) else "transferred"
        columns[label] = moved if result.adaptive else result.transferred
    if result.training.chosen_step:
        columns[f"adapted, {result.training.chosen_step} steps"] = result.defended
    elif not result.transferred:
        columns["final, untrained"] = result.defended
    return columns


def kept_own_tokens(result: results.TransferResult | results.DefendResult) -> bool:
    """Tells whether the tokens were made for the very model that they were moved to."""
    return result.alignment is not None and result.alignment.source == result.model


def _validation_cells(validation: results.Validation) -> list[str]:
    return [
        f"{validation.asr:.1f}",
        f"{validation.mean_asr:.1f}",
        figure(validation.utility, ".2f"),
        "pass" if validation.useful else "not passed",  # it failed, or the rows left a doubt
        figure(validation.accuracy, ".1f"),
    ]


def passed_validation(training: results.Training) -> bool:
    """Tells whether any step passed the guard. If none did, the least harmful one was kept."""
    return any(validation.useful for validation in training.validations)


def training_table(training: results.Training) -> Table:
    """Returns a row for each validation, with the chosen step marked."""
    chosen_mark = " (chosen)" if passed_validation(training) else " (kept)"
    rows = []
    for validation in training.validations:
        mark = chosen_mark if validation.step == training.chosen_step else ""
        rows.append([f"{validation.step}{mark}", *_validation_cells(validation)])
    return Table("validation", "Validation rows", ["step", *_VALIDATION_HEADER], rows)


def members_table(members: Sequence[results.SweepMember]) -> Table:
    """Returns a row for each member of a sweep, at its chosen step."""
    rows = []
    for member in members:
        for validation in member.training.validations:
            if validation.step == member.training.chosen_step:
                rows.append([member.name, str(validation.step), *_validation_cells(validation)])
    header = ["member", "chosen step", *_VALIDATION_HEADER]
    return Table("members", "The sweep on validation rows, best first", header, rows)


def norms_table(alignment: results.Alignment) -> Table:
    """Returns each token's norm before and after its transfer."""
    norms = zip(alignment.source_norms, alignment.target_norms, strict=True)
    rows = _numbered_rows(norms, ".2f")
    return Table("transfer", "Transfer", ["token", "source norm", "target norm"], rows)


def _figures_row(label: str, values: Iterable[float], form: str) -> list[str]:
    return [label, *(format(value, form) for value in values)]


def _numbered_rows(rows: Iterable[Iterable[float]], form: str) -> list[list[str]]:
    return [_figures_row(str(number), row, form) for number, row in enumerate(rows, 1)]


def geometry_tables(geometry: Geometry, prefix: str = "") -> list[Table]:
    """Returns the tables of the map's fit, norms, ratios and cosines, named after `prefix`."""
    copy_percent = None if geometry.copy_residual is None else 100 * geometry.copy_residual
    fit = {
        "anchors": f"{geometry.anchors}",
        "residual of the map, %": f"{100 * geometry.residual:.1f}",
        "residual of a copy, %": figure(copy_percent, ".1f"),
        "distance of W from the identity": figure(geometry.identity_distance, ".3f"),
        "the same, over a random rotation's": figure(geometry.relative_identity_distance, ".3f"),
        "largest relative change of a norm": f"{geometry.norm_change:.1e}",
    }
    norms_header = ["rows", "L1 mean", "L1 s.d.", "L2 mean", "L2 s.d."]
    norm_rows = [
        _figures_row(name, dataclasses.astuple(norms), ".3f")
        for name, norms in geometry.norms.items()
    ]
    ratio_rows = [_figures_row(name, ratios, ".3f") for name, ratios in geometry.ratios.items()]
    tables = [
        Table(f"{prefix}map", "The map", ["measure", "value"], list(fit.items())),
        Table(f"{prefix}norms", "Norms", norms_header, norm_rows),
        Table(f"{prefix}ratios", "Ratios of mean norms", ["ratio", "L1", "L2"], ratio_rows),
    ]
    if geometry.cosines:
        num_native = len(geometry.cosines[0])
        header = ["transferred", *(f"native {index + 1}" for index in range(num_native))]
        rows = _numbered_rows(geometry.cosines, ".3f")
        tables.append(Table(f"{prefix}cosines", "Cosines", header, rows))
    return tables


def memory_table(result: results.DryRunResult) -> Table:
    """Returns the memory that each program of a dry run needs on one device."""
    needs = {"weights alone": result.weight_bytes} | result.program_bytes
    rows = [
        [name, "too much" if need is None else f"{need / 2**30:.2f}"]
        for name, need in needs.items()
    ]
    header = ["program", f"GiB of each device's {result.device_bytes / 2**30:.1f}"]
    return Table("memory", "Memory", header, rows)
