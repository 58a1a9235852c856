"""`dtjax transfer`: alignment only."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from dtjax.align.anchors import match_anchors, vocabulary
from dtjax.align.transfer import check_transfer, transfer_tokens
from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.results import Alignment, TransferResult
from dtjax.base.settings import DeviceSettings, TransferSettings
from dtjax.base.storage import Path
from dtjax.checkpoint.reader import Checkpoint
from dtjax.checkpoint.target import carried_layout, open_model
from dtjax.checkpoint.token_fit import check_fit, load_matching_tokens
from dtjax.runs.folder import RunFolder, open_run
from dtjax.runtime import hosts
from dtjax.runtime.sharding import place
from dtjax.tokens.loading import load_tokens
from dtjax.tokens.value import Tokens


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

    def run(self, folder: RunFolder) -> tuple[Tokens, Alignment]:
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
        with folder.stage("transfer"):
            key = (
                [tokens and tokens.values.tolist() for tokens in (self.tokens, self.native)],
                [source.name, source.embedding_fingerprint, target.embedding_fingerprint],
                [self.anchors.source_ids.tolist(), self.anchors.target_ids.tolist()],
                vars(self._settings),
            )
            values, alignment = folder.stages.fetch("transfer", key, compute)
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


def run_transfer(
    model: Path,
    *,
    tokens: Tokens | Path,
    source: Path | None = None,
    native_tokens: Tokens | Path | None = None,
    out: Path | None = None,
    transfer: TransferSettings = TransferSettings(),
    devices: DeviceSettings = DeviceSettings(),
) -> TransferResult:
    """Moves tokens to `model` and writes them to `out`. Nothing is trained or measured."""
    hosts.join(devices)
    given = load_tokens(tokens, [source or model])
    checkpoint = open_model(model)
    job = Transfer(given, source, checkpoint, transfer, native_tokens, devices)
    with open_run(out, "transfer", checkpoint, whole_model=False) as folder:
        moved, alignment = job.run(folder)
        about = folder.describe(
            tokens=tokens,
            source=source,
            native_tokens=native_tokens,
            transfer=transfer,
            devices=devices,
        )
        result = TransferResult(**about, alignment=alignment)
        folder.finish(result, moved)
    return result
