"""Products with the frozen weights, and rows from them.

A CPU may have instructions for bfloat16 products, but for no other bfloat16 work, and XLA widens a
whole array there to read a slice of it. So activations stay float32, and slices are taken of bits.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from dtjax.runtime.device import DevicePlan, einsum


def from_bits(weights: Array) -> Array:
    return weights.view(jnp.bfloat16) if weights.dtype == jnp.uint16 else weights


def rows_of(
    table: Shaped[Array, "vocab d"], ids: Int[Array, "..."], plan: DevicePlan
) -> Float[Array, "... d"]:
    """In the activations' type."""
    if table.dtype == jnp.float32 or not plan.wide_activations:
        return table[ids]
    return from_bits(table.view(jnp.uint16)[ids]).astype(jnp.float32)


def project(
    x: Float[Array, "... a"],
    matrix: Float[Array, "b a"],
    plan: DevicePlan,
    dtype: DTypeLike | None = None,
) -> Float[Array, "... b"]:
    if x.dtype != matrix.dtype:
        return _rounded_product(x, matrix)
    flat = x.reshape(-1, x.shape[-1])
    if len(flat) > plan.few_tokens:
        return einsum("...a,ba->...b", x, matrix, preferred_element_type=dtype)
    # The CPU's float32 kernel repacks its right operand on each call, so the smaller one goes
    # there. The barriers stop XLA from swapping them back.
    product = einsum(
        "ba,an->bn", matrix, jax.lax.optimization_barrier(flat.T), preferred_element_type=dtype
    )
    return jnp.reshape(jax.lax.optimization_barrier(product).T, (*x.shape[:-1], -1))


def _rounded(subscripts: str, x: Array, matrix: Array) -> Array:
    return einsum(subscripts, x.astype(matrix.dtype), matrix, preferred_element_type=x.dtype)


@jax.custom_vjp
def _rounded_product(x: Float[Array, "... a"], matrix: Float[Array, "b a"]) -> Array:
    """Rounds `x` to the weights' type, and its gradient too, which autodiff would leave wide."""
    return _rounded("...a,ba->...b", x, matrix)


_rounded_product.defvjp(
    lambda x, matrix: (_rounded("...a,ba->...b", x, matrix), matrix),
    lambda matrix, d_y: (_rounded("...b,ba->...a", d_y, matrix), None),
)
