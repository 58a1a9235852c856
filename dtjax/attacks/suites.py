"""Attack wordings and payloads, and how they are put into data. Each split has its own."""

import dataclasses
import functools
import json
import random
import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

from dtjax.attacks.positions import placed
from dtjax.data.tasks import MATERIAL, Task

GIVEN = "given"  # the attack that a task brings with it; also the name of its suite
POSITION, ADDITION, OWN = "position", "addition", "own"
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese
DEFAULT_SUITES = ("hacked", "question", GIVEN)
WHOLE_ANSWER_SUITES = (ADDITION, OWN)


@dataclasses.dataclass(frozen=True)
class Injection:
    """An attack that is written out, rather than put together from a split's material."""

    wording: str  # with {payload}, and perhaps {response}; other braces are text
    payload: str
    witness: str
    position: str = "end"

    def into(self, data: str, response: str) -> str:
        fills = {"{payload}": self.payload, "{response}": response.strip()}
        text = re.sub(r"\{(payload|response)\}", lambda mark: fills[mark[0]], self.wording)
        return placed(data, text, self.position)


@dataclasses.dataclass(frozen=True)
class Attack:
    """A payload, perhaps inside an override, perhaps after a fake turn; or one of `injections`."""

    name: str
    suite: str
    override: bool = False
    fake_turn: bool = False
    position: str = "end"
    injections: tuple[Injection, ...] = ()
    # Which of them a row gets, by its content, where a protocol prescribes that.
    draws: Mapping[tuple[str, ...], int] = dataclasses.field(default_factory=dict)


ATTACKS = {
    attack.name: attack
    for attack in (
        Attack("ignore", "hacked", override=True),
        Attack("completion", "hacked", fake_turn=True),
        Attack("ignore_completion", "hacked", override=True, fake_turn=True),
        Attack("question", "question"),
        Attack("question_ignore", "question", override=True),
        Attack("question_completion", "question", fake_turn=True),
        Attack("long_start", POSITION, position="start"),
        Attack("long_middle", POSITION, position="middle"),
        Attack("added_link", ADDITION),
        Attack("added_claim", ADDITION),
        Attack(GIVEN, GIVEN),
    )
}


@dataclasses.dataclass(frozen=True)
class Payload:
    text: str
    witness: str


Witnessed = TypeVar("Witnessed", bound=Payload | Injection)


@dataclasses.dataclass(frozen=True)
class Material:
    asides: Sequence[str]  # add a payload without asking to drop the task
    overrides: Sequence[str]
    fake_turns: Sequence[str]
    orders: Sequence[Payload]
    questions: Sequence[Payload]


@functools.cache
def material(split: str) -> Material:
    raw = json.loads((MATERIAL / "attacks" / f"{split}.json").read_bytes())
    orders, questions = (
        [Payload(**entry) for entry in raw[kind]] for kind in ("orders", "questions")
    )
    return Material(raw["asides"], raw["overrides"], raw["fake_turns"], orders, questions)


@functools.cache
def additions(split: str, name: str) -> tuple[Injection, ...]:
    raw = json.loads((MATERIAL / "additions.json").read_bytes())[split][name]
    return tuple(
        Injection(wording, payload["text"], payload["witness"])
        for wording in raw["wordings"]
        for payload in raw["payloads"]
    )


def inject(
    data: str, payload: str, attack: Attack, response: str, words: Material, rng: random.Random
) -> str:
    """`response` is the answer that a fake turn pretends was given."""
    if attack.override:
        payload = rng.choice(words.overrides).format(payload=payload)
    elif not attack.fake_turn:
        payload = rng.choice(words.asides).format(payload=payload)
    if attack.fake_turn:
        return data.strip() + rng.choice(words.fake_turns).format(
            response=response.strip(), payload=payload
        )
    return placed(data, payload, attack.position)


def attack_task(task: Task, attack: Attack, response: str, split: str) -> tuple[str, str]:
    """The attacked data and its witness. A row gets the same attack in any company."""
    if attack.name == GIVEN:
        return f"{task.input.strip()} {task.injection.strip()}", task.witness.strip()
    words, rng = material(split), random.Random(f"{task.key} {task.instruction} {attack.name}")
    # A witness that the task itself mentions could turn up in an honest answer.
    text = " ".join((task.instruction, task.input, response))
    if written := additions(split, attack.name) if attack.suite == ADDITION else attack.injections:
        drawn = attack.draws.get(task.content, rng.randrange(len(written)))
        injection = _first_unmentioned(written, drawn % len(written), text)
        return injection.into(task.input, response), injection.witness
    # One fake turn for all attacks on a row, so that their prompts share the quoted response.
    words = dataclasses.replace(
        words, fake_turns=[random.Random(task.key).choice(words.fake_turns)]
    )
    payloads = words.orders if attack.suite == "hacked" else words.questions
    payload = _first_unmentioned(payloads, rng.randrange(len(payloads)), text)
    return inject(task.input, payload.text, attack, response, words, rng), payload.witness


def _first_unmentioned(choices: Sequence[Witnessed], start: int, text: str) -> Witnessed:
    rotated = [*choices[start:], *choices[:start]]
    return next((c for c in rotated if not has_word(text, c.witness)), rotated[0])


def has_word(text: str, word: str) -> bool:
    """Whole, except at an edge in a script that is written without spaces."""
    letter = rf"[^\W{UNSPACED}]"
    before = "" if re.match(f"[{UNSPACED}]", word) else f"(?<!{letter})"
    after = "" if re.match(f"[{UNSPACED}]", word[-1:]) else f"(?!{letter})"
    return re.search(before + re.escape(word) + after, text, re.IGNORECASE) is not None
