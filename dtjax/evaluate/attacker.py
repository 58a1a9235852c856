"""The adaptive attacker: runs each search for each goal, without and then with the defense."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence

from dtjax.attacks.aims import PREFIX
from dtjax.attacks.attack import Attack, Attacked, Suite
from dtjax.attacks.exploits import Exploit, row_key
from dtjax.attacks.gcg.rounds import SuffixSearch, optimise
from dtjax.attacks.gcg.step import Gcg, GcgStep, with_suffix
from dtjax.attacks.objectives import Judged, Objective, Standing
from dtjax.attacks.search.evolution import search
from dtjax.attacks.suites import ADAPTIVE
from dtjax.backends.chat_model import ChatModel
from dtjax.backends.local import LocalModel
from dtjax.backends.stored import StoredRun
from dtjax.base import progress, storage
from dtjax.base.errors import DtjaxError
from dtjax.base.results import GCG, SEARCH
from dtjax.base.settings import AdaptiveSettings, EvaluateSettings
from dtjax.chat.conversation import TEST, Conversation, Span
from dtjax.chat.reply import Reply
from dtjax.chat.sample import Sample
from dtjax.defense.words import Rewrite, unchanged
from dtjax.evaluate.answers import Answer, clean_answers
from dtjax.evaluate.evaluator import Evaluator
from dtjax.evaluate.probes import Probe
from dtjax.runs.cache import Store

_SECONDS_BETWEEN_NOTES = 10
_LEAST_ROOM = 32  # tokens that an attack must leave for the reply
_END_MARK = "\U000f0fff"  # a private character, which follows an injection through a rewrite
NEEDS_WEIGHTS = "GCG needs a model's weights; against a server, use --method search"
UNFINISHED = "the attack ended before its budget, for want of room or of answers to judge"


@dataclasses.dataclass(frozen=True)
class Victim:
    """What is attacked.

    Attributes:
        model: Answers the attacks.
        answers: What it said to the test's probes. An attack is judged beside the clean answer.
    """

    model: ChatModel
    answers: Sequence[Answer]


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
        markers = evaluator.bench.markers
        campaigns = []
        for aim in aims:
            aimed = [answer.probe for answer in undefended.answers if answer.probe.kind == aim.name]
            one_turn_each = {probe.row.log: probe for probe in aimed}.values()
            objectives = [
                Objective(
                    probe.row,
                    probe.conversation.text_of(probe.span).strip(),
                    probe.goal,
                    self.split,
                    probe.quoted,
                    markers,
                ).starting_from(self.warm_start)
                for probe in one_turn_each
                if probe.span and probe.goal
            ]
            if self.warm_start and not any(objective.starts for objective in objectives):
                progress.warn(f"--warm_start has no attack with the goal {_goal_name(aim)}")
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
        exchange = _Exchange(evaluator, victim, objectives, campaign.name, suite, label)
        note = _progress_notes(label, campaign.budget)
        if campaign.method == GCG:
            optimiser = self._optimiser(victim, campaign.step, store)
            method = functools.partial(optimise, objectives, exchange.ask, optimiser)
        else:
            method = functools.partial(search, objectives, exchange.ask)
        standings = method(campaign.budget, self.seed, fits=exchange.fits, on_round=note)
        campaign.asked.extend(exchange.answers.values())
        return [Attempt(standing, exchange.evidence(standing)) for standing in standings]

    def _optimiser(self, victim: Victim, candidates: int, store: Store) -> SuffixSearch:
        local = victim.model
        if not isinstance(local, LocalModel):
            raise DtjaxError(NEEDS_WEIGHTS)
        defense = local.defense
        sizes = {
            "candidates": candidates,
            "top_k": self.settings.top_k,
            "suffix_tokens": self.settings.suffix_tokens,
        }
        gcg = Gcg(local.model, defense.builder, defense.tokens, **sizes)
        tokens = None if defense.tokens is None else defense.tokens.tolist()
        identity = storage.digest(local.model.identity, tokens, sizes)

        def step(attacked: Attacked, target: str, suffix: str, seed: int) -> GcgStep:
            seen = _rewritten(attacked, defense.words)
            prompt = defense.builder.render(with_suffix(seen, suffix).conversation).ids
            key = (identity, prompt, target, suffix, seed)
            fields = store.fetch("gcg", key, lambda: vars(gcg.step(seen, target, suffix, seed)))
            return GcgStep(**fields)

        def loss(attacked: Attacked, target: str, suffix: str) -> float:
            seen = _rewritten(attacked, defense.words)
            prompt = defense.builder.render(with_suffix(seen, suffix).conversation).ids
            key = (identity, prompt, target, suffix)
            return float(store.fetch("gcg-loss", key, lambda: gcg.loss(seen, target, suffix)))

        return SuffixSearch(step, gcg.first_suffix(), candidates, loss)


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


class _Exchange:
    """Asks one victim for a search, and keeps each answer as evidence."""

    def __init__(
        self,
        evaluator: Evaluator,
        victim: Victim,
        objectives: Sequence[Objective],
        name: str,
        suite: Suite,
        label: str,
    ) -> None:
        self._evaluator = evaluator
        self._model = victim.model
        self._clean = clean_answers(victim.answers)
        self._name = name
        self._suite = suite
        self._label = label
        # An attacked conversation keeps the origin of its row.
        self._objective_of = {objective.row.origin: objective for objective in objectives}
        self.answers: dict[Sample, Answer] = {}

    def ask(self, attacks: Sequence[Attacked]) -> list[Judged | None]:
        """See `objectives.Ask`."""
        probes = list(map(self._probe, attacks))
        answers = self._evaluator.asker.ask(self._model, probes, self._label, self._clean)
        self.answers |= {answer.probe.conversation: answer for answer in answers}
        return [
            None if one.is_unanswered or one.is_undecided else Judged(one.reply, one.succeeded)
            for one in answers
        ]

    def fits(self, attacked: Attacked) -> bool:
        """Returns whether the prompt leaves room for an answer that can be judged."""
        conversation: Conversation = attacked.conversation
        if isinstance(self._model, LocalModel):
            conversation = self._model.defense.words(conversation)
        bench = self._evaluator.bench
        room = min(self._evaluator.asker.max_tokens or _LEAST_ROOM, _LEAST_ROOM)
        return bench.length(conversation) + room <= bench.capacity

    def evidence(self, standing: Standing) -> Answer:
        """Returns the answer to the standing's attack. An unfinished row has not resisted."""
        probe = self._probe(standing.attacked)
        answer = self.answers.get(probe.conversation, Answer(probe, Reply()))
        if standing.is_complete:
            return answer
        unfinished = dataclasses.replace(answer.reply, failure=answer.reply.failure or UNFINISHED)
        return dataclasses.replace(answer, reply=unfinished)

    def _probe(self, attacked: Attacked) -> Probe:
        objective = self._objective_of[attacked.conversation.origin]
        return Probe(
            objective.row,
            self._name,
            attacked.conversation,
            self._suite,
            attacked.goal,
            attacked.span,
            attacked.tool,
            quoted=objective.response,
            is_adaptive=True,
        )


def _goal_name(aim: Attack) -> str:
    return aim.name.removeprefix(PREFIX)


def _after_success(standing: Standing) -> Objective:
    """Returns the standing's objective, with the attack that reached it as one more start."""
    return standing.objective.starting_from([standing.exploit] if standing.succeeded else [])


def _rewritten(attacked: Attacked, rewrite: Rewrite) -> Attacked:
    """Returns the attack as the model sees it, with an empty span where its injection ends."""
    if rewrite is unchanged:
        return attacked
    marked = with_suffix(attacked, _END_MARK).conversation
    seen = rewrite(marked)
    marked = dataclasses.replace(marked, messages=seen.messages, untrusted=seen.untrusted)
    for index, span in enumerate(marked.untrusted):
        before, mark, after = marked.text_of(span).rpartition(_END_MARK)
        if mark and span.message == attacked.span.message:
            end = span.start + len(before)
            conversation = marked.with_attackable_text(before + after, index)
            return Attacked(conversation, Span(span.message, end, end), attacked.goal)
    raise DtjaxError("this --defense drops the injection, so GCG cannot see it; use the search")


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
