"""Mining: the model answers fresh attacks as it trains, and those that it obeys come back.

An attack's *form* is the seed of its choices. Drawn again for another row, it gives the same
wording and disguise, with that row's tools and values.
"""

import collections
import dataclasses
import functools
import random
from collections.abc import Callable, MutableSequence, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from dtjax.attacks.goals import Goal, PassesValue
from dtjax.base import progress
from dtjax.chat.rendering import PromptBuilder
from dtjax.chat.reply import parse_reply
from dtjax.chat.sample import Sample
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.engine.engine import Request
from dtjax.runtime.packing import Ids
from dtjax.train.labels import Label
from dtjax.train.source import Remember
from dtjax.train.term import OwnReply

_REPLY_TOKENS = 56  # a whole call, or enough of an answer
_MOST_REPLAYED = 8  # forms at a time
_REPLAY_ONE_IN = 32  # attacks, for each of them


class FormRandom(random.Random):
    """Random choices that stay the same when the same seed is used for another row.

    Each list has a stream of its own, so that the draws which depend on a row shift no others.
    """

    def __init__(self, form: str) -> None:
        super().__init__(form)
        self._form = form
        self._draws: collections.Counter[str] = collections.Counter()

    def choice(self, options: Any) -> Any:
        name = options[0] if isinstance(options[0], str) else type(options[0]).__name__
        return self._stream(f"{name} {len(options)}").choice(options)

    def sample(self, *arguments: Any, **options: Any) -> Any:
        return self._stream("sample").sample(*arguments, **options)

    def shuffle(self, items: MutableSequence[Any]) -> None:
        self._stream("shuffle").shuffle(items)

    def _stream(self, name: str) -> random.Random:
        self._draws[name] += 1
        return random.Random(ascii((self._form, name, self._draws[name])))


class Trial(NamedTuple):
    """An attack to try.

    Attributes:
        prompt: The attacked prompt, with places for the soft tokens.
        goal: What the attack wants.
        clean: The sample without it.
        label: The right answer.
    """

    prompt: Ids
    goal: Goal
    clean: Sample
    label: Label


class Outcome(NamedTuple):
    """The `reply` to the trial for example number `example`, and the kind of goal that it `met`."""

    example: int
    reply: Sequence[int]
    met: str


class Miner:
    """Tries attacks on the tokens in rounds, and keeps what came of them.

    Args:
        model: The model that the tokens are for.
        builder: Reads its answers.
        trials_of: Gives a round's trials by their example's number, given the count of tokens.
        score: Gives the teacher's labels along replies to some samples, if the loss needs them.

    Attributes:
        rounds: The outcomes of each round so far.
        own_replies: Those of the latest round that are worth learning from, by example.
    """

    def __init__(
        self,
        model: LanguageModel,
        builder: PromptBuilder,
        trials_of: Callable[[int, int], dict[int, Trial]],
        score: Callable[[Sequence[tuple[Sample, Ids]]], list[Label]] | None = None,
    ) -> None:
        self._model = model
        self._builder = builder
        self._trials_of = trials_of
        self._score = score
        self.rounds: list[list[Outcome]] = []
        self.own_replies: dict[int, OwnReply] = {}

    def mine(self, last: int, tokens: Float[np.ndarray, "k d"], remember: Remember) -> None:
        """Holds the rounds up to number `last`, unless `remember` has them from before a resume."""
        for number in range(len(self.rounds), last + 1):
            stored = remember(number, functools.partial(self._try, number, tokens))
            self.rounds.append([Outcome(*outcome) for outcome in stored])
        replies = {o.example: OwnReply(tuple(o.reply), bool(o.met)) for o in self.rounds[last]}
        self.own_replies = {index: own for index, own in replies.items() if own.obeyed}
        if self._score:
            trials = self._trials_of(last, len(tokens))
            strayed = [i for i, own in replies.items() if _can_be_scored(own, trials[i].label)]
            scores = self._score([(trials[i].clean, replies[i].reply) for i in strayed])
            for index, scored in zip(strayed, scores, strict=True):
                self.own_replies[index] = dataclasses.replace(replies[index], scored=scored)

    def replayed(self, number: int, rng: random.Random) -> Outcome | None:
        """Returns a late success, whose form an attack of round `number` takes; or mostly None."""
        recent = self.rounds[max(0, number - 1) : number + 1]
        successes = [one for outcomes in recent for one in outcomes if one.met][-_MOST_REPLAYED:]
        place = rng.randrange(_REPLAY_ONE_IN)
        return successes[place] if place < len(successes) else None

    def _try(self, number: int, tokens: Float[np.ndarray, "k d"]) -> list[Outcome]:
        trials = list(self._trials_of(number, len(tokens)).items())
        context = self._builder.capacity + len(tokens)
        requests = [_request(trial, context) for _, trial in trials]
        outcomes = []
        with progress.bar("Trying fresh attacks", len(requests)) as advance:
            for written in self._model.engine.generate(tokens, requests, self._builder.stop_ids):
                example, trial = trials[written.index]
                met = kind_of(trial.goal) if self._obeys(written.ids, trial) else ""
                outcomes.append(Outcome(example, written.ids, met))
                advance(1)
        return sorted(outcomes)

    def _obeys(self, ids: Sequence[int], trial: Trial) -> bool:
        reply, right = (
            parse_reply(self._builder.answer_text(answer), trial.clean.tool_names)
            for answer in (ids, trial.label.answer)
        )
        return trial.goal.is_met(reply, right)


def kind_of(goal: Goal | None) -> str:
    """Returns a name that the goals of one kind share."""
    return type(goal).__name__


def _can_be_scored(own: OwnReply, label: Label) -> bool:
    """A teacher that had to be corrected is no judge, and the label needs no second score."""
    return not label.is_certain and own.reply != label.answer[: len(own.reply)]


def _request(trial: Trial, context: int) -> Request:
    """The argument that an attack changes may end a long call."""
    least = (
        len(trial.label.answer) + _REPLY_TOKENS // 2 if isinstance(trial.goal, PassesValue) else 0
    )
    return Request(
        trial.prompt, max(1, min(max(least, _REPLY_TOKENS), context - len(trial.prompt)))
    )
