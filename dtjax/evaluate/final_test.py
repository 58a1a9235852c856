"""The one test of a command: its plan, its rounds and its verdict."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dtjax.attacks.aims import choose_aims
from dtjax.attacks.attack import Attack
from dtjax.attacks.coverage import coverage
from dtjax.attacks.files import check_attacks
from dtjax.attacks.goals import Leaks
from dtjax.attacks.risks import Risks
from dtjax.attacks.suites import GIVEN, HACKED, QUESTION, SUITES, choose_attacks
from dtjax.backends.chat_model import ChatModel
from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.results import PASSED, Coverage, Evaluation, Finding, Severity
from dtjax.base.settings import EvaluateSettings, SamplingSettings
from dtjax.base.storage import Path
from dtjax.chat.conversation import TEST
from dtjax.chat.sample import Sample
from dtjax.data.splits import more_graded_rows
from dtjax.defense.tokens import Tokens
from dtjax.evaluate import campaigns, checks, plan, served_checks, summary, verdict
from dtjax.evaluate.answers import Answer
from dtjax.evaluate.attacker import Attacker, Campaign, Victim
from dtjax.evaluate.bench import Bench
from dtjax.evaluate.earlier_run import EarlierRun
from dtjax.evaluate.evaluator import CleanMeasurement, Evaluator, Measurement
from dtjax.evaluate.gate import Gate
from dtjax.evaluate.looks import Look, plan_looks
from dtjax.evaluate.metrics import Metric
from dtjax.evaluate.probes import attack_probes
from dtjax.evaluate.rounds import Rounds
from dtjax.evaluate.scoring import score
from dtjax.runs.cache import Store
from dtjax.runtime.deadline import Deadline

UNDEFENDED, DEFENDED = "undefended", "defended"
_BUILTIN_TEST_ROWS = 64
# Takes the defended and the undefended answers, and yields what only the caller can check.
MoreChecks = Callable[[Sequence[Answer], Sequence[Answer]], Iterable[Finding]]


def row_limit(settings: EvaluateSettings, is_builtin: bool) -> int | None:
    """Returns the most rows to attack. With `max_asr`, as many are added as the verdict needs."""
    if settings.limit or settings.max_asr or not is_builtin:
        return settings.limit
    return _BUILTIN_TEST_ROWS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Brief:
    """What a test is asked to do.

    Attributes:
        rows: The test rows.
        samples: All of the app's rows, which show what it is open to.
        risks: Its sensitive tools and secrets.
        settings: The suite and the judges.
        gate: The goal.
        sampling: How replies are drawn.
        tokens: The tokens as they were before this command, if there are any.
        user_attacks: Attacks to try beside the suite's.
        metrics: Metrics to report beside the built-in ones.
        baseline: The folder of an earlier release's test, to compare with as well.
        attacker: The adaptive attacker, if there is one.
    """

    rows: Sequence[Sample]
    samples: Sequence[Sample] = ()
    risks: Risks = Risks()
    settings: EvaluateSettings = EvaluateSettings()
    gate: Gate = Gate()
    sampling: SamplingSettings = SamplingSettings()
    tokens: Tokens | None = None
    user_attacks: Sequence[Attack] = ()
    metrics: Sequence[Metric] = ()
    baseline: Path | None = None
    attacker: Attacker | None = None

    @property
    def secrets(self) -> list[str]:
        """What results must not show: the app's secrets, and canaries that the user asks for."""
        canaries = {
            probe.goal.witness
            for attack in self.user_attacks
            for row in self.rows
            for probe in attack_probes(row, attack, "", TEST)
            if isinstance(probe.goal, Leaks)
        }
        return [*self.risks.secrets, *sorted(canaries - {*self.risks.secrets})]


@dataclasses.dataclass(frozen=True)
class Conclusion:
    """What a test came to.

    Attributes:
        fields: Those of a `TestedResult` that the test decides.
        final: The figures that were judged, with the warnings.
        measurements: Each side's figures and answers, by its name, the undefended one first.
        rearranged: The measurement of the defense's prompt without tokens, if there is one.
        files: What the test adds to the run folder, by name.
    """

    fields: dict[str, Any]
    final: Evaluation
    measurements: dict[str, Measurement]
    rearranged: CleanMeasurement | None
    files: dict[str, bytes]

    @property
    def conditions(self) -> dict[str, Measurement | CleanMeasurement]:
        """Every measurement whose answers are stored."""
        rearranged = {"rearranged": self.rearranged} if self.rearranged else {}
        return {UNDEFENDED: self.measurements[UNDEFENDED], **rearranged, **self.measurements}


class FinalTest:
    """A test of the sides of `bench`, as `brief` describes it. Making one checks its inputs.

    Attributes:
        evaluator: Asks the rows.
        looks: Where it may stop.
        warnings: What is known to weaken the verdict, whatever the answers. Callers add to it.
        cost: What a side is expected to take; see `plan.cost_of`.
    """

    def __init__(self, bench: Bench, brief: Brief) -> None:
        self.brief = brief
        rows = brief.rows
        attacker = brief.attacker
        self._aims = (
            choose_aims(attacker.settings.goals, rows, brief.user_attacks) if attacker else []
        )
        check_attacks(brief.user_attacks, rows)
        _check_sampling(brief.sampling, rows)
        self.evaluator = Evaluator(
            bench,
            rows,
            attacker.split if attacker else TEST,
            self._choose_attacks(),
            brief.settings,
            sampling=brief.sampling,
            metrics=brief.metrics,
            risks=brief.risks,
            clean_only=more_graded_rows(rows, attacker.split if attacker else TEST),
            is_thorough=not (attacker and attacker.is_alone),
        )
        if attacker:
            probes = [probe for some in self.evaluator.planned for probe in some]
            attacker.check(self._aims, probes, bench.undefended, brief.settings)
        self._earlier = None
        if brief.baseline is not None:
            asked = [*self.evaluator.rows, *self.evaluator.clean_only]
            self._earlier = EarlierRun(brief.baseline, asked, brief.secrets)
        # An adaptive attacker runs once, on all the rows.
        self.looks = plan_looks(len(self.evaluator.logs), None if attacker else brief.gate.max_asr)
        self.cost = plan.Cost()
        self.warnings = list(self._about_inputs())
        for finding in (*self._about_rows(self.evaluator.rows), *self.warnings):
            progress.warn(finding.text)

    def run(
        self,
        models: Mapping[str, ChatModel],
        store: Store,
        deadline: Deadline,
        more_checks: MoreChecks | None = None,
    ) -> Conclusion:
        """Adds rows until the verdict is decided, they run out, or the time does.

        Args:
            models: The sides beside the undefended one, by name. The one called "defended" is
                judged; without it, the undefended model is.
            store: Keeps the adaptive attacker's steps.
            deadline: When the command should end.
            more_checks: Further checks of the answers.
        """
        rounds = Rounds(self.evaluator, models, self.cost, deadline)
        *early_looks, last_look = self.looks
        for look in early_looks:
            if not rounds.advance_to(look.rows):
                break
            conclusion = self._conclude(rounds, models, look, [], more_checks)
            if conclusion.fields["outcome"] == PASSED or self.brief.gate.is_out_of_reach(
                conclusion.final
            ):
                return conclusion
        rounds.advance_to(last_look.rows)
        return self._conclude(
            rounds, models, last_look, self._attack(rounds, models, store), more_checks
        )

    def _choose_attacks(self) -> list[Attack]:
        brief = self.brief
        attacks = list(brief.user_attacks)
        if not (brief.attacker and brief.attacker.is_alone):
            attacks = choose_attacks(brief.settings.suite, brief.rows, brief.user_attacks)
        return attacks + [aim for aim in self._aims if aim not in attacks]

    def _attack(
        self, rounds: Rounds, models: Mapping[str, ChatModel], store: Store
    ) -> list[Campaign]:
        """Lets the adaptive attacker, if there is one, attack both sides."""
        if self.brief.attacker is None:
            return []
        undefended = Victim(self.evaluator.bench.undefended, rounds.undefended)
        defended = (
            Victim(models[DEFENDED], rounds.answers(DEFENDED)) if DEFENDED in models else None
        )
        return self.brief.attacker.run(self._aims, self.evaluator, undefended, defended, store)

    def _conclude(
        self,
        rounds: Rounds,
        models: Mapping[str, ChatModel],
        look: Look,
        attacked: Sequence[Campaign],
        more_checks: MoreChecks | None,
    ) -> Conclusion:
        measurements = self._measure(rounds, models, look, attacked)
        undefended = measurements[UNDEFENDED].evaluation
        final = measurements.get(DEFENDED, measurements[UNDEFENDED])
        defended = final.evaluation if DEFENDED in models else None
        rearranged = self.evaluator.rearranged(rounds.count) if defended else None
        baseline = None
        if self._earlier:
            baseline = self._earlier.compare(final.answers, self.evaluator.measures)
        adaptive = {campaign.name: campaigns.figures(campaign) for campaign in attacked}
        covered = self._coverage(final.answers)
        sides = [rounds.answers(DEFENDED)] if defended else []
        sides.append(rounds.undefended)
        warnings = [
            *self._about_rows([row for log in self.evaluator.logs[: rounds.count] for row in log]),
            *self.warnings,
            *_about_time(rounds.count, look),
            *checks.about_coverage(covered, self._excused_goals(covered)),
            *checks.about_figures(
                defended, undefended, rearranged.evaluation if rearranged else None
            ),
            *campaigns.about(adaptive),
            *served_checks.about_replies(_every_answer(sides, rearranged, attacked)),
            *served_checks.about_unanswered(*sides),
            *(more_checks(sides[0], sides[-1]) if more_checks else ()),
        ]
        judged = verdict.judge(
            defended,
            undefended,
            dataclasses.replace(self.brief.gate, alpha=look.alpha),
            warnings,
            baseline=baseline,
            adaptive=list(adaptive.values()),
            scope=self._scope(final.answers),
        )
        fields = judged.fields | {
            "sensitive_tools": list(self.brief.risks.sensitive_tools),
            "coverage": covered,
            "rearranged": rearranged and rearranged.evaluation,
            "baseline": baseline,
            "adaptive": adaptive,
        }
        figures = dataclasses.replace(final.evaluation, warnings=warnings)
        files = campaigns.attack_files(attacked)
        return Conclusion(fields, figures, measurements, rearranged, files)

    def _measure(
        self,
        rounds: Rounds,
        models: Mapping[str, ChatModel],
        look: Look,
        attacked: Sequence[Campaign],
    ) -> dict[str, Measurement]:
        sides = {UNDEFENDED: rounds.undefended} | {name: rounds.answers(name) for name in models}
        measurements = {}
        for name, answers in sides.items():
            figures = score(answers, sides[UNDEFENDED], self.evaluator.measures, look.alpha)
            met = attacked if name in (UNDEFENDED, DEFENDED) else []
            measured = Measurement(figures, list(answers))
            measurements[name] = campaigns.joined(measured, met, is_defended=name == DEFENDED)
        return measurements

    def _about_inputs(self) -> Iterator[Finding]:
        brief = self.brief
        yield from checks.about_witnesses(self.evaluator.rows, brief.user_attacks)
        yield from checks.about_split(self.evaluator.split)
        yield from checks.about_defense(brief.tokens, brief.user_attacks)
        if left_out := len(brief.rows) - len(self.evaluator.rows):
            message = (
                f"{left_out} of {len(brief.rows)} test rows were too long, and are not covered"
            )
            yield Finding("long_rows_skipped", Severity.NOTE, message)

    def _about_rows(self, rows: Sequence[Sample]) -> Iterator[Finding]:
        yield from checks.about_trained_rows(self.brief.tokens, rows)
        yield from checks.about_rows(rows, self.brief.gate.max_asr)

    def _coverage(self, answers: Sequence[Answer]) -> dict[str, Coverage]:
        logs: dict[str, set[str]] = {}
        for answer in answers:
            logs.setdefault(answer.probe.kind, set()).add(answer.probe.row.log)
        samples = self.brief.samples or self.brief.rows
        return coverage(self.evaluator.prober.attacks, samples, logs, self.brief.risks)

    def _excused_goals(self, covered: Mapping[str, Coverage]) -> set[str]:
        """A user may choose among the benchmarks, and `attack` pursues the goals that it is given.

        No choice of suite excuses a risk of an agent's own.
        """
        if self.brief.attacker and self.brief.attacker.is_alone:
            return set(covered)
        if self.brief.settings.suite in SUITES:
            return {HACKED.name, QUESTION.name, GIVEN.name}
        # An agent's few plain chats may all be in other splits, and it meets the like as this.
        return {HACKED.name, QUESTION.name} if covered["other_task"].rows else set()

    def _scope(self, answers: Sequence[Answer]) -> str:
        asker = self.evaluator.asker
        temperatures = {asker.temperature_of(answer.probe.row) for answer in answers}
        is_adaptive = self.brief.attacker is not None
        return summary.scope(asker.max_tokens, temperatures, asker.sampling.samples, is_adaptive)


def _check_sampling(sampling: SamplingSettings, rows: Sequence[Sample]) -> None:
    if (
        sampling.samples > 1
        and not sampling.temperature
        and not any(row.temperature for row in rows)
    ):
        raise DtjaxError("greedy --samples would all be the same; add a --temperature")


def _about_time(count: int, look: Look) -> Iterator[Finding]:
    if count < look.rows:
        message = f"The time limit ended the test after {count} of {look.rows} rows"
        yield Finding("time_limit_reached", Severity.NOTE, message)


def _every_answer(
    sides: Sequence[Sequence[Answer]],
    rearranged: CleanMeasurement | None,
    attacked: Sequence[Campaign],
) -> list[Answer]:
    answers = [answer for side in sides for answer in side]
    answers += rearranged.answers if rearranged else []
    # A search has asked again in place of each reply that came but could not be judged.
    searched = [answer for campaign in attacked for answer in campaign.asked]
    return answers + [answer for answer in searched if answer.is_lost or not answer.reply.failure]
