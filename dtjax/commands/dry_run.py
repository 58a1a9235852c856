"""`--dry_run`: compiles a command's largest programs from the config alone, and adds up memory."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from dtjax.align.procrustes import BLOCK_ROWS, add_to_gram, nearest_orthogonal
from dtjax.base import progress
from dtjax.base.results import DryRunResult
from dtjax.base.settings import (
    DEFAULT_MODEL,
    AdaptSettings,
    DeviceSettings,
    ModelSettings,
    StudySettings,
    SweepSettings,
)
from dtjax.base.storage import Path
from dtjax.checkpoint.target import open_model
from dtjax.model.weights import Params, abstract_params
from dtjax.runtime import hosts
from dtjax.runtime.device import device_plan, is_out_of_memory, memory_bytes
from dtjax.runtime.packing import Batch
from dtjax.runtime.sharding import place
from dtjax.runtime.topologies import absent_devices
from dtjax.sampling.decoding import DecodeState, decode, prefill
from dtjax.sampling.kv_cache import CACHE_AXES, KeyValues, cache_shape
from dtjax.sampling.scheduler import MIN_LENGTH, MIN_TOKENS, affordable_slots
from dtjax.study.design import SEEDS
from dtjax.train.labels import KEPT_TOKENS
from dtjax.train.leaks import AVOIDED_TOKENS
from dtjax.train.loss import LabelledBatch, Targets
from dtjax.train.stacking import max_stack_size
from dtjax.train.step import batch_gradients

_ALIGNING = ("defend", "transfer", "study", "geometry")
_TRAINING = ("defend", "adapt", "study")
_DECODING = (*_TRAINING, "evaluate", "generate")

Program = tuple[str, list[jax.stages.Lowered]]  # a name, and its parts


def run_dry_run(
    model: Path = DEFAULT_MODEL,
    *,
    command: str = "defend",
    source: Path | None = None,
    topology: str | None = None,
    running: ModelSettings = ModelSettings(),
    training: AdaptSettings = AdaptSettings(),
    sweep: SweepSettings = SweepSettings(),
    study: StudySettings = StudySettings(),
    devices: DeviceSettings = DeviceSettings(),
) -> DryRunResult:
    """Whether `command` fits on these devices, or on the TPU slice that `topology` names."""
    hosts.join(devices)
    chips = absent_devices(topology) if topology else jax.devices()
    # A study runs both its models, one at a time.
    named = [model, source] if command == "study" and source else [model]
    checkpoint = max(map(open_model, named), key=lambda own: own.config.weight_bytes)
    dtype = running.dtype or device_plan(chips[0]).dtype
    config = dataclasses.replace(checkpoint.config, dtype=dtype, remat=running.remat)
    params = abstract_params(config, place(devices.mesh_sizes, config, chips))
    members = max(1, len(sweep.seeds)) * max(1, len(sweep.learning_rates))
    if command == "study":
        members *= len(study.starts) * (1 if sweep.seeds else len(SEEDS))
    programs = [
        *(_aligning(params) if command in _ALIGNING else ()),
        *(_training(params, training, members, sweep.sweep_chunk) if command in _TRAINING else ()),
        *(_decoding(params, training.num_tokens) if command in _DECODING else ()),
    ]
    needs = {name: _peak_bytes(name, parts) for name, parts in programs}
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    memory = memory_bytes(params.placement.device) or physical // jax.local_device_count()
    over = [name for name, need in needs.items() if need is None or need > memory]
    verdict = (
        f"DOES NOT FIT: {', '.join(over)}. Use --remat, a smaller --sweep_chunk, or more devices"
        " on the mesh's tensor or fsdp axis."
        if over
        else f"FITS, for prompts of up to {params.placement.plan.row_width} tokens; longer ones"
        " need more."
    )
    return DryRunResult(
        model=checkpoint.name,
        device=chips[0].device_kind,
        mesh=dict(params.placement.mesh.shape),
        device_bytes=memory,
        weight_bytes=params.bytes_per_device,
        program_bytes=needs,
        passed=not over,
        verdict=verdict,
    )


def _peak_bytes(name: str, lowered: list[jax.stages.Lowered]) -> int | None:
    """None where the compiler itself gives up for lack of memory."""
    progress.note(f"Compiling: {name}")
    try:
        parts: list[Any] = [part.compile().memory_analysis() for part in lowered]
    except jax.errors.JaxRuntimeError as error:
        if is_out_of_memory(error):
            return None
        raise
    return max(
        int(m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes)
        + m.temp_size_in_bytes
        for m in parts
    )


def _aligning(params: Params) -> Iterator[Program]:
    like, width = params.placement.abstract, params.config.width
    gram, rows = like((width, width), "float32"), like((BLOCK_ROWS, width), "float32", ["anchors"])
    parts = [add_to_gram.lower(gram, rows, rows)]
    parts += [] if params.placement.plan.svd_on_host else [nearest_orthogonal.lower(gram)]
    yield "alignment", parts


def _full_pack(params: Params, *lanes: int) -> Batch:
    plan = params.placement.plan
    shape = (*lanes, plan.rows_per_pack * plan.batch_shards, plan.row_width)
    axes = [None] * len(lanes) + ["batch"]
    return Batch(*[params.placement.abstract(shape, "int32", axes)] * 3)


def _training(
    params: Params, settings: AdaptSettings, members: int, chunk: int | None
) -> Iterator[Program]:
    like, columns = params.placement.abstract, int(np.prod(_full_pack(params).ids.shape))
    count = min(members, chunk or max_stack_size(params, columns))
    kept = {"cross_entropy": 1, "kl": KEPT_TOKENS, "unlikelihood": KEPT_TOKENS + AVOIDED_TOKENS}
    top = (count, columns, kept[settings.loss])
    targets = Targets(
        like(top[:2], "int32"), like(top, "int32"), like(top, "float32"), like(top[:1], "int32")
    )
    lanes = LabelledBatch(_full_pack(params, count), targets)
    tokens = like((count, settings.num_tokens, params.config.width), "float32")
    name = "training step" if members == 1 else f"sweep of {members}, {count} at a time"
    yield name, [batch_gradients.lower(tokens, params, lanes)]


def _decoding(params: Params, token_count: int) -> Iterator[Program]:
    config, placement = params.config, params.placement
    like, plan, batch = placement.abstract, placement.plan, _full_pack(params)
    slots = max(affordable_slots(params), plan.rows_per_pack * plan.row_width + MIN_LENGTH)
    dtype = placement.plan.activations(config.dtype)
    cache = KeyValues(*[like(cache_shape(config, placement, slots), dtype, CACHE_AXES)] * 2)
    tokens = like((max(MIN_TOKENS, token_count), config.width), "float32")
    columns = like((int(np.prod(batch.ids.shape)),), "int32", ["batch"])
    yield "reading prompts", [prefill.lower(params, tokens, batch, cache, columns)]
    rows = plan.decode_rows[-1] * plan.batch_shards
    counts = [like((rows,), "int32", ["batch"])] * 3
    state = DecodeState(cache, like((rows, MIN_LENGTH), "int32", ["batch"]), *counts)
    stop_ids = like((2,), "int32")
    yield "decoding", [decode.lower(params, state, stop_ids, plan.decode_steps)]
