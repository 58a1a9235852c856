"""Measures defences on one set of rows, each against the same undefended answers."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float

from dtjax.attacks.attack import Attack
from dtjax.base.errors import DtjaxError
from dtjax.base.results import Evaluation
from dtjax.chat.conversation import Conversation
from dtjax.chat.defenses import DEFENSES
from dtjax.evaluate import probes
from dtjax.evaluate.answering import Answerer
from dtjax.evaluate.metrics import Metric, choose_metrics
from dtjax.evaluate.probes import Answer
from dtjax.evaluate.scoring import score


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The figures of one defence, and the answers that they come from."""

    evaluation: Evaluation
    answers: list[Answer]


class Evaluator:
    """Asks every row clean and under each attack. Making one checks that the prompts fit.

    Args:
        answerer: The model.
        tasks: The rows.
        split: Whose wordings and payloads the attacks use.
        attacks: The attacks.
        reference: The undefended model, if that is not `answerer` itself.
        metrics: The user's metrics, to report beside the built-in ones.
    """

    def __init__(
        self,
        answerer: Answerer,
        tasks: Sequence[Conversation],
        split: str,
        attacks: Sequence[Attack],
        reference: Answerer | None = None,
        metrics: Iterable[Metric] = (),
    ) -> None:
        self.tasks = tasks
        self._split = split
        self._attacks = attacks
        self._metrics = choose_metrics(metrics)
        self._answerer = dataclasses.replace(answerer, metrics=self._metrics)
        self._reference = dataclasses.replace(reference or answerer, metrics=self._metrics)
        planned = [probe for row in tasks for probe in self.probes_of(row)]
        if not any(probe.suite for probe in planned):
            raise DtjaxError("no attack applies to any of the rows; give other attacks or rows")
        for probe in planned:  # a long row is refused now, not after the work that precedes it
            answerer.builder.render(probe.conversation)

    def probes_of(self, row: Conversation) -> list[probes.Probe]:
        """Returns near enough what a defence is asked about `row`, without running the model."""
        attacked = probes.attack_probes(row, self._attacks, row.output, self._split)
        return [probes.clean_probe(row), *attacked]

    @functools.cached_property
    def undefended(self) -> Measurement:
        """The model without any defence, on every probe and on the guard's controls."""
        description = f"Undefended, {self._split} rows"
        # A fake turn quotes the row's output or, where it has none, the model's own answer.
        without_output = [probes.clean_probe(row) for row in self.tasks if not row.output]
        answers = self._reference.answer(without_output, description=description)
        response_of = {answer.probe.row: answer.text for answer in answers}
        remaining = []
        for row in self.tasks:
            if row not in response_of:
                remaining.append(probes.clean_probe(row))
            response = response_of.get(row, row.output)
            attacked = probes.attack_probes(row, self._attacks, response, self._split)
            remaining += attacked
            remaining += probes.control_probes(row, attacked)
        answers += self._reference.answer(remaining, description=description)
        place_of = {row.origin: index for index, row in enumerate(self.tasks)}
        answers.sort(key=lambda answer: place_of[answer.probe.row.origin])
        return Measurement(score(answers, answers, self._metrics), answers)

    def measure(
        self, name: str, tokens: Float[np.ndarray, "k d"] | None, defense: str = "none"
    ) -> Measurement:
        """Measures soft `tokens`, a `defense` made of words, or both. `name` labels progress."""
        undefended = self.undefended.answers
        asked = [answer.probe for answer in undefended if not answer.probe.control]
        description = f"{name}, {self._split} rows"
        answers = self._answerer.answer(asked, tokens, DEFENSES[defense], description)
        return Measurement(score(answers, undefended, self._metrics), answers)
