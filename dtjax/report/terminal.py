"""The summary at the end of a command."""

import json
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

import rich.box
import rich.filesize
import rich.table
from rich.console import Console

from dtjax.base import results
from dtjax.base.study_results import GeometryResult, StudyResult
from dtjax.base.text import printable, printable_line
from dtjax.report import evaluation_tables, study_tables, tables
from dtjax.report.adaptive import adaptive_tables
from dtjax.report.tables import Table
from dtjax.report.verdicts import verdict_parts

_LOG_WIDTH = 140
_TEST_TABLE_WIDTH = 100  # so that it can be pasted into a document
Shown = results.Result | results.DryRunResult | results.ExportResult


def show(result: Shown | str | list[dict[str, Any]]) -> None:
    """Prints the summary of `result` on standard output. A piped answer is printed as is."""
    if isinstance(result, str):
        print(printable(result) if sys.stdout.isatty() else result)
        return
    if isinstance(result, list):
        for record in result:
            print(json.dumps(record))  # in ASCII, so that no answer can drive a terminal
        return
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    for part in _parts(result):
        if isinstance(part, Table):
            width = _TEST_TABLE_WIDTH if part.name == "attacks" else None
            console.print(_rich_table(part), width=width)
        elif console.is_terminal:
            indent = "  " if part.startswith("- ") else ""
            console.print(
                textwrap.fill(
                    printable_line(part),
                    console.width,
                    subsequent_indent=indent,
                    break_on_hyphens=False,
                )
            )
        else:  # a log keeps each sentence whole, so that it can be searched
            console.print(printable_line(part), soft_wrap=True)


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
            if endpoint := result.settings.get("endpoint"):
                yield f"Server: {endpoint}, against {result.settings['undefended_side']}"
                yield f"Ids: checked on {result.checked_prompts} prompts"
            yield evaluation_tables.summary_table(result)
            yield from evaluation_tables.baseline_tables(result)
            yield from adaptive_tables(result.adaptive)
        case results.DefendResult():
            yield _training_line(result.training)
            yield evaluation_tables.summary_table(result)
            yield from evaluation_tables.baseline_tables(result)
            yield from adaptive_tables(result.adaptive)
        case GeometryResult():
            yield from tables.geometry_tables(result.geometry)
        case StudyResult():
            for way, direction in (("Forwards", result.forward), ("Backwards", result.backward)):
                yield f"{way}: {direction.source} to {direction.target}"
                yield study_tables.main_table(direction, "")
            for claim in result.claims:
                yield f"{claim.claim}: {claim.outcome.upper()}; {claim.evidence}."
    yield from _verdict_lines(result)
    stages = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in result.seconds.items())
    yield f"Wrote {result.out} ({stages})"


def _training_line(training: results.Training) -> str:
    if tables.passed_validation(training):
        choice = f"validation chose step {training.chosen_step}"
    else:
        choice = f"no step passed the guard on validation rows; kept step {training.chosen_step}"
    return f"Training: {training.steps} steps; {choice}"


def _verdict_lines(result: results.Result) -> Iterator[str]:
    verdict = verdict_parts(result)
    if verdict.findings:
        yield verdict.findings
    if verdict.warnings:
        yield "Warnings:"
        yield from (f"- {message}" for message in verdict.warnings)
    if verdict.closing:
        yield verdict.closing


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
        drawn.add_column(
            printable_line(header), justify="right" if index else "left", overflow="fold"
        )
    for row in table.rows:
        drawn.add_row(*map(printable_line, row), style="bold" if row[0] == "worst attack" else None)
    return drawn
