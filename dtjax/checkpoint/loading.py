"""Safetensors to params, with each device's share read straight from the files."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dtjax.checkpoint.reader import Checkpoint
from dtjax.model.config import ModelConfig
from dtjax.model.tensors import Stored
from dtjax.model.weights import Params, build_params
from dtjax.runtime.sharding import Index, Placement


def load_params(checkpoint: Checkpoint, config: ModelConfig, placement: Placement) -> Params:
    dtype = jnp.dtype(config.dtype)

    def load(stored: Stored, held_as: str) -> Array:
        key, shape, axes = stored

        @functools.cache  # replicas of a share are read once
        def read(bounds: tuple[tuple[int, int], ...]) -> np.ndarray:
            index = tuple(slice(*pair) for pair in bounds)
            if "{}" not in key:
                return checkpoint.tensor(key, shape, index).astype(dtype, copy=False)
            stack = np.empty([stop - start for start, stop in bounds], dtype)
            for layer in range(config.num_layers):
                stack[layer] = checkpoint.tensor(key.format(layer), shape[1:], index[1:])
            return stack

        def share(index: Index) -> np.ndarray:
            bounds = tuple(s.indices(n)[:2] for s, n in zip(index, shape, strict=True))
            return read(bounds).view(jnp.dtype(held_as))

        # Waiting frees this tensor's host copy before the next one is read.
        return jax.block_until_ready(placement.assemble(shape, axes, share))

    return build_params(config, placement, load)
