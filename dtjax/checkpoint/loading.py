"""Safetensors to params, with each device's share read straight from the files."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dtjax.checkpoint.reader import Checkpoint
from dtjax.kernels.product import stack_panels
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
            return _read_part(checkpoint, config.dtype, stored, bounds)

        def read_share(index: Index) -> np.ndarray:
            bounds = tuple(
                part.indices(size)[:2] for part, size in zip(index, stored.shape, strict=True)
            )
            return read_once(bounds).view(jnp.dtype(held_dtype))

        array = placement.assemble(stored.shape, stored.axes, read_share)
        # Waiting frees this tensor's host copy before the next one is read.
        return jax.block_until_ready(array)

    def load_panels(stored: Stored) -> Array:
        whole = tuple(slice(0, size) for size in stored.shape)
        matrices = list(_read_layers(checkpoint, stored, whole))
        if len({matrix.dtype for matrix in matrices}) > 1:  # an adapter changes only some layers
            matrices = [matrix.astype(np.float32) for matrix in matrices]
        return jax.block_until_ready(placement.put(stack_panels(matrices)))

    return build_params(config, placement, load, load_panels)


def _read_part(checkpoint: Checkpoint, dtype: str, stored: Stored, bounds: _Bounds) -> np.ndarray:
    """Reads part of one tensor, or the same part of every layer's."""
    layers = _read_layers(checkpoint, stored, tuple(slice(*ends) for ends in bounds))
    if not stored.is_per_layer:
        return next(layers).astype(jnp.dtype(dtype), copy=False)
    stack = np.empty([stop - start for start, stop in bounds], jnp.dtype(dtype))
    for layer, part in enumerate(layers):
        stack[layer] = part
    return stack


def _read_layers(checkpoint: Checkpoint, stored: Stored, index: Index) -> Iterator[np.ndarray]:
    """Yields a part of each layer's tensor, or of the only one, in its stored type."""
    if not stored.is_per_layer:
        yield _read_tensor(checkpoint, stored, index)
        return
    unstacked = stored._replace(shape=stored.shape[1:])
    for layer in range(stored.shape[0]):
        yield _read_tensor(checkpoint, unstacked.of_layer(layer), index[1:])


def _read_tensor(checkpoint: Checkpoint, stored: Stored, index: Index) -> np.ndarray:
    """Reads part of a tensor, which may be one of several that are stored as a single matrix."""
    num_rows, *rest = stored.shape
    whole_shape = (stored.num_parts * num_rows, *rest)
    first_row = stored.part * num_rows
    rows = slice(first_row + index[0].start, first_row + index[0].stop)
    return checkpoint.tensor(stored.key, whole_shape, (rows, *index[1:]))
