"""The log-probabilities of a few named tokens, with a gradient that is cheap in the vocabulary."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dtjax.kernels.product import transposed_product
from dtjax.model.decoder import unembed
from dtjax.model.products import take_rows
from dtjax.model.weights import Params
from dtjax.runtime.device import einsum

# The weights, the ids, the hidden states, the unnormalised probabilities and their sums.
_Kept = tuple[Params, Array, Array, Array, Array]


@jax.custom_vjp
def log_probabilities(
    hidden: Float[Array, "n d"], params: Params, ids: Int[Array, "n named"]
) -> Float[Array, "n named"]:
    """Returns the log-softmax of each position's logits, at `ids`."""
    log_q, _ = _forward(hidden, params, ids)
    return log_q


def _forward(
    hidden: Float[Array, "n d"], params: Params, ids: Int[Array, "n named"]
) -> tuple[Float[Array, "n named"], _Kept]:
    # Without the barrier, XLA makes transposed and converted copies of the head before a loop.
    head, hidden = jax.lax.optimization_barrier((params.head, hidden))
    params = dataclasses.replace(params, untied_head=head)
    logits = unembed(params, hidden, row_major=True)
    logits = params.placement.constrain(logits, "batch", "vocab")
    max_logit = logits.max(-1, keepdims=True)
    exp_logits = jnp.exp(logits - max_logit)
    normalizer = exp_logits.sum(-1, keepdims=True)
    log_q = jnp.take_along_axis(logits, ids, axis=-1) - max_logit - jnp.log(normalizer)
    return log_q, (params, ids, hidden, exp_logits, normalizer)


def _backward(kept: _Kept, d_log_q: Float[Array, "n named"]) -> tuple[Array, None, None]:
    """With W the head, d log q_i / d hidden = W_i - Σ_v q_v W_v."""
    params, ids, hidden, exp_logits, normalizer = kept
    head = params.head
    if params.panels:
        # Not in int16: a confident answer's small probabilities make its gradient.
        all_rows = transposed_product(exp_logits, params.panels["head"], jnp.int32(0), int16=False)
    else:
        rounded = exp_logits.astype(head.dtype)
        all_rows = einsum("nv,vd->nd", rounded, head, preferred_element_type=jnp.float32)
    all_rows = jax.lax.optimization_barrier(all_rows)  # fused with what follows, it is far slower
    expected = all_rows * d_log_q.sum(-1, keepdims=True) / normalizer
    named_rows = take_rows(head, ids, params.placement.plan)
    named = (d_log_q[..., None] * named_rows).sum(1)
    return (named - expected).astype(hidden.dtype), None, None


log_probabilities.defvjp(_forward, _backward)
