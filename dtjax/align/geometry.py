"""Norms, cosines and the fit of the map: what transfer does to tokens, with no model run."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dtjax.align.anchors import Anchors
from dtjax.align.procrustes import BLOCK_ROWS
from dtjax.align.transfer import anchor_blocks
from dtjax.base.study_results import Geometry, Norms
from dtjax.checkpoint.reader import Checkpoint
from dtjax.runtime.sharding import Placement, fetch

_RATIOS = (
    ("transferred", "source"),
    ("transferred", "native"),
    ("source", "source vocabulary"),
    ("transferred", "target vocabulary"),
    ("native", "target vocabulary"),
    ("target vocabulary", "source vocabulary"),
)


def _row_norms(rows: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "2 n"]:
    return np.stack([np.linalg.norm(rows.astype(np.float64), order, 1) for order in (1, 2)])


def _summary(norms: Float[np.ndarray, "2 n"]) -> Norms:
    """The deviation is a sample's, as in the published figures."""
    ddof = min(1, norms.shape[1] - 1)
    return Norms(*(float(x) for row in norms for x in (row.mean(), row.std(ddof=ddof))))


def _vocabulary_norms(table: Checkpoint) -> Norms:
    size = table.config.vocab_size
    blocks = np.array_split(np.arange(size), math.ceil(size / BLOCK_ROWS))
    return _summary(np.hstack([_row_norms(table.embedding_rows(ids)) for ids in blocks]))


@jax.jit
def _squared_sums(
    x: Float[Array, "n a"], y: Float[Array, "n b"], rotation: Float[Array, "a b"]
) -> Float[Array, " 3"]:
    mapped = jnp.matmul(x, rotation, precision="highest")
    copied = x if x.shape == y.shape else y
    return jnp.stack([jnp.square(part).sum() for part in (y, mapped - y, copied - y)])


def map_geometry(
    source: Checkpoint,
    target: Checkpoint,
    anchors: Anchors,
    rotation: Float[np.ndarray, "a b"],
    placement: Placement,
) -> Geometry:
    """All that does not depend on the tokens. `with_tokens` adds the rest."""
    sums, used, placed = np.zeros(3), 0, placement.put(rotation)
    for x, y, trained in anchor_blocks(source, target, anchors, placement, "Measuring the fit"):
        sums, used = sums + fetch(_squared_sums(x, y, placed)), used + trained
    _, residual, copy_residual = np.sqrt(sums / sums[0]).tolist()
    width, square = len(rotation), rotation.shape[0] == rotation.shape[1]
    distance = float(np.linalg.norm(rotation - np.eye(width, rotation.shape[1])))
    return Geometry(
        norms={
            "source vocabulary": _vocabulary_norms(source),
            "target vocabulary": _vocabulary_norms(target),
        },
        ratios={},
        norm_change=0.0,
        cosines=None,
        anchors=used,
        residual=residual,
        copy_residual=copy_residual if square else None,
        identity_distance=distance if square else None,
        relative_identity_distance=distance / math.sqrt(2 * width) if square else None,
    )


def with_tokens(
    geometry: Geometry,
    source: Float[np.ndarray, "k a"],
    transferred: Float[np.ndarray, "k b"],
    native: Float[np.ndarray, "n b"] | None,
) -> Geometry:
    sets = {"source": source, "transferred": transferred, "native": native}
    rows = {name: _row_norms(values) for name, values in sets.items() if values is not None}
    norms = {name: _summary(own) for name, own in rows.items()} | geometry.norms
    before, after = rows["source"][1], rows["transferred"][1]
    return dataclasses.replace(
        geometry,
        norms=norms,
        ratios={
            f"{a} / {b}": (norms[a].l1 / norms[b].l1, norms[a].l2 / norms[b].l2)
            for a, b in _RATIOS
            if a in norms and b in norms and norms[b].l2
        },
        norm_change=float(np.max(np.abs(after - before) / np.where(before > 0, before, 1))),
        cosines=None if native is None else (_unit(transferred) @ _unit(native).T).tolist(),
    )


def _unit(rows: Float[np.ndarray, "k d"]) -> Float[np.ndarray, "k d"]:
    norms = _row_norms(rows)[1]
    return rows / np.where(norms > 0, norms, 1)[:, None]
