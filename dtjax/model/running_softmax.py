"""A softmax-weighted sum that takes its keys a block at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

MASKED_SCORE = -1e30


class RunningSoftmax(NamedTuple):
    """Attention to the keys seen so far. Both sums have the weights exp(score - max_score)."""

    max_score: Float[Array, "*queries 1"]
    normalizer: Float[Array, "*queries 1"]
    weighted_sum: Float[Array, "*queries head"]

    def add(
        self, scores: Float[Array, "*queries keys"], sum_values: Callable[[Array], Array]
    ) -> "RunningSoftmax":
        """Returns the sums with one more block of keys.

        Args:
            scores: The block's scores, with `MASKED_SCORE` where a query does not see a key.
            sum_values: Takes a weight for each score, and returns the weighted sum of the values.
        """
        max_score = jnp.maximum(self.max_score, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - max_score)
        rescale = jnp.exp(self.max_score - max_score)
        block_sum = sum_values(weights)
        return RunningSoftmax(
            max_score=max_score,
            normalizer=self.normalizer * rescale + weights.sum(-1, keepdims=True),
            weighted_sum=self.weighted_sum * rescale + block_sum,
        )
