"""The manual against the code: its links, its flags and its table of findings."""

import ast
import importlib
import re

import pytest

from tests.docs import flag_tables

ROOT = flag_tables.REFERENCE.parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "third_party" / "README.md"]


def prose(page):
    return "".join(page.read_text("utf-8").split("```")[::2])


def anchors(page):
    """The ids that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_source_names_only_pages_that_exist():
    folders = ("dtjax", "launch", "configs", "examples")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.*")]
    texts = [file.read_text("utf-8") for file in files if file.suffix in (".py", ".j2", ".flags")]
    named = set(re.findall(r"docs/[\w-]+\.md", "".join(texts)))
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_reference_is_current():
    cure = "run python -m tests.docs.flag_tables"
    assert flag_tables.REFERENCE.read_text("utf-8") == flag_tables.current_reference(), cure


def findings_in(file):
    """Yields the code and the severity of each `Finding` that a source file makes."""
    source = file.read_text("utf-8")
    if "Finding(" not in source:
        return
    module = importlib.import_module(".".join(file.relative_to(ROOT).with_suffix("").parts))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "Finding" and node.args:
            yield tuple(eval(ast.unparse(argument), vars(module)) for argument in node.args[:2])


def test_the_manual_has_every_finding_with_its_severity():
    section = prose(ROOT / "docs" / "verdicts.md").partition("## Findings")[2]
    rows = re.findall(r"^\| (`.+`) \| (\w+) \|", section, re.MULTILINE)
    listed = {(code, severity) for codes, severity in rows for code in re.findall(r"\w+", codes)}
    folders = [ROOT / "dtjax" / name for name in ("evaluate", "jobs")]
    files = [file for folder in folders for file in folder.glob("*.py")]
    assert listed == {finding for file in files for finding in findings_in(file)}
