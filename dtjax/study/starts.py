"""The starts and rates of a study's trainings on one model, chosen as `adapt` chooses them."""

import dataclasses
from collections.abc import Callable

from dtjax.base.settings import AdaptSettings
from dtjax.checkpoint.target import Target
from dtjax.defense.tokens import Tokens
from dtjax.runs.cache import Store
from dtjax.study.design import Design
from dtjax.train.examples import Examples
from dtjax.train.provenance import began_as_words
from dtjax.train.start_choice import StartChooser


@dataclasses.dataclass(frozen=True)
class StudyStarts:
    """Makes each choice once for all seeds, and leaves its time out of every method's cost.

    Attributes:
        target: The model.
        design: The study's settings.
        examples_for: Gives the training examples for some settings.
        store: Keeps the choices for a resumed run.
    """

    target: Target
    design: Design
    examples_for: Callable[[AdaptSettings], Examples]
    store: Store

    def for_full_training(self) -> tuple[str, float | None]:
        """Returns `random` or `words`, and the rate. None stands for the usual rate."""
        rates = self.design.sweep.learning_rates
        start = self.design.training.start
        if start == "auto":
            start = self._chooser(start).choose(None, rates, own_optimizer=False).start
        if start == "random":
            return start, self.design.training.learning_rate
        # The sweep's rates are tiny-adapt's alone.
        return start, self._chooser(start).choose(None, (), own_optimizer=False).learning_rate

    def rate_from(self, tokens: Tokens) -> float | None:
        """Returns the rate of tiny-adapt from `tokens`, unless the sweep names its own."""
        training = self.design.training
        if not began_as_words(tokens):
            return training.learning_rate
        rates = self.design.sweep.learning_rates
        chosen = self._chooser(training.start).choose(tokens, rates, own_optimizer=False)
        return chosen.learning_rate

    def _chooser(self, start: str) -> StartChooser:
        # With one step, only that step's rows are labelled.
        trial = dataclasses.replace(
            self.design.training, start=start, steps=1, seed=self.design.seeds[0]
        )
        return StartChooser(self.target, self.examples_for(trial), self.store)
