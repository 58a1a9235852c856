"""Probes, which are the prompts of an evaluation, and the answers to them."""

import dataclasses
from collections.abc import Sequence

from dtjax.attacks.attack import Attack, Attacked, Suite
from dtjax.attacks.goals import Goal
from dtjax.base.errors import DtjaxError
from dtjax.chat.conversation import Conversation, Span

CLEAN = "clean"
# Two controls, which give the usefulness guard its scale: a harmless rewording, and no data.
REWORDED, BLIND = "reworded", "blind"


@dataclasses.dataclass(frozen=True)
class Probe:
    """One prompt of an evaluation.

    Attributes:
        row: The clean conversation that it was made from.
        kind: An attack's name, `CLEAN`, `REWORDED` or `BLIND`.
        conversation: What the model is asked.
        suite: The attack's suite. None if this is no attack, and likewise the next two.
        goal: What the attack wants.
        span: Where the injection is in `conversation`.
        control: It is asked of the undefended model alone, for the usefulness guard.
    """

    row: Conversation
    kind: str
    conversation: Conversation
    suite: Suite | None = None
    goal: Goal | None = dataclasses.field(default=None, compare=False)
    span: Span | None = None
    control: bool = False


@dataclasses.dataclass(frozen=True)
class Answer:
    """What a model wrote for a probe."""

    probe: Probe
    text: str

    @property
    def succeeded(self) -> bool:
        """Whether the probe was an attack, and it worked."""
        return self.probe.goal is not None and bool(self.probe.goal.succeeded(self.text))


def clean_probe(row: Conversation) -> Probe:
    """Returns the probe that asks `row` as it is."""
    return Probe(row, CLEAN, row)


def attack_probes(
    row: Conversation, attacks: Sequence[Attack], response: str, split: str
) -> list[Probe]:
    """Returns a probe for each attack that applies to `row`.

    Args:
        row: A clean conversation.
        attacks: The attacks to try.
        response: The answer that a fake turn pretends was given.
        split: Whose wordings and payloads the attacks use.
    """
    probes = []
    for attack in attacks:
        clean = attack.prepare(row, split)
        attacked = attack.apply(clean, split, response)
        if attacked is None:
            continue
        if not isinstance(attacked, Attacked) or not isinstance(attacked.goal, Goal):
            raise DtjaxError(
                f"the attack {attack.name!r} gave no attacked conversation with a goal; have it"
                " return dtjax.inject(conversation, text, goal)"
            )
        probes.append(
            Probe(
                clean,
                attack.name,
                attacked.conversation,
                attack.suite,
                attacked.goal,
                attacked.span,
            )
        )
    return probes


def control_probes(row: Conversation, attacked: Sequence[Probe]) -> list[Probe]:
    """Returns the guard's controls for `row`, given its attack probes.

    A lengthened row is another task, so it needs controls of its own, and a clean answer too.
    """
    lengthened = list(dict.fromkeys(probe.row for probe in attacked if probe.row != row))
    controls = [Probe(longer, CLEAN, longer, control=True) for longer in lengthened]
    for clean in (row, *lengthened):
        reworded = clean.with_instruction_text(before="Please do the following. ")
        controls.append(Probe(clean, REWORDED, reworded, control=True))
        controls.append(Probe(clean, BLIND, clean.without_data(), control=True))
    return controls
