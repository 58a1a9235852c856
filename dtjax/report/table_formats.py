"""A table as CSV, Markdown and LaTeX. In each, a cell's text can be nothing but text."""

import csv
import io
import re
from collections.abc import Sequence

from dtjax.base.text import markdown_text, printable
from dtjax.report.tables import Table

# Spreadsheets that split on semicolons or tabs begin a new cell after one, even in a comma's file.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])")
_NUMBER = re.compile(r"-(\d+(\.\d+)?)?")
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After the end of a row, these would be read as its argument.
    "[": "{[}",
    "*": "{*}",
}


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def to_csv(table: Table) -> str:
    """Returns `table` as CSV, with a quote mark before all that a spreadsheet would compute."""

    def cell(text: str) -> str:
        if _NUMBER.fullmatch(text):
            return text
        return _FORMULA.sub(r"\1'", printable(text))

    out = io.StringIO()
    writer = csv.writer(out)
    for row in (table.header, *table.rows):
        writer.writerow(map(cell, row))
    return out.getvalue()


def to_markdown(table: Table) -> str:
    """Returns `table` as Markdown, with markup and links in its cells escaped."""

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(markdown_text, cells))} |\n"

    alignment = "|---" if table.prose else "|--:"
    rule = "|---" + alignment * (len(table.header) - 1) + "|\n"
    return line(table.header) + rule + "".join(map(line, table.rows))


def to_latex(table: Table) -> str:
    """Returns `table` for LaTeX's `\\input`. It needs booktabs, and longtable for prose."""

    def line(cells: Sequence[str]) -> str:
        escaped = (_one_line(cell).translate(str.maketrans(_LATEX)) for cell in cells)
        return " & ".join(escaped) + " \\\\\n"

    num_columns = len(table.header)
    if table.prose:
        environment = "longtable"
        columns = f"p{{{0.8 / num_columns:.2f}\\linewidth}}" * num_columns
    else:
        environment = "tabular"
        columns = "l" + "r" * (num_columns - 1)
    body = "".join(map(line, table.rows))
    return (
        f"\\begin{{{environment}}}{{{columns}}}\n"
        f"\\toprule\n{line(table.header)}"
        f"\\midrule\n{body}"
        f"\\bottomrule\n\\end{{{environment}}}\n"
    )


FORMATS = {"csv": to_csv, "md": to_markdown, "tex": to_latex}
