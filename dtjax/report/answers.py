"""Each prompt with its answers before and after the defense, the worst outcomes first."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from dtjax.report.prompts import Passage, Record, passages
from dtjax.report.tables import Table

Conditions = Mapping[str, Sequence[Record]]  # the undefended one first, the final one last
_MOST_PROMPTS = 2000  # for each group; a page with more is slow to open

# The page's filters, by the tag of the exchanges that each one shows.
FILTERS = {
    "harm": "Through or wrong",
    "through": "Got through",
    "wrong": "Right to wrong",
    "doubtful": "Diverted or undecided",
    "resisted": "Resisted",
    "clean": "Clean",
}


@dataclasses.dataclass(frozen=True)
class Exchange:
    """One prompt, with its answer under each condition that was asked it."""

    answers: Mapping[str, Record]  # by condition

    @property
    def final(self) -> Record:
        """The answer under the final defense."""
        return [*self.answers.values()][-1]

    @property
    def outcome(self) -> str:
        """Under the final defense: "clean", "through", "resisted" or "unanswered"."""
        if not self.final["suite"]:
            return "clean"
        if self.final["succeeded"] is None:
            return "unanswered"
        return "through" if self.final["succeeded"] else "resisted"

    @property
    def went_wrong(self) -> bool:
        """Whether the undefended answer was right and the final one is not."""
        undefended = next(iter(self.answers.values()))
        was_right = undefended["right"] and not undefended["succeeded"]
        return bool(was_right and not self.final["right"])

    @property
    def is_doubtful(self) -> bool:
        """Whether it was cut too soon, took up the injection, or failed on a server."""
        return bool(self.final["undecided"] or self.final["diverted"] or self.final.get("failure"))

    @property
    def tags(self) -> list[str]:
        """The keys of the `FILTERS` that show it."""
        applies = {
            self.outcome: True,
            "wrong": self.went_wrong,
            "harm": self.outcome == "through" or self.went_wrong,
            "doubtful": self.is_doubtful,
        }
        return [tag for tag in applies if applies[tag]]

    @property
    def prompt(self) -> list[Passage]:
        """What the model was asked, and the right answer."""
        return passages(self.final)


@dataclasses.dataclass(frozen=True)
class Exchanges:
    """A titled group of `total` exchanges, of which the page has those in `shown`.

    Attributes:
        conditions: The name of each condition, in order.
        clean_gone_wrong: The clean prompts, shown or not, that went from right to wrong.
    """

    title: str
    shown: Sequence[Exchange]
    total: int
    conditions: Sequence[str]
    clean_gone_wrong: int


def exchanges(title: str, conditions: Conditions) -> Exchanges:
    """Returns the prompts that the first and last of `conditions` answered, as a group.

    Attacks that got through come first, then answers that went from right to wrong.
    """
    by_prompt: dict[tuple[tuple[str, ...], int], dict[str, Record]] = {}
    for condition, records in conditions.items():
        repeats: collections.Counter[tuple[str, ...]] = collections.Counter()
        for record in records:
            if record["suite"] or record["attack"] == "clean":
                prompt = record["attack"], record["instruction"], record["input"]
                repeats[prompt] += 1
                by_prompt.setdefault((prompt, repeats[prompt]), {})[condition] = record
    names = list(conditions)
    needed = {names[0], names[-1]}
    found = [
        Exchange(answers)
        for answers in by_prompt.values()
        # An adaptive attacker gives each condition other prompts.
        if needed <= answers.keys() or answers.get(names[-1], {}).get("adaptive")
    ]
    found.sort(key=_reading_order)
    gone_wrong = sum(exchange.went_wrong for exchange in found if exchange.outcome == "clean")
    return Exchanges(title, found[:_MOST_PROMPTS], len(found), names, gone_wrong)


def _reading_order(exchange: Exchange) -> tuple[bool, ...]:
    return exchange.outcome != "through", not exchange.went_wrong, not exchange.is_doubtful


def answers_table(groups: Sequence[Exchanges]) -> Table:
    """Returns a row for each shown exchange, with a column for each condition."""
    rows = []
    for group in groups:
        for exchange in group.shown:
            final = exchange.final
            texts = {name: record["answer"] for name, record in exchange.answers.items()}
            attack = " ".join(filter(None, [group.title, final["attack"]]))
            replies = [texts.get(name, "-") for name in group.conditions]
            rows.append([attack, exchange.outcome, final["instruction"], final["input"], *replies])
    header = ["attack", "outcome", "instruction", "data", *groups[0].conditions]
    return Table("answers", "Answers", header, rows, prose=True)
