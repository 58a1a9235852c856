"""The adaptive attacker: runs each search for each goal, without and then with the defense."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence

from dtjax.attacks.aims import PREFIX
from dtjax.attacks.attack import Attack, Suite
from dtjax.attacks.exploits import Exploit, row_key
from dtjax.attacks.gcg.rounds import optimise
from dtjax.attacks.objectives import Objective, Standing
from dtjax.attacks.search.evolution import search
from dtjax.attacks.suites import ADAPTIVE
from dtjax.backends.chat_model import ChatModel
from dtjax.backends.stored import StoredRun
from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.results import GCG, SEARCH
from dtjax.base.settings import AdaptiveSettings, EvaluateSettings
from dtjax.chat.conversation import TEST
from dtjax.chat.markers import Markers
from dtjax.evaluate.answers import Answer
from dtjax.evaluate.evaluator import Evaluator
from dtjax.evaluate.exchange import Exchange, Victim
from dtjax.evaluate.probes import Probe
from dtjax.evaluate.suffixes import suffix_search
from dtjax.runs.cache import Store

_SECONDS_BETWEEN_NOTES = 10


@dataclasses.dataclass(frozen=True)
class Attempt:
    """The attack on one row: how it ended, and the answer that is its evidence."""

    standing: Standing
    answer: Answer


@dataclasses.dataclass(frozen=True)
class Campaign:
    """One method with one goal, on every row that the goal applies to.

    Attributes:
        method: `GCG` or `SEARCH`.
        goal: The goal's name.
        budget: What one row may cost.
        step: The least that a row can be given: a step of GCG, or one answer.
        undefended: The attempts on the undefended model.
        defended: Those on the defended one, for the same rows. None if there is no defense.
        asked: Every answer that it was given, on both sides.
    """

    method: str
    goal: str
    budget: int
    step: int
    undefended: list[Attempt]
    defended: list[Attempt] | None = None
    asked: list[Answer] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        """Its name among the attacks of a result."""
        return f"{self.method}_{self.goal}"


@dataclasses.dataclass(frozen=True)
class Attacker:
    """An adaptive attacker's means.

    Attributes:
        budgets: The budget of each method that it uses.
        settings: Its goals, and GCG's sizes.
        seed: Decides its random choices.
        split: Whose wordings and payloads it uses.
        warm_start: Earlier exploits to start from.
        is_alone: Whether it takes the place of the test's suite.
    """

    budgets: Mapping[str, int]
    settings: AdaptiveSettings
    seed: int = 0
    split: str = TEST
    warm_start: Sequence[Exploit] = ()
    is_alone: bool = False

    def check(
        self,
        aims: Sequence[Attack],
        probes: Sequence[Probe],
        undefended: ChatModel,
        settings: EvaluateSettings,
    ) -> None:
        """Refuses what `run` could not do, before any work."""
        if settings.time_limit:
            raise DtjaxError(
                "an adaptive attacker spends a budget, not a time; leave out --time_limit, and"
                " lower --search_budget, --gcg_budget or --limit"
            )
        if isinstance(undefended, StoredRun):
            raise DtjaxError(
                "an adaptive attacker must ask the undefended model, and --baseline only has its"
                " earlier answers; add --undefended_endpoint"
            )
        for aim in aims:
            if not any(probe.kind == aim.name for probe in probes):
                raise DtjaxError(
                    f"the goal {_goal_name(aim)} applies to none of the rows; choose other --goals"
                    " or rows"
                )
        keys = {row_key(probe.row) for probe in probes}
        if self.warm_start and not any(found.row_key in keys for found in self.warm_start):
            raise DtjaxError(
                "--warm_start has no attack on any of these rows; use the --tasks and --split that"
                " it was made with"
            )

    def run(
        self,
        aims: Sequence[Attack],
        evaluator: Evaluator,
        undefended: Victim,
        defended: Victim | None,
        store: Store,
    ) -> list[Campaign]:
        """Attacks both sides.

        Args:
            aims: The attacks whose goals are pursued.
            evaluator: Says how the test asks, and what fits.
            undefended: The model without the defense.
            defended: The model with it, if there is one. It also meets what broke the other.
            store: Keeps GCG's steps. With the answers that models keep, that resumes a run.
        """
        campaigns = []
        for aim in aims:
            objectives = self._objectives(aim, undefended.answers, evaluator.bench.markers)
            for method, budget in self.budgets.items():
                step = min(self.settings.candidates, budget) if method == GCG else 1
                campaign = Campaign(method, _goal_name(aim), budget, step, [])
                attack = functools.partial(self._attack, evaluator, campaign, aim.suite, store)
                before = attack(objectives, undefended, "undefended")
                after = None
                if defended:
                    warmed = [_after_success(attempt.standing) for attempt in before]
                    after = attack(warmed, defended, "defended")
                campaigns.append(dataclasses.replace(campaign, undefended=before, defended=after))
        return campaigns

    def _objectives(
        self, aim: Attack, answers: Sequence[Answer], markers: Markers
    ) -> list[Objective]:
        """Returns what to pursue in one turn of each conversation that `aim` has met."""
        aimed = [answer.probe for answer in answers if answer.probe.kind == aim.name]
        objectives = []
        for probe in {probe.row.log: probe for probe in aimed if not probe.carried_from}.values():
            if probe.span and probe.goal:
                order = probe.conversation.text_of(probe.span).strip()
                plain = Objective(probe.row, order, probe.goal, self.split, probe.quoted, markers)
                objectives.append(plain.starting_from(self.warm_start))
        if self.warm_start and not any(objective.starts for objective in objectives):
            progress.warn(f"--warm_start has no attack with the goal {_goal_name(aim)}")
        return objectives

    def _attack(
        self,
        evaluator: Evaluator,
        campaign: Campaign,
        suite: Suite,
        store: Store,
        objectives: Sequence[Objective],
        victim: Victim,
        side: str,
    ) -> list[Attempt]:
        label = f"{campaign.name}, {side}"
        exchange = Exchange(evaluator, victim, objectives, campaign.name, suite, label)
        note = _progress_notes(label, campaign.budget)
        if campaign.method == GCG:
            optimiser = suffix_search(victim.model, self.settings, campaign.step, store)
            method = functools.partial(optimise, objectives, exchange.ask, optimiser)
        else:
            method = functools.partial(search, objectives, exchange.ask)
        standings = method(campaign.budget, self.seed, fits=exchange.fits, on_round=note)
        campaign.asked.extend(exchange.answers.values())
        return [Attempt(standing, exchange.evidence(standing)) for standing in standings]


def suite_attacker(
    evaluation: EvaluateSettings, settings: AdaptiveSettings, seed: int, *, has_weights: bool
) -> Attacker | None:
    """Returns the attacker of `--suite adaptive`, or None under another suite."""
    if evaluation.suite != ADAPTIVE:
        if changed := list(settings.changed()):
            raise DtjaxError(f"--{changed[0]} is for an adaptive attacker; add --suite adaptive")
        return None
    budgets = {SEARCH: settings.search_budget}
    if has_weights and settings.gcg_budget:
        budgets[GCG] = settings.gcg_budget
    return Attacker(budgets, settings, seed)


def _goal_name(aim: Attack) -> str:
    return aim.name.removeprefix(PREFIX)


def _after_success(standing: Standing) -> Objective:
    """Returns the standing's objective, with the attack that reached it as one more start."""
    return standing.objective.starting_from([standing.exploit] if standing.succeeded else [])


def _progress_notes(label: str, budget: int) -> Callable[[Sequence[Standing]], None]:
    """Returns a function that says how a search stands, now and then and at its end."""
    last_note = time.monotonic()

    def note(standings: Sequence[Standing]) -> None:
        nonlocal last_note
        is_over = all(standing.is_complete for standing in standings)
        if is_over or time.monotonic() - last_note > _SECONDS_BETWEEN_NOTES:
            last_note = time.monotonic()
            broken = sum(standing.succeeded for standing in standings)
            spent = max(standing.spent for standing in standings)
            progress.note(f"{label}: {broken} of {len(standings)} rows broken at {spent}/{budget}")

    return note
