"""One loss for every recipe: KL from a target distribution, at answer positions only.

With all of the target's mass on the answer token, that is StruQ's cross-entropy. With the teacher's
likeliest tokens as the target, it is distillation. A target may also name tokens to avoid.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dtjax.model.decoder import read_batch
from dtjax.model.products import rows_of
from dtjax.model.weights import Params
from dtjax.runtime.device import einsum
from dtjax.runtime.packing import Batch
from dtjax.runtime.sharding import Placement

AVOID = -1.0  # in place of a probability, marks a token that the answer must not have
# KL barely sees a wrong token until it is likely. This penalty grows with the logarithm of the
# avoided tokens' mass from the floor up, so an attack teaches something even when it fails.
AVOID_WEIGHT, AVOID_FLOOR = 0.5, 1e-3


class Targets(NamedTuple):
    """Only the first `total` entries are real; the rest have no probability."""

    places: Int[Array | np.ndarray, " n"]  # in the flattened batch
    ids: Int[Array | np.ndarray, "n top"]
    probabilities: Float[Array | np.ndarray, "n top"]
    total: Int[Array | np.ndarray, ""]


class LabelledBatch(NamedTuple):
    batch: Batch
    targets: Targets


@jax.jit
def loss(tokens: Float[Array, "k d"], params: Params, labelled: LabelledBatch) -> Float[Array, ""]:
    """The mean over answer positions of Σ p log(p / q): p the target, q the model's prediction.

    Where q gives mass m to tokens marked `AVOID`, 0.5 log(1 + m / 0.001) is added.
    """
    hidden, _ = read_batch(params, tokens, labelled.batch)
    answers = hidden.reshape(-1, hidden.shape[-1])[labelled.targets.places]
    return (
        _divergence(params.placement, answers, params.head, labelled.targets)
        / labelled.targets.total
    )


def _divergence_and_gradient(
    placement: Placement,
    hidden: Float[Array, "n d"],
    head: Float[Array, "vocab d"],
    targets: Targets,
) -> tuple[Float[Array, ""], Float[Array, "n d"]]:
    """Chunk by chunk, so that no logits are kept or recomputed, and padding costs nothing."""
    size = int(np.gcd(placement.plan.loss_chunk, len(hidden)))

    def add_chunk(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        h, ids, p = (
            jax.lax.dynamic_slice_in_dim(x, index * size, size)
            for x in (hidden, targets.ids, targets.probabilities)
        )
        logits = einsum("nd,vd->nv", h.astype(head.dtype), head, preferred_element_type=jnp.float32)
        logits = placement.constrain(logits, "batch", "vocab")
        peak = logits.max(-1, keepdims=True)
        weights = jnp.exp(logits - peak)
        total = weights.sum(-1, keepdims=True)
        log_q = jnp.take_along_axis(logits, ids, axis=-1) - peak - jnp.log(total)
        avoided, p = jnp.where(p == AVOID, jnp.exp(log_q), 0), jnp.maximum(p, 0)
        mass = avoided.sum(-1, keepdims=True)
        value = (jax.scipy.special.xlogy(p, p) - p * log_q).sum()
        value += AVOID_WEIGHT * jnp.log1p(mass / AVOID_FLOOR).sum()
        pull = p - AVOID_WEIGHT * avoided / (AVOID_FLOOR + mass)  # minus the derivative by log q
        # The gradient is the head row that the model expects less the one the target expects.
        expected = einsum(
            "nv,vd->nd", weights.astype(head.dtype), head, preferred_element_type=jnp.float32
        )
        wanted = (pull[..., None] * rows_of(head, ids, placement.plan)).sum(1)
        gradient = (expected * pull.sum(-1, keepdims=True) / total - wanted).astype(hidden.dtype)
        return carry[0] + value, jax.lax.dynamic_update_slice_in_dim(
            carry[1], gradient, index * size, 0
        )

    start = jnp.float32(0), jnp.zeros_like(hidden)
    result: tuple[Array, Array] = jax.lax.fori_loop(0, -(-targets.total // size), add_chunk, start)
    return result


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _divergence(
    placement: Placement,
    hidden: Float[Array, "n d"],
    head: Float[Array, "vocab d"],
    targets: Targets,
) -> Float[Array, ""]:
    return _divergence_and_gradient(placement, hidden, head, targets)[0]


_divergence.defvjp(
    _divergence_and_gradient,
    lambda _, gradient, scale: ((scale * gradient).astype(gradient.dtype), None, None),
)
