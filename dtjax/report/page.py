"""`report.html`: one page that fetches nothing, and runs no script but its own."""

import base64
import hashlib
import importlib.resources
from collections.abc import Sequence
from typing import Any

import jinja2
from markupsafe import Markup

from dtjax.base import results
from dtjax.base.text import printable
from dtjax.report import glossary, overview, verdicts
from dtjax.report.bars import bars_of
from dtjax.report.case_data import case_data
from dtjax.report.cases import Case
from dtjax.report.contents import Section
from dtjax.report.evaluation_tables import Tested, coverage_tables
from dtjax.report.tables import Table, conditions

_FILES = importlib.resources.files("dtjax.report")


def _as_shown(value: object) -> str:
    """Everything that the page prints passes through here, before its HTML is escaped."""
    return value if isinstance(value, Markup) else printable(str(value))


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("dtjax.report", "."),
    autoescape=True,
    finalize=_as_shown,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"base64": _base64, "sentence": verdicts.sentence}
_TEMPLATES.tests["table"] = lambda part: isinstance(part, Table)


def render(
    result: results.Result,
    sections: Sequence[Section],
    cases: Sequence[Case],
    condition_names: Sequence[str],
) -> str:
    """Returns the page.

    Args:
        result: What a command returned.
        sections: Its tables and charts, the main ones first.
        cases: Its conversations, the worst first.
        condition_names: The conditions that answered them, the final one last.
    """
    script = (_FILES / "cases.js").read_text("utf-8")
    data, num_shown = case_data(cases)
    finals = [turn.final for case in cases for turn in case.exchanges if turn.final]
    return _TEMPLATES.get_template("page.html.j2").render(
        result=result,
        tested=overview.tested(result),
        decision=_decision(result) if isinstance(result, results.JudgedResult) else None,
        bars=bars_of(result),
        test=_test(result, finals) if isinstance(result, Tested) else None,
        sections=[section for section in sections if section.title],
        terms=glossary.TERMS,
        conditions=condition_names,
        has_masks=any("masked" in record for record in finals),
        num_cases=len(cases),
        num_shown=num_shown,
        case_data=Markup(data),
        script=Markup(script),
        script_hash=Markup(_base64(hashlib.sha256(script.encode()).digest())),
    )


def _decision(result: results.JudgedResult) -> dict[str, Any]:
    return {
        "meaning": verdicts.meaning(result),
        "notes": verdicts.notes(result),
        "next_step": verdicts.next_step(result),
    }


def _test(result: Tested, finals: Sequence[Any]) -> dict[str, Any]:
    """Returns what only a test's page says. `finals` are the final condition's records."""
    has_tasks = not all(record.get("turns") for record in finals)
    num_cut = sum(record.get("ending") == "cut" for record in finals)
    return {
        "cost": overview.cost(result),
        "method": overview.method(result, has_tasks, num_cut),
        "coverage": coverage_tables(result),
        "not_covered": overview.not_covered(result),
        "attacks": glossary.attack_meanings([*conditions(result).values()][-1].attacks),
    }
