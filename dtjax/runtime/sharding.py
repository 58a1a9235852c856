"""Where arrays live. One device is a 1 x 1 x 1 mesh."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array

from dtjax.base.errors import DtjaxError
from dtjax.base.settings import MESH_AXES
from dtjax.runtime.device import DevicePlan, device_plan, memory_bytes

# From the logical axes of arrays to the axes of the mesh. Tokens have none, so they are replicated.
RULES = {
    "batch": ("data", "fsdp"),  # rows, and the pools of the KV cache
    "width": ("fsdp",),  # of weights
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "anchors": MESH_AXES,
}
_WEIGHT_SHARE = 1 / 3  # of a device's memory, beyond which a mesh of our choice splits the weights

Axes = Sequence[str | None]  # of an array's first dimensions; the rest are whole
Index = tuple[slice, ...]


class ModelSize(Protocol):
    """What the choice of a mesh needs to know of a model."""

    @property
    def weight_bytes(self) -> int: ...

    @property
    def num_kv_heads(self) -> int: ...


@dataclasses.dataclass(frozen=True)
class Placement:
    mesh: Mesh

    @property
    def device(self) -> Any:
        return next(iter(self.mesh.local_devices or self.mesh.devices.flat))

    @property
    def plan(self) -> DevicePlan:
        return dataclasses.replace(device_plan(self.device), batch_shards=self.shards("batch"))

    @property
    def sizes(self) -> str:
        """As --mesh spells them."""
        return ",".join(f"{axis}={size}" for axis, size in self.mesh.shape.items())

    def shards(self, axis: str, size: int = 0) -> int:
        """A dimension that does not divide evenly stays whole."""
        count = math.prod(self.mesh.shape[name] for name in RULES[axis])
        return 1 if size % count else count

    def sharding(self, shape: Sequence[int], axes: Axes = ()) -> NamedSharding:
        spec = [
            tuple(name for name in RULES[axis] if self.mesh.shape[name] > 1)
            if axis and self.shards(axis, size) > 1
            else None
            for size, axis in zip(shape, axes, strict=False)
        ]
        while spec and spec[-1] is None:  # as jit spells it, so that its outputs compile no more
            spec.pop()
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def constrain(self, x: Array, *axes: str | None) -> Array:
        if self.mesh.size == 1:
            return x
        return jax.lax.with_sharding_constraint(x, self.sharding(x.shape, axes))

    def assemble(self, shape: Sequence[int], axes: Axes, read: Callable[..., Any]) -> Array:
        """`read` is given the `Index` of each part that this host's devices hold, and no other."""
        return jax.make_array_from_callback(tuple(shape), self.sharding(shape, axes), read)

    def put(self, tree: Any, *axes: str | None) -> Any:
        """Every host has the whole of each leaf, and feeds its own share."""

        def place(x: Any) -> Array:
            wanted = self.sharding(np.shape(x), axes)
            if isinstance(x, jax.Array) and x.sharding == wanted:
                return x
            return self.assemble(np.shape(x), axes, fetch(x).__getitem__)

        return jax.tree.map(place, tree)

    def abstract(self, shape: Sequence[int], dtype: DTypeLike, axes: Axes = ()) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.sharding(shape, axes))


def fetch(x: Any) -> np.ndarray:
    """The whole array, on every host."""
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        x = multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def place(
    sizes: Mapping[str, int] | None, config: ModelSize, devices: Sequence[Any] | None = None
) -> Placement:
    """`sizes` are the user's. On one host they may leave devices out."""
    devices = devices or jax.devices()
    sizes = sizes or _suitable_sizes(config, devices)
    shape = [sizes.get(axis, 1) for axis in MESH_AXES]
    count = math.prod(shape)
    if count > len(devices) or (count < len(devices) and jax.process_count() > 1):
        raise DtjaxError(
            f"--mesh asks for {count} devices, and there are {len(devices)}; give sizes whose"
            f" product is {len(devices)}"
        )
    if count == len(devices) and devices[0].platform == "tpu":
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    else:
        grid = np.array(devices[:count]).reshape(shape)
    return Placement(Mesh(grid, MESH_AXES))


def _suitable_sizes(config: ModelSize, devices: Sequence[Any]) -> dict[str, int]:
    """Splits the weights no further than memory demands, by heads first; the rest share rows."""
    count, memory = len(devices), memory_bytes(devices[0]) or math.inf
    divisors = [n for n in range(1, count + 1) if count % n == 0]
    split = next((n for n in divisors if config.weight_bytes / n <= _WEIGHT_SHARE * memory), count)
    tensor = math.gcd(split, config.num_kv_heads)
    if devices[0].platform != "tpu":  # links between hosts are too slow for it
        tensor = math.gcd(tensor, count // jax.process_count())
    return {"data": count // split, "fsdp": split // tensor, "tensor": tensor}
