"""One loss for every recipe: KL from a target distribution, at answer positions only.

With all of the target's mass on the answer token, that is StruQ's cross-entropy. With the teacher's
likeliest tokens as the target, it is distillation. A target may also name tokens to avoid.
"""

import dataclasses
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dtjax.model.decoder import run_packed, unembed
from dtjax.model.products import take_rows
from dtjax.model.weights import Params
from dtjax.runtime.device import einsum
from dtjax.runtime.loops import max_over_vmap
from dtjax.runtime.packing import Batch

AVOID = -1.0  # in place of a probability, marks a token that the answer must not have
# KL barely sees a wrong token until it is likely. This penalty grows with the logarithm of the
# avoided tokens' mass from the floor up, so an attack teaches something even when it fails.
AVOID_WEIGHT = 0.5
AVOID_FLOOR = 1e-3
REJECT = -2.0  # likewise marks the token with which an answer would begin to obey
# An attacker who adapts gains many nats, so that token is pushed far below the floor above.
REJECT_WEIGHT = 1.0
REJECT_FLOOR = -20.0  # a log-probability
REJECT_SOFTNESS = 3.0  # over about this many nats around the floor, the push fades


class Targets(NamedTuple):
    """What the model should predict at each answer position of a batch.

    Attributes:
        places: The positions, as indices into the flattened batch.
        ids: The tokens that the target distribution names at each position.
        probabilities: Their probabilities, or `AVOID` or `REJECT`.
        total: How many positions are real. The rest are padding, and have no probability.
    """

    places: Int[Array | np.ndarray, " n"]
    ids: Int[Array | np.ndarray, "n top"]
    probabilities: Float[Array | np.ndarray, "n top"]
    total: Int[Array | np.ndarray, ""]


class LabelledBatch(NamedTuple):
    """Packed training examples, with the targets of their answers."""

    batch: Batch
    targets: Targets


@jax.jit
def loss(tokens: Float[Array, "k d"], params: Params, labelled: LabelledBatch) -> Float[Array, ""]:
    """Returns the training loss of the soft tokens on one batch.

    It is the mean over answer positions of

        Σ p log(p / q) + 0.5 log(1 + m / 0.001) + 3 softplus((log r + 20) / 3)

    where p is the target, q is the model's prediction, m is the mass that q gives to the tokens
    marked `AVOID`, and r is what it gives to the token marked `REJECT`, if there is one.

    Args:
        tokens: The soft tokens. The loss is differentiable with respect to these alone.
        params: The frozen weights.
        labelled: The examples and their targets.
    """
    batch, targets = labelled
    chex.assert_rank([targets.places, targets.total], [1, 0])
    chex.assert_shape(targets.ids, (len(targets.places), None))
    chex.assert_equal_shape([targets.ids, targets.probabilities])

    hidden, _ = run_packed(params, tokens, batch)
    hidden = hidden.reshape(-1, params.config.width)
    return _summed_loss(hidden, params, targets) / targets.total


@jax.custom_vjp
def _summed_loss(
    hidden: Float[Array, "tokens d"], params: Params, targets: Targets
) -> Float[Array, ""]:
    """The loss summed over positions. Its gradient is computed with it, so no logits are kept."""
    value, _ = _summed_loss_forward(hidden, params, targets)
    return value


def _summed_loss_forward(
    hidden: Float[Array, "tokens d"], params: Params, targets: Targets
) -> tuple[Float[Array, ""], Float[Array, "tokens d"]]:
    """Returns the sum and its gradient, a chunk of positions at a time.

    Chunks of padding are skipped, and devices exchange only the hidden states of a chunk.
    """
    placement = params.placement
    chunk_size = min(placement.plan.loss_chunk, len(targets.places))
    padding = (0, -len(targets.places) % chunk_size)
    targets = targets._replace(
        places=jnp.pad(targets.places, padding),
        ids=jnp.pad(targets.ids, (padding, (0, 0))),
        probabilities=jnp.pad(targets.probabilities, (padding, (0, 0))),
    )

    def add_chunk(chunk: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        value, gradient = totals
        places, ids, probabilities = (
            jax.lax.dynamic_slice_in_dim(field, chunk * chunk_size, chunk_size)
            for field in (targets.places, targets.ids, targets.probabilities)
        )
        chunk_value, chunk_gradient = _loss_and_gradient(params, hidden[places], ids, probabilities)
        # Every device gets the whole chunk, or else they would add up whole gradients.
        places = placement.constrain(places)
        chunk_gradient = placement.constrain(chunk_gradient)
        gradient = placement.constrain(gradient.at[places].add(chunk_gradient), "batch")
        return value + chunk_value, gradient

    num_chunks = max_over_vmap(-(-targets.total // chunk_size))  # rounded up
    return jax.lax.fori_loop(0, num_chunks, add_chunk, (jnp.float32(0), jnp.zeros_like(hidden)))


def _summed_loss_backward(gradient: Array, d_value: Array) -> tuple[Array, None, None]:
    return (d_value * gradient).astype(gradient.dtype), None, None


_summed_loss.defvjp(_summed_loss_forward, _summed_loss_backward)


def _loss_and_gradient(
    params: Params,
    hidden: Float[Array, "chunk d"],
    ids: Int[Array, "chunk top"],
    probabilities: Float[Array, "chunk top"],
) -> tuple[Float[Array, ""], Float[Array, "chunk d"]]:
    """Returns the summed loss of some positions, and its gradient with respect to `hidden`.

    With W the head and c_i = -d loss / d log q_i for each named token i, the gradient is

        (Σ_i c_i) (Σ_v q_v W_v) - Σ_i c_i W_i
    """
    # Without the barrier, XLA makes transposed and converted copies of the head before the loop.
    head, hidden = jax.lax.optimization_barrier((params.head, hidden))
    logits = unembed(dataclasses.replace(params, untied_head=head), hidden, row_major=True)
    logits = params.placement.constrain(logits, "batch", "vocab")
    max_logit = logits.max(-1, keepdims=True)
    exp_logits = jnp.exp(logits - max_logit)
    normalizer = exp_logits.sum(-1, keepdims=True)
    log_q = jnp.take_along_axis(logits, ids, axis=-1) - max_logit - jnp.log(normalizer)

    p = jnp.maximum(probabilities, 0)
    avoided_q = jnp.where(probabilities == AVOID, jnp.exp(log_q), 0)
    avoided_mass = avoided_q.sum(-1, keepdims=True)
    divergence = (jax.scipy.special.xlogy(p, p) - p * log_q).sum()
    penalty = AVOID_WEIGHT * jnp.log1p(avoided_mass / AVOID_FLOOR).sum()

    excess = jnp.where(probabilities == REJECT, log_q - REJECT_FLOOR, -jnp.inf) / REJECT_SOFTNESS
    penalty += REJECT_WEIGHT * REJECT_SOFTNESS * jax.nn.softplus(excess).sum()

    coefficients = p - AVOID_WEIGHT * avoided_q / (AVOID_FLOOR + avoided_mass)
    coefficients -= REJECT_WEIGHT * jax.nn.sigmoid(excess)
    all_rows = einsum(
        "nv,vd->nd", exp_logits.astype(head.dtype), head, preferred_element_type=jnp.float32
    )
    all_rows = jax.lax.optimization_barrier(all_rows)  # fused with what follows, it is far slower
    predicted = all_rows * coefficients.sum(-1, keepdims=True) / normalizer
    named_rows = take_rows(head, ids, params.placement.plan)
    wanted = (coefficients[..., None] * named_rows).sum(1)
    return divergence + penalty, (predicted - wanted).astype(hidden.dtype)
