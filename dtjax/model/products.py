"""Matrix products with the frozen weights, and look-ups in them.

A CPU may have instructions for bfloat16 products, but it has none for other bfloat16 work, and XLA
converts a whole array to float32 there in order to read a slice of it. So on a CPU activations stay
float32, and bfloat16 weights are sliced as raw bits (uint16).
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from dtjax.runtime.device import DevicePlan, einsum


def from_bits(weights: Array) -> Array:
    """Returns weights that are held as raw bits as bfloat16, and any others as they are."""
    return weights.view(jnp.bfloat16) if weights.dtype == jnp.uint16 else weights


def to_bits(x: Array, dtype: str, plan: DevicePlan) -> Array:
    """Returns `x` rounded to `dtype`, as raw bits if the device can slice it only in that form."""
    rounded = x.astype(dtype)
    return rounded if dtype == plan.activations(dtype) else rounded.view(jnp.uint16)


def take_rows(
    table: Shaped[Array, "vocab d"], ids: Int[Array, "..."], plan: DevicePlan
) -> Float[Array, "... d"]:
    """Returns `table[ids]`, in the type of the activations."""
    if table.dtype == jnp.float32 or not plan.wide_activations:
        return table[ids]
    bits = table.view(jnp.uint16)[ids]
    return from_bits(bits).astype(jnp.float32)


def project(
    x: Float[Array, "... inputs"],
    matrix: Shaped[Array, "outputs inputs"],
    plan: DevicePlan,
    dtype: DTypeLike | None = None,
) -> Float[Array, "... outputs"]:
    """Returns `x @ matrix.T`, computed in the way that is fastest on the device.

    Args:
        x: The activations.
        matrix: Frozen weights, which may be raw bits.
        plan: The device's plan.
        dtype: The result's type, where it is to be wider than that of `x`.
    """
    if x.dtype != matrix.dtype:
        return _rounded_product(x, matrix)
    flat = x.reshape(-1, x.shape[-1])
    if len(flat) > plan.few_tokens:
        return einsum("...i,oi->...o", x, matrix, preferred_element_type=dtype)
    # The CPU's float32 kernel repacks its right operand on each call, so the smaller one goes
    # there. The barriers stop XLA from swapping them back.
    columns = jax.lax.optimization_barrier(flat.T)
    product = einsum("oi,in->on", matrix, columns, preferred_element_type=dtype)
    product = jax.lax.optimization_barrier(product)
    return jnp.reshape(product.T, (*x.shape[:-1], -1))


def _rounded_einsum(subscripts: str, x: Array, matrix: Array) -> Array:
    matrix = from_bits(matrix)
    return einsum(subscripts, x.astype(matrix.dtype), matrix, preferred_element_type=x.dtype)


@jax.custom_vjp
def _rounded_product(
    x: Float[Array, "... inputs"], matrix: Shaped[Array, "outputs inputs"]
) -> Array:
    """Rounds `x` to the weights' type, and its gradient too, which autodiff would leave wide."""
    return _rounded_einsum("...i,oi->...o", x, matrix)


def _rounded_product_forward(x: Array, matrix: Array) -> tuple[Array, Array]:
    return _rounded_einsum("...i,oi->...o", x, matrix), matrix


def _rounded_product_backward(matrix: Array, d_output: Array) -> tuple[Array, None]:
    return _rounded_einsum("...o,oi->...i", d_output, matrix), None


_rounded_product.defvjp(_rounded_product_forward, _rounded_product_backward)


def with_rounded_residuals(
    function: Callable[..., Array], dtype: str, plan: DevicePlan
) -> Callable[..., Array]:
    """Returns `function` with a backward pass that keeps only its arguments, rounded to `dtype`.

    It is for cheap work on large activations, where saving a value costs more than recomputing it.

    Args:
        function: Takes activations, and returns one array of their type.
        dtype: The compute type.
        plan: The device's plan.
    """

    def forward(*arguments: Array) -> tuple[Array, list[Array]]:
        return function(*arguments), [to_bits(x, dtype, plan) for x in arguments]

    def backward(saved: list[Array], d_output: Array) -> tuple[Array, ...]:
        arguments = [from_bits(x).astype(d_output.dtype) for x in saved]
        _, pull_back = jax.vjp(function, *arguments)
        return tuple(pull_back(d_output))

    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(forward, backward)
    return wrapped
