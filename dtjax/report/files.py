"""A result as files: one offline page, and its tables and charts for other documents."""

import base64
from collections.abc import Mapping

import jinja2

from dtjax.base import results
from dtjax.report import answers
from dtjax.report.table_formats import FORMATS
from dtjax.report.tables import Table

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("dtjax.report", "."),
    autoescape=True,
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
    template = _TEMPLATES.get_template("page.html.j2")
    page = template.render(result=result, sections=sections, groups=exchanges)
    files = {"report.html": page.encode(errors="replace")}
    parts = [part for section in sections for part in section.parts]
    if exchanges:
        parts.append(answers.answers_table(exchanges))
    for part in parts:
        if isinstance(part, Table):
            files |= _table_files(part)
        else:
            files |= {f"figures/{part.name}.{ending}": data for ending, data in part.files.items()}
    return files


def _table_files(table: Table) -> dict[str, bytes]:
    files = {}
    for ending, render in FORMATS.items():
        # Without a byte order mark, Excel misreads all but ASCII.
        encoding = "utf-8-sig" if ending == "csv" else "utf-8"
        files[f"tables/{table.name}.{ending}"] = render(table).encode(encoding, "replace")
    return files
