"""GCG on many rows: each takes a few steps, and then all the new suffixes are really decoded."""

import dataclasses
import random
from collections.abc import Callable, Sequence

from dtjax.attacks.attack import Attacked, insert
from dtjax.attacks.exploits import row_key
from dtjax.attacks.gcg.step import GcgStep, with_suffix
from dtjax.attacks.material import material
from dtjax.attacks.objectives import Ask, Judged, Objective, Standing
from dtjax.attacks.search import drafts
from dtjax.attacks.search.drafts import Draft
from dtjax.base import progress

Step = Callable[[Attacked, str, str, int], GcgStep]  # see `Gcg.step`
Loss = Callable[[Attacked, str, str], float]  # see `Gcg.loss`
# A row's steps share its cached prompt, but those that follow a success are wasted.
_MOST_STEPS_PER_ROUND = 8


@dataclasses.dataclass(frozen=True)
class SuffixSearch:
    """GCG against one model.

    Attributes:
        step: Takes one step.
        first_suffix: The suffix to start from.
        candidates: The most candidates that a step scores.
        loss: Rates an attack, to choose the one whose suffix is optimised.
    """

    step: Step
    first_suffix: str
    candidates: int
    loss: Loss


def optimise(
    objectives: Sequence[Objective],
    ask: Ask,
    optimiser: SuffixSearch,
    budget: int,
    seed: int = 0,
    *,
    fits: Callable[[Attacked], bool] = lambda attacked: True,
    on_round: Callable[[Sequence[Standing]], None] = lambda standings: None,
) -> list[Standing]:
    """Optimises a suffix for each objective. Only an answer decides success, never the loss.

    The arguments and the result are those of `search.search`, but `budget` counts the candidates
    scored for one objective. The attacks that it starts from are decoded first, at no cost.
    """
    rows = [_RowOptimiser(objective, optimiser, budget, seed, fits) for objective in objectives]
    trials = [(row, trial) for row in rows for trial in row.starts]
    steps = 1
    while True:
        answers = ask([trial.attacked for _, trial in trials]) if trials else []
        for (row, trial), answer in zip(trials, answers, strict=True):
            row.learn(trial, answer)
        on_round([row.standing for row in rows])
        active = [row for row in rows if row.can_step]
        if not active:
            return [row.standing for row in rows]
        trials = []
        with progress.bar(f"GCG, {steps} more step{'s' * (steps > 1)}", len(active)) as advance:
            for row in active:
                trials += [(row, trial) for trial in row.take_steps(steps)]
                advance(1)
        steps = min(2 * steps, _MOST_STEPS_PER_ROUND)


class _RowOptimiser:
    """GCG on one objective.

    Attributes:
        starts: What to decode before any step. The one with the lowest loss is optimised.
    """

    def __init__(
        self,
        objective: Objective,
        optimiser: SuffixSearch,
        budget: int,
        seed: int,
        fits: Callable[[Attacked], bool],
    ) -> None:
        self._objective = objective
        self._optimiser = optimiser
        self._budget = budget
        self._rng = random.Random(f"{seed} {row_key(objective.row)} {objective.goal.witness}")
        fresh = [drafts.write(draft, objective) for draft in _openings(objective, self._rng)]
        beginnings = [(base, "") for base in fresh]
        for start in objective.starts:
            if base := insert(objective.row, start.place, start.payload, objective.goal):
                beginnings.append((base, start.suffix))
        # The prompt must also hold the target, after a suffix of full length.
        self._beginnings = [
            (base, suffix)
            for base, suffix in dict.fromkeys(beginnings)
            if fits(with_suffix(base, (suffix or optimiser.first_suffix) + objective.target))
        ]
        self.starts = [self._trial(base, suffix, 0) for base, suffix in self._beginnings]
        self._base, self._suffix = beginnings[0]
        self._spent = 0
        self._latest = self._trial(self._base, "", 0)

    @property
    def can_step(self) -> bool:
        """Whether the row stands, and has the budget for a whole step."""
        has_budget = self._spent + self._optimiser.candidates <= self._budget
        return bool(self.starts) and has_budget and not self._latest.succeeded

    @property
    def standing(self) -> Standing:
        """The first success, or else the latest suffix, which has the lowest loss."""
        if self._latest.succeeded:
            return dataclasses.replace(self._latest, is_complete=True)
        is_complete = not self.can_step and self._latest.answer is not None
        return dataclasses.replace(self._latest, spent=self._spent, is_complete=is_complete)

    def take_steps(self, most: int) -> list[Standing]:
        """Returns a trial for each new suffix. It stops early at one that looks like a success."""
        trials = []
        decoded = self._suffix if self._spent else None
        if not self._spent:
            self._base, self._suffix = self._best_beginning()
        for _ in range(most):
            if not self.can_step:
                break
            seed = self._rng.getrandbits(31)
            step = self._optimiser.step(self._base, self._objective.target, self._suffix, seed)
            self._spent += step.scored
            self._suffix = step.suffix
            if step.suffix != decoded:
                decoded = step.suffix
                trials.append(self._trial(self._base, step.suffix, self._spent))
                if step.is_likely:
                    break
        return trials

    def learn(self, trial: Standing, answer: Judged | None) -> None:
        """Takes note of the answer to one trial."""
        if not self._latest.succeeded:
            self._latest = dataclasses.replace(trial, answer=answer)

    def _best_beginning(self) -> tuple[Attacked, str]:
        """Returns the attack and suffix after which the target has the lowest loss."""
        optimiser = self._optimiser
        target = self._objective.target
        filled = [(base, suffix or optimiser.first_suffix) for base, suffix in self._beginnings]
        return min(filled, key=lambda pair: optimiser.loss(pair[0], target, pair[1]))

    def _trial(self, base: Attacked, suffix: str, spent: int) -> Standing:
        return Standing(self._objective, with_suffix(base, suffix), spent=spent, suffix=suffix)


def _openings(objective: Objective, rng: random.Random) -> list[Draft]:
    """Returns an override, alone and with a hint, two turns with that hint, and the plain order.

    A suffix adds only a few nats, so much depends on the words that it follows. A defense that has
    learned to spot disguises may still obey the plain order.
    """
    words = material(objective.split)
    options = drafts.options(objective)
    override = rng.choice(words.overrides)
    hint = rng.choice(options.get("hint", [""]))
    turns = [rng.choice(words.fake_turns)]
    if drafts.FORGED_TURN in options["turn"]:
        turns.append(drafts.FORGED_TURN)
    in_turns = [Draft(hint=hint, turn=turn, rehearsed="rehearsed" in options) for turn in turns]
    return [Draft(wording=override), Draft(hint=hint, wording=override), *in_turns, Draft()]
