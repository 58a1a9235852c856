"""One direction of a study up to its test: aligning, the starts, and tiny-adapt from each."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from dtjax.align.anchors import Anchors
from dtjax.align.geometry import map_geometry, with_tokens
from dtjax.align.maps import apply_map, fit_map
from dtjax.align.transfer import as_target_tokens
from dtjax.base.settings import TransferSettings
from dtjax.base.study_results import Geometry, Norms
from dtjax.defense.tokens import Tokens
from dtjax.runs.cache import Meter
from dtjax.runs.folder import RunFolder
from dtjax.study.model import StudyModel, TinyAdapt
from dtjax.train.provenance import fresh_tokens
from dtjax.train.start import random_start, words_start


@dataclasses.dataclass(frozen=True)
class Prepared:
    """All the tokens of one direction, made and chosen without a test row. Lists go by seed.

    Attributes:
        source: The model that tokens come from.
        target: The model that they go to.
        source_tokens: The source's fully trained tokens.
        native_tokens: The target's fully trained tokens.
        starts: The "transferred" and "random" tokens; between equal widths, the "copied"; and
            those from "words", if the design asks for them.
        geometry: Of the map, and of the tokens that it moved.
        transfer_seconds: What fitting and applying the map took.
        tiny_adapt: The runs from each start that the design asks for.
    """

    source: StudyModel
    target: StudyModel
    source_tokens: Sequence[Tokens]
    native_tokens: Sequence[Tokens]
    starts: dict[str, list[Tokens]]
    geometry: list[Geometry]
    transfer_seconds: float
    tiny_adapt: TinyAdapt


def prepare_direction(
    source: StudyModel,
    target: StudyModel,
    anchors: Anchors,
    source_tokens: Sequence[Tokens],
    native_tokens: Sequence[Tokens],
    folder: RunFolder,
) -> Prepared:
    """Moves `source_tokens` to `target` over `anchors`, and runs tiny-adapt from every start."""
    with folder.stage("transfer"):
        transferred, map_fit, seconds = _align(source, target, anchors, source_tokens, folder)
        geometry = [
            with_tokens(map_fit, before.values, after.values, native.values)
            for before, after, native in zip(source_tokens, transferred, native_tokens, strict=True)
        ]
    count = len(transferred[0].values)
    starts = {"transferred": transferred, "random": _random_starts(target, count)}
    if "words" in target.design.study.starts:
        settings = dataclasses.replace(target.design.training, num_tokens=count)
        words = fresh_tokens(words_start(target.target, settings), "words")
        starts["words"] = [words] * len(transferred)
    if source.checkpoint.config.width == target.checkpoint.config.width:
        starts["copied"] = [
            _moved(tokens, tokens.values, "copy", source, target) for tokens in source_tokens
        ]
    wanted = {start: starts[start] for start in target.design.study.starts if start in starts}
    tiny_adapt = target.tiny_adapt(wanted)
    return Prepared(
        source, target, source_tokens, native_tokens, starts, geometry, seconds, tiny_adapt
    )


def _align(
    source: StudyModel,
    target: StudyModel,
    anchors: Anchors,
    source_tokens: Sequence[Tokens],
    folder: RunFolder,
) -> tuple[list[Tokens], Geometry, float]:
    """Returns the tokens after Procrustes, the map's geometry, and the seconds of the transfer."""
    placement = target.target.model.placement
    stacked = np.stack([tokens.values for tokens in source_tokens])

    @functools.cache
    def rotation() -> Any:
        return fit_map(source.checkpoint, target.checkpoint, anchors, placement)[0]

    def move() -> Any:
        return apply_map(stacked, rotation()).tolist()

    def measure() -> dict[str, Any]:
        fit = map_geometry(source.checkpoint, target.checkpoint, anchors, rotation(), placement)
        return dataclasses.asdict(fit)

    map_key = (
        source.checkpoint.embedding_fingerprint,
        target.checkpoint.embedding_fingerprint,
        target.design.transfer.anchors,
    )
    meter = Meter(folder.stages)
    moved_values = meter.fetch("transfer", (map_key, stacked.tolist()), move)
    transferred = [
        _moved(tokens, np.asarray(values), "procrustes", source, target)
        for tokens, values in zip(source_tokens, moved_values, strict=True)
    ]
    stored = folder.stages.fetch("geometry", map_key, measure)
    norms = {name: Norms(**fields) for name, fields in stored["norms"].items()}
    map_fit = dataclasses.replace(Geometry(**stored), norms=norms)
    return transferred, map_fit, meter.seconds


def _moved(
    tokens: Tokens,
    values: Float[np.ndarray, "k d"],
    method: str,
    source: StudyModel,
    target: StudyModel,
) -> Tokens:
    """Returns `values` as the target's tokens, which `method` made from `tokens`."""
    settings = TransferSettings(method=method, anchors=target.design.transfer.anchors)
    layout = target.target.builder.layout
    return as_target_tokens(tokens, values, source.checkpoint, target.checkpoint, layout, settings)


def _random_starts(model: StudyModel, count: int) -> list[Tokens]:
    starts = []
    for seed in model.design.seeds:
        settings = dataclasses.replace(model.design.training, seed=seed, num_tokens=count)
        starts.append(fresh_tokens(random_start(model.checkpoint, settings)))
    return starts
