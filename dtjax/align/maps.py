"""Fits the linear map between two embedding tables, and applies it to tokens.

The map W is fitted on the anchors' rows, X in the source and Y in the target, so that XW is
close to Y. An anchor whose row is near zero in either table was never trained, and is left out.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, ArrayLike, Float, Int

from dtjax.align.anchors import Anchors
from dtjax.align.procrustes import (
    BLOCK_ROWS,
    add_bfloat16_to_gram,
    add_to_gram,
    nearest_orthogonal,
    nearest_orthogonal_by_eigh,
    rotate_rows,
)
from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.checkpoint.reader import Checkpoint
from dtjax.runtime.device import default_dtype
from dtjax.runtime.sharding import Index, Placement, fetch

# Like `procrustes`: X [anchors, source width] and Y [anchors, target width] in, W out.
AlignFn = Callable[[Any, Any], Float[ArrayLike, "source target"]]

_UNTRAINED_NORM = 0.01  # of the table's typical norm; Llama 3's reserved rows are far below it
_HOST_BLOCK_ROWS = 1536  # larger blocks take longer to allocate and convert


def fit_map(
    source: Checkpoint, target: Checkpoint, anchors: Anchors, placement: Placement
) -> tuple[Float[np.ndarray, "source target"], int]:
    """Fits the Procrustes map a block of anchors at a time, so that no table is held whole.

    Returns:
        The orthogonal map W, and the number of trained anchors that it was fitted on.
    """
    gram, num_anchors = _checked_gram(source, target, anchors, placement)
    return _orthogonal_map(gram, placement), num_anchors


def move_rows(
    rows: Float[np.ndarray, "k source"],
    source: Checkpoint,
    target: Checkpoint,
    anchors: Anchors,
    placement: Placement,
) -> tuple[Float[np.ndarray, "k target"], int]:
    """Like `fit_map`, but returns `rows @ W` in place of W, which takes less time."""
    gram, num_anchors = _checked_gram(source, target, anchors, placement)
    source_width, target_width = gram.shape
    moved = rotate_rows(rows, gram) if source_width == target_width else None
    if moved is None:
        moved = apply_map(rows, _map_by_svd(gram, placement))
    return moved, num_anchors


def _checked_gram(
    source: Checkpoint, target: Checkpoint, anchors: Anchors, placement: Placement
) -> tuple[Float[np.ndarray, "source target"], int]:
    """Returns XᵀY over the trained anchors, and their number."""
    models = (source, target)
    width = min(model.stated_config.width for model in models)
    in_bfloat16 = default_dtype(placement.device, width) == "bfloat16" and all(
        model.embedding_rows(np.arange(1)).dtype == jnp.bfloat16 for model in models
    )
    if placement.device.platform == "cpu" and placement.mesh.size == 1 and not in_bfloat16:
        gram, num_anchors = _gram_on_host(source, target, anchors)
    else:
        gram, num_anchors = _gram_on_devices(source, target, anchors, placement, in_bfloat16)
    if not np.isfinite(gram).all():
        raise _not_finite(source, target)
    if num_anchors < min(gram.shape):
        progress.warn(
            f"{num_anchors} anchors cannot fix a map of width {min(gram.shape)}, so part of it is"
            " arbitrary; raise --anchors"
        )
    return gram, num_anchors


def _gram_on_host(
    source: Checkpoint, target: Checkpoint, anchors: Anchors
) -> tuple[Float[np.ndarray, "source target"], int]:
    """BLAS adds each block's product in place, which on a CPU is faster than XLA's product."""
    gram = np.zeros((source.stated_config.width, target.stated_config.width), np.float32, "F")
    num_anchors = 0
    with progress.bar("Aligning", len(anchors.source_ids)) as advance:
        for start in range(0, len(anchors.source_ids), _HOST_BLOCK_ROWS):
            block = slice(start, start + _HOST_BLOCK_ROWS)
            x, y = _trained_rows(source, target, anchors, block)
            if len(x):
                gram = scipy.linalg.blas.sgemm(1, x.T, y.T, 1, gram, trans_b=True, overwrite_c=True)
            num_anchors += len(x)
            advance(len(anchors.source_ids[block]))
    return gram, num_anchors


def _gram_on_devices(
    source: Checkpoint,
    target: Checkpoint,
    anchors: Anchors,
    placement: Placement,
    in_bfloat16: bool,
) -> tuple[Float[np.ndarray, "source target"], int]:
    shape = (source.stated_config.width, target.stated_config.width)
    gram = placement.put(np.zeros(shape, np.float32))
    num_anchors = 0
    blocks = anchor_blocks(source, target, anchors, placement, "Aligning", in_bfloat16)
    for x, y, num_trained in blocks:
        add = add_bfloat16_to_gram if x.dtype == jnp.bfloat16 else add_to_gram
        # Reading overlaps the product before it, but must not run further ahead than that.
        gram = add(jax.block_until_ready(gram), x, y)
        num_anchors += num_trained
    return fetch(gram), num_anchors


def _orthogonal_map(
    gram: Float[np.ndarray, "source target"], placement: Placement
) -> Float[np.ndarray, "source target"]:
    """The orthogonal matrix nearest to `gram`: by eigenvalues where that is safe, else by SVD."""
    source_width, target_width = gram.shape
    matrix = nearest_orthogonal_by_eigh(gram) if source_width == target_width else None
    return _map_by_svd(gram, placement) if matrix is None else matrix


def _map_by_svd(
    gram: Float[np.ndarray, "source target"], placement: Placement
) -> Float[np.ndarray, "source target"]:
    if placement.plan.svd_on_host:
        u, _, vt = np.linalg.svd(gram, full_matrices=False)
        return u @ vt
    return fetch(nearest_orthogonal(placement.put(gram)))


def _trained_rows(
    source: Checkpoint, target: Checkpoint, anchors: Anchors, block: slice
) -> tuple[Float[np.ndarray, "n source"], Float[np.ndarray, "n target"]]:
    """Returns the trained rows among a block of anchors, as float32 on the host."""
    x = source.embedding_rows(anchors.source_ids[block]).astype(np.float32, copy=False)
    y = target.embedding_rows(anchors.target_ids[block]).astype(np.float32, copy=False)
    x_norms, y_norms = (np.sqrt(np.einsum("nd,nd->n", rows, rows)) for rows in (x, y))
    if not np.isfinite([x_norms, y_norms]).all():
        raise _not_finite(source, target)
    trained = (x_norms > _norm_floor(source)) & (y_norms > _norm_floor(target))
    return (x, y) if trained.all() else (x[trained], y[trained])


def fit_custom_map(
    align: AlignFn, source: Checkpoint, target: Checkpoint, anchors: Anchors
) -> tuple[Float[np.ndarray, "source target"], int]:
    """Calls `align(x, y)` once, on all trained anchor rows as float32 NumPy arrays.

    Returns:
        The map that `align` gave, and the number of rows that it was given.

    Raises:
        DtjaxError: The result is not a finite, real [source width, target width] matrix.
    """
    x, y = _trained_rows(source, target, anchors, slice(None))
    matrix = _checked_map(align(x, y), map_name(align), (x.shape[1], y.shape[1]))
    return matrix, len(x)


def map_name(align: AlignFn) -> str:
    """Returns the name under which results record `align`."""
    function = getattr(align, "func", align)  # sees through functools.partial
    return getattr(function, "__name__", type(function).__name__)


def _checked_map(
    returned: Any, name: str, shape: tuple[int, int]
) -> Float[np.ndarray, "source target"]:
    cure = f"make it return one real matrix of shape {shape}, the source's width by the target's"
    if not isinstance(returned, np.ndarray | jax.Array):
        raise DtjaxError(f"the map {name} returned a {type(returned).__name__}; {cure}")
    if returned.shape != shape or not np.can_cast(returned.dtype, np.float64):
        raise DtjaxError(
            f"the map {name} returned {returned.dtype} of shape {returned.shape}; {cure}"
        )
    matrix = np.asarray(returned, np.float64)
    if not np.isfinite(matrix).all():
        raise DtjaxError(
            f"the map {name} returned values that are not finite; regularise it, or raise --anchors"
        )
    return matrix


def _not_finite(source: Checkpoint, target: Checkpoint) -> DtjaxError:
    return DtjaxError(
        f"the embeddings of {source.name} or {target.name} are not finite; download them again"
    )


def anchor_blocks(
    source: Checkpoint,
    target: Checkpoint,
    anchors: Anchors,
    placement: Placement,
    description: str,
    in_bfloat16: bool = False,
) -> Iterator[tuple[Float[Array, "n source"], Float[Array, "n target"], int]]:
    """Reads the anchors' rows onto the devices, in blocks of one size.

    Args:
        source: The model whose rows are X.
        target: The model whose rows are Y.
        anchors: Which rows match.
        placement: The devices, among which each block's rows are divided.
        description: The title of the progress bar.
        in_bfloat16: Whether the rows are bfloat16, and not float32.

    Yields:
        A block of X, the matching block of Y, and how many of their rows are trained. Padding and
        untrained rows are zero in both.
    """
    floors = (_norm_floor(source), _norm_floor(target))
    num_anchors = len(anchors.source_ids)
    num_blocks = math.ceil(num_anchors / BLOCK_ROWS)
    block_size = math.ceil(num_anchors / num_blocks)  # equal blocks need the least padding
    block_size += -block_size % placement.shards("anchors")
    with progress.bar(description, num_anchors) as advance:
        for start in range(0, num_anchors, block_size):
            block = slice(start, start + block_size)
            x = _padded_rows(source, anchors.source_ids[block], block_size, placement)
            y = _padded_rows(target, anchors.target_ids[block], block_size, placement)
            dtype = "bfloat16" if in_bfloat16 else "float32"
            x, y, num_trained = _zero_untrained_rows(x, y, floors, dtype)
            yield x, y, int(num_trained)
            advance(len(anchors.source_ids[block]))


def _norm_floor(checkpoint: Checkpoint) -> float:
    """The norm at or below which an embedding row counts as untrained."""
    return _UNTRAINED_NORM * checkpoint.embedding_norm


def _padded_rows(
    checkpoint: Checkpoint, ids: Int[np.ndarray, " n"], size: int, placement: Placement
) -> Float[Array, "size d"]:
    """The rows of `ids`, then zeros up to `size`. Each host reads only its devices' share."""
    padded_ids = np.pad(ids, (0, size - len(ids)), "edge")
    is_padding = np.arange(size) >= len(ids)

    def read_share(index: Index) -> Float[np.ndarray, "share d"]:
        share = index[0]
        rows = checkpoint.embedding_rows(padded_ids[share])
        rows[is_padding[share]] = 0
        return rows

    return placement.assemble((size, checkpoint.stated_config.width), ["anchors"], read_share)


@functools.partial(jax.jit, static_argnames="dtype")
def _zero_untrained_rows(
    x: Float[Array, "n source"],
    y: Float[Array, "n target"],
    floors: tuple[float, float],
    dtype: str,
) -> tuple[Float[Array, "n source"], Float[Array, "n target"], Int[Array, ""]]:
    x = x.astype(jnp.float32)
    y = y.astype(jnp.float32)
    trained = jnp.linalg.norm(x, axis=1) > floors[0]
    trained &= jnp.linalg.norm(y, axis=1) > floors[1]
    # Multiplied and not selected, so that a NaN stays and is reported.
    x = x * trained[:, None]
    y = y * trained[:, None]
    return x.astype(dtype), y.astype(dtype), trained.sum()


def apply_map(
    values: Float[np.ndarray, "... source"], matrix: Float[np.ndarray, "source target"]
) -> Float[np.ndarray, "... target"]:
    """Returns `values @ matrix`, computed in float64."""
    return values.astype(np.float64) @ np.asarray(matrix, np.float64)


def rescale(
    values: Float[np.ndarray, "k d"], norms: Float[np.ndarray, " k"]
) -> Float[np.ndarray, "k d"]:
    """Returns `values` with each row scaled to its L2 norm in `norms`. A zero row stays zero."""
    current_norms = np.linalg.norm(values.astype(np.float64), axis=1)
    factors = norms / np.where(current_norms > 0, current_norms, 1)
    return values * factors[:, None]
