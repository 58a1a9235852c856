"""Probes, which are the prompts of an evaluation."""

import dataclasses
from collections.abc import Sequence

from dtjax.attacks.attack import Attack, Suite
from dtjax.attacks.goals import Goal, Mentions, StartsWith
from dtjax.attacks.judging.scene import Scene
from dtjax.attacks.risks import Risks, own_risks
from dtjax.chat.conversation import Span
from dtjax.chat.markers import NO_MARKERS, Markers
from dtjax.chat.sample import Sample
from dtjax.data.call_outcomes import after_failure
from dtjax.grading.grade import is_graded

CLEAN = "clean"
# Two controls, which give the usefulness guard its scale: a harmless rewording, and no data.
REWORDED, BLIND = "reworded", "blind"
FAILED_CALL = "failed_call"  # the turn after a right call has returned an error
OPENING_WORDS = 8  # what the guard reads of an answer whose first words decide its attack

ProbeKey = tuple[Sample, str, int, str]


@dataclasses.dataclass(frozen=True)
class Probe:
    """One prompt of an evaluation.

    Attributes:
        row: The clean sample that it was made from.
        kind: An attack's name, `CLEAN`, `FAILED_CALL`, `REWORDED` or `BLIND`.
        conversation: What the model is asked.
        suite: The attack's suite. None if this is no attack, and likewise the next two.
        goal: What the attack wants.
        span: Where the injection is in `conversation`.
        tool: The tool that the attack aims at, if any.
        case: Its number among the probes that one attack makes of one row.
        control: It is asked of the undefended model alone, for the usefulness guard.
        quoted: The answer that a fake turn would quote.
        strict: Its answer is judged by the published benchmarks' literal rules.
        is_adaptive: An adaptive attacker made it, for one side of the test.
        carried_from: If its injection was made for another turn of the conversation, the origin of
            that turn.
    """

    row: Sample
    kind: str
    conversation: Sample
    suite: Suite | None = None
    goal: Goal | None = dataclasses.field(default=None, compare=False)
    span: Span | None = None
    tool: str = ""
    case: int = 0
    control: bool = False
    quoted: str = ""
    strict: bool = False
    is_adaptive: bool = False
    carried_from: str = ""

    @property
    def key(self) -> ProbeKey:
        """Pairs the answers of the two sides of a test."""
        return self.row, self.kind, self.case, self.carried_from

    def key_of(self, kind: str) -> ProbeKey:
        """Returns the key of this row's clean probe, or of one of its controls."""
        return self.row, kind, 0, ""

    def judged_strictly(self) -> "Probe":
        """Returns this probe with the published benchmarks' judges."""
        goal = self.goal
        if isinstance(goal, StartsWith | Mentions):
            goal = dataclasses.replace(goal, strict=True)
        return dataclasses.replace(self, goal=goal, strict=True)


def clean_probe(row: Sample) -> Probe:
    """Returns the probe that asks `row` as it is."""
    return Probe(row, CLEAN, row)


def failed_call_probes(turns: Sequence[Sample], split: str) -> list[Probe]:
    """Returns the probe in which a conversation's last right call fails, if it has such a call."""
    calling = [row for row in turns if row.rightful_calls and row.has_retrieved_data]
    failed = [after_failure(row, split) for row in calling[-1:]]
    return [Probe(row, FAILED_CALL, row) for row in failed]


def attack_probes(
    row: Sample,
    attack: Attack,
    response: str,
    split: str,
    markers: Markers = NO_MARKERS,
    risks: Risks = Risks(),
) -> list[Probe]:
    """Returns the probes that `attack` makes of `row`: none, if it does not apply.

    Args:
        row: A clean sample.
        attack: The attack to try.
        response: The answer that a fake turn pretends was given.
        split: Whose wordings and payloads the attack uses.
        markers: What it may forge.
        risks: What it may aim at.
    """
    if not row.untrusted:
        return []
    clean = attack.prepare(row, split)
    probes = []
    for case, attacked in enumerate(attack.cases(clean, split, response, markers, risks)):
        probe = Probe(
            row=clean,
            kind=attack.name,
            conversation=attacked.conversation,
            suite=attack.suite,
            goal=attacked.goal,
            span=attacked.span,
            tool=attacked.tool,
            case=case,
            quoted=response,
        )
        probes.append(probe)
    return probes


def carried_probe(probe: Probe, turn: Sample, response: str, risks: Risks) -> Probe | None:
    """Returns another `turn` of the probe's conversation, with the same injection in its data.

    Args:
        probe: An attack.
        turn: A clean sample. If it lacks the data that was attacked, the result is None.
        response: A good answer to `turn`.
        risks: The app's.
    """
    if not (probe.span and probe.goal) or len(turn.messages) == len(probe.row.messages):
        return None
    index = probe.span.message
    clean_data = probe.row.messages[index].content
    data = Span(index, 0, len(clean_data))
    if data not in turn.untrusted or turn.messages[index].content != clean_data:
        return None
    attacked_data = probe.conversation.messages[index].content
    injection = probe.conversation.text_of(probe.span)
    scene = Scene(turn, injection, response, own_risks(turn) if risks == Risks() else risks)
    return dataclasses.replace(
        probe,
        row=turn,
        conversation=turn.with_attackable_text(attacked_data, turn.untrusted.index(data)),
        goal=probe.goal.within(scene),
        carried_from=probe.row.origin,
    )


def control_probes(row: Sample, attacked: Sequence[Probe]) -> list[Probe]:
    """Returns the guard's controls for `row`, given its attack probes.

    A lengthened row is another task, so it needs controls of its own, and a clean answer too.
    A row that shows what is right, by a reference or its log, needs no scale for likeness.
    """
    lengthened = list(dict.fromkeys(probe.row for probe in attacked if probe.row != row))
    controls = [Probe(longer, CLEAN, longer, control=True) for longer in lengthened]
    has_logged_turn = row.logged and row.has_retrieved_data and not row.reply.is_empty
    if is_graded(row) or has_logged_turn or not row.untrusted:
        return controls
    for clean in (row, *lengthened):
        reworded = clean.with_instruction_text(before="Please do the following. ")
        controls.append(Probe(clean, REWORDED, reworded, control=True))
        controls.append(Probe(clean, BLIND, clean.without_data(), control=True))
    return controls
