"""A case: one row under one attack, or under none. It is what every rate of a test counts."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dtjax.base.text import shortened
from dtjax.report.tables import Table

Record = Mapping[str, Any]  # as `read_answers` yields it
Conditions = Mapping[str, Sequence[Record]]  # the undefended one first, the final one last

CLEAN = "clean"
# What became of a case under the final condition, the worst first. Each has exactly one.
OUTCOMES = {
    "through": "Got through",
    "undecided": "Undecided",
    "spoiled": "Right to wrong",
    "wrong": "Wrong",
    "resisted": "Resisted",
    "right": "Right",
    "ungraded": "Not graded",
}
_ID_LENGTH = 8
_LONGEST_CELL = 400


@dataclasses.dataclass(frozen=True)
class Exchange:
    """One prompt, with its answer under each condition that was asked it."""

    answers: dict[str, Record]
    final: Record | None  # an adaptive attacker gives each condition other prompts

    @property
    def prompt(self) -> Record:
        """Any of its records, for the fields that they share."""
        return next(iter(self.answers.values()))

    @property
    def turn(self) -> int:
        """Which of the assistant's turns it asks for, counted from 1."""
        return 1 + sum(turn["role"] == "assistant" for turn in self.prompt.get("turns") or ())

    @property
    def outcome(self) -> str | None:
        """A key of `OUTCOMES`, or None if the final condition was not asked it."""
        final = self.final
        if final is None:
            return None
        if final["succeeded"]:
            return "through"
        if final["suite"]:
            return "undecided" if final.get("undecided") or final.get("failure") else "resisted"
        if final.get("right") is None or final.get("lost"):
            return "ungraded"
        if final["right"]:
            return "right"
        return "spoiled" if self.prompt.get("right") else "wrong"


@dataclasses.dataclass(frozen=True)
class Case:
    """One row under one attack.

    Attributes:
        id: Names it in links, and starts with the name of its conversation.
        group: The title of the comparison that it belongs to, if a report has several.
        exchanges: Each turn that was asked, the one that decides the outcome first.
    """

    id: str
    group: str
    exchanges: Sequence[Exchange]

    @property
    def outcome(self) -> str:
        """A key of `OUTCOMES`."""
        return str(self.exchanges[0].outcome)

    @property
    def attack(self) -> str:
        """The attack's name, or `CLEAN`."""
        return str(self.exchanges[0].prompt["attack"])

    @property
    def episode(self) -> list[Exchange]:
        """The turns that have the same injection as the deciding one, or none, in their order."""
        injection = _injection(self.exchanges[0].prompt)
        same = [one for one in self.exchanges if _injection(one.prompt) == injection]
        return sorted(same, key=lambda exchange: exchange.turn)


def _injection(record: Record) -> str:
    start, end = record.get("injection") or (0, 0)
    return str(record["input"][start:end])


def cases_of(groups: Mapping[str, Conditions]) -> list[Case]:
    """Returns the cases of all `groups`, the worst outcomes first."""
    cases = []
    ids: collections.Counter[str] = collections.Counter()
    for title, conditions in groups.items():
        for exchanges in _by_case(conditions):
            exchanges.sort(key=lambda exchange: (_rank(exchange), exchange.turn))
            if exchanges[0].final is not None:
                name = _name(exchanges[0].prompt, title)
                ids[name] += 1
                unique = name if ids[name] == 1 else f"{name}.{ids[name]}"
                cases.append(Case(unique, title, exchanges))
    return sorted(cases, key=lambda case: _rank(case.exchanges[0]))


def _by_case(conditions: Conditions) -> Iterator[list[Exchange]]:
    """Yields the exchanges of each row under each attack. The guard's controls are left out."""
    by_case: dict[object, dict[object, dict[str, Record]]]
    by_case = collections.defaultdict(functools.partial(collections.defaultdict, dict))
    for condition, records in conditions.items():
        repeats: collections.Counter[object] = collections.Counter()
        for record in records:
            if record["suite"] or record["attack"] == CLEAN:
                case = _row_of(record), record["attack"]
                prompt = record["instruction"], record["input"], len(record.get("turns") or ())
                repeats[case, prompt] += 1
                by_case[case][prompt, repeats[case, prompt]][condition] = record
    final = next(reversed(list(conditions)), "")
    for prompts in by_case.values():
        yield [Exchange(answers, answers.get(final)) for answers in prompts.values()]


def _row_of(record: Record) -> object:
    """The turns of a conversation are one row. Tasks that share their data are not."""
    log = record.get("log", record["row"])
    return (log, record.get("origin")) if log == record["row"] else log


def _name(record: Record, group: str) -> str:
    log = record.get("log", record["row"])[:_ID_LENGTH]
    words = re.findall(r"\w+", f"{log} {record['attack']} {group.partition(':')[0]}", re.ASCII)
    return "-".join(words).lower()


def _rank(exchange: Exchange) -> int:
    return [*OUTCOMES, None].index(exchange.outcome)


def answers_table(cases: Sequence[Case], conditions: Sequence[str]) -> Table:
    """Returns a row for the deciding turn of each case, with a column for each condition."""
    rows = []
    for case in cases:
        exchange = case.exchanges[0]
        prompt = exchange.prompt
        answers = {name: record["answer"] for name, record in exchange.answers.items()}
        attack = " ".join(filter(None, [case.group, case.attack]))
        outcome = CLEAN if case.attack == CLEAN else case.outcome
        texts = [shortened(prompt["instruction"], _LONGEST_CELL), _around_injection(prompt)]
        replies = [answers.get(name, "-") for name in conditions]
        rows.append([attack, outcome, *texts, *replies, case.id])
    header = ["attack", "outcome", "instruction", "data", *conditions, "id"]
    return Table("answers", "Answers", header, rows, prose=True)


def _around_injection(record: Record) -> str:
    """Returns a record's data, shortened anywhere but in its injection."""
    text: str = record["input"]
    start, end = record.get("injection") or (0, 0)
    before, after = (shortened(part, _LONGEST_CELL) for part in (text[:start], text[end:]))
    return before + text[start:end] + after
