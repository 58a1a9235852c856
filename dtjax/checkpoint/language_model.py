"""A checkpoint made ready to run."""

import dataclasses
import functools
from typing import Any

import jax

from dtjax.base import clock, progress, storage
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import DeviceSettings, ModelSettings
from dtjax.checkpoint.loading import load_params
from dtjax.checkpoint.reader import Checkpoint
from dtjax.engine.engine import Engine, free_accelerator_memory
from dtjax.kernels.library import has_kernels, is_int16_faster
from dtjax.model.config import ModelConfig
from dtjax.model.weights import Params, abstract_params
from dtjax.runtime.device import default_dtype
from dtjax.runtime.sharding import place

NARROWEST_FOR_KERNELS = 256  # a narrower model spends too little of its time in products


class LanguageModel:
    """A checkpoint with a compute type and a mesh.

    Its weights load on first use, so a command whose results are cached never loads them.

    Attributes:
        checkpoint: The model's files.
        config: The checkpoint's config, with the compute type and `remat` filled in.
        placement: The devices that hold, or will hold, the weights.
        other_bytes: What another model's weights take on each of those devices.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: ModelSettings,
        devices: DeviceSettings = DeviceSettings(),
    ) -> None:
        self.checkpoint = checkpoint
        self.config = config_for_device(checkpoint.config, settings, jax.devices()[0])
        self.placement = place(devices.mesh_sizes, self.config)
        if self.config.dtype == "float32" and _suits_kernels(self.config, self.placement.device):
            self.placement = dataclasses.replace(self.placement, kernels=True)
        self.other_bytes = 0

    def share_devices_with(self, other: "LanguageModel") -> None:
        """Makes each of two models that are loaded together leave memory for the other."""
        self.other_bytes = abstract_params(other.config, other.placement).bytes_per_device
        other.other_bytes = abstract_params(self.config, self.placement).bytes_per_device
        for model in (self, other):
            vars(model).pop("engine", None)  # its cache was sized without the other's weights

    @functools.cached_property
    def params(self) -> Params:
        """The weights, on the devices."""
        mesh = self.placement.mesh
        destination = f" onto {self.placement.sizes}" if mesh.size > 1 else ""
        progress.note(f"Loading {self.checkpoint.name} as {self.config.compute_type}{destination}")
        num_kv_heads = self.config.num_kv_heads
        num_shards = mesh.shape["tensor"]
        if num_kv_heads % num_shards:
            progress.warn(
                f"{num_kv_heads} KV heads do not divide among {num_shards} tensor shards, so"
                " each repeats attention and its cache; move devices to fsdp or data to avoid that"
            )
        free_accelerator_memory()
        started = clock.working_seconds()
        params = load_params(self.checkpoint, self.config, self.placement)
        clock.set_aside(clock.working_seconds() - started)
        return params

    @functools.cached_property
    def engine(self) -> Engine:
        """Writes answers with the weights, and keeps what prompts share between calls."""
        return Engine(self.params, self.other_bytes)

    def unload(self) -> None:
        """Frees the weights and the KV cache for another model. They come back if they are used."""
        vars(self).pop("engine", None)
        vars(self).pop("params", None)

    @functools.cached_property
    def identity(self) -> str:
        """A digest of all that decides the answer to a prompt: weights, tokenizer and config."""
        config = dataclasses.asdict(self.config)
        del config["remat"]  # it changes no result
        weights = self.checkpoint.weights_digest
        return storage.digest(weights, self.checkpoint.tokenizer_digest(), config)


def config_for_device(config: ModelConfig, settings: ModelSettings, device: Any) -> ModelConfig:
    """Returns `config` with the user's `remat` and compute type, or else the device's type."""
    compute_type = settings.dtype or _fastest_type(config, device)
    int16 = compute_type == "int16"
    if int16 and not _suits_kernels(config, device):
        raise DtjaxError(
            "--dtype int16 needs the CPU kernels, which need one CPU device, a C++ compiler and a"
            f" model at least {NARROWEST_FOR_KERNELS} wide; give --dtype float32"
        )
    dtype = "float32" if int16 else compute_type
    return dataclasses.replace(config, dtype=dtype, int16=int16, remat=settings.remat)


def _fastest_type(config: ModelConfig, device: Any) -> str:
    if not _suits_kernels(config, device):
        return default_dtype(device, config.width)
    return "int16" if is_int16_faster() else "float32"


def _suits_kernels(config: ModelConfig, device: Any) -> bool:
    is_one_cpu = device.platform == "cpu" and jax.device_count() == 1
    return is_one_cpu and config.width >= NARROWEST_FOR_KERNELS and has_kernels()
