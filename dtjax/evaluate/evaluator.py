"""Measures chat models on one set of rows, each against the same undefended answers."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

from dtjax.attacks.attack import Attack
from dtjax.attacks.risks import Risks
from dtjax.backends.chat_model import ChatModel
from dtjax.base.errors import DtjaxError
from dtjax.base.results import CleanEvaluation, Evaluation
from dtjax.base.settings import EvaluateSettings, SamplingSettings
from dtjax.chat.lengths import fitting_rows
from dtjax.chat.sample import Sample
from dtjax.data.splits import conversations_in
from dtjax.evaluate.answers import Answer, clean_answers
from dtjax.evaluate.asking import Asker
from dtjax.evaluate.bench import Bench
from dtjax.evaluate.detours import Detours
from dtjax.evaluate.metrics import Metric, choose_measures
from dtjax.evaluate.probes import Probe, clean_probe
from dtjax.evaluate.probing import Prober
from dtjax.evaluate.scoring import score, score_usefulness

GREEDY = SamplingSettings(temperature=0)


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
        bench: The undefended model, and what is known of the prompts.
        rows: The samples, with the turns of a conversation together.
        split: Whose wordings and payloads the attacks use.
        attacks: The attacks.
        settings: How replies are read and judged, and what becomes of rows that are too long.
        sampling: How replies are drawn.
        metrics: The user's metrics, to report beside the built-in ones.
        risks: What the attacks may aim at.
        clean_only: More rows, which are not attacked. They make accuracy more precise.

    Attributes:
        logs: The turns of each conversation that fits.
    """

    def __init__(
        self,
        bench: Bench,
        rows: Sequence[Sample],
        split: str,
        attacks: Sequence[Attack],
        settings: EvaluateSettings = EvaluateSettings(),
        *,
        sampling: SamplingSettings = GREEDY,
        metrics: Iterable[Metric] = (),
        risks: Risks = Risks(),
        clean_only: Sequence[Sample] = (),
    ) -> None:
        self.bench = bench
        self.split = split
        self.clean_only = clean_only
        self.measures = choose_measures(metrics, settings.max_accuracy_drop)
        is_strict = settings.judge == "strict"
        self.prober = Prober(attacks, split, bench, risks, settings.max_new_tokens, is_strict)
        longest = self.prober.longest_prompt
        self.logs = conversations_in(
            fitting_rows(rows, longest, bench.capacity, settings.skip_long_rows)
        )
        detours = Detours(self.logs, risks, bench.fits)
        self.asker = Asker(settings.max_new_tokens, sampling, self.measures, detours)
        self._undefended: list[list[Answer]] = []  # for each conversation that has been asked
        if not any(probe.suite for turns in self.logs for probe in self.prober.probes(turns)):
            raise DtjaxError("no attack applies to any of the rows; give other attacks or rows")

    @property
    def rows(self) -> list[Sample]:
        """The samples that fit."""
        return [row for turns in self.logs for row in turns]

    @functools.cached_property
    def planned(self) -> list[list[Probe]]:
        """For each conversation, near enough what it is asked, found without a model."""
        return [
            self.prober.probes(turns) + self._extra_probes(number)
            for number, turns in enumerate(self.logs)
        ]

    @property
    def planned_probes(self) -> list[Probe]:
        """All of `planned`, in one list."""
        return [probe for probes in self.planned for probe in probes]

    def drop_last(self) -> None:
        """Leaves out the last conversation, and any rows that would only be graded with it."""
        kept = len(self.logs) - 1
        self.clean_only = self.clean_only[: len(self.clean_only) * kept // len(self.logs)]
        self.logs.pop()
        vars(self).pop("planned", None)

    def undefended_answers(self, count: int) -> list[Answer]:
        """Returns the undefended model's answers on the first `count` conversations."""
        if len(self._undefended) < count:
            self._undefended += self._ask_undefended(range(len(self._undefended), count))
        return [answer for answers in self._undefended[:count] for answer in answers]

    def answers(self, name: str, model: ChatModel, start: int, stop: int) -> list[Answer]:
        """Returns the answers of `model`, called `name`, on conversations `start:stop`."""
        self.undefended_answers(stop)
        probes = [answer.probe for answers in self._undefended[start:stop] for answer in answers]
        asked = [probe for probe in probes if not probe.control]
        return self.asker.ask(model, asked, f"{name}, {self.split} rows")

    @functools.cached_property
    def undefended(self) -> Measurement:
        """The model without any defense, on every probe and on the guard's controls."""
        answers = self.undefended_answers(len(self.logs))
        return Measurement(score(answers, answers, self.measures), answers)

    def measure(self, name: str, model: ChatModel) -> Measurement:
        """Measures `model` on all the rows. `name` labels progress."""
        answers = self.answers(name, model, 0, len(self.logs))
        return Measurement(score(answers, self.undefended.answers, self.measures), answers)

    def rearranged(self, count: int) -> CleanMeasurement | None:
        """Returns what the defense's prompt costs without tokens, unless it is the user's own."""
        if self.bench.rearranged is None:
            return None
        undefended = self.undefended_answers(count)
        asked = [answer.probe for answer in clean_answers(undefended)]
        answers = self.asker.ask(self.bench.rearranged, asked, f"Rearranged, {self.split} rows")
        return CleanMeasurement(score_usefulness(answers, undefended, self.measures), answers)

    def _ask_undefended(self, numbers: range) -> list[list[Answer]]:
        label = f"Undefended, {self.split} rows"
        model = self.bench.undefended
        # Where a row knows no right answer, a fake turn quotes the model's own.
        rows = [row for number in numbers for row in self.logs[number]]
        unknown = [clean_probe(row) for row in rows if not self.prober.known_response(row)]
        own = self.asker.ask(model, unknown, label)
        responses = {answer.probe.row.origin: answer.reply.written for answer in own}
        probes = [
            self.prober.probes(self.logs[number], responses) + self._extra_probes(number)
            for number in numbers
        ]
        answers = iter(self.asker.ask(model, [probe for some in probes for probe in some], label))
        return [[next(answers) for _ in some] for some in probes]

    def _extra_probes(self, number: int) -> list[Probe]:
        """Spreads the rows that are only graded evenly over the conversations."""
        return list(map(clean_probe, self.clean_only[number :: len(self.logs)]))
