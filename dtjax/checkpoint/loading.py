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

_Bounds = tuple[
    tuple[int, int], ...
]  # the start and stop in each dimension; hashable, unlike slices


def load_params(checkpoint: Checkpoint, config: ModelConfig, placement: Placement) -> Params:
    """Reads a checkpoint's weights onto the devices. A host reads only its devices' shares.

    Args:
        checkpoint: The model's files.
        config: Its config, whose `dtype` the weights are converted to.
        placement: The devices that are to hold them.
    """

    def load(stored: Stored, held_dtype: str) -> Array:
        @functools.cache  # a share that several devices hold is read once
        def read_once(bounds: _Bounds) -> np.ndarray:
            return _read_part(checkpoint, config, stored, bounds)

        def read_share(index: Index) -> np.ndarray:
            bounds = tuple(
                part.indices(size)[:2] for part, size in zip(index, stored.shape, strict=True)
            )
            return read_once(bounds).view(jnp.dtype(held_dtype))

        array = placement.assemble(stored.shape, stored.axes, read_share)
        # Waiting frees this tensor's host copy before the next one is read.
        return jax.block_until_ready(array)

    return build_params(config, placement, load)


def _read_part(
    checkpoint: Checkpoint, config: ModelConfig, stored: Stored, bounds: _Bounds
) -> np.ndarray:
    """Reads part of one tensor, or the same part of every layer's."""
    dtype = jnp.dtype(config.dtype)
    index = tuple(slice(start, stop) for start, stop in bounds)
    is_per_layer = "{}" in stored.key
    if not is_per_layer:
        return checkpoint.tensor(stored.key, stored.shape, index).astype(dtype, copy=False)
    stack = np.empty([stop - start for start, stop in bounds], dtype)
    # The tensor may be one of several that are stored as a single matrix.
    _, num_rows, *rest = stored.shape
    whole_shape = (stored.num_parts * num_rows, *rest)
    start, stop = (stored.part * num_rows + bound for bound in bounds[1])
    whole_index = (slice(start, stop), *index[2:])
    for layer in range(config.num_layers):
        stack[layer] = checkpoint.tensor(stored.key.format(layer), whole_shape, whole_index)
    return stack
