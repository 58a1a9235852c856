"""Asks every side of a test the same conversations, a round at a time, as the time allows."""

import math
from collections.abc import Mapping

from dtjax.backends.chat_model import ChatModel
from dtjax.base import progress
from dtjax.evaluate.answers import Answer
from dtjax.evaluate.evaluator import Evaluator
from dtjax.evaluate.plan import Cost
from dtjax.runtime.deadline import Deadline

_SECONDS_FOR_THE_REPORT = 10
_FEWEST_IN_A_ROUND = 6  # conversations; a smaller round is mostly the wait for its longest reply


class Rounds:
    """The answers of a test so far.

    Args:
        evaluator: Has the rows and the undefended model.
        models: The other sides, by name. Two names may share a model, which is then asked once.
        cost: What a side is expected to take, until a round has shown that.
        deadline: When the command should end.

    Attributes:
        count: The conversations that all sides have answered.
    """

    def __init__(
        self, evaluator: Evaluator, models: Mapping[str, ChatModel], cost: Cost, deadline: Deadline
    ) -> None:
        self._evaluator = evaluator
        self._models = models
        self._deadline = deadline
        self._answers: dict[int, list[Answer]] = {id(model): [] for model in models.values()}
        num_sides = 1 + len(self._answers)
        self._seconds_per_log = cost.seconds(_FEWEST_IN_A_ROUND, num_sides) / _FEWEST_IN_A_ROUND
        self.count = 0

    def answers(self, name: str) -> list[Answer]:
        """Returns the answers of the model called `name`."""
        return self._answers[id(self._models[name])]

    @property
    def undefended(self) -> list[Answer]:
        """The answers of the undefended model."""
        return self._evaluator.undefended_answers(self.count)

    @property
    def has_attacks(self) -> bool:
        """Whether any attack has been asked yet. Without one, there is nothing to judge."""
        return any(answer.probe.suite for answer in self.undefended)

    def advance_to(self, count: int) -> bool:
        """Asks until `count` conversations are answered, and returns whether there was time."""
        while self.count < count:
            size = min(self._affordable(), count - self.count)
            if not size and self.has_attacks:
                return False
            self._ask(self.count + max(1, int(size)))
        return True

    def _affordable(self) -> float:
        """A round takes half of the time that is left, so that a wrong estimate does no harm."""
        if not self._deadline.is_set:
            return math.inf
        remaining = max(0.0, self._deadline.remaining() - _SECONDS_FOR_THE_REPORT)
        fitting = remaining / max(self._seconds_per_log, 1e-3)
        return math.floor(min(fitting, max(fitting / 2, _FEWEST_IN_A_ROUND)))

    def _ask(self, stop: int) -> None:
        started = self._deadline.elapsed()
        self._evaluator.undefended_answers(stop)
        distinct = {id(model): (name, model) for name, model in self._models.items()}
        for key, (name, model) in distinct.items():
            self._answers[key] += self._evaluator.answers(name.title(), model, self.count, stop)
        self._seconds_per_log = (self._deadline.elapsed() - started) / (stop - self.count)
        self.count = stop
        if stop < len(self._evaluator.logs):
            progress.note(f"Tested {stop} of at most {len(self._evaluator.logs)} rows")
