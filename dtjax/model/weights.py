"""The frozen weights as one pytree."""

import math
from collections.abc import Callable
from typing import Any

import flax.struct
import jax
from jaxtyping import Array, Float, Shaped

from dtjax.kernels.product import Panels, panels_shape
from dtjax.model.config import ModelConfig
from dtjax.model.tensors import EMBEDDING, FINAL_NORM, HEAD, Stored, layer_tensors
from dtjax.runtime.sharding import Placement


@flax.struct.dataclass
class Params:
    """The frozen weights, with the static facts that are needed to run them.

    Attributes:
        config: The model's sizes and constants.
        placement: The devices that hold the weights.
        embedding: The embedding table.
        decoder: The Flax params of `Decoder`. Each of the layers' tensors is stacked over layers,
            unless the plan unrolls them: then there is a list of the layers.
        untied_head: The output head, or None where `embedding` serves as the head.
        panels: Where the placement has kernels, the layers' matrices by name, which `decoder` then
            lacks, and under "head" a copy of the head.
    """

    config: ModelConfig = flax.struct.field(pytree_node=False)
    placement: Placement = flax.struct.field(pytree_node=False)
    embedding: Shaped[Array, "vocab d"]
    decoder: dict[str, Any]
    untied_head: Float[Array, "vocab d"] | None
    panels: dict[str, Panels]

    @property
    def head(self) -> Float[Array, "vocab d"]:
        """The matrix that turns hidden states into logits."""
        return self.embedding if self.untied_head is None else self.untied_head

    @property
    def bytes_per_device(self) -> int:
        """The size of one device's share of the weights."""
        total = 0
        for leaf in jax.tree.leaves(self):
            shard_shape = leaf.sharding.shard_shape(leaf.shape)
            total += math.prod(shard_shape) * leaf.dtype.itemsize
        return total


def build_params(
    config: ModelConfig,
    placement: Placement,
    make_array: Callable[[Stored, str], Any],
    make_panels: Callable[[Stored], Any],
) -> Params:
    """Assembles the weights of a model, one array at a time.

    Args:
        config: The model's config.
        placement: The devices that are to hold the weights.
        make_array: Makes one array from its description and the name of its type. A stack of the
            layers' tensors is described with the layer as its first axis.
        make_panels: Does so for the kernels, from the description of a matrix or a stack of them.
    """
    # Arrays that get sliced are held as raw bits where `products` explains that they must be.
    held_as_bits = config.dtype != placement.plan.activations(config.dtype)
    sliced_dtype = "uint16" if held_as_bits else config.dtype

    layers = {}
    unrolled: list[dict[str, Any]] = [{} for _ in range(config.num_layers)]
    panels = {}
    for name, tensor in layer_tensors(config).items():
        shape = (config.num_layers, *tensor.shape)
        stacked = tensor._replace(shape=shape, axes=(None, *tensor.axes))
        if placement.kernels and len(tensor.shape) == 2:
            panels[name] = make_panels(stacked)
        elif placement.plan.unroll_layers:
            for number, layer in enumerate(unrolled):
                layer[name] = make_array(tensor.of_layer(number), sliced_dtype)
        else:
            layers[name] = make_array(stacked, sliced_dtype)
    final_norm = make_array(Stored(FINAL_NORM, (config.width,)), config.dtype)

    table = Stored(EMBEDDING, (config.vocab_size, config.width), ("vocab", "width"))
    embedding = make_array(table, sliced_dtype)
    if not config.tied_head:
        head = make_array(table._replace(key=HEAD), config.dtype)
    elif held_as_bits:
        head = make_array(table, config.dtype)  # a product needs the table as floats
    else:
        head = None
    if placement.kernels:
        panels["head"] = make_panels(table if config.tied_head else table._replace(key=HEAD))
    decoder = {
        "layers": unrolled if placement.plan.unroll_layers else layers,
        "final_norm": final_norm,
    }
    return Params(config, placement, embedding, decoder, head, panels)


def abstract_params(config: ModelConfig, placement: Placement) -> Params:
    """Returns weights that have shapes and shardings but no values, to compile ahead of time."""

    def describe(tensor: Stored, dtype: str) -> jax.ShapeDtypeStruct:
        return placement.abstract(tensor.shape, dtype, tensor.axes)

    def describe_panels(tensor: Stored) -> jax.ShapeDtypeStruct:
        *layers, num_outputs, num_inputs = tensor.shape
        shape = panels_shape(math.prod(layers), num_outputs, num_inputs)
        return placement.abstract(shape, config.dtype)  # at most; a checkpoint's may be shorter

    return build_params(config, placement, describe, describe_panels)
