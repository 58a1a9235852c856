"""Orthogonal Procrustes, as pure jitted functions."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

BLOCK_ROWS = 4096
# GPUs and TPUs otherwise multiply float32 with as few as 8 bits of mantissa.
_EXACT = jax.lax.Precision.HIGHEST


@functools.partial(jax.jit, donate_argnames="gram")
def add_to_gram(
    gram: Float[Array, "a b"], x: Float[ArrayLike, "n a"], y: Float[ArrayLike, "n b"]
) -> Float[Array, "a b"]:
    # With the transpose folded into the product, the CPU kernel runs at half speed.
    x_transposed = jax.lax.optimization_barrier(jnp.asarray(x, jnp.float32).T)
    return gram + jnp.matmul(x_transposed, jnp.asarray(y, jnp.float32), precision=_EXACT)


@jax.jit
def nearest_orthogonal(gram: Float[Array, "a b"]) -> Float[Array, "a b"]:
    u, _, vt = jnp.linalg.svd(gram, full_matrices=False)
    return jnp.matmul(u, vt, precision=_EXACT)


@jax.jit
def procrustes(x: Float[Array, "n a"], y: Float[Array, "n b"]) -> Float[Array, "a b"]:
    """The orthogonal W that minimises ‖xW - y‖: with xᵀy = UΣVᵀ, W = UVᵀ. Nothing is centred.

    >>> import numpy as np
    >>> x = np.random.default_rng(0).normal(size=(100, 2))
    >>> quarter_turn = np.array([[0.0, 1.0], [-1.0, 0.0]])
    >>> np.allclose(procrustes(x, x @ quarter_turn), quarter_turn, atol=1e-6)
    True
    """
    if x.ndim != 2 or y.ndim != 2 or len(x) != len(y):
        raise ValueError(f"x and y need matching rows, but have shapes {x.shape} and {y.shape}")
    whole = len(x) - len(x) % BLOCK_ROWS
    gram = add_to_gram(jnp.zeros((x.shape[1], y.shape[1])), x[whole:], y[whole:])
    blocks = [table[:whole].reshape(-1, BLOCK_ROWS, table.shape[1]) for table in (x, y)]
    gram, _ = jax.lax.scan(lambda gram, block: (add_to_gram(gram, *block), None), gram, blocks)
    return jnp.asarray(nearest_orthogonal(gram))
