"""The decoder of Llama, Qwen2.5 and Falcon3. The same layers score, train and decode."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from dtjax.model.attention import KEPT, attend_cached, attend_packed, segment_mask
from dtjax.model.config import ModelConfig
from dtjax.model.kv_cache import KeyValues, Past
from dtjax.model.products import from_bits, project, rows_of
from dtjax.model.weights import Params
from dtjax.runtime.device import einsum
from dtjax.runtime.packing import Batch
from dtjax.runtime.sharding import Placement

Rotation = tuple[Float[Array, "rows width 1 half"], Float[Array, "rows width 1 half"]]
# What a token may attend to: others in its packed row, or its row's past in the cache.
Context = Bool[Array, "rows width width"] | Past
# For the backward pass, keeping more than the projections costs more than recomputing it.
_KEEP_PROJECTIONS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    jax.checkpoint_policies.save_only_these_names(KEPT),
)


def rms_norm(x: Float[Array, "... d"], gain: Float[Array, " d"], eps: float) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps)).astype(
        x.dtype
    ) * gain


def rope_frequencies(config: ModelConfig) -> Float[np.ndarray, " half"]:
    frequencies = config.rope_theta ** (-np.arange(0, config.head_dim, 2) / config.head_dim)
    if scaling := config.rope_scaling:
        turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
        band = scaling.high_freq_factor - scaling.low_freq_factor
        kept = np.clip((turns - scaling.low_freq_factor) / band, 0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    return np.asarray(frequencies, np.float32)


def rotate(x: Float[Array, "rows width heads head"], rotation: Rotation) -> Array:
    cos, sin = rotation
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


class Layer(nn.Module):
    config: ModelConfig
    placement: Placement

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows width d"], index: Array, rotation: Rotation, context: Context
    ) -> tuple[Float[Array, "rows width d"], KeyValues]:
        c, plan, constrain = self.config, self.placement.plan, self.placement.constrain
        rows, width, d = x.shape

        def weight(name: str, *shape: int) -> Array:
            init = nn.initializers.ones if len(shape) == 1 else nn.initializers.normal(0.02)
            return from_bits(self.param(name, init, shape, c.dtype))

        def linear(name: str, h: Array, size: int, axis: str | None) -> Array:
            return constrain(project(h, weight(name, size, h.shape[-1]), plan), "batch", None, axis)

        def heads(name: str, h: Array, count: int) -> Float[Array, "rows width count head"]:
            projected = linear(name, h, count * c.head_dim, "heads")
            if c.qkv_bias:
                projected += weight(f"{name}_bias", count * c.head_dim)
            return projected.reshape(rows, width, count, -1)

        h = rms_norm(x, weight("attention_norm", d), c.norm_eps)
        q = rotate(heads("query", h, c.num_heads), rotation) * c.head_dim**-0.5
        q = q.reshape(rows, width, c.num_kv_heads, -1, c.head_dim)
        k, v = rotate(heads("key", h, c.num_kv_heads), rotation), heads("value", h, c.num_kv_heads)
        q, k, v = (constrain(part, "batch", None, "heads") for part in (q, k, v))
        if isinstance(context, Past):
            mixed = attend_cached(q[:, 0], k[:, 0], v[:, 0], context, index, plan)
        else:
            mixed = attend_packed(q, k, v, context, plan)
        x += linear("out", mixed.reshape(rows, width, -1), d, None)

        h = rms_norm(x, weight("mlp_norm", d), c.norm_eps)
        gate, up = (linear(name, h, c.mlp_width, "mlp") for name in ("gate", "up"))
        x += linear("down", nn.silu(gate) * up, d, None)
        by_pool = (plan.batch_shards, -1, c.num_kv_heads, c.head_dim)
        return x, KeyValues(*(part.reshape(by_pool).swapaxes(1, 2) for part in (k, v)))


class Decoder(nn.Module):
    """Embeddings to final hidden states, with the keys and values of the tokens it was given."""

    config: ModelConfig
    placement: Placement

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows width d"], positions: Int[Array, "rows width"], context: Context
    ) -> tuple[Float[Array, "rows width d"], KeyValues]:
        c = self.config
        angles = positions[..., None, None] * rope_frequencies(c)
        layers = nn.scan(
            nn.remat(Layer, prevent_cse=False, policy=None if c.remat else _KEEP_PROJECTIONS),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast, nn.broadcast),
            check_constancy_invariants=False,
        )(c, self.placement, name="layers")
        x = self.placement.constrain(x, "batch")
        x, fresh = layers(x, jnp.arange(c.num_layers), (jnp.cos(angles), jnp.sin(angles)), context)
        gain = self.param("final_norm", nn.initializers.ones, (c.width,), c.dtype)
        return rms_norm(x, gain, c.norm_eps), fresh


def run_decoder(
    params: Params, x: Float[Array, "rows width d"], positions: Array, context: Context
) -> tuple[Float[Array, "rows width d"], KeyValues]:
    output = Decoder(params.config, params.placement).apply(
        {"params": params.decoder}, x, positions, context
    )
    return output  # type: ignore[return-value]


def read_batch(
    params: Params, tokens: Float[Array, "k d"], batch: Batch
) -> tuple[Float[Array, "rows width d"], KeyValues]:
    """Runs packed rows, with `tokens` wherever the batch has negative ids."""
    ids, positions, segment_ends = map(jnp.asarray, batch)
    words = rows_of(params.embedding, jnp.maximum(ids, 0), params.placement.plan)
    # A one-hot product, because a gather's gradient is a scatter, which GPUs add in any order.
    chosen = jax.nn.one_hot(-1 - ids, len(tokens), dtype=tokens.dtype)
    soft = einsum("...k,kd->...d", chosen, tokens).astype(words.dtype)
    x = jnp.where(ids[..., None] < 0, soft, words)
    return run_decoder(params, x, positions, segment_mask(segment_ends))


def unembed(params: Params, hidden: Float[Array, "... d"]) -> Float[Array, "... vocab"]:
    return project(hidden, params.head, params.placement.plan, jnp.float32)


@jax.jit
def forward(
    params: Params, tokens: Float[Array, "k d"], batch: Batch
) -> Float[Array, "rows width vocab"]:
    """Next-token logits at every column."""
    return unembed(params, read_batch(params, tokens, batch)[0])
