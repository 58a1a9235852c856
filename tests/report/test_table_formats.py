import csv
import io
import re

import markdown_it
from hypothesis import given
from hypothesis import strategies as st

from dtjax.report.table_formats import to_csv, to_latex, to_markdown
from dtjax.report.tables import Table

PIECES = [
    "=1+1",
    "@SUM(A1)",
    "-A1",
    "+",
    "\\input{x}",
    "^^5c",
    "<script>",
    "[a](b)",
    "![",
    "|",
    "&lt;",
]
PIECES += ["`", "*", "_", "%", "$", "~~", "\n", "\t", ";", ",", '"', " ", "é", "word", "http://a.b"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join)


def table(text):
    return Table("t", "T", ["a", "b"], [[text, "-0.25"]], prose=True)


@given(TEXTS)
def test_no_csv_cell_is_a_formula(text):
    written = to_csv(table(text))
    _, (cell, number) = csv.reader(io.StringIO(written, newline=""))
    assert (cell.replace("'", ""), number) == (text, "-0.25")
    for piece in re.split(r"[;\t\n]", cell):
        assert not piece.lstrip(' "').startswith(tuple("=+-@"))


@given(TEXTS)
def test_markdown_renders_as_the_same_text(text):
    tokens = markdown_it.MarkdownIt("js-default", {"html": True}).parse(to_markdown(table(text)))
    _, _, cell, _ = (token for token in tokens if token.type == "inline")
    assert {child.type for child in cell.children} <= {"text"}
    assert "".join(child.content for child in cell.children) == " ".join(text.split())


@given(TEXTS)
def test_latex_has_no_command_but_its_own_escapes(text):
    row = to_latex(table(text)).split("\\midrule\n")[1].split(" & -0.25")[0]
    rest = re.sub(r"\\[&%$#_{}]|\\text[a-z]+\{\}|\{[\[*]\}", "", row)
    assert not set(rest) & set("\\{}&%$#_^~[\n")
