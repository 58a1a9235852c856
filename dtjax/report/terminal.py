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
from dtjax.report import evaluation_tables, study_tables, tables, verdicts
from dtjax.report.adaptive import adaptive_tables
from dtjax.report.tables import Table

_LOG_WIDTH = 140
_TEST_TABLE_WIDTH = 100  # so that it can be pasted into a document
Shown = results.Result | results.DryRunResult | results.ExportResult


class _Command(str):
    """A command line, which is never wrapped, so that it can be pasted."""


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
        elif console.is_terminal and not isinstance(part, _Command):
            indent = "  " if part.startswith(("- ", "Note: ")) else ""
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
        yield from result.plan.text.splitlines() if result.plan else ()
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
            yield from _test_parts(result)
        case results.DefendResult():
            yield _training_line(result.training)
            yield from _test_parts(result)
        case GeometryResult():
            yield from tables.geometry_tables(result.geometry)
        case StudyResult():
            for way, direction in (("Forwards", result.forward), ("Backwards", result.backward)):
                yield f"{way}: {direction.source} to {direction.target}"
                yield study_tables.main_table(direction, "")
            for claim in result.claims:
                yield f"{claim.claim}: {claim.outcome.upper()}; {claim.evidence}."
    stages = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in result.seconds.items())
    if counts := result.token_counts:
        distinct = counts.get("distinct", 0)
        yield f"Computed {counts['computed']:,} tokens, for {distinct:,} distinct ones"
    yield f"Wrote {result.out} ({stages})"
    if isinstance(result, results.JudgedResult):
        yield from _verdict_lines(result)
    elif isinstance(result, StudyResult | GeometryResult):
        yield result.verdict


def _training_line(training: results.Training) -> str:
    if tables.passed_validation(training):
        choice = f"validation chose step {training.chosen_step}"
    else:
        choice = f"no step passed the guard on validation rows; kept step {training.chosen_step}"
    return f"Training: {training.steps} steps; {choice}"


def _test_parts(result: evaluation_tables.Tested) -> Iterator[str | Table]:
    if result.sensitive_tools:
        yield f"Sensitive tools: {', '.join(result.sensitive_tools)}"
    yield evaluation_tables.summary_table(result)
    yield from evaluation_tables.dojo_tables(result)
    yield from evaluation_tables.baseline_tables(result)
    yield from adaptive_tables(result.adaptive)
    coverage = result.coverage
    if attacked := [f"{goal} {covered.rows}" for goal, covered in coverage.items() if covered.rows]:
        yield f"Rows attacked, by goal: {', '.join(attacked)}"
    for goal, covered in coverage.items():
        if covered.applies and not covered.rows:
            yield f"Not attacked: {goal}, because {covered.reason}"
    if idle := [goal for goal, covered in coverage.items() if not covered.applies]:
        yield f"Goals that do not apply: {', '.join(idle)}"


def _verdict_lines(result: results.JudgedResult) -> Iterator[str]:
    """The verdict ends with one piece of advice. The report has the cure of every finding."""
    yield ""
    yield f"{result.outcome}. {verdicts.meaning(result)}"
    for number, reason in enumerate(result.reasons):
        yield f"- {verdicts.sentence(f'{reason.message}.' if number else reason.text)}"
    for note in verdicts.notes(result):
        yield f"Note: {note.message}."
    if result.next_command:
        yield f"Next: {verdicts.next_step(result)}"
        yield _Command(f"  {result.next_command}")
    elif not (result.reasons and result.reasons[0].cure):
        yield f"Next: {verdicts.next_step(result)}"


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
