"""Attention to the KV cache: through the CPU kernel where there is one, and else in plain JAX."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from dtjax.engine.paged_attention import Reads, paged_attention
from dtjax.kernels.attention import Past, Sight, attend
from dtjax.model.attention import Attention
from dtjax.model.decoder import KeyValues
from dtjax.model.weights import Params


def cache_attention(
    params: Params,
    cache: KeyValues,
    rows: Int[Array, "..."],
    positions: Int[Array, "..."],
    cache_reads: Reads,
    new_reads: Reads | None = None,
) -> Attention:
    """Returns the attention of new tokens to their rows' past; see `paged_attention`."""
    windows = params.config.layer_windows
    if not params.placement.kernels:
        return paged_attention(cache, rows, positions, windows, cache_reads, new_reads)
    rows = rows.ravel()
    positions = positions.ravel()
    if new_reads is None:  # a row has one new token
        labels = jnp.stack([rows, rows + 1, positions])
    else:
        labels = jnp.concatenate(new_reads.labels)[:, : len(rows)]
    past = Past(cache.keys, cache.values, jnp.concatenate(cache_reads.labels))
    sizes = jnp.asarray(windows) if windows else None
    return jax.tree_util.Partial(attend, Sight(jnp.stack([rows, positions]), labels, past, sizes))
