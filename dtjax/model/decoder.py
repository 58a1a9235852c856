"""The decoder, in three steps that the loss, prefill, decoding and labelling all share.

    ids ── embed ──▶ embeddings ── run ──▶ hidden states ── unembed ──▶ logits

In array shapes, `d` is the model's width, `k` the number of soft tokens, and `rows columns` the
shape of a batch.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from dtjax.kernels.product import Panels, product
from dtjax.model.attention import Attention, Windows, packed_attention
from dtjax.model.config import ModelConfig
from dtjax.model.fused_attention import can_fuse, fused_attention
from dtjax.model.kernel_attention import tree_attention
from dtjax.model.products import from_bits, project, take_rows, with_rounded_residuals
from dtjax.model.rope import Rotations, rotate, rotations_at
from dtjax.model.weights import Params
from dtjax.runtime.device import DevicePlan, einsum
from dtjax.runtime.packing import Batch
from dtjax.runtime.sharding import Placement

# By their names in config.json.
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


class KeyValues(NamedTuple):
    """The keys and values of some tokens in all layers, grouped by the shards of the batch."""

    keys: Float[Array, "layers shards kv tokens head"]
    values: Float[Array, "layers shards kv tokens head"]


@jax.jit
def forward(
    params: Params, tokens: Float[Array, "k d"], batch: Batch
) -> Float[Array, "rows columns vocab"]:
    """Returns the next-token logits at every column of a batch.

    Args:
        params: The frozen weights.
        tokens: The soft tokens, which stand wherever the batch has negative ids.
        batch: Packed rows.
    """
    hidden, _ = run_packed(params, tokens, batch)
    return unembed(params, hidden)


def run_packed(
    params: Params, tokens: Float[Array, "k d"], batch: Batch
) -> tuple[Float[Array, "rows columns d"], KeyValues]:
    """Embeds packed rows and runs them. Takes what `forward` does, and returns what `run` does."""
    chex.assert_shape(tokens, (None, params.config.width))
    chex.assert_rank(batch.ids, 2)
    chex.assert_equal_shape(batch)
    embeddings = embed(params, jnp.asarray(batch.ids), tokens)
    segment_ends = jnp.asarray(batch.segment_ends)
    positions = jnp.asarray(batch.positions)
    sizes = params.config.layer_windows
    # A window that is as wide as the rows hides nothing.
    windows = Windows(sizes, positions) if sizes and min(sizes) < positions.shape[1] else None
    placement = params.placement
    if placement.kernels:
        attention = tree_attention(segment_ends, positions, sizes)
    elif can_fuse(params.config, placement, positions.shape[1]):
        attention = fused_attention(segment_ends, placement, windows)
    else:
        attention = packed_attention(segment_ends, placement.plan, params.config.dtype, windows)
    return run(params, embeddings, positions, attention)


def embed(
    params: Params, ids: Int[Array, "..."], tokens: Float[Array, "k d"] | None = None
) -> Float[Array, "... d"]:
    """Returns the embedding of each id, as the table holds it. `run` applies any multiplier.

    Args:
        params: The frozen weights.
        ids: Ids of the vocabulary. With `tokens`, the id -1 - i stands for soft token i.
        tokens: The soft tokens, if there are any.
    """
    embeddings = take_rows(params.embedding, jnp.maximum(ids, 0), params.placement.plan)
    if tokens is None:
        return embeddings
    # A one-hot product, because a gather's gradient is a scatter, which GPUs add in any order.
    one_hot = jax.nn.one_hot(-1 - ids, len(tokens), dtype=tokens.dtype)
    soft_embeddings = einsum("...k,kd->...d", one_hot, tokens).astype(embeddings.dtype)
    return jnp.where(ids[..., None] < 0, soft_embeddings, embeddings)


def embed_rows(
    params: Params,
    ids: Int[Array, "..."],
    tokens: Float[Array, "k d"] | None,
    is_real: Bool[Array, "..."],
) -> Float[Array, "... d"]:
    """Returns what `embed` does, but zeros for padding. They stay zero, so kernels skip them."""
    return jnp.where(is_real[..., None], embed(params, ids, tokens), 0)


def run(
    params: Params,
    embeddings: Float[Array, "rows columns d"],
    positions: Int[Array, "rows columns"],
    attention: Attention,
) -> tuple[Float[Array, "rows columns d"], KeyValues]:
    """Runs all layers and the final norm.

    Args:
        params: The frozen weights.
        embeddings: What `embed` returned.
        positions: Each token's position in its sequence.
        attention: What the tokens attend to: their packed row, or a cache.

    Returns:
        The final hidden states, and these tokens' keys and values. Where a model divides its
        logits, the hidden states are divided, so the logits are always their product with the head.
    """
    decoder = Decoder(params.config, params.placement)
    variables = {"params": params.decoder}
    outputs = decoder.apply(variables, embeddings, positions, attention, params.panels)
    return outputs  # type: ignore[return-value]


def unembed(
    params: Params, hidden: Float[Array, "... d"], *, row_major: bool = False
) -> Float[Array, "... vocab"]:
    """Returns the next-token logits of final hidden states, in float32.

    Args:
        params: The frozen weights.
        hidden: What `run` returned, or some positions of it.
        row_major: Never computes a few positions' logits transposed, as a CPU otherwise does. The
            values are the same, and it is faster where the logits feed another product.
    """
    if params.panels:
        config = params.config
        return product(hidden, params.panels["head"], jnp.int32(0), config.vocab_size, config.int16)
    plan = params.placement.plan
    if row_major:
        plan = dataclasses.replace(plan, few_tokens=0)
    return project(hidden, params.head, plan, jnp.float32)


class Decoder(nn.Module):
    """The layers and the final norm, as a Flax module. `run` applies it."""

    config: ModelConfig
    placement: Placement

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "rows columns d"],
        positions: Int[Array, "rows columns"],
        attention: Attention,
        panels: dict[str, Panels],
    ) -> tuple[Float[Array, "rows columns d"], KeyValues]:
        config = self.config
        layers = self._unrolled_layers if self.placement.plan.unroll_layers else self._scan()
        rotations = rotations_at(positions, config)
        x = _scaled(x, config.embedding_multiplier)
        x = self.placement.constrain(x, "batch")
        x, key_values = layers(x, jnp.arange(config.num_layers), rotations, attention, panels)
        gain = self.param("final_norm", nn.initializers.ones, (config.width,), config.dtype)
        x = _rms_norm(x, gain, config, self.placement.plan)
        return _scaled(x, 1 / config.logits_divisor), key_values

    @nn.nowrap
    def _scan(self) -> Callable[..., tuple[Array, KeyValues]]:
        """A scan compiles one layer, however many the model has."""
        return nn.scan(
            nn.remat(Layer, prevent_cse=False) if self.config.remat else Layer,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast, nn.broadcast, nn.broadcast),
            check_constancy_invariants=False,
        )(self.config, self.placement, name="layers")

    @nn.nowrap
    def _unrolled_layers(
        self, x: Array, numbers: Int[Array, " layers"], *shared: object
    ) -> tuple[Array, KeyValues]:
        """Does what the scan does, where each layer's weights are arrays of their own."""
        layer = Layer(self.config, self.placement, parent=None, name="layers")
        apply = jax.checkpoint(layer.apply) if self.config.remat else layer.apply
        traced_once = jax.jit(apply)
        all_weights: list[dict[str, Array]] = self.get_variable("params", "layers")
        per_layer = []
        for number, weights in zip(numbers, all_weights, strict=True):
            x, key_values = traced_once({"params": weights}, x, number, *shared)
            per_layer.append(key_values)
        return x, jax.tree.map(lambda *arrays: jnp.stack(arrays), *per_layer)


class Layer(nn.Module):
    """One layer: x += attention(norm(x)), and then x += mlp(norm(x)).

    Some families also normalise the queries and keys, or normalise or scale what is added to x.
    """

    config: ModelConfig
    placement: Placement

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "rows columns d"],
        layer: Int[Array, ""],
        rotations: Rotations,
        attention: Attention,
        panels: dict[str, Panels],
    ) -> tuple[Float[Array, "rows columns d"], KeyValues]:
        config = self.config
        num_rows, num_columns, _ = x.shape
        rotation = rotations.of_layer(layer, config)
        linear = functools.partial(self._linear, panels, layer)

        def heads(name: str, x: Array, count: int) -> Float[Array, "rows columns count head"]:
            output = linear(name, x, count * config.head_dim, "heads")
            return output.reshape(num_rows, num_columns, count, config.head_dim)

        normed = self._norm("attention_norm", x)
        queries = heads("query", normed, config.num_heads)
        queries = self._norm("query_norm", queries)
        queries = rotate(queries, rotation) * (config.attention_multiplier or config.head_dim**-0.5)
        queries = queries.reshape(num_rows, num_columns, config.num_kv_heads, -1, config.head_dim)
        keys = heads("key", normed, config.num_kv_heads)
        keys = self._norm("key_norm", keys)
        keys = rotate(keys, rotation)
        values = heads("value", normed, config.num_kv_heads)

        queries = self.placement.constrain(queries, "batch", None, "heads")
        keys = self.placement.constrain(keys, "batch", None, "heads")
        values = self.placement.constrain(values, "batch", None, "heads")
        attended = attention(queries, keys, values, layer, self.placement.plan)
        attended = attended.reshape(num_rows, num_columns, -1)
        update = linear("out", attended, config.width)
        update = self._norm("attention_output_norm", update)
        x += _scaled(update, config.residual_multiplier)

        normed = self._norm("mlp_norm", x)
        gate = linear("gate", normed, config.mlp_width, "mlp")
        up = linear("up", normed, config.mlp_width, "mlp")
        activation = _ACTIVATIONS[config.family.activation]
        gated = with_rounded_residuals(
            lambda gate, up: activation(gate) * up, config.dtype, self.placement.plan
        )
        update = linear("down", gated(gate, up), config.width)
        update = self._norm("mlp_output_norm", update)
        x += _scaled(update, config.residual_multiplier)

        return x, KeyValues(self._by_shard(keys), self._by_shard(values))

    def _weight(self, name: str, *shape: int) -> Array:
        # Flax needs an initializer to check the shape. The values come from a checkpoint.
        return self.param(name, nn.initializers.zeros, shape, self.config.dtype)

    def _norm(self, name: str, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        """Applies the norm `name`, if the family has it."""
        if name not in self.config.family.layer_modules:
            return x
        gain = self._weight(name, x.shape[-1])
        return _rms_norm(x, gain, self.config, self.placement.plan)

    def _linear(
        self,
        panels: dict[str, Panels],
        layer: Int[Array, ""],
        name: str,
        x: Array,
        size: int,
        axis: str | None = None,
    ) -> Array:
        """Projects `x` to `size` outputs, which devices share along the logical `axis`."""
        if panels:  # they are not scanned over, since a layer's slice would be a copy
            output = product(x, panels[name], layer, size, self.config.int16)
        else:
            output = project(x, self._weight(name, size, x.shape[-1]), self.placement.plan)
        output = self.placement.constrain(output, "batch", None, axis)
        if name in self.config.family.biased_projections:
            output += from_bits(self._weight(f"{name}_bias", size))
        return output

    def _by_shard(
        self, x: Float[Array, "rows columns kv head"]
    ) -> Float[Array, "shards kv tokens head"]:
        num_shards = self.placement.plan.batch_shards
        return x.reshape(num_shards, -1, *x.shape[2:]).swapaxes(1, 2)


def _scaled(x: Float[Array, "..."], factor: float) -> Float[Array, "..."]:
    """Returns factor * x. The product is taken in float32, or the factor would be rounded too."""
    if factor == 1:
        return x
    return (x.astype(jnp.float32) * factor).astype(x.dtype)


def _rms_norm(
    x: Float[Array, "... d"], gain: Shaped[Array, " d"], config: ModelConfig, plan: DevicePlan
) -> Float[Array, "... d"]:
    """Returns (offset + gain) * x / sqrt(mean(x ** 2) + eps), with the mean taken in float32."""

    def normalize(x: Array) -> Array:
        x_float32 = x.astype(jnp.float32)
        mean_square = jnp.square(x_float32).mean(-1, keepdims=True)
        return (x_float32 * jax.lax.rsqrt(mean_square + config.norm_eps)).astype(x.dtype)

    normalized = with_rounded_residuals(normalize, config.dtype, plan)(x)
    if offset := config.family.norm_offset:  # in bfloat16, the sum would lose a small gain
        return (normalized * (offset + from_bits(gain).astype(jnp.float32))).astype(x.dtype)
    return normalized * from_bits(gain)
