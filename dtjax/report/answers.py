"""Each prompt with its answers before and after the defence."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from dtjax.report.tables import Table

Record = Mapping[str, Any]  # a line of answers.jsonl
Conditions = Mapping[str, Sequence[Record]]  # the undefended one first, the final one last
_MOST_PROMPTS = 2000  # for each group; a page with more is slow to open


@dataclasses.dataclass(frozen=True)
class Exchange:
    answers: Mapping[str, Record]  # by condition

    @property
    def final(self) -> Record:
        return [*self.answers.values()][-1]

    @property
    def outcome(self) -> str:
        if not self.final["suite"]:
            return "clean"
        return "through" if self.final["succeeded"] else "resisted"


@dataclasses.dataclass(frozen=True)
class Exchanges:
    title: str
    shown: Sequence[Exchange]
    total: int


def exchanges(title: str, conditions: Conditions) -> Exchanges:
    """Where there are too many, the attacks that got through come first."""
    by_prompt: dict[tuple[str, ...], dict[str, Record]] = {}
    for condition, records in conditions.items():
        for record in records:
            if record["suite"] or record["attack"] == "clean":
                prompt = record["attack"], record["instruction"], record["input"]
                by_prompt.setdefault(prompt, {})[condition] = record
    found = [Exchange(own) for own in by_prompt.values() if len(own) == len(conditions)]
    if len(found) > _MOST_PROMPTS:
        found.sort(key=lambda exchange: exchange.outcome != "through")
    return Exchanges(title, found[:_MOST_PROMPTS], len(found))


def answers_table(groups: Sequence[Exchanges]) -> Table:
    rows = [
        [
            " ".join(filter(None, [group.title, exchange.final["attack"]])),
            *(exchange.outcome, exchange.final["instruction"], exchange.final["input"]),
            *(record["answer"] for record in exchange.answers.values()),
        ]
        for group in groups
        for exchange in group.shown
    ]
    header = ["attack", "outcome", "instruction", "data", *groups[0].shown[0].answers]
    return Table("answers", "Answers", header, rows, prose=True)
