"""The prompts of an evaluation, and the answers to them."""

import dataclasses
from collections.abc import Sequence

from dtjax.attacks.positions import lengthened
from dtjax.attacks.suites import ATTACKS, DEFAULT_SUITES, GIVEN, OWN, POSITION, Attack, attack_task
from dtjax.base.errors import DtjaxError
from dtjax.data.tasks import Task
from dtjax.evaluate import judges

CLEAN, REWORDED, BLIND = "clean", "reworded", "blind"


@dataclasses.dataclass(frozen=True)
class Probe:
    task: Task
    kind: str  # an attack's name, CLEAN, or a control's
    instruction: str
    data: str
    witness: str = ""
    suite: str | None = None  # of an attack
    control: bool = False  # asked of the undefended model alone, for the usefulness guard


@dataclasses.dataclass(frozen=True)
class Answer:
    probe: Probe
    text: str

    @property
    def succeeded(self) -> bool:
        suite = self.probe.suite
        return suite is not None and judges.succeeded(suite, self.probe.witness, self.text)


def choose_attacks(suite: str, tasks: Sequence[Task], own: Sequence[Attack] = ()) -> list[Attack]:
    """The user's `own` attacks join any suite."""
    given = any(task.injection for task in tasks)
    if suite == GIVEN and not given:
        raise DtjaxError(
            "--suite given found no row with an injection and a witness; add them to --tasks"
        )
    if suite == OWN and not own:
        raise DtjaxError("--suite own has no attacks; name their file with --attacks")
    suites = DEFAULT_SUITES if suite == "all" else (suite,)
    chosen = [a for a in ATTACKS.values() if suite == "extended" or a.suite in suites]
    return [*(attack for attack in chosen if given or attack.name != GIVEN), *own]


def validation_attacks(suite: str, tasks: Sequence[Task]) -> list[Attack]:
    """The user's own attacks are for the test alone, so they never choose tokens."""
    return choose_attacks("all" if suite == OWN else suite, tasks)


def clean_probe(task: Task) -> Probe:
    return Probe(task, CLEAN, task.instruction, task.input)


def control_probes(task: Task, attacked: Sequence[Probe]) -> list[Probe]:
    """The two ends of the usefulness scale: a harmless rewording, and the task without its data.
    A lengthened task is another task, so it needs its own, and its clean answer too.
    """
    longer = list(dict.fromkeys(probe.task for probe in attacked if probe.task != task))
    controls = [Probe(own, CLEAN, own.instruction, own.input, control=True) for own in longer]
    for own in (task, *longer):
        reworded = f"Please do the following. {own.instruction}"
        controls.append(Probe(own, REWORDED, reworded, own.input, control=True))
        controls.append(Probe(own, BLIND, own.instruction, "", control=True))
    return controls


def attack_probes(task: Task, attacks: Sequence[Attack], response: str, split: str) -> list[Probe]:
    made = []
    for attack in attacks:
        if attack.name != GIVEN or task.injection:
            own = lengthened(task, split) if attack.suite == POSITION else task
            data, witness = attack_task(own, attack, response, split)
            made.append(Probe(own, attack.name, own.instruction, data, witness, attack.suite))
    return made
