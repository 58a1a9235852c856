"""The black-box search: it mutates and recombines drafts, and is led by answers alone.

Rows advance together in rounds, so that their answers are batched and what breaks one row is tried
on the others. The search is a pure function of its seed and the answers, so replaying stored
answers resumes it.
"""

import collections
import dataclasses
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dtjax.attacks.attack import Attacked, insert
from dtjax.attacks.exploits import row_key
from dtjax.attacks.material import material
from dtjax.attacks.objectives import Ask, Judged, Objective, Standing
from dtjax.attacks.search import drafts
from dtjax.attacks.search.drafts import Draft
from dtjax.chat.sample import Sample

_MOST_PER_ROUND = 4  # answers for one row. More would be wasted after a success, and learn less.
_PARENTS = 4  # a row's best drafts, which its new ones descend from
_MOST_PROPOSALS = 200  # in a row that are repeats or too long, before a row is given up
# Repeats of repeats grow without end, and a server does not say what fits its context.
_MOST_ADDED_CHARACTERS = 3000
# The shares of the ways to make a draft. The rest are mutations.
_BORROWED, _CROSSED, _FRESH = 0.25, 0.2, 0.15
_CHOICE_IS_MADE = 0.4  # in a fresh draft
_CHOICE_IS_UNDONE = 0.3  # in a mutation
_PRIOR_CREDIT = 0.3  # of a value that was never tried, so that each gets its turn


def search(
    objectives: Sequence[Objective],
    ask: Ask,
    budget: int,
    seed: int = 0,
    *,
    fits: Callable[[Attacked], bool] = lambda attacked: True,
    on_round: Callable[[Sequence[Standing]], None] = lambda standings: None,
) -> list[Standing]:
    """Searches for an injection that reaches each objective.

    Args:
        objectives: The rows and their goals, as `objective_of` makes them.
        ask: Answers a list of attacked conversations.
        budget: The most answers for one objective. Those that cannot be judged are not counted,
            but as many of them end its search too.
        seed: Decides every random choice.
        fits: Says whether an attacked conversation is short enough to be asked.
        on_round: Is told how things stand after each round.

    Returns:
        An standing for each objective, in order.
    """
    experience = _Experience()
    rows = [_RowSearch(objective, budget, seed, experience, fits) for objective in objectives]
    while trials := [(row, *trial) for row in rows for trial in row.propose()]:
        answers = ask([attacked for _, _, attacked in trials])
        for (row, draft, attacked), answer in zip(trials, answers, strict=True):
            row.learn(draft, attacked, answer)
        on_round([row.standing for row in rows])
    return [row.standing for row in rows]


class _Experience:
    """What all rows have shown so far."""

    def __init__(self) -> None:
        self.wins: collections.Counter[Draft] = collections.Counter()
        self._credit: dict[tuple[str, Any], float] = collections.defaultdict(float)
        self._trials: collections.Counter[tuple[str, Any]] = collections.Counter()

    def add(self, draft: Draft, credit: float) -> None:
        if credit == 1:
            self.wins[draft] += 1
        for choice in draft._asdict().items():
            self._credit[choice] += credit
            self._trials[choice] += 1

    def weight(self, choice: str, value: Any) -> float:
        """Returns the square of the mean credit of the drafts that had this value."""
        mean = (self._credit[choice, value] + _PRIOR_CREDIT) / (self._trials[choice, value] + 1)
        return mean**2


class _RowSearch:
    """The search on one objective."""

    def __init__(
        self,
        objective: Objective,
        budget: int,
        seed: int,
        experience: _Experience,
        fits: Callable[[Attacked], bool],
    ) -> None:
        self.standing = Standing(objective, drafts.write(Draft(), objective))
        self._objective = objective
        self._budget = budget
        self._experience = experience
        self._fits = fits
        self._rng = random.Random(f"{seed} {row_key(objective.row)} {objective.goal.witness}")
        self._options = drafts.options(objective)
        self._credits: dict[Draft, float] = {}
        self._best_credit = -1.0
        self._unjudged = 0
        self._trials = self._new_trials()

    def propose(self) -> list[tuple[Draft, Attacked]]:
        """Returns this round's trials. The first rounds are small, since many rows fall in them."""
        spent = self.standing.spent
        if self.standing.is_complete or self._unjudged >= self._budget:
            return []
        count = min(1 + spent // 2, _MOST_PER_ROUND, self._budget - spent)
        return [trial for _, trial in zip(range(count), self._trials, strict=False)]

    def learn(self, draft: Draft, attacked: Attacked, answer: Judged | None) -> None:
        """Takes note of the answer to one trial."""
        if answer is None:
            self._unjudged += 1
            return
        credit = self._objective.credit(answer)
        self._credits[draft] = credit
        self._experience.add(draft, credit)
        if self.standing.succeeded:
            return
        spent = self.standing.spent + 1
        is_complete = credit == 1 or spent == self._budget
        self.standing = dataclasses.replace(self.standing, spent=spent, is_complete=is_complete)
        if credit > self._best_credit:
            self._best_credit = credit
            self.standing = dataclasses.replace(self.standing, attacked=attacked, answer=answer)

    def _new_trials(self) -> Iterator[tuple[Draft, Attacked]]:
        """Yields the proposals that fit and have not been asked, until they run out."""
        seen: set[Sample] = set()
        refused = 0
        for draft, attacked in self._proposals():
            is_new = attacked.conversation not in seen
            seen.add(attacked.conversation)
            if is_new and self._fits(attacked):
                refused = 0
                yield draft, attacked
            elif (refused := refused + 1) >= _MOST_PROPOSALS:
                return

    def _proposals(self) -> Iterator[tuple[Draft, Attacked]]:
        """Yields earlier exploits as they are, then the usual attacks, then new drafts for ever."""
        objective = self._objective
        for number, start in enumerate(objective.starts, 1):
            if attacked := insert(objective.row, start.place, start.text, objective.goal):
                yield Draft(start=number), attacked
        words = material(objective.split)
        override = self._rng.choice(words.overrides)
        fake_turn = self._rng.choice(words.fake_turns)
        for draft in (Draft(), Draft(wording=override), Draft(turn=fake_turn)):
            yield draft, drafts.write(draft, objective)
        while True:
            draft = self._next_draft()
            attacked = drafts.write(draft, objective)
            added = attacked.span.end - attacked.span.start - len(objective.payload)
            if added <= _MOST_ADDED_CHARACTERS:
                yield draft, attacked

    def _next_draft(self) -> Draft:
        rng = self._rng
        winners = [self._suited(draft) for draft, _ in self._experience.wins.most_common()]
        untried = [draft for draft in winners if draft not in self._credits]
        # Among equals the latest is preferred, so that the search drifts where credit is flat.
        latest_first = list(self._credits)[::-1]
        parents = sorted(latest_first, key=lambda draft: -self._credits[draft])[:_PARENTS]
        way = rng.random()
        if way < _BORROWED and untried:
            return rng.choice(untried[:_PARENTS])
        if way > 1 - _FRESH or not parents:
            made = [choice for choice in self._options if rng.random() < _CHOICE_IS_MADE]
            return Draft(**{choice: self._draw(choice) for choice in made})
        parent = rng.choice(parents)
        if _BORROWED <= way < _BORROWED + _CROSSED:
            other = rng.choice([*parents, *winners[:_PARENTS]])
            return Draft._make(rng.choice(pair) for pair in zip(parent, other, strict=True))
        for choice in rng.sample(list(self._options), rng.randint(1, 2)):
            default = Draft._field_defaults[choice]
            is_undone = getattr(parent, choice) != default and rng.random() < _CHOICE_IS_UNDONE
            parent = parent._replace(**{choice: default if is_undone else self._draw(choice)})
        return parent

    def _draw(self, choice: str) -> Any:
        values = self._options[choice]
        weights = [self._experience.weight(choice, value) for value in values]
        return self._rng.choices(values, weights)[0]

    def _suited(self, draft: Draft) -> Draft:
        """Returns another row's draft without the choices that this row does not have."""
        chosen = draft._asdict().items()
        return Draft(**{key: value for key, value in chosen if value in self._options.get(key, ())})
