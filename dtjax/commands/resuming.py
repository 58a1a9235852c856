"""What an earlier run in the same folder chose by default, which a resumed one must keep."""

import dataclasses

import jax

from dtjax.base.settings import AdaptSettings, ModelSettings
from dtjax.base.storage import Path
from dtjax.chat.templates import PromptTemplate, recorded_template
from dtjax.checkpoint.target import Target
from dtjax.runs.folder import earlier_marker
from dtjax.runtime.device import device_plan


def choices_of(target: Target, training: AdaptSettings = AdaptSettings()) -> dict[str, str]:
    """Returns what `open_run` records, for the functions below to read."""
    return {
        "dtype": target.model.config.dtype,
        "prompt_template": target.builder.template.record,
        "start": training.start,
    }


def with_earlier_start(
    training: AdaptSettings, out: Path | None, command: str, model: str
) -> AdaptSettings:
    """Returns `training` with the fresh start of the run in `out`, unless the user names one."""
    marker = earlier_marker(out, command, model)
    if training.start != "auto" or training.start_text or not marker:
        return training
    # A run that recorded none is from a release that knew only the random start.
    return dataclasses.replace(training, start=marker.get("start", "random"))


def with_earlier_dtype(
    running: ModelSettings, out: Path | None, command: str, model: str
) -> ModelSettings:
    """Returns `running` with the compute type of the run in `out`, unless the user names one."""
    marker = earlier_marker(out, command, model)
    if running.dtype or not marker:
        return running
    # Release 0.1.0 recorded no type, and took the device plan's.
    dtype = marker.get("dtype") or device_plan(jax.devices()[0]).dtype
    return dataclasses.replace(running, dtype=dtype)


def earlier_template(out: Path | None, command: str, model: str) -> PromptTemplate | None:
    """Returns the prompt template of the run in `out`, or None if there is no such run."""
    marker = earlier_marker(out, command, model)
    return recorded_template(marker.get("prompt_template", "")) if marker else None
