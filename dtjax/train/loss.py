"""The training loss: the divergence from a label, plus any terms, at answer positions only.

With all of the label's mass on the answer token, the divergence is StruQ's cross-entropy. With the
teacher's likeliest tokens, it is distillation. The terms are in `terms/`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dtjax.model.decoder import run_packed
from dtjax.model.weights import Params
from dtjax.runtime.loops import max_over_vmap
from dtjax.runtime.packing import Batch
from dtjax.train.head import log_probabilities
from dtjax.train.term import PositionLoss


@flax.struct.dataclass
class TermTargets:
    """One loss term, and the tokens that it names at each answer position of a batch.

    Attributes:
        loss: The term at one position.
        ids: The named tokens.
        weights: Their weights. Padding has none.
    """

    loss: PositionLoss = flax.struct.field(pytree_node=False)
    ids: Int[Array | np.ndarray, "n width"]
    weights: Float[Array | np.ndarray, "n width"]


class Targets(NamedTuple):
    """What the model should predict at each answer position of a batch.

    Attributes:
        places: The positions, as indices into the flattened batch.
        ids: The tokens that the target distribution names at each position.
        probabilities: Their probabilities.
        total: How many positions are real. The rest are padding, and have no probability.
        terms: What the loss adds to the divergence from that distribution.
    """

    places: Int[Array | np.ndarray, " n"]
    ids: Int[Array | np.ndarray, "n top"]
    probabilities: Float[Array | np.ndarray, "n top"]
    total: Int[Array | np.ndarray, ""]
    terms: tuple[TermTargets, ...] = ()

    def map_positions(self, function: Callable[[Any], Any]) -> "Targets":
        """Returns these targets with `function` applied to each array that has a row a position."""
        return jax.tree.map(lambda leaf: function(leaf) if np.ndim(leaf) else leaf, self)


class LabelledBatch(NamedTuple):
    """Packed training examples, with the targets of their answers."""

    batch: Batch
    targets: Targets


@jax.jit
def loss(tokens: Float[Array, "k d"], params: Params, labelled: LabelledBatch) -> Float[Array, ""]:
    """Returns the training loss of the soft tokens on one batch.

    It is the mean over answer positions of Σ p log(p / q), where p is the target and q is the
    model's prediction, and of each term that the batch has targets for.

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
    return summed_loss(hidden, params, targets) / targets.total


@jax.custom_vjp
def summed_loss(
    hidden: Float[Array, "tokens d"], params: Params, targets: Targets
) -> Float[Array, ""]:
    """The loss summed over positions. Its gradient is computed with it, so no logits are kept."""
    value, _ = _summed_loss_forward(hidden, params, targets)
    return value


def _summed_loss_forward(
    hidden: Float[Array, "tokens d"], params: Params, targets: Targets
) -> tuple[Float[Array, ""], Float[Array, "tokens d"]]:
    """Returns the sum and its gradient, a chunk of positions at a time.

    Devices exchange only the hidden states of a chunk.
    """
    placement = params.placement
    chunk_size = min(placement.plan.loss_chunk, len(targets.places))
    num_padding = -len(targets.places) % chunk_size
    targets = targets.map_positions(
        lambda rows: jnp.pad(rows, [(0, num_padding)] + [(0, 0)] * (rows.ndim - 1))
    )

    def add_chunk(index: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        value, gradient = totals
        chunk = targets.map_positions(
            lambda rows: jax.lax.dynamic_slice_in_dim(rows, index * chunk_size, chunk_size)
        )
        terms = (TermTargets(divergence, chunk.ids, chunk.probabilities), *chunk.terms)
        chunk_value, chunk_gradient = _loss_and_gradient(params, hidden[chunk.places], terms)
        # Every device gets the whole chunk, or else they would add up whole gradients.
        places = placement.constrain(jnp.asarray(chunk.places))
        chunk_gradient = placement.constrain(chunk_gradient)
        gradient = placement.constrain(gradient.at[places].add(chunk_gradient), "batch")
        return value + chunk_value, gradient

    num_chunks: int | Array = len(targets.places) // chunk_size
    if not placement.plan.static_loops:  # chunks of padding are skipped
        num_chunks = max_over_vmap(-(-targets.total // chunk_size))  # rounded up
    return jax.lax.fori_loop(0, num_chunks, add_chunk, (jnp.float32(0), jnp.zeros_like(hidden)))


def _summed_loss_backward(gradient: Array, d_value: Array) -> tuple[Array, None, None]:
    return (d_value * gradient).astype(gradient.dtype), None, None


summed_loss.defvjp(_summed_loss_forward, _summed_loss_backward)


def _loss_and_gradient(
    params: Params, hidden: Float[Array, "chunk d"], terms: Sequence[TermTargets]
) -> tuple[Float[Array, ""], Float[Array, "chunk d"]]:
    """Returns the summed loss of some positions, and its gradient with respect to `hidden`."""

    def summed(hidden: Float[Array, "chunk d"]) -> Float[Array, ""]:
        log_q = log_probabilities(hidden, params, jnp.hstack([term.ids for term in terms]))
        ends = np.cumsum([term.ids.shape[1] for term in terms])
        total = jnp.float32(0)
        for term, named in zip(terms, jnp.hsplit(log_q, ends[:-1]), strict=True):
            # Masked on both sides, since a term need not be finite where it names no token.
            weights = jnp.asarray(term.weights)
            applies = weights.any(-1)
            values = jax.vmap(term.loss)(jnp.where(applies[:, None], named, 0), weights)
            total += jnp.where(applies, values, 0).sum()
        return total

    return jax.value_and_grad(summed)(hidden)


def divergence(log_q: Float[Array, " top"], p: Float[Array, " top"]) -> Float[Array, ""]:
    """Returns KL(p ‖ q), given the model's log-probabilities of the tokens that p names."""
    weight = p.sum()  # 1, unless a label has scaled p to weigh this position
    xlogy = jax.scipy.special.xlogy
    return jnp.sum(xlogy(p, p) - p * log_q) - xlogy(weight, weight)
