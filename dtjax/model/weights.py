"""Safetensors to Flax params, each device's share read straight from the files."""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.struct
import jax
from jaxtyping import Array, Float, Shaped

from dtjax.model.config import ModelConfig
from dtjax.model.tensors import EMBEDDING, FINAL_NORM, HEAD, Stored, layer_tensors
from dtjax.runtime.sharding import Placement


@flax.struct.dataclass
class Params:
    """The frozen weights. Matrices are [out, in], and those of the layers are stacked."""

    config: ModelConfig = flax.struct.field(pytree_node=False)
    placement: Placement = flax.struct.field(pytree_node=False)
    embedding: Shaped[Array, "vocab d"]
    decoder: dict[str, Any]
    untied_head: Float[Array, "vocab d"] | None

    @property
    def head(self) -> Float[Array, "vocab d"]:
        return self.embedding if self.untied_head is None else self.untied_head

    @property
    def bytes_per_device(self) -> int:
        return sum(
            math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
            for leaf in jax.tree.leaves(self)
        )


def build_params(
    config: ModelConfig, placement: Placement, make: Callable[[Stored, str], Any]
) -> Params:
    """`make` gets each tensor's description and type. Stacks have the layer as first axis."""
    # What is sliced is held as bits, where `products` says that it must be.
    narrow = config.dtype != placement.plan.activations(config.dtype)
    sliced = "uint16" if narrow else config.dtype
    table = functools.partial(
        Stored, shape=(config.vocab_size, config.width), axes=("vocab", "width")
    )
    layers = {
        name: make(Stored(key, (config.num_layers, *shape), (None, *axes)), sliced)
        for name, (key, shape, axes) in layer_tensors(config).items()
    }
    final_norm = make(Stored(FINAL_NORM, (config.width,)), config.dtype)
    head = table(EMBEDDING if config.tied_head else HEAD)
    return Params(
        config=config,
        placement=placement,
        embedding=make(table(EMBEDDING), sliced),
        decoder={"layers": layers, "final_norm": final_norm},
        untied_head=None if config.tied_head and not narrow else make(head, config.dtype),
    )


def abstract_params(config: ModelConfig, placement: Placement) -> Params:
    """Shapes and shardings alone, for compiling ahead of time."""
    return build_params(
        config, placement, lambda t, held_as: placement.abstract(t.shape, held_as, t.axes)
    )
