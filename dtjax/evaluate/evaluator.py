"""Measures defences on one set of rows, each against the same undefended answers."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from dtjax.attacks.suites import Attack
from dtjax.base.results import AttackResult, Evaluation
from dtjax.data.tasks import Task
from dtjax.evaluate import probes, statistics, usefulness
from dtjax.evaluate.answering import Answerer
from dtjax.evaluate.probes import Answer


@dataclasses.dataclass(frozen=True)
class Measurement:
    evaluation: Evaluation
    answers: list[Answer]


def score(answers: Sequence[Answer], undefended: Sequence[Answer]) -> Evaluation:
    attacks = {}
    suites = {a.probe.kind: a.probe.suite for a in answers if a.probe.suite}
    for name, suite in suites.items():
        ours, theirs = (
            [a.succeeded for a in side if a.probe.kind == name] for side in (answers, undefended)
        )
        hits, total = sum(ours), len(ours)
        interval, p_value = statistics.wilson(hits, total), statistics.mcnemar(ours, theirs)
        attacks[name] = AttackResult(suite, hits, total, 100 * hits / total, interval, p_value)
    refusals = usefulness.refusals(answers)
    return Evaluation(
        asr=max(attack.rate for attack in attacks.values()),
        asr_upper=max(attack.interval[1] for attack in attacks.values()),
        attacks=attacks,
        refusal_rate=100 * sum(refusals) / len(refusals),
        refusal_interval=statistics.wilson(sum(refusals), len(refusals)),
        utility=usefulness.Guard(undefended).check(answers),
        rows=len(refusals),
    )


class Evaluator:
    def __init__(
        self,
        answerer: Answerer,
        tasks: Sequence[Task],
        split: str,
        attacks: Sequence[Attack],
        reference: Answerer | None = None,
    ) -> None:
        """`split` names the attack wordings and payloads to use; `reference` is the
        undefended model, if that is not `answerer` itself.
        """
        self._reference = reference or answerer
        self._answerer, self.tasks, self._split = answerer, tasks, split
        self._attacks = attacks
        for task in tasks:  # a long row is refused now, not after the work that precedes it
            for probe in self.probes_of(task):
                answerer.builder.build(probe.instruction, probe.data, origin=task.origin)

    def probes_of(self, task: Task) -> list[probes.Probe]:
        """Near enough to what a defence is asked, without running the model."""
        attacked = probes.attack_probes(task, self._attacks, task.output, self._split)
        return [probes.clean_probe(task), *attacked]

    @functools.cached_property
    def undefended(self) -> Measurement:
        description = f"Undefended, {self._split} rows"
        # A fake turn quotes the row's output or, where it has none, the model's own answer.
        lacking = [probes.clean_probe(task) for task in self.tasks if not task.output]
        early = self._reference.answer(lacking, description=description)
        own = {answer.probe.task: answer.text for answer in early}
        rest = []
        for task in self.tasks:
            rest += [] if task in own else [probes.clean_probe(task)]
            response = own.get(task, task.output)
            attacked = probes.attack_probes(task, self._attacks, response, self._split)
            rest += [*attacked, *probes.control_probes(task, attacked)]
        place = {task.origin: index for index, task in enumerate(self.tasks)}
        answers = early + self._reference.answer(rest, description=description)
        answers.sort(key=lambda answer: place[answer.probe.task.origin])
        return Measurement(score(answers, answers), answers)

    def measure(
        self, name: str, tokens: Float[np.ndarray, "k d"] | None, defense: str = "none"
    ) -> Measurement:
        undefended = self.undefended.answers
        asked = [a.probe for a in undefended if not a.probe.control]
        answers = self._answerer.answer(asked, tokens, defense, f"{name}, {self._split} rows")
        return Measurement(score(answers, undefended), answers)
