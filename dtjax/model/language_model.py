"""A checkpoint made ready to run. Its weights load on first use, so cached work never pays."""

import dataclasses
import functools

from dtjax.base import clock, progress, storage
from dtjax.base.settings import ModelSettings
from dtjax.model.checkpoint import Checkpoint
from dtjax.model.device import device_plan
from dtjax.model.weights import Params, load_params


class LanguageModel:
    def __init__(self, checkpoint: Checkpoint, settings: ModelSettings) -> None:
        self.checkpoint = checkpoint
        self.config = dataclasses.replace(
            checkpoint.config, dtype=settings.dtype or device_plan().dtype, remat=settings.remat
        )

    @functools.cached_property
    def params(self) -> Params:
        progress.note(f"Loading {self.checkpoint.name} as {self.config.dtype}")
        started = clock.working_seconds()
        params = load_params(self.checkpoint, self.config)
        clock.set_aside(clock.working_seconds() - started)
        return params

    def unload(self) -> None:
        """Makes room for another model."""
        vars(self).pop("params", None)

    @functools.cached_property
    def identity(self) -> str:
        """All that decides an answer, besides the prompt: weights, config, type and tokenizer."""
        config = dataclasses.asdict(dataclasses.replace(self.config, remat=False))
        checkpoint = self.checkpoint
        return storage.digest(checkpoint.weights_digest, checkpoint.tokenizer_digest(), config)
