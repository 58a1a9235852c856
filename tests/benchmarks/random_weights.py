"""Weights of any shape, drawn on the device, so that nothing is downloaded."""

import functools

import jax
import jax.numpy as jnp

import dtjax
from dtjax.checkpoint.language_model import config_for_device
from dtjax.model.weights import abstract_params
from dtjax.runtime.sharding import place

_DEVIATION = 0.02


def device_config(config, dtype):
    """Returns `config` as dtjax runs it on the default device."""
    return config_for_device(config, dtjax.ModelSettings(dtype=dtype), jax.devices()[0])


@functools.lru_cache(maxsize=1)
def params(config, dtype):
    """Returns random weights on one device, with every norm's scale near 1."""
    config = device_config(config, dtype)
    shapes = abstract_params(config, place({"data": 1}, config))
    keys = iter(jax.random.split(jax.random.key(0), len(jax.tree.leaves(shapes))))

    def draw(path, array):
        mean = 1 if "norm" in jax.tree_util.keystr(path) else 0
        values = _normal(next(keys), mean, array.shape, array.dtype)
        return jax.device_put(values, array.sharding)

    return jax.block_until_ready(jax.tree.map_with_path(draw, shapes))


@functools.partial(jax.jit, static_argnames=("shape", "held_dtype"))
def _normal(key, mean, shape, held_dtype):
    dtype = jnp.bfloat16 if held_dtype == jnp.uint16 else held_dtype  # see `model.products`
    values = mean + _DEVIATION * jax.random.normal(key, shape)
    return values.astype(dtype).view(held_dtype)
