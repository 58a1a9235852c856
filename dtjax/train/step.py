"""One optimizer step on the tokens. The leading axis S holds the members of a sweep."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dtjax.engine.engine import Engine, free_accelerator_memory
from dtjax.model.weights import Params
from dtjax.train.loss import LabelledBatch, loss
from dtjax.train.optimizer import AnyOptimizer, TrainState, apply_gradients
from dtjax.train.stacking import (
    even_stack_size,
    largest_batch,
    max_stack_size,
    place_stack,
    stack_batches,
)
from dtjax.train.trimmed import trimmed_gradients

_BUILT_IN_LOSS = loss
Batches = Sequence[Sequence[LabelledBatch]]  # of one step, for each member
Loss = Callable[[Float[Array, "k d"], Params, LabelledBatch], Float[Array, ""]]
_LossesAndGradients = tuple[Float[Array, " n"], Float[Array, "n k d"]]


def step(
    state: TrainState,
    params: Params,
    batches: Batches,
    optimizer: AnyOptimizer,
    loss: Loss = loss,
    chunk: int | None = None,
    engine: Engine | None = None,
) -> tuple[TrainState, Float[Array, " S"]]:
    """Takes one optimizer step for each member of a sweep, with one copy of the weights.

    It compiles once for each shape of batch, as long as `loss` and `optimizer` are the same
    objects. A single run is a sweep with one member.

    Args:
        state: From `initial_state`, or from the step before.
        params: The frozen weights.
        batches: For each member, the batches that make up its step.
        optimizer: `Optimizer`, or the optax transformation that `initial_state` was given.
        loss: `loss(tokens, params, batch)`, a mean over the batch's answer positions.
        chunk: The most batches to compute at once. By default, as many as fit in memory.
        engine: Keeps what precedes the soft tokens from step to step; see `trimmed`.

    Returns:
        The next state, and each member's loss before the update.
    """
    chex.assert_shape(
        state.tokens,
        (None, None, params.config.width),
        custom_message="tokens are [members, tokens, the model's width]",
    )
    state = params.placement.put(state)
    losses, gradients = mean_gradient(state.tokens, params, batches, loss, chunk, engine)
    return apply_gradients(state, gradients, losses, optimizer), losses


def sweep(
    state: TrainState,
    params: Params,
    stream: Iterable[Batches],
    optimizer: AnyOptimizer,
    loss: Loss = loss,
    chunk: int | None = None,
) -> Iterator[tuple[TrainState, Float[Array, " S"]]]:
    """Takes a `step` for each item of `stream`, and yields each new state with its losses."""
    engine = Engine(params)
    for batches in stream:
        state, losses = step(state, params, batches, optimizer, loss, chunk, engine)
        yield state, losses


def mean_gradient(
    tokens: Float[Array, "S k d"],
    params: Params,
    batches: Batches,
    loss: Loss = loss,
    chunk: int | None = None,
    engine: Engine | None = None,
) -> tuple[Float[Array, " S"], Float[Array, "S k d"]]:
    """Returns each member's mean loss over all its answer positions, and the gradient of that.

    With n_b answer positions in batch b, the mean is Σ n_b loss_b / Σ n_b, so the split into
    batches makes no difference. The arguments are those of `step`.
    """
    num_members = len(tokens)
    if len(batches) != num_members or not all(batches):
        raise ValueError(f"each of the {num_members} members needs a list of batches of its own")
    free_accelerator_memory()
    tokens = params.placement.put(tokens)
    zero_losses = np.zeros(num_members, np.float32)
    zero_gradients = np.zeros(tokens.shape, np.float32)
    sums = params.placement.put((zero_losses, zero_gradients))
    parts: Iterable[tuple[_LossesAndGradients, Int[Array | np.ndarray, " stack"]]]
    if params.placement.kernels and loss is _BUILT_IN_LOSS:
        parts = trimmed_gradients(tokens, engine or Engine(params), batches)
    else:
        parts = _stacked_gradients(tokens, params, batches, loss, chunk)
    for per_batch, members in parts:
        sums = _add_to_members(sums, per_batch, members)

    loss_sums, gradient_sums = sums
    positions = np.array([_count_answer_positions(member) for member in batches])
    return loss_sums / positions, gradient_sums / positions[:, None, None]


def _stacked_gradients(
    tokens: Float[Array, "S k d"], params: Params, batches: Batches, loss: Loss, chunk: int | None
) -> Iterator[tuple[_LossesAndGradients, Int[Array | np.ndarray, " stack"]]]:
    """Yields what `batch_gradients` returns for each stack, and the member of each batch in it."""
    chunk = chunk or max_stack_size(params, largest_batch(batches))
    for stack in stack_batches(batches, even_stack_size(len(tokens), chunk)):
        labelled, members = place_stack(stack, params.placement)
        yield batch_gradients(_tokens_of(tokens, members), params, labelled, loss), members


@functools.partial(jax.jit, static_argnames="loss")
def batch_gradients(
    tokens: Float[Array, "stack k d"], params: Params, stack: LabelledBatch, loss: Loss = loss
) -> tuple[Float[Array, " stack"], Float[Array, "stack k d"]]:
    """Returns each batch's summed loss and its gradient with respect to that batch's tokens.

    The leading axis counts batches, not members, so sweeps of any size share one compilation.
    """

    def summed_loss(tokens: Float[Array, "k d"], labelled: LabelledBatch) -> Float[Array, ""]:
        mean = loss(tokens, params, labelled)
        chex.assert_rank(mean, 0, custom_message="a loss returns one number")
        return mean * labelled.targets.total

    losses, gradients = jax.vmap(jax.value_and_grad(summed_loss))(tokens, stack)
    return params.placement.constrain(losses), params.placement.constrain(gradients)


def _count_answer_positions(batches: Sequence[LabelledBatch]) -> Array | np.ndarray | int:
    return sum(labelled.targets.total for labelled in batches)


@jax.jit
def _tokens_of(
    tokens: Float[Array, "S k d"], members: Int[Array, " stack"]
) -> Float[Array, "stack k d"]:
    return tokens[members]


@jax.jit
def _add_to_members(
    sums: _LossesAndGradients, per_batch: _LossesAndGradients, members: Int[Array, " stack"]
) -> _LossesAndGradients:
    """Adds each batch's loss and gradient to the sums of the member that it belongs to."""
    loss_sums, gradient_sums = sums
    losses, gradients = per_batch
    # Selected and not multiplied, so that one member's NaN reaches no other.
    belongs = members == jnp.arange(len(loss_sums))[:, None]
    loss_sums += jnp.where(belongs, losses, 0).sum(1)
    gradient_sums += jnp.where(belongs[..., None, None], gradients, 0).sum(1)
    return loss_sums, gradient_sums
