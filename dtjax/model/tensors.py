"""The tensors of a checkpoint: their keys, shapes and logical axes."""

from typing import NamedTuple

from dtjax.model.config import ModelConfig

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
FINAL_NORM = "model.norm.weight"


class Stored(NamedTuple):
    """The description of one tensor.

    Attributes:
        key: Its name in a checkpoint, in which `{}` stands for the number of the layer.
        shape: Its shape. A matrix is [outputs, inputs].
        axes: The logical axes along which it may be split between devices.
        part: Which one it is of the matrices that are stored under `key`, one above the other.
        num_parts: How many those are. All have the same shape.
    """

    key: str
    shape: tuple[int, ...]
    axes: tuple[str | None, ...] = ()
    part: int = 0
    num_parts: int = 1

    @property
    def is_per_layer(self) -> bool:
        """Whether each layer has one."""
        return "{}" in self.key

    def of_layer(self, layer: int) -> "Stored":
        """Returns the description of one layer's tensor."""
        return self._replace(key=self.key.format(layer))


def layer_tensors(config: ModelConfig) -> dict[str, Stored]:
    """Returns the tensors of one layer, by the decoder's names for them."""
    width = config.width
    query_width = config.num_heads * config.head_dim
    kv_width = config.num_kv_heads * config.head_dim
    shapes_and_axes: dict[str, tuple[tuple[int, ...], tuple[str, ...]]] = {
        "attention_norm": ((width,), ()),
        "query": ((query_width, width), ("heads", "width")),
        "key": ((kv_width, width), ("heads", "width")),
        "value": ((kv_width, width), ("heads", "width")),
        "out": ((width, query_width), ("width", "heads")),
        "query_norm": ((config.head_dim,), ()),
        "key_norm": ((config.head_dim,), ()),
        "attention_output_norm": ((width,), ()),
        "mlp_norm": ((width,), ()),
        "gate": ((config.mlp_width, width), ("mlp", "width")),
        "up": ((config.mlp_width, width), ("mlp", "width")),
        "down": ((width, config.mlp_width), ("width", "mlp")),
        "mlp_output_norm": ((width,), ()),
    }
    tensors = {}
    modules = config.family.layer_modules
    for name, module in modules.items():
        shape, axes = shapes_and_axes[name]
        prefix = "model.layers.{}." + module
        fused = [other for other in modules if modules[other] == module]
        tensors[name] = Stored(f"{prefix}.weight", shape, axes, fused.index(name), len(fused))
        if name in config.family.biased_projections:
            tensors[f"{name}_bias"] = Stored(f"{prefix}.bias", shape[:1], axes[:1])
    return tensors


def stored_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Returns the shape of every tensor of the model, by its key in a checkpoint."""
    table_shape = (config.vocab_size, config.width)
    shapes: dict[str, tuple[int, ...]] = {EMBEDDING: table_shape}
    for layer in range(config.num_layers):
        for tensor in layer_tensors(config).values():
            num_rows, *rest = tensor.shape
            shapes[tensor.key.format(layer)] = (tensor.num_parts * num_rows, *rest)
    shapes[FINAL_NORM] = (config.width,)
    if not config.tied_head:
        shapes[HEAD] = table_shape
    return shapes
