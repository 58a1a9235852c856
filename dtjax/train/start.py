"""Where training starts and how fast it moves, in proportion to a model's embeddings."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from dtjax.base.settings import AdaptSettings
from dtjax.checkpoint.reader import Checkpoint
from dtjax.train.optimizer import Optimizer

# For Llama 3.1 these give about the published N(0, I) and, averaged over the linear decay, the
# published rate of 0.1. Other models get the same ratios.
_START_PER_DEVIATION = 100
_RATE_PER_DEVIATION = 20


def _embedding_deviation(checkpoint: Checkpoint) -> float:
    """Returns the typical size of one entry of the embedding table."""
    return checkpoint.embedding_norm / math.sqrt(checkpoint.config.width)


def random_start(checkpoint: Checkpoint, settings: AdaptSettings) -> Float[np.ndarray, "k d"]:
    """Returns `settings.num_tokens` tokens drawn from N(0, init_scale²) with `settings.seed`."""
    scale = settings.init_scale
    if scale is None:
        scale = _START_PER_DEVIATION * _embedding_deviation(checkpoint)
    shape = (settings.num_tokens, checkpoint.config.width)
    return np.random.default_rng(settings.seed).normal(0, scale, shape).astype(np.float32)


def learning_rate(checkpoint: Checkpoint, settings: AdaptSettings) -> float:
    """Returns the rate that `settings` gives, or else the default for this checkpoint."""
    if settings.learning_rate is None:
        return _RATE_PER_DEVIATION * _embedding_deviation(checkpoint)
    return settings.learning_rate


def optimizer_for(checkpoint: Checkpoint, members: Sequence[AdaptSettings]) -> Optimizer:
    """Returns the built-in AdamW for a sweep, whose members differ only in seed and rate."""
    shared = members[0]
    rates = [learning_rate(checkpoint, member) for member in members]
    return Optimizer(
        learning_rate=np.array(rates, np.float32),
        weight_decay=shared.weight_decay,
        decay_steps=float(shared.steps) if shared.schedule == "linear" else math.inf,
        b2=shared.adam_b2,
        unit_gradient=shared.loss == "unlikelihood",
    )
