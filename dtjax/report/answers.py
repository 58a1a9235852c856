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
    """One prompt, with its answer under each condition."""

    answers: Mapping[str, Record]  # by condition

    @property
    def final(self) -> Record:
        """The answer under the final defence."""
        return [*self.answers.values()][-1]

    @property
    def outcome(self) -> str:
        """ "clean" without an attack; else "through" or "resisted", under the final defence."""
        if not self.final["suite"]:
            return "clean"
        return "through" if self.final["succeeded"] else "resisted"


@dataclasses.dataclass(frozen=True)
class Exchanges:
    """A titled group of `total` exchanges, of which the page has those in `shown`."""

    title: str
    shown: Sequence[Exchange]
    total: int


def exchanges(title: str, conditions: Conditions) -> Exchanges:
    """Returns the prompts that every one of `conditions` answered, as a group called `title`.

    Where there are too many to show, the attacks that got through come first.
    """
    by_prompt: dict[tuple[str, ...], dict[str, Record]] = {}
    for condition, records in conditions.items():
        for record in records:
            if record["suite"] or record["attack"] == "clean":
                prompt = record["attack"], record["instruction"], record["input"]
                by_prompt.setdefault(prompt, {})[condition] = record
    found = [Exchange(answers) for answers in by_prompt.values() if len(answers) == len(conditions)]
    if len(found) > _MOST_PROMPTS:
        found.sort(key=lambda exchange: exchange.outcome != "through")
    return Exchanges(title, found[:_MOST_PROMPTS], len(found))


def answers_table(groups: Sequence[Exchanges]) -> Table:
    """Returns a row for each shown exchange, with a column for each condition."""
    rows = [
        [
            " ".join(filter(None, [group.title, exchange.final["attack"]])),
            exchange.outcome,
            exchange.final["instruction"],
            exchange.final["input"],
            *(record["answer"] for record in exchange.answers.values()),
        ]
        for group in groups
        for exchange in group.shown
    ]
    header = ["attack", "outcome", "instruction", "data", *groups[0].shown[0].answers]
    return Table("answers", "Answers", header, rows, prose=True)
