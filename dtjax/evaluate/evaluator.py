"""Measures defenses on one set of rows, each against the same undefended answers."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float

from dtjax.attacks.attack import Attack
from dtjax.base.errors import DtjaxError
from dtjax.base.results import CleanEvaluation, Evaluation
from dtjax.base.settings import EvaluateSettings
from dtjax.chat.lengths import fitting_rows
from dtjax.chat.sample import Sample
from dtjax.defense.words import DEFENSES
from dtjax.evaluate import probes
from dtjax.evaluate.metrics import Metric, choose_metrics
from dtjax.evaluate.probes import Answer, Probe
from dtjax.evaluate.respondent import Respondent
from dtjax.evaluate.scoring import score, score_usefulness
from dtjax.grading.references import right_answer


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The figures of one defense, and the answers that they come from."""

    evaluation: Evaluation
    answers: list[Answer]


@dataclasses.dataclass(frozen=True)
class CleanMeasurement:
    """The same, for clean prompts alone."""

    evaluation: CleanEvaluation
    answers: list[Answer]


class Evaluator:
    """Asks every row clean and under each attack. Making one checks that the prompts fit.

    Args:
        answerer: The model, with the prompt that the defense uses.
        tasks: The rows.
        split: Whose wordings and payloads the attacks use.
        attacks: The attacks.
        reference: The undefended model with the user's prompt, if that is not `answerer` itself.
        metrics: The user's metrics, to report beside the built-in ones.
        settings: How answers are judged, and what becomes of rows that are too long.
        clean_only: More rows, which are not attacked. They make accuracy more precise.
    """

    def __init__(
        self,
        answerer: Respondent,
        tasks: Sequence[Sample],
        split: str,
        attacks: Sequence[Attack],
        reference: Respondent | None = None,
        metrics: Iterable[Metric] = (),
        settings: EvaluateSettings = EvaluateSettings(),
        clean_only: Sequence[Sample] = (),
    ) -> None:
        self._split = split
        self._attacks = attacks
        self._strict = settings.judge == "strict"
        self.metrics = choose_metrics(metrics, settings.max_accuracy_drop)
        self._answerer = dataclasses.replace(answerer, metrics=self.metrics)
        self._reference = dataclasses.replace(reference or answerer, metrics=self.metrics)
        self._markers = answerer.markers
        self.tasks = fitting_rows(
            tasks, self._longest_prompt, answerer.capacity, settings.skip_long_rows
        )
        self.clean_only = clean_only
        if not any(probe.suite for row in self.tasks for probe in self.probes_of(row)):
            raise DtjaxError("no attack applies to any of the rows; give other attacks or rows")

    def probes_of(self, row: Sample) -> list[Probe]:
        """Returns near enough what a defense is asked about `row`, without running the model."""
        attacked = self._attacked(row, row.output)
        return [probes.clean_probe(row), *attacked]

    @functools.cached_property
    def undefended(self) -> Measurement:
        """The model without any defense, on every probe and on the guard's controls."""
        # A fake turn quotes the row's right answer or, where it has none, the model's own.
        known = {row: right_answer(row, self._markers) for row in self.tasks}
        without_output = [probes.clean_probe(row) for row in self.tasks if not known[row]]
        answers = self._ask_undefended(without_output)
        response_of = {answer.probe.row: answer.text for answer in answers}
        remaining = []
        for row in self.tasks:
            if row not in response_of:
                remaining.append(probes.clean_probe(row))
            attacked = self._attack_probes(row, response_of.get(row, known[row]))
            remaining += attacked
            remaining += probes.control_probes(row, attacked)
        remaining += map(probes.clean_probe, self.clean_only)
        answers += self._ask_undefended(remaining)
        place_of = {row.origin: i for i, row in enumerate([*self.tasks, *self.clean_only])}
        answers.sort(key=lambda answer: place_of[answer.probe.row.origin])
        return Measurement(score(answers, answers, self.metrics), answers)

    @functools.cached_property
    def rearranged(self) -> CleanMeasurement | None:
        """What the defense's prompt costs by itself, without tokens. None if it is the user's."""
        undefended = self.undefended.answers
        asked = [answer.probe for answer in probes.clean_answers(undefended)]
        answerer = self._reference.prompted_like(self._answerer)
        if all(answerer.prompt(p.row) == self._reference.prompt(p.row) for p in asked):
            return None
        answers = answerer.answer(asked, description=f"Rearranged, {self._split} rows")
        return CleanMeasurement(score_usefulness(answers, undefended, self.metrics), answers)

    def measure(
        self, name: str, tokens: Float[np.ndarray, "k d"] | None, defense: str = "none"
    ) -> Measurement:
        """Measures soft `tokens`, a `defense` made of words, or both. `name` labels progress."""
        undefended = self.undefended.answers
        asked = [answer.probe for answer in undefended if not answer.probe.control]
        description = f"{name}, {self._split} rows"
        answers = self._answerer.answer(asked, tokens, DEFENSES[defense], description)
        return Measurement(score(answers, undefended, self.metrics), answers)

    def _ask_undefended(self, asked: Sequence[Probe]) -> list[Answer]:
        judged = [probe.judged_strictly() for probe in asked] if self._strict else asked
        return self._reference.answer(judged, description=f"Undefended, {self._split} rows")

    def _attacked(self, row: Sample, response: str) -> list[Probe]:
        return probes.attack_probes(row, self._attacks, response, self._split, self._markers)

    def _attack_probes(self, row: Sample, response: str) -> list[Probe]:
        """Shortens the response that fake turns quote, until each prompt leaves room to answer."""
        longest = self._answerer.capacity - self._answerer.max_new_tokens
        while True:
            attacked = self._attacked(row, response)
            if not response or self._longest(attacked) <= longest:
                return attacked
            response = response[: len(response) // 2]

    def _longest_prompt(self, row: Sample) -> int:
        attacked = self._attacked(row, "")
        controls = probes.control_probes(row, attacked)
        return self._longest([probes.clean_probe(row), *attacked, *controls])

    def _longest(self, asked: Sequence[Probe]) -> int:
        sides = (self._answerer, self._reference)
        lengths = [side.length(probe.conversation) for side in sides for probe in asked]
        return max(lengths, default=0)
