"""Products with frozen weights that are laid out once, in the order in which the kernel reads them.

A *panel* is a few outputs of a matrix, stored input by input. Weights that a checkpoint has as
bfloat16 stay so, which halves their memory and traffic. The kernel widens them without rounding,
and computes in float32. With `int16`, it rounds both operands to 16-bit integers wherever there are
enough rows for that to be faster; see `rounding.h`.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from dtjax.kernels.library import panel_width

Panels = Shaped[Array, "layers panels inputs width"]
_ALIGNMENT = 64  # bytes; JAX copies an array that starts elsewhere


def panels_shape(num_layers: int, num_outputs: int, num_inputs: int) -> tuple[int, ...]:
    """Returns the shape of a stack of matrices as panels."""
    return num_layers, padded(num_outputs) // panel_width(), num_inputs, panel_width()


def padded(size: int) -> int:
    """Returns `size`, rounded up to whole panels."""
    return size + -size % panel_width()


def stack_panels(
    matrices: Sequence[Float[np.ndarray, "outputs inputs"]],
) -> Shaped[np.ndarray, "layers panels inputs width"]:
    """Returns each layer's matrix as panels, in memory that JAX takes over without a copy.

    NumPy asks Linux for huge pages and JAX does not, and decoding reads the weights faster in them.
    """
    layers = list(map(_as_panels, matrices))
    size = len(layers) * layers[0].nbytes
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    aligned = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
    stack = aligned.view(layers[0].dtype).reshape(len(layers), *layers[0].shape)
    return np.stack(layers, out=stack)


def _as_panels(
    matrix: Float[np.ndarray, "outputs inputs"],
) -> Shaped[np.ndarray, "panels inputs width"]:
    """Returns a matrix as panels: the raw bits of a bfloat16 one, and any other as float32."""
    num_outputs, num_inputs = matrix.shape
    is_short = matrix.dtype == ml_dtypes.bfloat16
    matrix = matrix.view(np.uint16) if is_short else matrix.astype(np.float32, copy=False)
    matrix = np.pad(matrix, [(0, padded(num_outputs) - num_outputs), (0, 0)])
    halves = matrix.reshape(-1, 2, panel_width() // 2, num_inputs)
    # Short values alternate between a panel's halves, so that a shift and a mask separate them.
    ordered = halves.transpose(0, 3, 2, 1) if is_short else halves.transpose(0, 3, 1, 2)
    return ordered.reshape(-1, num_inputs, panel_width())


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def product(
    x: Float[Array, "... inputs"],
    panels: Panels,
    layer: Int[Array, ""],
    num_outputs: int,
    int16: bool,
) -> Float[Array, "... outputs"]:
    """Returns `x @ matrix.T` for one layer's matrix. Rows of `x` that are zero cost nothing."""
    return _call(x, panels, layer, num_outputs, int16, is_transposed=False)


def transposed_product(
    y: Float[Array, "... outputs"], panels: Panels, layer: Int[Array, ""], int16: bool
) -> Float[Array, "... inputs"]:
    """Returns `y @ matrix` for one layer's matrix."""
    return _call(y, panels, layer, panels.shape[2], int16, is_transposed=True)


def _forward(
    x: Array, panels: Array, layer: Array, size: int, int16: bool
) -> tuple[Array, tuple[Array, Array]]:
    return product(x, panels, layer, size, int16), (panels, layer)


def _backward(
    size: int, int16: bool, kept: tuple[Array, Array], d_output: Array
) -> tuple[Array, None, None]:
    del size
    return transposed_product(d_output, *kept, int16), None, None


product.defvjp(_forward, _backward)


def _call(
    x: Array, panels: Array, layer: Array, size: int, int16: bool, is_transposed: bool
) -> Array:
    rows = x.reshape(-1, x.shape[-1])
    result = jax.ShapeDtypeStruct((len(rows), padded(size)), jnp.float32)
    kernel = jax.ffi.ffi_call("dtjax_product", result, vmap_method="sequential")
    output = kernel(rows, panels, jnp.int32(layer), is_transposed=is_transposed, may_round=int16)
    return output[:, :size].reshape(*x.shape[:-1], size)
