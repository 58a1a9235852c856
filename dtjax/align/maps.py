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
from jaxtyping import Array, ArrayLike, Float, Int

from dtjax.align.anchors import Anchors
from dtjax.align.procrustes import (
    BLOCK_ROWS,
    add_bfloat16_to_gram,
    add_to_gram,
    nearest_orthogonal,
    nearest_orthogonal_by_eigh,
)
from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.checkpoint.reader import Checkpoint
from dtjax.runtime.device import default_dtype
from dtjax.runtime.sharding import Index, Placement, fetch

# Like `procrustes`: X [anchors, source width] and Y [anchors, target width] in, W out.
AlignFn = Callable[[Any, Any], Float[ArrayLike, "source target"]]

_UNTRAINED_NORM = 0.01  # of the table's typical norm; Llama 3's reserved rows are far below it


def fit_map(
    source: Checkpoint, target: Checkpoint, anchors: Anchors, placement: Placement
) -> tuple[Float[np.ndarray, "source target"], int]:
    """Fits the Procrustes map a block of anchors at a time, so that no table is held whole.

    Returns:
        The orthogonal map W, and the number of trained anchors that it was fitted on.
    """
    gram, num_anchors = _anchor_gram(source, target, anchors, placement)
    if not jnp.isfinite(gram).all():
        raise _not_finite(source, target)
    if num_anchors < min(gram.shape):
        progress.warn(
            f"{num_anchors} anchors cannot fix a map of width {min(gram.shape)}, so part of it is"
            " arbitrary; raise --anchors"
        )
    return _orthogonal_map(gram, placement), num_anchors


def _anchor_gram(
    source: Checkpoint, target: Checkpoint, anchors: Anchors, placement: Placement
) -> tuple[Float[Array, "source target"], int]:
    """Returns XᵀY over the trained anchors, and their number."""
    shape = (source.stated_config.width, target.stated_config.width)
    gram = placement.put(np.zeros(shape, np.float32))
    num_anchors = 0
    prefers_bfloat16 = default_dtype(placement.device, min(shape)) == "bfloat16"
    blocks = anchor_blocks(source, target, anchors, placement, "Aligning", prefers_bfloat16)
    for x, y, num_trained in blocks:
        add = add_bfloat16_to_gram if x.dtype == jnp.bfloat16 else add_to_gram
        # Reading overlaps the product before it, but must not run further ahead than that.
        gram = add(jax.block_until_ready(gram), x, y)
        num_anchors += num_trained
    return gram, num_anchors


def _orthogonal_map(
    gram: Float[Array, "source target"], placement: Placement
) -> Float[np.ndarray, "source target"]:
    """The orthogonal matrix nearest to `gram`: by eigenvalues where that is safe, else by SVD."""
    host_gram = fetch(gram)
    source_width, target_width = gram.shape
    if source_width == target_width:
        matrix = nearest_orthogonal_by_eigh(host_gram)
        if matrix is not None:
            return matrix
    if placement.plan.svd_on_host:
        u, _, vt = np.linalg.svd(host_gram, full_matrices=False)
        return u @ vt
    return fetch(nearest_orthogonal(gram))


def fit_custom_map(
    align: AlignFn, source: Checkpoint, target: Checkpoint, anchors: Anchors
) -> tuple[Float[np.ndarray, "source target"], int]:
    """Calls `align(x, y)` once, on all trained anchor rows as float32 NumPy arrays.

    Returns:
        The map that `align` gave, and the number of rows that it was given.

    Raises:
        DtjaxError: The result is not a finite, real [source width, target width] matrix.
    """
    x = source.embedding_rows(anchors.source_ids).astype(np.float32, copy=False)
    y = target.embedding_rows(anchors.target_ids).astype(np.float32, copy=False)
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise _not_finite(source, target)
    trained = np.linalg.norm(x, axis=1) > _norm_floor(source)
    trained &= np.linalg.norm(y, axis=1) > _norm_floor(target)
    x = x[trained]
    y = y[trained]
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
    keep_bfloat16: bool = False,
) -> Iterator[tuple[Float[Array, "n source"], Float[Array, "n target"], int]]:
    """Reads the anchors' rows onto the devices, in blocks of one size.

    Args:
        source: The model whose rows are X.
        target: The model whose rows are Y.
        anchors: Which rows match.
        placement: The devices, among which each block's rows are divided.
        description: The title of the progress bar.
        keep_bfloat16: Whether the rows stay bfloat16 if both tables are stored so. In every other
            case they are float32.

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
            stays_bfloat16 = keep_bfloat16 and x.dtype == y.dtype == jnp.bfloat16
            dtype = "bfloat16" if stays_bfloat16 else "float32"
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
