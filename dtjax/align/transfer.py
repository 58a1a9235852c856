"""Moves tokens from one checkpoint to another, reading nothing but the embedding tables."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from dtjax.align.anchors import match_anchors, vocabulary
from dtjax.align.maps import AlignFn, apply_map, fit_custom_map, map_name, move_rows, rescale
from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.results import Alignment
from dtjax.base.settings import DeviceSettings, TransferSettings
from dtjax.base.storage import Path
from dtjax.checkpoint.reader import Checkpoint
from dtjax.checkpoint.target import carried_layout, open_model
from dtjax.checkpoint.token_fit import check_fit, load_matching_tokens
from dtjax.defense.tokens import Tokens
from dtjax.runs.cache import Store
from dtjax.runtime import hosts
from dtjax.runtime.sharding import place


class Transfer:
    """One move of tokens to a target model. Making it checks the inputs; `run` does the work.

    Attributes:
        tokens: The tokens to move.
        source: The model that they were made for.
        target: The model that they move to.
        native: Tokens trained on the target, if any were given.
        anchors: The vocabulary entries that the two models share.
        method: The name of the map, as results record it.
        layout: The prompt layout that the moved tokens will have.
        placement: The devices that fit the map.
    """

    def __init__(
        self,
        tokens: Tokens,
        source: Path | None,
        target: Checkpoint,
        settings: TransferSettings,
        native_tokens: Tokens | Path | None,
        devices: DeviceSettings,
        align: AlignFn | None = None,
    ) -> None:
        """Checks that the move is possible.

        Args:
            tokens: The tokens to move.
            source: The model that they were made for. Default: the one that they record.
            target: The model that they move to.
            settings: The map, its anchors and the rescaling.
            native_tokens: Tokens trained on the target, for `norm="native"`.
            devices: Where the map is fitted.
            align: A function like `procrustes`, to fit the map in its place.
        """
        self.tokens = tokens
        self.target = target
        self._settings = settings
        self._align = align
        self.method = settings.method if align is None else map_name(align)
        self.placement = place(devices.mesh_sizes, target.stated_config)
        self.native = load_matching_tokens(native_tokens, target)
        self._check_settings()
        self.source = open_model(source) if source else _recorded_source(tokens, target)
        self.anchors = match_anchors(self.source, target, settings.anchors)
        check_fit(tokens, self.source, "give the model they were made for as --source")
        self.layout = carried_layout(tokens, vocabulary(target))
        if "-NC" in tokens.licence:
            progress.warn(
                f"the tokens, and all made from them, are non-commercial ({tokens.licence})"
            )

    def run(self, store: Store) -> tuple[Tokens, Alignment]:
        """Returns the tokens in the target's embedding space, and a record of the move.

        Args:
            store: Keeps the result of a built-in map. Another device's SVD differs in its last
                bits, and training that starts from other bits cannot resume.
        """
        if self._align is None:
            values, fields = store.fetch("transfer", self._store_key(), self._compute)
        else:
            # Nothing identifies what a function computes, so its result is never stored. It may
            # also be random, so every host takes the leader's.
            computed = self._compute()
            values, fields = hosts.on_leader(lambda: computed)
        moved = as_target_tokens(
            self.tokens,
            np.asarray(values),
            self.source,
            self.target,
            self.layout,
            self._settings,
            self.method,
        )
        return moved, Alignment(**fields)

    def _check_settings(self) -> None:
        num_tokens, width = self.tokens.values.shape
        is_copy = self._settings.method == "copy"
        if self._align is not None and not callable(self._align):
            raise DtjaxError(f"align cannot be {self._align!r}; give a function of (x, y)")
        if self._align is not None and is_copy:
            raise DtjaxError(
                f"--method copy uses no map, but align gives {self.method}; leave out one of them"
            )
        if is_copy and width != self.target.stated_config.width:
            raise DtjaxError(
                f"tokens of width {width} cannot be copied to {self.target.name}, of width"
                f" {self.target.stated_config.width}; use --method procrustes"
            )
        num_native = len(self.native.values) if self.native else 0
        if self._settings.norm == "native" and num_native != num_tokens:
            raise DtjaxError(
                f"--norm native needs {num_tokens} tokens trained on the target;"
                " pass them as --native_tokens"
            )

    def _store_key(self) -> Any:
        """All that the result of a built-in map depends on."""
        native_values = self.native.values.tolist() if self.native else None
        return (
            [self.tokens.values.tolist(), native_values],
            [
                self.source.name,
                self.source.embedding_fingerprint,
                self.target.embedding_fingerprint,
            ],
            [self.anchors.source_ids.tolist(), self.anchors.target_ids.tolist()],
            vars(self._settings),
        )

    def _compute(self) -> tuple[list[list[float]], dict[str, Any]]:
        """The moved values and the fields of their `Alignment`, as JSON values."""
        values, num_anchors = self._mapped_values()
        if self._settings.norm == "source":
            values = rescale(values, self.tokens.norms)
        elif self._settings.norm == "native" and self.native:
            values = rescale(values, self.native.norms)
        alignment = Alignment(
            source=self.source.name,
            method=self.method,
            norm=self._settings.norm,
            anchors=num_anchors,
            overlap=self.anchors.overlap,
            source_norms=self.tokens.norms.tolist(),
            target_norms=np.linalg.norm(values, axis=1).tolist(),
        )
        return values.astype(np.float32).tolist(), vars(alignment)

    def _mapped_values(self) -> tuple[Float[np.ndarray, "k target"], int]:
        """The tokens after the map, and the number of anchors that it was fitted on."""
        if self._settings.method == "copy":
            return self.tokens.values.astype(np.float64), 0
        if self._align is None:
            pair = (self.source, self.target)
            return move_rows(self.tokens.values, *pair, self.anchors, self.placement)
        matrix, num_anchors = fit_custom_map(self._align, self.source, self.target, self.anchors)
        return apply_map(self.tokens.values, matrix), num_anchors


def as_target_tokens(
    tokens: Tokens,
    values: Float[np.ndarray, "k d"],
    source: Checkpoint,
    target: Checkpoint,
    layout: str,
    settings: TransferSettings,
    method: str | None = None,
) -> Tokens:
    """Returns `values` as the target's tokens, with the move added to their history.

    Args:
        tokens: The tokens before the move, whose licence and history are kept.
        values: Their values in the target's embedding space.
        source: The model that they came from.
        target: The model that they are now for.
        layout: Their prompt layout on the target.
        settings: How they were moved.
        method: The name of the map. Default: `settings.method`.
    """
    step = dataclasses.asdict(settings)
    step |= {"method": method or settings.method, "source": source.name, "model": target.name}
    return dataclasses.replace(
        tokens,
        values=values,
        model=target.name,
        revision=target.revision or "",
        fingerprint=target.embedding_fingerprint,
        layout=layout,
        history=(*tokens.history, step),
    )


def _recorded_source(tokens: Tokens, target: Checkpoint) -> Checkpoint:
    """Opens the model that `tokens` say they were made for."""
    if not tokens.model:
        raise DtjaxError("the tokens do not record their model; name it with --source")
    reference = f"{tokens.model}@{tokens.revision}" if tokens.revision else tokens.model
    try:
        return open_model(reference)
    except DtjaxError as error:
        if tokens.fingerprint == target.embedding_fingerprint:
            return target  # the table is all that is needed, and the target has the same one
        raise DtjaxError(f"the tokens' model {error}, or name a copy with --source") from error
