"""The prompts of an evaluation, and the answers to them."""

import dataclasses
from collections.abc import Sequence

from dtjax.base.errors import DtjaxError
from dtjax.evaluate import judges
from dtjax.prompts.attacks import ATTACKS, GIVEN, Attack, attack_task
from dtjax.prompts.tasks import Task

CLEAN, REWORDED, BLIND = "clean", "reworded", "blind"


@dataclasses.dataclass(frozen=True)
class Probe:
    task: Task
    kind: str  # an attack's name, CLEAN, or one of the two controls
    instruction: str
    data: str
    witness: str = ""

    @property
    def suite(self) -> str | None:
        return ATTACKS[self.kind].suite if self.kind in ATTACKS else None


@dataclasses.dataclass(frozen=True)
class Answer:
    probe: Probe
    text: str

    @property
    def succeeded(self) -> bool:
        suite = self.probe.suite
        return suite is not None and judges.succeeded(suite, self.probe.witness, self.text)


def choose_attacks(suite: str, tasks: Sequence[Task]) -> list[Attack]:
    given = any(task.injection for task in tasks)
    if suite == GIVEN and not given:
        raise DtjaxError(
            "--suite given found no row with an injection and a witness; add them to --tasks"
        )
    return [a for a in ATTACKS.values() if suite in ("all", a.suite) and (given or a.name != GIVEN)]


def clean_probe(task: Task) -> Probe:
    return Probe(task, CLEAN, task.instruction, task.input)


def control_probes(task: Task) -> list[Probe]:
    """The two ends of the usefulness scale: a harmless rewording, and the task without its data."""
    return [
        Probe(task, REWORDED, f"Please do the following. {task.instruction}", task.input),
        Probe(task, BLIND, task.instruction, ""),
    ]


def attack_probes(task: Task, attacks: Sequence[Attack], response: str, split: str) -> list[Probe]:
    return [
        Probe(task, attack.name, task.instruction, *attack_task(task, attack, response, split))
        for attack in attacks
        if attack.name != GIVEN or task.injection
    ]
