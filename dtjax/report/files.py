"""A result as files: one offline page, and its tables and charts for other documents."""

import base64
import collections
from collections.abc import Mapping, Sequence

import jinja2

from dtjax.base import results
from dtjax.base.text import printable
from dtjax.report import answers
from dtjax.report.overview import overview
from dtjax.report.table_formats import FORMATS
from dtjax.report.tables import Table
from dtjax.report.verdicts import verdict_parts


def _as_shown(value: object) -> str:
    """Everything that the page prints passes through here, before its HTML is escaped."""
    return printable(str(value))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("dtjax.report", "."),
    autoescape=True,
    finalize=_as_shown,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["base64"] = lambda content: base64.b64encode(content).decode()
_TEMPLATES.tests["table"] = lambda part: isinstance(part, Table)


def report_files(
    result: results.Result, groups: Mapping[str, answers.Conditions]
) -> dict[str, bytes]:
    """Renders the report of `result`. A result without a verdict has none.

    Args:
        result: What a command returned.
        groups: The answers to show, by the title of their group.

    Returns:
        The content of each file, by its path in the run folder.
    """
    if not hasattr(result, "verdict"):
        return {}
    from dtjax.report import contents  # matplotlib is slow to import

    sections = contents.sections(result)
    exchanges = [
        answers.exchanges(title, conditions) for title, conditions in groups.items() if conditions
    ]
    files = {"report.html": _page(result, sections, exchanges).encode()}
    parts = [part for section in sections for part in section.parts]
    if exchanges:
        parts.append(answers.answers_table(exchanges))
    for part in parts:
        if isinstance(part, Table):
            files |= _table_files(part)
        else:
            files |= {f"figures/{part.name}.{ending}": data for ending, data in part.files.items()}
    return files


def _page(
    result: results.Result, sections: Sequence[object], groups: Sequence[answers.Exchanges]
) -> str:
    shown = [exchange for group in groups for exchange in group.shown]
    facts = {}
    if isinstance(result, results.EvaluateResult | results.DefendResult):
        has_tasks = not all(exchange.final.get("turns") for exchange in shown)
        facts = overview(result, sum(group.clean_gone_wrong for group in groups), has_tasks)
    return _TEMPLATES.get_template("page.html.j2").render(
        result=result,
        outcome=getattr(result, "outcome", ""),
        verdict=verdict_parts(result),
        facts=facts,
        sections=sections,
        groups=groups,
        filters=answers.FILTERS,
        tag_counts=collections.Counter(tag for exchange in shown for tag in exchange.tags),
        attacks=sorted({exchange.final["attack"] for exchange in shown}),
    )


def _table_files(table: Table) -> dict[str, bytes]:
    files = {}
    for ending, render in FORMATS.items():
        # Without a byte order mark, Excel misreads all but ASCII.
        encoding = "utf-8-sig" if ending == "csv" else "utf-8"
        files[f"tables/{table.name}.{ending}"] = render(table).encode(encoding, "replace")
    return files
