"""The training loop. It yields states; validating, choosing and saving are its caller's work."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from dtjax.adapt.examples import Examples
from dtjax.adapt.step import Optimizer, TrainState, step
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import AdaptSettings
from dtjax.model.checkpoint import Checkpoint
from dtjax.model.language_model import LanguageModel

# For Llama 3.1 these give about the published N(0, I) and, averaged over the linear decay, the
# published rate of 0.1. Other models get the same ratios.
_START_PER_DEVIATION = 100
_RATE_PER_DEVIATION = 20


def _embedding_deviation(checkpoint: Checkpoint) -> float:
    return checkpoint.embedding_norm / math.sqrt(checkpoint.config.width)


def random_start(checkpoint: Checkpoint, settings: AdaptSettings) -> Float[np.ndarray, "k d"]:
    scale = settings.init_scale
    if scale is None:
        scale = _START_PER_DEVIATION * _embedding_deviation(checkpoint)
    shape = (settings.num_tokens, checkpoint.config.width)
    return np.random.default_rng(settings.seed).normal(0, scale, shape).astype(np.float32)


def train(
    model: LanguageModel, examples: Examples, state: TrainState, settings: AdaptSettings
) -> Iterator[tuple[TrainState, float]]:
    """The state after each step that remains, with that step's loss."""
    rate = settings.learning_rate
    if rate is None:
        rate = _RATE_PER_DEVIATION * _embedding_deviation(model.checkpoint)
    optimizer = Optimizer(
        learning_rate=jnp.full(len(state.tokens), rate),
        weight_decay=settings.weight_decay,
        decay_steps=float(settings.steps) if settings.schedule == "linear" else math.inf,
        b2=settings.adam_b2,
    )
    for index in range(int(state.step), settings.steps):
        state, loss = step(
            state, model.params, examples.batches(index, state.tokens.shape[1]), optimizer
        )
        # The norm, since tokens whose square overflows give a finite loss and no gradient.
        if not (np.isfinite(loss).all() and np.isfinite(jnp.linalg.norm(state.tokens))):
            raise DtjaxError(
                f"the loss or the tokens stopped being finite at step {index + 1}, and the last"
                " good checkpoint is kept; lower --learning_rate or use --dtype float32"
            )
        yield state, float(loss.mean())
