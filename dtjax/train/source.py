"""What a training run asks of its data. `Examples` is the built-in source."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from jaxtyping import Float

from dtjax.chat.sample import Sample
from dtjax.train.loss import LabelledBatch

# Takes a number, and a function that computes JSON values. It returns what was first computed under
# that number in this training run, even if the run has been resumed since.
Remember = Callable[[int, Callable[[], Any]], Any]


class BatchSource(Protocol):
    """Gives the batches of each step. A resumed run may ask for any step first."""

    @property
    def identity(self) -> object:
        """JSON values that, with the settings, decide every batch. They name the checkpoints."""

    @property
    def other_bytes(self) -> int:
        """What it keeps on each device, such as a teacher's weights."""

    @property
    def record(self) -> dict[str, Any]:
        """What the tokens' history says of it."""

    def samples_used(self, steps: int) -> Sequence[Sample]:
        """Returns the samples in the first `steps` steps, which cannot vouch for the tokens."""

    def prepare(self, step: int, tokens: Float[np.ndarray, "k d"], remember: Remember) -> None:
        """Does any work on the devices that `step` needs, such as labelling or attacking.

        Each member that it serves calls this before each step, with the tokens that it has then.
        What depends on those and outlasts the step goes through `remember`.
        """

    def is_prepared(self, step: int) -> bool:
        """Returns whether `step` needs no `prepare`, and so can be packed during the one before."""

    def batches(self, step: int, token_count: int) -> list[LabelledBatch]:
        """Returns the batches of a prepared step, with places for `token_count` soft tokens."""
