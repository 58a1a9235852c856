"""Norms, cosines and the fit of the map: what transfer does to tokens, with no model run."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dtjax.align.anchors import Anchors
from dtjax.align.maps import anchor_blocks, apply_map, fit_map
from dtjax.align.procrustes import BLOCK_ROWS
from dtjax.align.transfer import Transfer
from dtjax.base.study_results import Geometry, Norms
from dtjax.checkpoint.reader import Checkpoint
from dtjax.runtime.sharding import Placement, fetch

# The sets of rows whose mean norms are compared: numerator, then denominator.
_RATIOS = (
    ("transferred", "source"),
    ("transferred", "native"),
    ("source", "source vocabulary"),
    ("transferred", "target vocabulary"),
    ("native", "target vocabulary"),
    ("target vocabulary", "source vocabulary"),
)


def measure_transfer(transfer: Transfer) -> Geometry:
    """Fits the Procrustes map of `transfer`, and measures it and what it does to the tokens."""
    source = transfer.source
    target = transfer.target
    rotation, _ = fit_map(source, target, transfer.anchors, transfer.placement)
    geometry = map_geometry(source, target, transfer.anchors, rotation, transfer.placement)
    values = transfer.tokens.values
    transferred = apply_map(values, rotation).astype(values.dtype)
    native = transfer.native.values if transfer.native else None
    return with_tokens(geometry, values, transferred, native)


def map_geometry(
    source: Checkpoint,
    target: Checkpoint,
    anchors: Anchors,
    rotation: Float[np.ndarray, "source target"],
    placement: Placement,
) -> Geometry:
    """Measures how well `rotation` maps the source's anchor rows to the target's.

    Returns:
        The part of the geometry that does not depend on tokens. `with_tokens` adds the rest.
    """
    placed_rotation = placement.put(rotation)
    sums = np.zeros(3)
    num_anchors = 0
    blocks = anchor_blocks(source, target, anchors, placement, "Measuring the fit")
    for x, y, num_trained in blocks:
        sums += fetch(_squared_sums(x, y, placed_rotation))
        num_anchors += num_trained
    _, residual, copy_residual = np.sqrt(sums / sums[0]).tolist()

    source_width, target_width = rotation.shape
    same_width = source_width == target_width
    distance = float(np.linalg.norm(rotation - np.eye(source_width, target_width)))
    random_distance = math.sqrt(2 * source_width)  # that of a random rotation
    return Geometry(
        norms={
            "source vocabulary": _vocabulary_norms(source),
            "target vocabulary": _vocabulary_norms(target),
        },
        ratios={},
        norm_change=0.0,
        cosines=None,
        anchors=num_anchors,
        residual=residual,
        copy_residual=copy_residual if same_width else None,
        identity_distance=distance if same_width else None,
        relative_identity_distance=distance / random_distance if same_width else None,
    )


def with_tokens(
    geometry: Geometry,
    source: Float[np.ndarray, "k source"],
    transferred: Float[np.ndarray, "k target"],
    native: Float[np.ndarray, "n target"] | None,
) -> Geometry:
    """Returns `geometry` with the norms, ratios and cosines of tokens added.

    Args:
        geometry: What `map_geometry` returned.
        source: The tokens before the map.
        transferred: The same tokens after it.
        native: Tokens trained on the target, if there are any.
    """
    norms = {
        "source": _mean_norms(_row_norms(source)),
        "transferred": _mean_norms(_row_norms(transferred)),
    }
    cosines = None
    if native is not None:
        norms["native"] = _mean_norms(_row_norms(native))
        cosines = (_unit_rows(transferred) @ _unit_rows(native).T).tolist()
    norms |= geometry.norms

    _, l2_before = _row_norms(source)
    _, l2_after = _row_norms(transferred)
    changes = np.abs(l2_after - l2_before) / np.where(l2_before > 0, l2_before, 1)
    return dataclasses.replace(
        geometry,
        norms=norms,
        ratios=_norm_ratios(norms),
        norm_change=float(changes.max()),
        cosines=cosines,
    )


def summarise(geometry: Geometry) -> str:
    """Returns the main figures of `geometry` in a few sentences."""
    fit = f"The map leaves a residual of {geometry.residual:.1%}"
    if geometry.copy_residual is not None:
        fit += (
            f", against {geometry.copy_residual:.1%} for a copy, and is"
            f" {geometry.relative_identity_distance:.3f} as far from the identity as a random"
            " rotation"
        )
    return (
        f"{fit}. Token norms change by at most {geometry.norm_change:.1e} of themselves."
        " Geometry cannot tell whether the tokens defend; `dtjax evaluate` does."
    )


@jax.jit
def _squared_sums(
    x: Float[Array, "n source"],
    y: Float[Array, "n target"],
    rotation: Float[Array, "source target"],
) -> Float[Array, " 3"]:
    """‖y‖², ‖xW - y‖² and ‖x - y‖². The last is zero if the widths differ."""
    mapped = jnp.matmul(x, rotation, precision="highest")
    copied = x if x.shape == y.shape else y
    return jnp.stack([jnp.square(part).sum() for part in (y, mapped - y, copied - y)])


def _row_norms(rows: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "2 n"]:
    """Each row's L1 norm, then each row's L2 norm."""
    rows = rows.astype(np.float64)
    return np.stack([np.linalg.norm(rows, ord=1, axis=1), np.linalg.norm(rows, ord=2, axis=1)])


def _mean_norms(row_norms: Float[np.ndarray, "2 n"]) -> Norms:
    l1, l2 = row_norms
    ddof = min(1, len(l1) - 1)  # a sample's deviation, as in the published figures
    return Norms(
        l1=float(l1.mean()),
        l1_deviation=float(l1.std(ddof=ddof)),
        l2=float(l2.mean()),
        l2_deviation=float(l2.std(ddof=ddof)),
    )


def _vocabulary_norms(checkpoint: Checkpoint) -> Norms:
    size = checkpoint.stated_config.vocab_size
    id_blocks = np.array_split(np.arange(size), math.ceil(size / BLOCK_ROWS))
    row_norms = [_row_norms(checkpoint.embedding_rows(ids)) for ids in id_blocks]
    return _mean_norms(np.hstack(row_norms))


def _norm_ratios(norms: dict[str, Norms]) -> dict[str, tuple[float, float]]:
    ratios = {}
    for numerator, denominator in _RATIOS:
        above = norms.get(numerator)
        below = norms.get(denominator)
        if above and below and below.l2:
            ratios[f"{numerator} / {denominator}"] = (above.l1 / below.l1, above.l2 / below.l2)
    return ratios


def _unit_rows(rows: Float[np.ndarray, "k d"]) -> Float[np.ndarray, "k d"]:
    _, l2 = _row_norms(rows)
    return rows / np.where(l2 > 0, l2, 1)[:, None]
