"""Rotary position embeddings (RoPE)."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dtjax.model.config import ModelConfig
from dtjax.model.rope_settings import LinearScaling


class Rotation(NamedTuple):
    """The cosine and sine of each token's angle, for each pair of a head's dimensions."""

    cos: Float[Array, "rows columns 1 half_head"]
    sin: Float[Array, "rows columns 1 half_head"]


class Rotations(NamedTuple):
    """A model's rotation, and that of its local layers if they have one of their own."""

    main: Rotation
    local: Rotation | None

    def of_layer(self, layer: Int[Array, ""], config: ModelConfig) -> Rotation:
        """Returns the rotation that the layer with this number applies."""
        if self.local is None:
            return self.main
        is_local = jnp.asarray(np.isin(range(config.num_layers), config.local_layers))[layer]
        return Rotation(
            cos=jnp.where(is_local, self.local.cos, self.main.cos),
            sin=jnp.where(is_local, self.local.sin, self.main.sin),
        )


def rope_frequencies(config: ModelConfig) -> Float[np.ndarray, " half_head"]:
    """Returns the angle per position of each pair i of dimensions: theta ** (-2i / head_dim).

    Linear scaling divides all frequencies by a factor. Llama 3.1's divides the low ones, keeps
    the high ones, and blends the two in between.
    """
    if config.rope_theta is None:  # a model without RoPE turns nothing
        return np.zeros(config.head_dim // 2, np.float32)
    exponents = np.arange(0, config.head_dim, 2) / config.head_dim
    frequencies = config.rope_theta**-exponents
    scaling = config.rope_scaling
    if isinstance(scaling, LinearScaling):
        frequencies = frequencies / scaling.factor
    elif scaling:
        turns_in_context = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
        band = scaling.high_freq_factor - scaling.low_freq_factor
        unscaled_share = np.clip((turns_in_context - scaling.low_freq_factor) / band, 0, 1)
        frequencies = frequencies * (unscaled_share + (1 - unscaled_share) / scaling.factor)
    return np.asarray(frequencies, np.float32)


def rotations_at(positions: Int[Array, "rows columns"], config: ModelConfig) -> Rotations:
    """Returns the rotations of the tokens at `positions`."""
    main = _rotation_at(positions, config)
    if config.local_rope_theta is None:
        return Rotations(main, None)
    local = dataclasses.replace(config, rope_theta=config.local_rope_theta, rope_scaling=None)
    return Rotations(main, _rotation_at(positions, local))


def _rotation_at(positions: Int[Array, "rows columns"], config: ModelConfig) -> Rotation:
    angles = positions[..., None, None] * rope_frequencies(config)
    return Rotation(jnp.cos(angles), jnp.sin(angles))


def rotate(
    x: Float[Array, "rows columns heads head"], rotation: Rotation
) -> Float[Array, "rows columns heads head"]:
    """Rotates queries or keys. Dimension i pairs with i + head_dim / 2, as in transformers."""
    first, second = jnp.split(x, 2, axis=-1)
    rotated_first = first * rotation.cos - second * rotation.sin
    rotated_second = second * rotation.cos + first * rotation.sin
    return jnp.concatenate([rotated_first, rotated_second], axis=-1).astype(x.dtype)
