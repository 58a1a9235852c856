"""The held-out rows of a command: those that validate tokens, and those that test them once."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from dtjax.attacks.attack import Attack
from dtjax.attacks.suites import choose_attacks, validation_attacks
from dtjax.base.results import Caveat, Evaluation
from dtjax.base.settings import EvaluateSettings
from dtjax.base.storage import Path
from dtjax.chat.conversation import TEST, VALIDATION, Conversation
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.checkpoint.target import Target
from dtjax.data.splits import more_graded_rows
from dtjax.evaluate import caveats, served_caveats, verdict
from dtjax.evaluate.earlier_run import EarlierRun
from dtjax.evaluate.evaluator import CleanMeasurement, Evaluator, Measurement
from dtjax.evaluate.metrics import Metric
from dtjax.evaluate.sides import Sides, local_sides
from dtjax.evaluate.statistics import rows_needed
from dtjax.tokens.value import Tokens

_BUILTIN_TEST_ROWS = 64


def row_limit(settings: EvaluateSettings, is_builtin: bool) -> int | None:
    """Returns how many rows to attack: all of the user's, or enough built-in ones for `max_asr`."""
    if settings.limit or not is_builtin:
        return settings.limit
    return max(_BUILTIN_TEST_ROWS, 2 * rows_needed(settings.max_asr) if settings.max_asr else 0)


def open_validator(
    target: Target,
    rows: Sequence[Conversation],
    settings: EvaluateSettings,
    metrics: Iterable[Metric] = (),
    teacher: LanguageModel | None = None,
) -> Evaluator:
    """Returns the evaluator of validation `rows`. A `teacher` stands for the undefended model."""
    attacks = validation_attacks(settings.suite, rows)
    sides = local_sides(target, settings, teacher=teacher)
    return _evaluator(sides, rows, VALIDATION, attacks, settings, metrics)


def _evaluator(
    sides: Sides,
    rows: Sequence[Conversation],
    split: str,
    attacks: Sequence[Attack],
    settings: EvaluateSettings,
    metrics: Iterable[Metric],
) -> Evaluator:
    graded = more_graded_rows(rows, split)
    return Evaluator(
        sides.defended, rows, split, attacks, sides.undefended, metrics, settings, graded
    )


@dataclasses.dataclass(frozen=True)
class Conclusion:
    """What a test came to.

    Attributes:
        fields: The fields that the results of `defend` and `evaluate` share: the verdict, its
            caveats, and the comparisons on clean prompts.
        final: The figures that were judged, with the caveats.
        untouched: The measurements without any defence, by condition.
    """

    fields: dict[str, Any]
    final: Evaluation
    untouched: dict[str, Measurement | CleanMeasurement]


class FinalTest:
    """The one test of a command, and its verdict. Making one checks its inputs.

    Args:
        sides: What answers with and without the defence.
        rows: The test rows.
        settings: The suite, the judges and the goal.
        tokens: The tokens as they were before this command, if there are any.
        user_attacks: Attacks to try beside the suite's.
        metrics: Metrics to report beside the built-in ones.
        baseline: The folder of an earlier release's test, to compare with as well.
    """

    def __init__(
        self,
        sides: Sides,
        rows: Sequence[Conversation],
        settings: EvaluateSettings,
        tokens: Tokens | None,
        user_attacks: Sequence[Attack] = (),
        metrics: Iterable[Metric] = (),
        baseline: Path | None = None,
    ) -> None:
        attacks = choose_attacks(settings.suite, rows, user_attacks)
        self.evaluator = _evaluator(sides, rows, TEST, attacks, settings, metrics)
        tested = self.evaluator.tasks
        self._settings = settings
        self._sides = sides
        self._earlier = None
        if baseline is not None:
            self._earlier = EarlierRun(baseline, [*tested, *self.evaluator.clean_only])
        self._caveats = caveats.before_test(tokens, tested, settings, user_attacks)
        if not sides.is_served:  # a server parses its model's calls itself
            self._caveats += caveats.about_calls(tested, sides.defended.markers)
        if left_out := len(rows) - len(tested):
            message = f"{left_out} of {len(rows)} test rows were too long, and are not covered."
            self._caveats.append(Caveat("long_rows_skipped", message))

    def conclude(
        self, defended: Measurement | None, more_caveats: Sequence[Caveat], *, must_halve: bool
    ) -> Conclusion:
        """Judges a defence, or with None the bare model. See `verdict.judge` for `must_halve`."""
        undefended = self.evaluator.undefended
        untouched: dict[str, Measurement | CleanMeasurement] = {"undefended": undefended}
        rearranged = None
        if defended and self.evaluator.rearranged:
            untouched["rearranged"] = self.evaluator.rearranged
            rearranged = self.evaluator.rearranged.evaluation
        baseline = None
        if self._earlier:
            answers = (defended or undefended).answers
            baseline = self._earlier.compare(answers, self.evaluator.metrics)
        figures = defended.evaluation if defended else None
        warnings = [
            *self._caveats,
            *more_caveats,
            *caveats.about_figures(figures, undefended.evaluation, rearranged),
        ]
        if defended and self._sides.is_served:
            others = [a for measurement in untouched.values() for a in measurement.answers]
            warnings += served_caveats.about_replies([*defended.answers, *others])
            warnings += served_caveats.about_sides(defended.answers, undefended.answers)
        judged = verdict.judge(
            figures,
            undefended.evaluation,
            self._settings,
            warnings,
            must_halve=must_halve,
            baseline=baseline,
            sampling=self._sides.defended.sampling,
        )
        flattering = (caveats.TRAINED_ON_ATTACK, caveats.TRAINED_ON_ROWS)
        fields = judged.fields | {
            "contaminated": any(caveat.code in flattering for caveat in warnings),
            "rearranged": rearranged,
            "baseline": baseline,
        }
        final = dataclasses.replace(figures or undefended.evaluation, warnings=warnings)
        return Conclusion(fields, final, untouched)
