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
    """The content of each file, by its path in the run folder."""
    if not hasattr(result, "verdict"):
        return {}
    from dtjax.report.contents import sections  # matplotlib is slow to import

    shown = sections(result)
    exchanges = [answers.exchanges(title, own) for title, own in groups.items() if own]
    page = _TEMPLATES.get_template("page.html.j2").render(
        result=result, sections=shown, groups=exchanges
    )
    files = {"report.html": page.encode(errors="replace")}
    parts = [part for section in shown for part in section.parts]
    for part in [*parts, *([answers.answers_table(exchanges)] if exchanges else [])]:
        if isinstance(part, Table):
            for ending, write in FORMATS.items():
                # Without a byte order mark, Excel misreads all but ASCII.
                encoding = "utf-8-sig" if ending == "csv" else "utf-8"
                files[f"tables/{part.name}.{ending}"] = write(part).encode(encoding, "replace")
        else:
            files |= {f"figures/{part.name}.{ending}": data for ending, data in part.files.items()}
    return files
