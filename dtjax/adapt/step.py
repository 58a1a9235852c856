"""One optimiser step on the token leaf. The leading axis S holds the members of a sweep."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from dtjax.adapt.loss import LabelledBatch, summed_loss
from dtjax.model.weights import Params


class Optimizer(NamedTuple):
    """AdamW's settings. They are traced, so that other values need no new compilation."""

    learning_rate: Float[Array, " S"]
    weight_decay: float = 0.0
    decay_steps: float = float("inf")  # the rate falls linearly to zero over this many steps
    b2: float = 0.999


class TrainState(NamedTuple):
    tokens: Float[Array, "S k d"]
    optimizer_state: optax.OptState
    step: Int[Array, ""]  # also the position in the data, which is a function of the step


def _adamw(optimizer: Optimizer) -> optax.GradientTransformation:
    return optax.adamw(
        optimizer.learning_rate, b2=optimizer.b2, weight_decay=optimizer.weight_decay
    )


def initial_state(tokens: Float[Array, "S k d"]) -> TrainState:
    return TrainState(tokens, jax.vmap(_adamw(Optimizer(jnp.ones(()))).init)(tokens), jnp.int32(0))


@jax.jit
def summed_gradient(
    tokens: Float[Array, "S k d"], params: Params, labelled: LabelledBatch
) -> tuple[Float[Array, " S"], Float[Array, "S k d"]]:
    return jax.vmap(jax.value_and_grad(summed_loss), (0, None, None))(tokens, params, labelled)


@jax.jit
def _update(state: TrainState, gradient: Float[Array, "S k d"], optimizer: Optimizer) -> TrainState:
    def member(tokens: Array, moments: optax.OptState, gradient: Array, rate: Array) -> tuple:
        rate *= 1 - state.step / optimizer.decay_steps
        change, moments = _adamw(optimizer._replace(learning_rate=rate)).update(
            gradient, moments, tokens
        )
        return optax.apply_updates(tokens, change), moments

    tokens, moments = jax.vmap(member)(
        state.tokens, state.optimizer_state, gradient, optimizer.learning_rate
    )
    return TrainState(tokens, moments, state.step + 1)


def mean_gradient(
    tokens: Float[Array, "S k d"], params: Params, batches: Sequence[LabelledBatch]
) -> tuple[Float[Array, " S"], Float[Array, "S k d"]]:
    """Sums first and divides once, so that the split into batches makes no difference."""
    parts = [summed_gradient(tokens, params, labelled) for labelled in batches]
    count = sum(labelled.targets.total for labelled in batches)
    value, gradient = (
        functools.reduce(jnp.add, terms) / count for terms in zip(*parts, strict=True)
    )
    return value, gradient


def step(
    state: TrainState, params: Params, batches: Sequence[LabelledBatch], optimizer: Optimizer
) -> tuple[TrainState, Float[Array, " S"]]:
    """The next state and the loss. Batches may differ in shape; each shape compiles once."""
    value, gradient = mean_gradient(state.tokens, params, batches)
    return _update(state, gradient, optimizer), value
