"""Checks, before anything bills, that a job's files fit on a worker's disk.

A host holds a slice of every tensor, so it needs every shard of a model that it runs.
"""

import json
import os
from pathlib import Path
from typing import Any

from launch import hub
from launch.job import Job
from launch.messages import UsageError, say

_GIB = 2**30
_SYSTEM_GIB = 20  # an allowance for the system, Python, dtjax's packages and the run's own files
_ADAPTER_CONFIG = "adapter_config.json"
_INDEX = "model.safetensors.index.json"


def check_room(job: Job, disk_gib: int) -> None:
    """Raises `UsageError` if the job's models cannot be had, or overflow a disk of `disk_gib`."""
    # An upload is there twice while its archive is unpacked.
    needed = 2 * sum(map(_local_bytes, job.inputs.values()))
    for model in job.models:
        try:
            base = str(_read_json(model, _ADAPTER_CONFIG).get("base_model_name_or_path") or model)
            weights = _weight_bytes(base)
        except hub.NoAnswerError as error:
            say(f"{error}, so it is not known whether {model} fits on a worker's disk")
            continue
        if not _is_path(base):
            needed += weights
        elif base != model and not base.startswith("/") and Path(base) not in job.inputs.values():
            raise UsageError(
                f"the base of the adapter {model} is the folder {base}, which no worker has; put"
                f" a Hub id or a mount's absolute path in its {_ADAPTER_CONFIG}"
            )
        if job.copies_model:  # once as the export, and once in the archive that fetches it
            needed += 2 * weights
    free_gib = disk_gib - _SYSTEM_GIB
    if needed > free_gib * _GIB:
        raise UsageError(
            f"each worker needs {needed / _GIB:.0f} GiB for this job, and its disk has about"
            f" {free_gib} GiB free; mount a disk with the model on every worker and give its"
            " absolute path, or give --disk_gib if their own disk is larger"
        )


def _weight_bytes(model: str) -> int:
    """The size of a model's shards. A model in one file has no index, and is taken to be small."""
    metadata = _read_json(model, _INDEX).get("metadata")
    size = metadata.get("total_size") if isinstance(metadata, dict) else None
    return int(size) if isinstance(size, int | float) else 0


def _is_path(model: str) -> bool:
    return model.startswith("/") or os.path.exists(os.path.expanduser(model))


def _read_json(model: str, filename: str) -> dict[str, Any]:
    """One of a model's JSON files; nothing if it is absent, or on a mount of the workers'."""
    if not _is_path(model):
        return hub.read_json(model, filename)
    path = Path(model, filename).expanduser()
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise UsageError(f"cannot read {path} ({error}); restore that file") from error


def _local_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
