"""Carries tokens from one checkpoint to another, reading nothing but the embedding tables."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dtjax.align.anchors import Anchors, match_anchors, vocabulary
from dtjax.align.procrustes import BLOCK_ROWS, add_to_gram, nearest_orthogonal
from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.results import Alignment
from dtjax.base.settings import DeviceSettings, TransferSettings
from dtjax.base.storage import Path
from dtjax.checkpoint.reader import Checkpoint
from dtjax.checkpoint.target import carried_layout, open_model
from dtjax.checkpoint.token_fit import check_fit, load_matching_tokens
from dtjax.runs.cache import Store
from dtjax.runtime.sharding import Index, Placement, fetch, place
from dtjax.tokens.value import Tokens

_UNTRAINED_NORM = 0.01  # of the table's typical norm; Llama 3's reserved rows are far below it


def anchor_blocks(
    source: Checkpoint, target: Checkpoint, anchors: Anchors, placement: Placement, description: str
) -> Iterator[tuple[Float[Array, "n a"], Float[Array, "n b"], int]]:
    """Matching rows, zero where either is untrained, and how many of them are not."""
    floors = tuple(_UNTRAINED_NORM * table.embedding_norm for table in (source, target))
    count = len(anchors.source_ids)
    size = math.ceil(count / math.ceil(count / BLOCK_ROWS))  # equal blocks need the least padding
    size += -size % placement.shards("anchors")
    with progress.bar(description, count) as advance:
        for start in range(0, count, size):
            block = slice(start, start + size)
            x = _padded_rows(source, anchors.source_ids[block], size, placement)
            y = _padded_rows(target, anchors.target_ids[block], size, placement)
            kept_x, kept_y, trained = _trained_rows(x, y, floors)
            yield kept_x, kept_y, int(trained)
            advance(len(anchors.source_ids[block]))


def fit_map(
    source: Checkpoint, target: Checkpoint, anchors: Anchors, placement: Placement
) -> tuple[Float[np.ndarray, "a b"], int]:
    """The Procrustes map, and how many anchors were trained in both tables and so took part."""
    gram, used = placement.put(np.zeros((source.config.width, target.config.width), np.float32)), 0
    for x, y, trained in anchor_blocks(source, target, anchors, placement, "Aligning"):
        # Reading overlaps the product before it, but must not run further ahead than that.
        gram, used = add_to_gram(jax.block_until_ready(gram), x, y), used + trained
    if not jnp.isfinite(gram).all():
        raise DtjaxError(
            f"the embeddings of {source.name} or {target.name} are not finite; download them again"
        )
    if used < min(gram.shape):
        progress.warn(
            f"{used} anchors cannot fix a map of width {min(gram.shape)}, so part of it is"
            " arbitrary; raise --anchors"
        )
    if placement.plan.svd_on_host:
        u, _, vt = np.linalg.svd(fetch(gram), full_matrices=False)
        return u @ vt, used
    return fetch(nearest_orthogonal(gram)), used


def _padded_rows(
    table: Checkpoint, ids: Int[np.ndarray, " n"], size: int, placement: Placement
) -> Float[Array, "size d"]:
    """Each host reads only its own devices' rows."""
    padded = np.pad(ids, (0, size - len(ids)), "edge")

    def read(index: Index) -> Float[np.ndarray, "share d"]:
        rows = table.embedding_rows(padded[index[0]])
        rows[np.arange(size)[index[0]] >= len(ids)] = 0
        return rows

    return placement.assemble((size, table.config.width), ["anchors"], read)


@jax.jit
def _trained_rows(x: Array, y: Array, floors: tuple[float, float]) -> tuple[Array, Array, Array]:
    x, y = x.astype(jnp.float32), y.astype(jnp.float32)
    trained = (jnp.linalg.norm(x, axis=1) > floors[0]) & (jnp.linalg.norm(y, axis=1) > floors[1])
    return x * trained[:, None], y * trained[:, None], trained.sum()


def carry(
    values: Float[np.ndarray, "... a"], rotation: Float[np.ndarray, "a b"]
) -> Float[np.ndarray, "... b"]:
    return values.astype(np.float64) @ np.asarray(rotation, np.float64)


def rescale(
    values: Float[np.ndarray, "k d"], norms: Float[np.ndarray, " k"]
) -> Float[np.ndarray, "k d"]:
    own = np.linalg.norm(values.astype(np.float64), axis=1)
    return values * (norms / np.where(own > 0, own, 1))[:, None]


def check_transfer(
    tokens: Tokens, target: Checkpoint, settings: TransferSettings, native: Tokens | None
) -> None:
    if settings.method == "copy" and tokens.values.shape[1] != target.config.width:
        raise DtjaxError(
            f"tokens of width {tokens.values.shape[1]} cannot be copied to {target.name}, of width"
            f" {target.config.width}; use --method procrustes"
        )
    if settings.norm == "native" and (native is None or len(native.values) != len(tokens.values)):
        raise DtjaxError(
            f"--norm native needs {len(tokens.values)} tokens trained on the target;"
            " pass them as --native_tokens"
        )


def transfer_tokens(
    tokens: Tokens,
    source: Checkpoint,
    target: Checkpoint,
    anchors: Anchors,
    settings: TransferSettings,
    placement: Placement,
    native: Tokens | None = None,
) -> tuple[Float[np.ndarray, "k d"], Alignment]:
    """The tokens' values in the target's embedding space. `check_transfer` has passed."""
    values, used = tokens.values.astype(np.float64), 0
    if settings.method == "procrustes":
        rotation, used = fit_map(source, target, anchors, placement)
        values = carry(values, rotation)
    if settings.norm != "none":
        values = rescale(values, (native if settings.norm == "native" and native else tokens).norms)
    alignment = Alignment(
        source=source.name,
        method=settings.method,
        norm=settings.norm,
        anchors=used,
        overlap=anchors.overlap,
        source_norms=tokens.norms.tolist(),
        target_norms=np.linalg.norm(values, axis=1).tolist(),
    )
    return values.astype(np.float32), alignment


class Transfer:
    """Making one checks its inputs; `run` does the work."""

    def __init__(
        self,
        tokens: Tokens,
        source: Path | None,
        target: Checkpoint,
        settings: TransferSettings,
        native_tokens: Tokens | Path | None,
        devices: DeviceSettings,
    ) -> None:
        self.placement = place(devices.mesh_sizes, target.config)
        self.tokens, self._target, self._settings = tokens, target, settings
        self.native = load_matching_tokens(native_tokens, target)
        check_transfer(tokens, target, settings, self.native)
        self.source = open_model(source) if source else _recorded_source(tokens, target)
        self.anchors = match_anchors(self.source, target, settings.anchors)
        check_fit(tokens, self.source, "give the model they were made for as --source")
        self.layout = carried_layout(tokens, vocabulary(target))
        if "-NC" in tokens.licence:
            progress.warn(
                f"the tokens, and all made from them, are non-commercial ({tokens.licence})"
            )

    def run(self, store: Store) -> tuple[Tokens, Alignment]:
        source, target = self.source, self._target

        def compute() -> tuple[list[list[float]], dict[str, Any]]:
            values, alignment = transfer_tokens(
                self.tokens,
                source,
                target,
                self.anchors,
                self._settings,
                self.placement,
                self.native,
            )
            return values.tolist(), vars(alignment)

        # Stored, because another device's SVD differs in its last bits, and training that
        # starts from other bits cannot resume.
        key = (
            [tokens and tokens.values.tolist() for tokens in (self.tokens, self.native)],
            [source.name, source.embedding_fingerprint, target.embedding_fingerprint],
            [self.anchors.source_ids.tolist(), self.anchors.target_ids.tolist()],
            vars(self._settings),
        )
        values, alignment = store.fetch("transfer", key, compute)
        moved = carried(
            self.tokens, np.asarray(values), source, target, self.layout, self._settings
        )
        return moved, Alignment(**alignment)


def carried(
    tokens: Tokens,
    values: Float[np.ndarray, "k d"],
    source: Checkpoint,
    target: Checkpoint,
    layout: str,
    settings: TransferSettings,
) -> Tokens:
    """`values` as the target's tokens, with the record of where they came from."""
    record = dataclasses.asdict(settings) | {"source": source.name, "model": target.name}
    return dataclasses.replace(
        tokens,
        values=values,
        model=target.name,
        revision=target.revision or "",
        fingerprint=target.embedding_fingerprint,
        layout=layout,
        history=(*tokens.history, record),
    )


def _recorded_source(tokens: Tokens, target: Checkpoint) -> Checkpoint:
    if not tokens.model:
        raise DtjaxError("the tokens do not record their model; name it with --source")
    try:
        return open_model("@".join(filter(None, [tokens.model, tokens.revision])))
    except DtjaxError as error:
        if tokens.fingerprint == target.embedding_fingerprint:
            return target  # the table is all that is needed, and the target has the same one
        raise DtjaxError(f"the tokens' model {error}, or name a copy with --source") from error
