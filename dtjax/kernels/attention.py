"""Attention of new tokens to each other and to a KV cache, with a gradient for the new tokens.

One rule serves decoding, prefill and packed rows. Each token has a *row* and a position, and each
key is labelled with `first_row`, `end_row` and its position. A token sees a key when
`first_row <= row < end_row` and the key comes before it or is its own, within any sliding window.
A token with a negative row is padding, and its output is zero.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dtjax.kernels.product import padded

_NO_WINDOW = 2**30
_GRADIENT_PARTS = 4  # of each KV head, so that there is work for more threads than heads


class Past(NamedTuple):
    """A KV cache, and the first row, end row and position of each of its slots."""

    keys: Float[Array, "layers 1 kv slots head"]
    values: Float[Array, "layers 1 kv slots head"]
    labels: Int[Array, "3 slots"]


class Sight(NamedTuple):
    """What some new tokens see.

    Attributes:
        places: The row and the position of each.
        labels: The first row, end row and position of each one's key.
        past: Earlier tokens, if there are any.
        windows: The size of each layer's sliding window, if the model has any.
    """

    places: Int[Array, "2 tokens"]
    labels: Int[Array, "3 tokens"]
    past: Past | None
    windows: Int[Array, " layers"] | None


def attend(
    sight: Sight,
    queries: Float[Array, "rows columns kv group head"],
    keys: Float[Array, "rows columns kv head"],
    values: Float[Array, "rows columns kv head"],
    layer: Int[Array, ""],
    plan: object,
) -> Float[Array, "rows columns kv group head"]:
    """Returns the outputs of the tokens of `sight`, which come row by row of the batch.

    With `sight` bound, this is an `Attention` of the decoder. The queries are already scaled.
    """
    del plan
    unused = jnp.zeros((1, 1, 1, 1, 1))
    past = sight.past or Past(unused, unused, jnp.zeros((3, 1), jnp.int32))
    window = _NO_WINDOW if sight.windows is None else sight.windows[layer]
    layer_and_window = jnp.array([layer, window], jnp.int32)
    fixed = (past.keys, past.values, sight.places, sight.labels, past.labels, layer_and_window)
    flat = [jax.lax.collapse(x, 0, 2) for x in (queries, keys, values)]
    return _attend(*flat, fixed).reshape(queries.shape)


@jax.custom_vjp
def _attend(queries: Array, keys: Array, values: Array, fixed: tuple[Array, ...]) -> Array:
    result = jax.ShapeDtypeStruct(queries.shape, jnp.float32)
    kernel = jax.ffi.ffi_call("dtjax_attend", result, vmap_method="sequential")
    return kernel(queries, keys, values, *fixed)


def _forward(
    queries: Array, keys: Array, values: Array, fixed: tuple[Array, ...]
) -> tuple[Array, tuple[Array, ...]]:
    return _attend(queries, keys, values, fixed), (queries, keys, values, *fixed)


def _backward(inputs: tuple[Array, ...], d_output: Array) -> tuple[Array, Array, Array, None]:
    num_tokens, num_kv_heads, _, head_dim = d_output.shape
    whole = jax.ShapeDtypeStruct(d_output.shape, jnp.float32)
    shape = (num_kv_heads, _GRADIENT_PARTS, num_tokens, padded(head_dim))
    parts = jax.ShapeDtypeStruct(shape, jnp.float32)
    results = (whole, parts, parts)
    kernel = jax.ffi.ffi_call("dtjax_attend_backward", results, vmap_method="sequential")
    d_queries, *in_parts = kernel(d_output, *inputs)
    d_keys, d_values = (x.sum(1)[..., :head_dim].swapaxes(0, 1) for x in in_parts)
    return d_queries, d_keys, d_values, None


_attend.defvjp(_forward, _backward)
