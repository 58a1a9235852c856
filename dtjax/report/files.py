"""A result as files: one offline page, and its tables and charts for other documents."""

from collections.abc import Mapping

from dtjax.base import results
from dtjax.report.cases import Conditions, answers_table, cases_of
from dtjax.report.table_formats import FORMATS
from dtjax.report.tables import Table

_MOST_ANSWERS_IN_A_TABLE = 2000


def report_files(result: results.Result, groups: Mapping[str, Conditions]) -> dict[str, bytes]:
    """Renders the report of `result`. A result without a verdict has none.

    Args:
        result: What a command returned, with its secrets masked.
        groups: The answers to show, masked too, by the title of their group.

    Returns:
        The content of each file, by its path in the run folder.
    """
    if not hasattr(result, "verdict"):
        return {}
    from dtjax.report import contents, page  # matplotlib is slow to import

    sections = contents.sections(result)
    cases = cases_of(groups)
    conditions = list(next(iter(groups.values()), ()))
    files = {"report.html": page.render(result, sections, cases, conditions).encode()}
    parts = [part for section in sections for part in section.parts]
    if cases:
        parts.append(answers_table(cases[:_MOST_ANSWERS_IN_A_TABLE], conditions))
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
