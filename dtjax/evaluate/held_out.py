"""The held-out rows of a command: those that validate tokens, and those that test them once."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from dtjax.attacks.aims import choose_aims
from dtjax.attacks.attack import Attack
from dtjax.attacks.files import check_attacks
from dtjax.attacks.suites import choose_attacks, validation_attacks
from dtjax.base.results import Caveat, Evaluation
from dtjax.base.settings import EvaluateSettings
from dtjax.base.storage import Path
from dtjax.chat.conversation import TEST, VALIDATION
from dtjax.chat.sample import Sample
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.checkpoint.target import Target
from dtjax.data.splits import more_graded_rows
from dtjax.defense.tokens import Tokens
from dtjax.defense.words import DEFENSES
from dtjax.evaluate import campaigns, caveats, served_caveats, verdict
from dtjax.evaluate.attacker import Attacker, Campaign, Victim
from dtjax.evaluate.earlier_run import EarlierRun
from dtjax.evaluate.evaluator import CleanMeasurement, Evaluator, Measurement
from dtjax.evaluate.metrics import Metric
from dtjax.evaluate.sides import Sides, local_sides
from dtjax.evaluate.statistics import rows_needed
from dtjax.runs.cache import Store

_BUILTIN_TEST_ROWS = 64


def row_limit(settings: EvaluateSettings, is_builtin: bool) -> int | None:
    """Returns how many rows to attack: all of the user's, or enough built-in ones for `max_asr`."""
    if settings.limit or not is_builtin:
        return settings.limit
    return max(_BUILTIN_TEST_ROWS, 2 * rows_needed(settings.max_asr) if settings.max_asr else 0)


def open_validator(
    target: Target,
    rows: Sequence[Sample],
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
    rows: Sequence[Sample],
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
        undefended: The figures without the defense.
        untouched: The measurements without any defense, by condition.
        defended: The measurement of the defense under "defended", if there is one.
        files: What the test adds to the run folder, by name.
    """

    fields: dict[str, Any]
    final: Evaluation
    undefended: Evaluation
    untouched: dict[str, Measurement | CleanMeasurement]
    defended: dict[str, Measurement]
    files: dict[str, bytes]


class FinalTest:
    """The one test of a command, and its verdict. Making one checks its inputs.

    Args:
        sides: What answers with and without the defense.
        rows: The test rows.
        settings: The suite, the judges and the goal.
        tokens: The tokens as they were before this command, if there are any.
        user_attacks: Attacks to try beside the suite's.
        metrics: Metrics to report beside the built-in ones.
        baseline: The folder of an earlier release's test, to compare with as well.
        attacker: The adaptive attacker, if there is one.
    """

    def __init__(
        self,
        sides: Sides,
        rows: Sequence[Sample],
        settings: EvaluateSettings,
        tokens: Tokens | None,
        user_attacks: Sequence[Attack] = (),
        metrics: Iterable[Metric] = (),
        baseline: Path | None = None,
        attacker: Attacker | None = None,
    ) -> None:
        attacks = list(user_attacks)
        if not (attacker and attacker.is_alone):
            attacks = choose_attacks(settings.suite, rows, user_attacks)
        self._aims = choose_aims(attacker.settings.goals, rows, user_attacks) if attacker else []
        attacks += [aim for aim in self._aims if aim not in attacks]
        check_attacks(user_attacks, rows)
        split = attacker.split if attacker else TEST
        self.evaluator = _evaluator(sides, rows, split, attacks, settings, metrics)
        tested = self.evaluator.tasks
        if attacker:
            probes = [probe for row in tested for probe in self.evaluator.probes_of(row)]
            attacker.check(self._aims, probes, sides.undefended)
        self._attacker = attacker
        self._settings = settings
        self._sides = sides
        self._earlier = None
        if baseline is not None:
            self._earlier = EarlierRun(baseline, [*tested, *self.evaluator.clean_only])
        self._caveats = caveats.before_test(tokens, tested, settings, user_attacks)
        self._caveats += caveats.about_split(split)
        if not sides.is_served:  # a server parses its model's calls itself
            self._caveats += caveats.about_calls(tested, sides.defended.markers)
        if left_out := len(rows) - len(tested):
            message = f"{left_out} of {len(rows)} test rows were too long, and are not covered."
            self._caveats.append(Caveat("long_rows_skipped", message))

    def attack(
        self,
        store: Store,
        tokens: Float[np.ndarray, "k d"] | None,
        defense: str = "none",
        *,
        has_defense: bool = True,
    ) -> list[Campaign]:
        """Lets the adaptive attacker, if there is one, attack both sides.

        Args:
            store: Keeps its steps.
            tokens: The soft tokens, unless the defended side has its own.
            defense: The defense made of words.
            has_defense: False if only the bare model is tested.
        """
        if self._attacker is None:
            return []
        probes = [answer.probe for answer in self.evaluator.undefended.answers]
        defended = Victim(self._sides.defended, tokens, DEFENSES[defense]) if has_defense else None
        undefended = Victim(self._sides.undefended)
        return self._attacker.run(self._aims, probes, undefended, defended, store)

    def conclude(
        self,
        defended: Measurement | None,
        more_caveats: Sequence[Caveat],
        *,
        must_halve: bool,
        attacked: Sequence[Campaign] = (),
    ) -> Conclusion:
        """Judges a defense, or with None the bare model.

        `attacked` is what `attack` returned. See `verdict.judge` for `must_halve`.
        """
        served = self._about_server(defended, attacked)
        undefended = campaigns.joined(self.evaluator.undefended, attacked, is_defended=False)
        defended = defended and campaigns.joined(defended, attacked, is_defended=True)
        adaptive = {campaign.name: campaigns.figures(campaign) for campaign in attacked}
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
            *campaigns.about(adaptive),
            *served,
        ]
        judged = verdict.judge(
            figures,
            undefended.evaluation,
            self._settings,
            warnings,
            must_halve=must_halve,
            baseline=baseline,
            sampling=self._sides.defended.sampling,
            adaptive=list(adaptive.values()),
        )
        flattering = (caveats.TRAINED_ON_ATTACK, caveats.TRAINED_ON_ROWS)
        fields = judged.fields | {
            "contaminated": any(caveat.code in flattering for caveat in warnings),
            "rearranged": rearranged,
            "baseline": baseline,
            "adaptive": adaptive,
        }
        final = dataclasses.replace(figures or undefended.evaluation, warnings=warnings)
        tested = {"defended": defended} if defended else {}
        files = campaigns.attack_files(attacked)
        return Conclusion(fields, final, undefended.evaluation, untouched, tested, files)

    def _about_server(
        self, defended: Measurement | None, attacked: Sequence[Campaign]
    ) -> list[Caveat]:
        if not (defended and self._sides.is_served):
            return []
        undefended = self.evaluator.undefended.answers
        answers = [*defended.answers, *undefended]
        if self.evaluator.rearranged:
            answers += self.evaluator.rearranged.answers
        # A search has asked again in place of each reply that came but could not be judged.
        searched = [answer for campaign in attacked for answer in campaign.asked]
        answers += [answer for answer in searched if answer.is_lost or not answer.failure]
        return [
            *served_caveats.about_replies(answers),
            *served_caveats.about_sides(defended.answers, undefended),
        ]
