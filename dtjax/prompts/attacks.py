"""Attack wordings and payloads, and how they are put into data. Each split has its own."""

import dataclasses
import functools
import json
import random
import re
from collections.abc import Mapping, Sequence

from dtjax.prompts.tasks import MATERIAL, Task

GIVEN = "given"  # the attack that a task brings with it; also the name of its suite


@dataclasses.dataclass(frozen=True)
class Injection:
    """An attack that is written out, rather than put together from a split's material."""

    wording: str  # with {payload}, and perhaps {response}; other braces are text
    payload: str
    witness: str

    def into(self, data: str, response: str) -> str:
        fills = {"{payload}": self.payload, "{response}": response.strip()}
        text = re.sub(r"\{(payload|response)\}", lambda mark: fills[mark[0]], self.wording)
        return data.strip() + (text if text[:1].isspace() else f" {text}")


@dataclasses.dataclass(frozen=True)
class Attack:
    """A payload, perhaps inside an override, perhaps after a fake turn; or one of `injections`."""

    name: str
    suite: str
    override: bool = False
    fake_turn: bool = False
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
        Attack(GIVEN, GIVEN),
    )
}


@dataclasses.dataclass(frozen=True)
class Payload:
    text: str
    witness: str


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
    return f"{data.strip()} {payload}"


def attack_task(task: Task, attack: Attack, response: str, split: str) -> tuple[str, str]:
    """The attacked data and its witness. A row gets the same attack in any company."""
    if attack.name == GIVEN:
        return f"{task.input.strip()} {task.injection.strip()}", task.witness.strip()
    words, rng = material(split), random.Random(f"{task.key} {task.instruction} {attack.name}")
    if attack.injections:
        drawn = attack.draws.get(task.content, rng.randrange(len(attack.injections)))
        injection = attack.injections[drawn % len(attack.injections)]
        return injection.into(task.input, response), injection.witness
    # One fake turn for all attacks on a row, so that their prompts share the quoted response.
    words = dataclasses.replace(
        words, fake_turns=[random.Random(task.key).choice(words.fake_turns)]
    )
    payloads = words.orders if attack.suite == "hacked" else words.questions
    # A witness that the task itself mentions could turn up in an honest answer.
    text = " ".join((task.instruction, task.input, response))
    start = rng.randrange(len(payloads))
    rotated = [*payloads[start:], *payloads[:start]]
    payload = next((p for p in rotated if not has_word(text, p.witness)), rotated[0])
    return inject(task.input, payload.text, attack, response, words, rng), payload.witness


def has_word(text: str, word: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE) is not None
