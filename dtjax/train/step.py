"""One optimiser step on the token leaf. The leading axis S holds the members of a sweep."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from dtjax.model.weights import Params
from dtjax.train.loss import LabelledBatch, loss
from dtjax.train.stacking import max_stack_size, place_stack, stack_batches

Batches = Sequence[Sequence[LabelledBatch]]  # of one step, for each member
Loss = Callable[[Float[Array, "k d"], Params, LabelledBatch], Float[Array, ""]]


class Optimizer(NamedTuple):
    """AdamW's settings. They are traced, so that other values need no new compilation."""

    learning_rate: Float[Array | np.ndarray, " S"]
    weight_decay: float = 0.0
    decay_steps: float = float("inf")  # the rate falls linearly to zero over this many steps
    b2: float = 0.999
    unit_gradient: bool = False  # rescales each step's gradient, so that a spike cannot stall Adam


class TrainState(NamedTuple):
    tokens: Float[Array, "S k d"]
    optimizer_state: optax.OptState
    step: Int[Array, ""]  # also the position in the data, which is a function of the step


def _adamw(optimizer: Optimizer) -> optax.GradientTransformation:
    return optax.adamw(
        optimizer.learning_rate, b2=optimizer.b2, weight_decay=optimizer.weight_decay
    )


def initial_state(start: Float[Array | np.ndarray, "S k d"]) -> TrainState:
    tokens = jnp.asarray(start, jnp.float32)
    return TrainState(tokens, jax.vmap(_adamw(Optimizer(jnp.ones(()))).init)(tokens), jnp.int32(0))


@functools.partial(jax.jit, static_argnames="loss")
def summed_gradient(
    tokens: Float[Array, "lanes k d"], params: Params, labelled: LabelledBatch, loss: Loss = loss
) -> tuple[Float[Array, " lanes"], Float[Array, "lanes k d"]]:
    """It knows lanes and not members, so sweeps of every size share its compilations."""

    def summed(own: Float[Array, "k d"], labelled: LabelledBatch) -> Float[Array, ""]:
        return loss(own, params, labelled) * labelled.targets.total

    values, gradients = jax.vmap(jax.value_and_grad(summed))(tokens, labelled)
    return params.placement.constrain(values), params.placement.constrain(gradients)


@jax.jit
def _of_lanes(tokens: Float[Array, "S k d"], members: Int[Array, " lanes"]) -> Array:
    return tokens[members]


@jax.jit
def _added(sums: tuple[Array, Array], parts: tuple[Array, Array], members: Array) -> tuple:
    """Masked, so that one member's NaN reaches no other."""
    owned = members == jnp.arange(len(sums[0]))[:, None]
    return (
        sums[0] + jnp.where(owned, parts[0], 0).sum(1),
        sums[1] + jnp.where(owned[..., None, None], parts[1], 0).sum(1),
    )


@jax.jit
def _update(state: TrainState, gradient: Float[Array, "S k d"], optimizer: Optimizer) -> TrainState:
    def member(tokens: Array, moments: optax.OptState, gradient: Array, rate: Array) -> tuple:
        rate *= 1 - state.step / optimizer.decay_steps
        norm = jnp.maximum(jnp.linalg.norm(gradient), jnp.finfo(gradient.dtype).tiny)
        gradient /= jnp.where(optimizer.unit_gradient, norm, 1)
        change, moments = _adamw(optimizer._replace(learning_rate=rate)).update(
            gradient, moments, tokens
        )
        return optax.apply_updates(tokens, change), moments

    tokens, moments = jax.vmap(member)(
        state.tokens, state.optimizer_state, gradient, jnp.asarray(optimizer.learning_rate)
    )
    return TrainState(tokens, moments, state.step + 1)


def mean_gradient(
    tokens: Float[Array, "S k d"],
    params: Params,
    batches: Batches,
    loss: Loss = loss,
    chunk: int | None = None,
) -> tuple[Float[Array, " S"], Float[Array, "S k d"]]:
    """Sums first and divides once, so that the split into batches makes no difference."""
    if len(batches) != len(tokens) or not all(batches):
        raise ValueError(f"each of the {len(tokens)} members needs a list of batches of its own")
    largest = max(labelled.batch.ids.size for own in batches for labelled in own)
    count = min(len(tokens), chunk or max_stack_size(params, largest))
    zeros = np.zeros(len(tokens), np.float32), np.zeros(tokens.shape, np.float32)
    tokens, sums = params.placement.put((tokens, zeros))
    for lanes in stack_batches(batches, count):
        labelled, members = place_stack(lanes, params.placement)
        parts = summed_gradient(_of_lanes(tokens, members), params, labelled, loss)
        sums = _added(sums, parts, members)
    totals = np.array([sum(labelled.targets.total for labelled in own) for own in batches])
    return sums[0] / totals, sums[1] / totals[:, None, None]


def step(
    state: TrainState,
    params: Params,
    batches: Batches,
    optimizer: Optimizer,
    loss: Loss = loss,
    chunk: int | None = None,
) -> tuple[TrainState, Float[Array, " S"]]:
    """The next state, and each member's loss on its own batches.

    `loss` is a mean over one batch's answer positions. One jitted function is vmapped over `chunk`
    batches at a time, with one copy of the weights, and compiles once for each shape of batch.
    """
    state = params.placement.put(state)
    values, gradients = mean_gradient(state.tokens, params, batches, loss, chunk)
    return _update(state, gradients, optimizer), values


def sweep(
    state: TrainState,
    params: Params,
    stream: Iterable[Batches],
    optimizer: Optimizer,
    loss: Loss = loss,
    chunk: int | None = None,
) -> Iterator[tuple[TrainState, Float[Array, " S"]]]:
    """Takes a `step` for each item of `stream`, and yields what it returns."""
    for batches in stream:
        state, values = step(state, params, batches, optimizer, loss, chunk)
        yield state, values
