"""Orthogonal Procrustes: the product xᵀy, and the orthogonal matrix nearest to it."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, ArrayLike, BFloat16, Float

BLOCK_ROWS = 4096  # rows in one product
# GPUs and TPUs otherwise multiply float32 with as few as 8 bits of mantissa.
_EXACT = jax.lax.Precision.HIGHEST
# Forming GᵀG squares the condition number. Up to this one, float64 still leaves six digits, as a
# float32 SVD does. Real embedding tables give about 1e4.
_MAX_CONDITION = 1e5
# The step and the tails of a quadrature, in natural logarithms. Each leaves an error below 1e-8.
_STEP = 0.5
_TAIL = 20
_LAPACK_BLOCK = 64  # columns; given less room than a block takes, LAPACK is far slower


@functools.partial(jax.jit, donate_argnames="gram")
def add_to_gram(
    gram: Float[Array, "a b"], x: Float[ArrayLike, "n a"], y: Float[ArrayLike, "n b"]
) -> Float[Array, "a b"]:
    """Returns `gram + xᵀy`, in float32. The buffer of `gram` is reused for the result."""
    chex.assert_shape(x, (None, gram.shape[0]))
    chex.assert_shape(y, (jnp.shape(x)[0], gram.shape[1]))
    # With the transpose folded into the product, the CPU kernel runs at half speed.
    x_transposed = jax.lax.optimization_barrier(jnp.asarray(x, jnp.float32).T)
    return gram + jnp.matmul(x_transposed, jnp.asarray(y, jnp.float32), precision=_EXACT)


def add_bfloat16_to_gram(
    gram: Float[Array, "a b"], x: BFloat16[Array, "n a"], y: BFloat16[Array, "n b"]
) -> Float[Array, "a b"]:
    """Like `add_to_gram`, but with the device's faster instructions for bfloat16.

    Nothing is lost: the product of two bfloat16 numbers is exact in float32, which holds the sums.
    """
    # The transpose is a program of its own. Within the product's, a CPU either runs at half speed
    # or converts both operands to float32.
    return _add_product(gram, x.T, y)


@functools.partial(jax.jit, donate_argnames="total")
def _add_product(
    total: Float[Array, "a b"], left: BFloat16[Array, "a n"], right: BFloat16[Array, "n b"]
) -> Float[Array, "a b"]:
    return total + jnp.matmul(left, right, preferred_element_type=jnp.float32)


@jax.jit
def nearest_orthogonal(gram: Float[Array, "a b"]) -> Float[Array, "a b"]:
    """Returns UVᵀ, where `gram` = UΣVᵀ: the orthogonal matrix nearest to `gram`."""
    chex.assert_rank(gram, 2)
    u, _, vt = jnp.linalg.svd(gram, full_matrices=False)
    return jnp.matmul(u, vt, precision=_EXACT)


def nearest_orthogonal_by_eigh(gram: Float[np.ndarray, "a b"]) -> Float[np.ndarray, "a b"] | None:
    """Returns what `nearest_orthogonal` does, in less time, or None if it cannot be as accurate.

    With G = `gram` and the eigendecomposition GᵀG = VΛVᵀ, the result is G VΛ^(-1/2)Vᵀ. It is
    computed on the host in float64, and needs columns of G that are far from dependent.
    """
    inverse_root = _inverse_root_of_square(gram)
    if inverse_root is None:
        return None
    return (gram @ inverse_root).astype(np.float32)


def rotate_rows(
    rows: Float[np.ndarray, "k a"], gram: Float[np.ndarray, "a b"]
) -> Float[np.ndarray, "k b"] | None:
    """Returns `rows @ nearest_orthogonal_by_eigh(gram)`, or None where that function does.

    For a few rows it takes less than half the time, because no eigenvector is needed. With
    GᵀG = QTQᵀ and T tridiagonal, the result is `rows` G Q T^(-1/2) Qᵀ.
    """
    gram = gram.astype(np.float64)
    reflectors, diagonal, beside, scales, _ = scipy.linalg.lapack.dsytrd(
        _times_transpose(gram.T).T, lower=True, lwork=_LAPACK_BLOCK * len(gram.T), overwrite_a=True
    )
    smallest, largest = (
        scipy.linalg.eigvalsh_tridiagonal(diagonal, beside, "i", (index, index))[0]
        for index in (0, len(diagonal) - 1)
    )
    if smallest <= largest / _MAX_CONDITION**2:
        return None
    reflectors = np.asfortranarray(reflectors[1:, :-1])  # Q leaves the first coordinate alone

    def reflected(columns: np.ndarray, transpose: str) -> np.ndarray:
        room = _LAPACK_BLOCK * (len(rows) + 2 * _LAPACK_BLOCK)
        rest = scipy.linalg.lapack.dormqr("L", transpose, reflectors, scales, columns[1:], room)[0]
        return np.concatenate([columns[:1], rest])

    columns = reflected((rows @ gram).T, "T")
    return reflected(_inverse_root_times(columns, diagonal, beside, smallest, largest), "N").T


def _inverse_root_times(
    columns: Float[np.ndarray, "b k"],
    diagonal: Float[np.ndarray, " b"],
    beside: Float[np.ndarray, " b-1"],
    smallest: float,
    largest: float,
) -> Float[np.ndarray, "b k"]:
    """Returns T^(-1/2) `columns`, for a tridiagonal T with these extreme eigenvalues.

    It applies the trapezoidal rule to T^(-1/2) = 2/π ∫ s (T + s²)⁻¹ d(log s).
    """
    logarithms = np.arange(np.log(smallest) / 2 - _TAIL, np.log(largest) / 2 + _TAIL, _STEP)
    total = np.zeros_like(columns)
    for shift in np.exp(logarithms):
        total += shift * scipy.linalg.lapack.dptsv(diagonal + shift**2, beside, columns)[2]
    return 2 / np.pi * _STEP * total


def _inverse_root_of_square(gram: Float[np.ndarray, "a b"]) -> Float[np.ndarray, "b b"] | None:
    """Returns (GᵀG)^(-1/2), or None if G = `gram` is too ill-conditioned."""
    # LAPACK works in place only on a column-major array, which the transpose is.
    symmetric = _times_transpose(gram.T).T
    eigenvalues, eigenvectors = scipy.linalg.eigh(symmetric, overwrite_a=True, driver="evd")
    if eigenvalues.min() <= eigenvalues.max() / _MAX_CONDITION**2:
        return None
    eigenvectors *= eigenvalues**-0.25
    return _times_transpose(eigenvectors)


def _times_transpose(matrix: Float[np.ndarray, "a b"]) -> Float[np.ndarray, "a a"]:
    """NumPy sees that this product is symmetric, and computes only half of it."""
    matrix = matrix.astype(np.float64, copy=False)
    return matrix @ matrix.T


@jax.jit
def procrustes(x: Float[Array, "n a"], y: Float[Array, "n b"]) -> Float[Array, "a b"]:
    """Returns the orthogonal W that minimises ‖xW - y‖. Nothing is centred.

    With the singular value decomposition xᵀy = UΣVᵀ, W = UVᵀ.

    Args:
        x: Rows in the source space.
        y: The matching rows in the target space, whose width may differ.

    Raises:
        ValueError: `x` and `y` are not matrices with the same number of rows.

    >>> import numpy as np
    >>> x = np.random.default_rng(0).normal(size=(100, 2))
    >>> quarter_turn = np.array([[0.0, 1.0], [-1.0, 0.0]])
    >>> np.allclose(procrustes(x, x @ quarter_turn), quarter_turn, atol=1e-6)
    True
    """
    try:
        chex.assert_rank([x, y], 2)
        chex.assert_equal_shape_prefix([x, y], 1)
    except AssertionError as error:
        raise ValueError(
            f"x and y need matching rows, but have shapes {x.shape} and {y.shape}"
        ) from error
    # The rows that fill no block come first, then the blocks in turn.
    blocked_rows = len(x) - len(x) % BLOCK_ROWS
    gram = jnp.zeros((x.shape[1], y.shape[1]))
    gram = add_to_gram(gram, x[blocked_rows:], y[blocked_rows:])
    x_blocks = x[:blocked_rows].reshape(-1, BLOCK_ROWS, x.shape[1])
    y_blocks = y[:blocked_rows].reshape(-1, BLOCK_ROWS, y.shape[1])

    def add_block(gram: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
        return add_to_gram(gram, *block), None

    gram, _ = jax.lax.scan(add_block, gram, (x_blocks, y_blocks))
    return jnp.asarray(nearest_orthogonal(gram))
