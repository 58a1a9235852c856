"""A table as CSV, Markdown and LaTeX. In each, a cell's text can be nothing but text."""

import csv
import io
import re
from collections.abc import Sequence

from dtjax.report.tables import Table

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
# Spreadsheets that split on semicolons or tabs begin a new cell after one, even in a comma's file.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])")
_NUMBER = re.compile(r"-(\d+(\.\d+)?)?")
_MARKDOWN = re.compile(r"[\\`*_{}\[\]<>|&~$#!@]|:(?=//)|(?<=www)\.")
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
    return " ".join(_CONTROL.sub("", text).split())


def to_csv(table: Table) -> str:
    def cell(text: str) -> str:
        return text if _NUMBER.fullmatch(text) else _FORMULA.sub(r"\1'", _CONTROL.sub("", text))

    out = io.StringIO()
    csv.writer(out).writerows(map(cell, row) for row in (table.header, *table.rows))
    return out.getvalue()


def to_markdown(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = (_MARKDOWN.sub(r"\\\g<0>", _one_line(cell)) for cell in cells)
        return f"| {' | '.join(escaped)} |\n"

    rule = "|---" + ("|---" if table.prose else "|--:") * (len(table.header) - 1) + "|\n"
    return line(table.header) + rule + "".join(map(line, table.rows))


def to_latex(table: Table) -> str:
    """For `\\input`, with booktabs, and longtable where the cells are prose."""

    def line(cells: Sequence[str]) -> str:
        return " & ".join(_one_line(c).translate(str.maketrans(_LATEX)) for c in cells) + " \\\\\n"

    count = len(table.header)
    kind = "longtable" if table.prose else "tabular"
    columns = (
        f"p{{{0.8 / count:.2f}\\linewidth}}" * count if table.prose else "l" + "r" * (count - 1)
    )
    return (
        f"\\begin{{{kind}}}{{{columns}}}\n\\toprule\n{line(table.header)}\\midrule\n"
        f"{''.join(map(line, table.rows))}\\bottomrule\n\\end{{{kind}}}\n"
    )


FORMATS = {"csv": to_csv, "md": to_markdown, "tex": to_latex}
