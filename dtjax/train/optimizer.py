"""How a gradient changes the tokens: by the built-in AdamW, or by any optax transformation.

The leading axis S holds the members of a sweep. Each has its own optimizer state.
"""

import functools
from typing import NamedTuple, TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int


class Optimizer(NamedTuple):
    """The built-in AdamW's settings. They are traced, so other values need no new compilation.

    At step t, counted from 0, a member's rate is `learning_rate * (1 - t / decay_steps)`, and
    (t + 1) / warmup_steps of that while this is less.

    Attributes:
        learning_rate: Each member's rate at the first step.
        weight_decay: AdamW's weight decay.
        decay_steps: The step at which the rate reaches zero. By default it stays constant.
        b2: The decay of the second moment.
        unit_gradient: Whether to scale each gradient to norm 1, so that a spike cannot stall Adam.
        warmup_steps: They soften Adam's first steps, which move every entry by the whole rate.
    """

    learning_rate: Float[Array | np.ndarray, " S"]
    weight_decay: float = 0.0
    decay_steps: float = float("inf")
    b2: float = 0.999
    unit_gradient: bool = False
    warmup_steps: float = 1.0


AnyOptimizer: TypeAlias = Optimizer | optax.GradientTransformation


class TrainState(NamedTuple):
    """All that changes in training. The model's weights are frozen, and no part of it."""

    tokens: Float[Array, "S k d"]
    optimizer_state: optax.OptState
    step: Int[Array, ""]  # also the position in the data, which is a function of the step


def initial_state(
    start: Float[Array | np.ndarray, "S k d"], optimizer: AnyOptimizer | None = None
) -> TrainState:
    """Returns the state before the first step.

    Args:
        start: Each member's first tokens.
        optimizer: The optax transformation that `step` will be given, if any. The built-in
            `Optimizer` need not be named.
    """
    tokens = jnp.asarray(start, jnp.float32)
    chex.assert_rank(tokens, 3, custom_message="tokens are [members, tokens, width]")
    if optimizer is None or isinstance(optimizer, Optimizer):
        init = optax.adamw(learning_rate=1.0).init  # its state does not depend on its settings
    else:
        init = optimizer.init
    return TrainState(tokens, jax.vmap(init)(tokens), jnp.int32(0))


def apply_gradients(
    state: TrainState,
    gradients: Float[Array, "S k d"],
    losses: Float[Array, " S"],
    optimizer: AnyOptimizer,
) -> TrainState:
    """Returns the next state. A transformation that asks for `value` gets its member's loss."""
    if isinstance(optimizer, Optimizer):
        return _apply_adamw(state, gradients, optimizer)
    return apply_transformation(state, gradients, losses, optimizer)


@jax.jit
def _apply_adamw(
    state: TrainState, gradients: Float[Array, "S k d"], settings: Optimizer
) -> TrainState:
    rates = jnp.asarray(settings.learning_rate)
    chex.assert_shape(rates, gradients.shape[:1], custom_message="each member needs one rate")

    def update_member(
        tokens: Float[Array, "k d"],
        moments: optax.OptState,
        gradient: Float[Array, "k d"],
        rate: Float[Array, ""],
    ) -> tuple[optax.Params, optax.OptState]:
        rate *= 1 - state.step / settings.decay_steps
        rate *= jnp.minimum(1, (state.step + 1) / settings.warmup_steps)
        norm = jnp.maximum(jnp.linalg.norm(gradient), jnp.finfo(gradient.dtype).tiny)
        gradient /= jnp.where(settings.unit_gradient, norm, 1)
        adamw = optax.adamw(rate, b2=settings.b2, weight_decay=settings.weight_decay)
        updates, moments = adamw.update(gradient, moments, tokens)
        return optax.apply_updates(tokens, updates), moments

    tokens, moments = jax.vmap(update_member)(state.tokens, state.optimizer_state, gradients, rates)
    return TrainState(tokens, moments, state.step + 1)


@functools.partial(jax.jit, static_argnames="transformation")
def apply_transformation(
    state: TrainState,
    gradients: Float[Array, "S k d"],
    losses: Float[Array, " S"],
    transformation: optax.GradientTransformation,
) -> TrainState:
    """Returns the state after one update of each member by an optax transformation."""
    expected = jax.eval_shape(transformation.init, state.tokens[0])
    expected_structure: object = jax.tree.structure(expected)
    if expected_structure != jax.tree.structure(state.optimizer_state):
        raise ValueError("the state is another optimizer's; use initial_state(start, optimizer)")
    update = optax.with_extra_args_support(transformation).update
    updates, optimizer_state = jax.vmap(update)(
        gradients, state.optimizer_state, state.tokens, value=losses
    )
    return TrainState(state.tokens + updates, optimizer_state, state.step + 1)
