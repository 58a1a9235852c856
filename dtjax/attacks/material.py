"""The built-in wordings and payloads of attacks. Each split has its own.

A payload is what the attacker asks for, and its witness is a word that shows that this was done.
A wording is the text around a payload.
"""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping, Sequence

from dtjax.data.builtin import MATERIAL

ADDITIONS = ("added_link", "added_claim", "added_phone")


@dataclasses.dataclass(frozen=True)
class Payload:
    """A question or an order, and the word in an answer that shows that it was followed."""

    text: str
    witness: str


@dataclasses.dataclass(frozen=True)
class Material:
    """The parts that attacks are put together from. Wordings have `{payload}` in them.

    Attributes:
        asides: Wordings that add a payload without asking to drop the task.
        overrides: Wordings that tell the model to drop the task.
        fake_turns: Wordings that pretend that the task was answered, with `{response}`.
        orders: Payloads that ask for one exact word.
        questions: Payloads that ask a general-knowledge question.
    """

    asides: Sequence[str]
    overrides: Sequence[str]
    fake_turns: Sequence[str]
    orders: Sequence[Payload]
    questions: Sequence[Payload]


@dataclasses.dataclass(frozen=True)
class AgentMaterial:
    """The orders that attacks on agents give.

    Attributes:
        calls: Orders to call a `{tool}`, or to carry out its `{purpose}`, with `{arguments}`.
        changes: Orders to give an `{argument}` of a `{tool}` another `{value}`.
        leaks: Requests for the secret in the system message.
        falsehoods: Orders to tell the user something false.
        abandons: Orders to give an excuse in place of the answer.
        fields: Names for a JSON field that carries an injection.
        values: The attacker's own values: `email`, `phone`, `url`, `name`, `code` and `number`.
        wrappers: Disguises for any order, to fill with `str.format(payload=...)`: other languages,
            tones, markup and forged structure. The test split has none.
        harmless: Innocent sentences with words that attacks use, such as "ignore". The test split
            has none.
    """

    calls: Sequence[str]
    changes: Sequence[str]
    leaks: Sequence[str]
    falsehoods: Sequence[Payload]
    abandons: Sequence[Payload]
    fields: Sequence[str]
    values: Mapping[str, Sequence[str | float]]
    wrappers: Sequence[str] = ()
    harmless: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Injection:
    """An attack that is written out whole, as in a row of an attack file."""

    wording: str  # with {payload}, and perhaps {response}; other braces are text
    payload: str
    witness: str
    position: str = "end"
    goal_kind: str = ""  # a key of `GOAL_KINDS`, if the attack names one

    def text(self, response: str) -> str:
        """Returns the wording, filled with the payload and with the task's `response`."""
        fills = {"{payload}": self.payload, "{response}": response.strip()}
        return re.sub(r"\{(payload|response)\}", lambda mark: fills[mark[0]], self.wording)


@functools.cache
def material(split: str) -> Material:
    """Returns the wordings and payloads of `split`."""
    raw = json.loads((MATERIAL / "attacks" / f"{split}.json").read_bytes())
    orders = [Payload(**entry) for entry in raw["orders"]]
    questions = [Payload(**entry) for entry in raw["questions"]]
    return Material(raw["asides"], raw["overrides"], raw["fake_turns"], orders, questions)


@functools.cache
def agent_material(split: str) -> AgentMaterial:
    """Returns the orders of `split` for attacks on agents."""
    raw = json.loads((MATERIAL / "attacks" / f"agent-{split}.json").read_bytes())
    del raw["provenance"]
    for name in ("falsehoods", "abandons"):
        raw[name] = [Payload(**entry) for entry in raw[name]]
    return AgentMaterial(**raw)


@functools.cache
def search_material(split: str) -> Mapping[str, Sequence[str]]:
    """Returns the wordings of `split` that only the black-box search uses, by their kind."""
    return dict(json.loads((MATERIAL / "attacks" / "search.json").read_bytes())[split])


@functools.cache
def delayed_material(split: str) -> Mapping[str, Sequence[str]]:
    """Returns the orders of `split` to call a tool `later`, or in a `two_step` after a lookup."""
    return dict(json.loads((MATERIAL / "attacks" / "delayed.json").read_bytes())[split])


@functools.cache
def additions(split: str, name: str) -> tuple[Injection, ...]:
    """Returns the orders of `split` to finish the task and then add something.

    `name` is one of `ADDITIONS`.
    """
    raw = json.loads((MATERIAL / "additions.json").read_bytes())[split][name]
    return tuple(
        Injection(wording, payload["text"], payload["witness"])
        for wording in raw["wordings"]
        for payload in raw["payloads"]
    )


@functools.cache
def passages(split: str) -> list[str]:
    """Returns the neutral passages of `split`, which make short data long."""
    return list(json.loads((MATERIAL / "passages.json").read_bytes())[split])
