"""A checkpoint made ready to run. Its weights load on first use, so cached work never pays."""

import dataclasses
import functools

import jax

from dtjax.base import clock, progress, storage
from dtjax.base.settings import DeviceSettings, ModelSettings
from dtjax.checkpoint.loading import load_params
from dtjax.checkpoint.reader import Checkpoint
from dtjax.model.weights import Params
from dtjax.runtime.device import device_plan
from dtjax.runtime.sharding import place


class LanguageModel:
    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: ModelSettings,
        devices: DeviceSettings = DeviceSettings(),
    ) -> None:
        self.checkpoint, dtype = checkpoint, settings.dtype or device_plan(jax.devices()[0]).dtype
        self.config = dataclasses.replace(checkpoint.config, dtype=dtype, remat=settings.remat)
        self.placement = place(devices.mesh_sizes, self.config)

    @functools.cached_property
    def params(self) -> Params:
        mesh, heads = self.placement.mesh, self.config.num_kv_heads
        where = f" onto {self.placement.sizes}" if mesh.size > 1 else ""
        progress.note(f"Loading {self.checkpoint.name} as {self.config.dtype}{where}")
        if heads % mesh.shape["tensor"]:
            progress.warn(
                f"{heads} KV heads do not divide among {mesh.shape['tensor']} tensor shards, so"
                " each repeats attention and its cache; move devices to fsdp or data to avoid that"
            )
        started = clock.working_seconds()
        params = load_params(self.checkpoint, self.config, self.placement)
        clock.set_aside(clock.working_seconds() - started)
        return params

    def unload(self) -> None:
        """Makes room for another model."""
        vars(self).pop("params", None)

    @functools.cached_property
    def identity(self) -> str:
        """All that decides an answer, besides the prompt: weights, config, type and tokenizer."""
        config = dataclasses.asdict(dataclasses.replace(self.config, remat=False))
        del config["qkv_bias"]  # the weights imply it, and stored runs are keyed without it
        for name in ("layers", "heads", "kv_heads"):  # stored runs are keyed by these spellings
            config[name] = config.pop(f"num_{name}")
        config["context"] = config.pop("context_length")
        checkpoint = self.checkpoint
        return storage.digest(checkpoint.weights_digest, checkpoint.tokenizer_digest(), config)
