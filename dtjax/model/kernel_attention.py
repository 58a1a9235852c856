"""Attention within packed rows, through the CPU kernel."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from dtjax.kernels.attention import Past, Sight, attend
from dtjax.model.attention import Attention


def tree_attention(
    segment_ends: Int[Array, "rows columns"],
    positions: Int[Array, "rows columns"],
    windows: tuple[int, ...] | None,
    past: Past | None = None,
) -> Attention:
    """Returns what `packed_attention` does. To the kernel, each column of the batch is a row.

    Args:
        segment_ends: Column i attends to column j exactly when `j <= i < segment_ends[j]`. So one
            whose segment ends at itself is padding.
        positions: Each column's position in its sequence.
        windows: The size of each layer's sliding window, if the model has any.
        past: Cached tokens, labelled with the columns of the flattened batch that see them.
    """
    columns = jnp.arange(segment_ends.size).reshape(segment_ends.shape)
    ends = segment_ends + columns[:, :1]
    rows = jnp.where(ends > columns, columns, -1)
    places = jnp.stack([rows, positions]).reshape(2, -1)
    labels = jnp.stack([columns, ends, positions]).reshape(3, -1)
    sizes = jnp.asarray(windows) if windows else None
    return jax.tree_util.Partial(attend, Sight(places, labels, past, sizes))
