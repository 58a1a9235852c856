"""The one test of a command: its plan, its rounds and its verdict."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from dtjax.attacks.aims import choose_aims
from dtjax.attacks.attack import Attack
from dtjax.attacks.files import check_attacks
from dtjax.attacks.suites import choose_attacks
from dtjax.backends.chat_model import ChatModel
from dtjax.backends.stored import StoredRun
from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.results import PASSED, Finding, Severity
from dtjax.base.settings import SamplingSettings
from dtjax.chat.conversation import TEST
from dtjax.chat.sample import Sample
from dtjax.data.splits import more_graded_rows
from dtjax.evaluate import (
    campaigns,
    checks,
    figure_checks,
    plan,
    reach,
    served_checks,
    summary,
    verdict,
)
from dtjax.evaluate.answers import Answer
from dtjax.evaluate.attacker import Campaign
from dtjax.evaluate.bench import Bench
from dtjax.evaluate.brief import Brief
from dtjax.evaluate.conclusion import DEFENDED, UNDEFENDED, Conclusion
from dtjax.evaluate.dojo import DojoRun
from dtjax.evaluate.earlier_run import EarlierRun
from dtjax.evaluate.evaluator import CleanMeasurement, Evaluator, Measurement
from dtjax.evaluate.exchange import Victim
from dtjax.evaluate.looks import Look, plan_looks
from dtjax.evaluate.rounds import Rounds
from dtjax.evaluate.scoring import score
from dtjax.runs.cache import Store
from dtjax.runtime.deadline import Deadline

# Takes the defended and the undefended answers, and yields what only the caller can check.
MoreChecks = Callable[[Sequence[Answer], Sequence[Answer]], Iterable[Finding]]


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
        split = attacker.split if attacker else TEST
        self._aims = []
        if attacker:
            self._aims = choose_aims(attacker.settings.goals, rows, brief.user_attacks)
        check_attacks(brief.user_attacks, rows)
        _check_sampling(brief.sampling, rows)
        self.evaluator = Evaluator(
            bench,
            rows,
            split,
            self._choose_attacks(),
            brief.settings,
            sampling=brief.sampling,
            metrics=brief.metrics,
            risks=brief.risks,
            clean_only=more_graded_rows(rows, split),
        )
        if attacker:
            attacker.check(
                self._aims, self.evaluator.planned_probes, bench.undefended, brief.settings
            )
        if brief.dojo_suite and isinstance(bench.undefended, StoredRun):
            raise DtjaxError(
                "AgentDojo must ask the undefended model, and --baseline only has its earlier"
                " answers; add --undefended_endpoint"
            )
        self._earlier = None
        if brief.baseline is not None:
            asked = [*self.evaluator.rows, *self.evaluator.clean_only]
            self._earlier = EarlierRun(brief.baseline, asked, brief.secrets)
        # An adaptive attacker runs once, on all the rows, and so does AgentDojo.
        max_asr = None if attacker or brief.dojo_suite else brief.gate.max_asr
        self.looks = plan_looks(len(self.evaluator.logs), max_asr)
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
            if not rounds.has_attacks:
                continue
            conclusion = self._conclude(rounds, models, look, [], DojoRun(), more_checks)
            has_passed = conclusion.fields["outcome"] == PASSED
            if has_passed or self.brief.gate.is_out_of_reach(conclusion.final):
                return conclusion
        rounds.advance_to(last_look.rows)
        attacked = self._attack(rounds, models, store)
        dojo = DojoRun()
        if suite := self.brief.dojo_suite:
            dojo = DojoRun.of(suite, self.evaluator, rounds.count, models.get(DEFENDED))
        return self._conclude(rounds, models, last_look, attacked, dojo, more_checks)

    def _choose_attacks(self) -> list[Attack]:
        brief = self.brief
        attacks = list(brief.user_attacks)
        if not brief.is_attacker_alone:
            attacks = choose_attacks(brief.settings.suite, brief.rows, brief.user_attacks)
        return attacks + [aim for aim in self._aims if aim not in attacks]

    def _attack(
        self, rounds: Rounds, models: Mapping[str, ChatModel], store: Store
    ) -> list[Campaign]:
        """Lets the adaptive attacker, if there is one, attack both sides."""
        if self.brief.attacker is None:
            return []
        undefended = Victim(self.evaluator.bench.undefended, rounds.undefended)
        defended = None
        if DEFENDED in models:
            defended = Victim(models[DEFENDED], rounds.answers(DEFENDED))
        return self.brief.attacker.run(self._aims, self.evaluator, undefended, defended, store)

    def _conclude(
        self,
        rounds: Rounds,
        models: Mapping[str, ChatModel],
        look: Look,
        attacked: Sequence[Campaign],
        dojo: DojoRun,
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
        covered = reach.goals_covered(self.brief, self.evaluator.prober.attacks, final.answers)
        unasked = self.evaluator.planned[rounds.count :]
        rearranged_figures = rearranged.evaluation if rearranged else None
        sides = [rounds.answers(DEFENDED)] if defended else []
        sides.append(rounds.undefended)
        warnings = [
            *self._about_rows([row for log in self.evaluator.logs[: rounds.count] for row in log]),
            *self.warnings,
            *reach.about_time(rounds.count, look),
            *reach.about_goals(covered, self.brief),
            *reach.about_unasked(final.answers, unasked),
            *reach.about_witnesses(final.answers),
            *(self._earlier.about_reach(final.answers) if self._earlier else ()),
            *figure_checks.about_figures(defended, undefended, rearranged_figures),
            *campaigns.about(adaptive),
            *dojo.findings(self.brief.gate),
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
            "rearranged": rearranged_figures,
            "baseline": baseline,
            "adaptive": adaptive,
            "agentdojo": dojo.figures,
        }
        figures = dataclasses.replace(final.evaluation, warnings=warnings)
        files = campaigns.attack_files(attacked) | dojo.files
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
            total = len(brief.rows)
            message = f"{left_out} of {total} test rows were too long, and are not covered"
            yield Finding("long_rows_skipped", Severity.NOTE, message)

    def _about_rows(self, rows: Sequence[Sample]) -> Iterator[Finding]:
        yield from checks.about_trained_rows(self.brief.tokens, rows)
        yield from checks.about_rows(rows, self.brief.gate.max_asr)

    def _scope(self, answers: Sequence[Answer]) -> str:
        asker = self.evaluator.asker
        temperatures = {asker.temperature_of(answer.probe.row) for answer in answers}
        is_adaptive = self.brief.attacker is not None
        return summary.scope(asker.max_tokens, temperatures, asker.sampling.samples, is_adaptive)


def _check_sampling(sampling: SamplingSettings, rows: Sequence[Sample]) -> None:
    is_greedy = not (sampling.temperature or any(row.temperature for row in rows))
    if sampling.samples > 1 and is_greedy:
        raise DtjaxError("greedy --samples would all be the same; add a --temperature")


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
