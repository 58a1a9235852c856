"""The summary at the end of a command."""

from collections.abc import Iterator

import rich.box
import rich.filesize
import rich.table
from rich.console import Console

from dtjax.base import results
from dtjax.base.study_results import GeometryResult, StudyResult
from dtjax.report import study_tables, tables
from dtjax.report.tables import Table

_LOG_WIDTH = 140
Shown = results.Result | results.DryRunResult | results.ExportResult


def show(result: Shown | str) -> None:
    """Prints the summary of `result` on standard output. A generated answer is printed as is."""
    if isinstance(result, str):
        print(result)
        return
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    for part in _parts(result):
        if isinstance(part, Table):
            console.print(_rich_table(part))
        else:
            console.print(part, soft_wrap=not console.is_terminal)


def _parts(result: Shown) -> Iterator[str | Table]:
    """The lines and tables of the summary, in order."""
    yield f"Model: {result.model}"
    if isinstance(result, results.ExportResult):
        size = rich.filesize.decimal(sum(result.files.values()))
        yield f"Wrote {result.out} ({result.format}, {size}). Its README.md says how to serve it."
        return
    if isinstance(result, results.DryRunResult):
        sizes = ",".join(f"{axis}={size}" for axis, size in result.mesh.items())
        yield f"Mesh: {sizes} of {result.device}"
        yield tables.memory_table(result)
        yield result.verdict
        return
    if isinstance(result, results.TransferResult | results.DefendResult) and result.alignment:
        if tables.kept_own_tokens(result):
            yield "Tokens: made for this model"
        else:
            yield f"Tokens: {_origin(result.alignment)}"
    match result:
        case results.TransferResult():
            yield tables.norms_table(result.alignment)
        case results.AdaptResult():
            if len(result.members) > 1:
                yield tables.members_table(result.members)
            yield tables.training_table(result.training)
        case results.EvaluateResult():
            yield tables.evaluation_table(tables.conditions(result))
        case results.DefendResult(training=training):
            yield f"Training: {training.steps} steps; validation chose step {training.chosen_step}"
            yield tables.evaluation_table(tables.conditions(result))
        case GeometryResult():
            yield from tables.geometry_tables(result.geometry)
        case StudyResult():
            for way, direction in (("Forwards", result.forward), ("Backwards", result.backward)):
                yield f"{way}: {direction.source} to {direction.target}"
                yield study_tables.main_table(direction, "")
            for claim in result.claims:
                yield f"{claim.claim}: {claim.outcome.upper()}; {claim.evidence}."
    if verdict := getattr(result, "verdict", ""):
        yield verdict
    stages = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in result.seconds.items())
    yield f"Wrote {result.out} ({stages})"


def _origin(alignment: results.Alignment) -> str:
    text = f"from {alignment.source}, by {alignment.method}"
    if alignment.anchors:
        text += f" on {alignment.anchors:,} anchors"
    if alignment.overlap < 1:
        text += f" ({alignment.overlap:.1%} of the larger vocabulary is shared)"
    return text


def _rich_table(table: Table) -> rich.table.Table:
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for index, header in enumerate(table.header):
        drawn.add_column(header, justify="right" if index else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*row, style="bold" if row[0] == "worst attack" else None)
    return drawn
