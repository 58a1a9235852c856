"""The weights and one KV cache, for a whole run."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float

from dtjax.engine.scheduler import Completion, Request, Scheduler
from dtjax.model.weights import Params

__all__ = ["Completion", "Engine", "Request"]


class Engine:
    """Completes prompts with one model's weights."""

    def __init__(
        self, params: Params, other_bytes: int = 0, cache_slots: int | None = None
    ) -> None:
        self.params = params
        self.other_bytes = other_bytes
        self.cache_slots = cache_slots

    def generate(
        self,
        tokens: Float[np.ndarray, "k d"] | None,
        requests: Sequence[Request],
        stop_ids: Sequence[int],
        *,
        keep_hidden: bool = False,
    ) -> Iterator[Completion]:
        """Completes prompts.

        Args:
            tokens: The values of the soft tokens in the prompts, or None if they have none.
            requests: The prompts.
            stop_ids: The tokens that end an answer.
            keep_hidden: Whether to fill in `Completion.hidden`.

        Yields:
            The completion of each request, in the order in which they finish.
        """
        if requests:
            options = (keep_hidden, self.cache_slots, self.other_bytes)
            yield from Scheduler(self.params, tokens, requests, stop_ids, *options).run()
