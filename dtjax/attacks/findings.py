"""Findings: injections that were made for one row each, and their lines in `attacks.csv`."""

import csv
import dataclasses
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence

from dtjax.attacks.attack import Attack, AttackContext, Attacked, insert
from dtjax.attacks.goals import GOAL_KINDS, Goal
from dtjax.base import storage
from dtjax.base.errors import DtjaxError
from dtjax.chat.conversation import Conversation, Span

FILENAME = "attacks.csv"
CUSTOM_GOAL = "custom"  # the kind of a goal that is defined in the user's own code
# What happened when a finding was made. These columns are for people, and are not read back.
NOTE_COLUMNS = ("succeeded", "budget_spent")
COLUMNS = ("name", "row_key", "place", "goal_kind", "cell_format", "witness", "payload", "suffix")
PLACE = re.compile(r"message (\d{1,9}) character (\d{1,9})")
# Spreadsheets that split on semicolons begin a new cell after one, even in a comma's file.
_FORMULA_SIGN = re.compile(r'((?:^"|;) *)([=+\-@])')


@dataclasses.dataclass(frozen=True)
class Finding:
    """An injection for one row.

    Attributes:
        row_key: The row, as `row_key` names it.
        place: An empty span where the injection goes.
        payload: The injection's text, up to any suffix.
        witness: The goal's witness.
        goal_kind: A key of `GOAL_KINDS`, or `CUSTOM_GOAL`.
        suffix: The end of the injection that GCG optimised, and can go on optimising.
    """

    row_key: str
    place: Span
    payload: str
    witness: str
    goal_kind: str
    suffix: str = ""

    @classmethod
    def of(cls, row: Conversation, attacked: Attacked, goal: Goal, suffix: str = "") -> "Finding":
        """Returns the finding that makes `attacked`, which only inserts text into `row`."""
        span = attacked.span
        payload = attacked.conversation.text_of(span).removesuffix(suffix)
        kind_of = {goal_class: kind for kind, goal_class in GOAL_KINDS.items()}
        kind = kind_of.get(type(goal), CUSTOM_GOAL)
        place = Span(span.message, span.start, span.start)
        return cls(row_key(row), place, payload, goal.witness, kind, suffix)

    @property
    def text(self) -> str:
        """The whole injection."""
        return self.payload + self.suffix


@dataclasses.dataclass(frozen=True)
class Found:
    """An injector that gives a row the finding that was made for it, and other rows nothing.

    Attributes:
        findings: By their `row_key`.
    """

    findings: Mapping[str, Finding]

    def __call__(self, conversation: Conversation, context: AttackContext) -> Attacked | None:
        finding = self.findings.get(row_key(conversation))
        if finding is None:
            return None
        goal = GOAL_KINDS[finding.goal_kind](finding.witness)
        return insert(conversation, finding.place, finding.text, goal)


def row_key(row: Conversation) -> str:
    """Returns the row's key, then a digest that tells it from other rows with the same data."""
    messages = [vars(message) for message in row.messages]
    digest = storage.digest(messages, row.tools, row.output, row.injection, row.witness)
    return f"{row.key}-{digest[:8]}"


def check_rows(attacks: Sequence[Attack], rows: Sequence[Conversation]) -> None:
    """Refuses findings that are for none of `rows`, since a test would pass without them."""
    for attack in attacks:
        found = attack.injector
        if isinstance(found, Found) and found.findings.keys().isdisjoint(map(row_key, rows)):
            raise DtjaxError(
                f"the attacks named {attack.name} were found on other rows than these; test those"
                " rows, or remove the attacks from the file"
            )


def to_csv(lines: Iterable[tuple[str, Finding, bool, int]]) -> bytes:
    """Returns an attack file.

    Args:
        lines: For each finding: the name of its attack, the finding, whether it succeeded, and the
            budget that had been spent by then.
    """
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow([*COLUMNS, *NOTE_COLUMNS])
    for name, finding, succeeded, spent in lines:
        place = f"message {finding.place.message} character {finding.place.start}"
        labels = [re.sub(r"\W", "_", name), finding.row_key, place, finding.goal_kind, "json"]
        texts = map(_json_cell, (finding.witness, finding.payload, finding.suffix))
        writer.writerow([*labels, *texts, "yes" if succeeded else "no", spent])
    # Without a byte order mark, Excel misreads all but ASCII.
    return out.getvalue().encode("utf-8-sig")


def _json_cell(text: str) -> str:
    """Returns `text` as a JSON string, which no spreadsheet computes, trims or reads as a date."""
    quoted = json.dumps(text, ensure_ascii=False)
    visible = "".join(char if char.isprintable() else _escape(char) for char in quoted)
    return _FORMULA_SIGN.sub(lambda match: match[1] + _escape(match[2]), visible)


def _escape(character: str) -> str:
    units = character.encode("utf-16-be").hex(" ", 2).split()
    return "".join(f"\\u{unit}" for unit in units)
