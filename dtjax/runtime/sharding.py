"""Where arrays live on a mesh of devices.

The mesh has three axes. `data` splits the batch, `tensor` splits heads and the MLP, and `fsdp`
splits both the batch and the weights. One device is a 1 x 1 x 1 mesh. Code names the logical axes
of an array, such as "batch" or "heads", and `RULES` maps those to the mesh.
"""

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
from dtjax.runtime.device import KERNEL_PLAN, DevicePlan, device_plan, memory_bytes

# From the logical axes of arrays to the axes of the mesh. Tokens have none, so they are replicated.
RULES = {
    "batch": ("data", "fsdp"),  # rows, and the pools of the KV cache
    "width": ("fsdp",),  # of weights
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "anchors": MESH_AXES,
}
# The default mesh splits the weights until they take no more than this share of a device's memory.
_WEIGHT_SHARE = 1 / 3

Axes = Sequence[str | None]  # the logical axes of an array's first dimensions; the rest stay whole
Index = tuple[slice, ...]  # a part of an array


class ModelSize(Protocol):
    """What the choice of a mesh needs to know of a model."""

    @property
    def weight_bytes(self) -> int: ...

    @property
    def num_kv_heads(self) -> int: ...


@dataclasses.dataclass(frozen=True)
class Placement:
    """A mesh of devices, and the ways to put arrays on it by their logical axes.

    With `kernels`, it is one CPU, whose products and attention run in `dtjax.kernels`.
    """

    mesh: Mesh
    kernels: bool = False

    @property
    def device(self) -> Any:
        """One of the mesh's devices, on this host if there is one."""
        return next(iter(self.mesh.local_devices or self.mesh.devices.flat))

    @property
    def plan(self) -> DevicePlan:
        """The plan for this kind of device and this number of batch shards."""
        if self.kernels:
            return KERNEL_PLAN
        return dataclasses.replace(device_plan(self.device), batch_shards=self.shards("batch"))

    @property
    def sizes(self) -> str:
        """The mesh's shape, as --mesh spells it."""
        return ",".join(f"{axis}={size}" for axis, size in self.mesh.shape.items())

    def shards(self, axis: str, size: int = 0) -> int:
        """Returns into how many shards a logical axis is split.

        Args:
            axis: A key of `RULES`.
            size: The dimension's size, if known. One that does not divide evenly stays whole.
        """
        count = math.prod(self.mesh.shape[name] for name in RULES[axis])
        return 1 if size % count else count

    def sharding(self, shape: Sequence[int], axes: Axes = ()) -> NamedSharding:
        """Returns the sharding of an array with this shape and these logical axes."""
        spec: list[tuple[str, ...] | None] = []
        for size, axis in zip(shape, axes, strict=False):
            if axis and self.shards(axis, size) > 1:
                spec.append(tuple(name for name in RULES[axis] if self.mesh.shape[name] > 1))
            else:
                spec.append(None)
        # jit drops trailing Nones from its outputs, and another spelling would compile again.
        while spec and spec[-1] is None:
            spec.pop()
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def constrain(self, x: Array, *axes: str | None) -> Array:
        """Returns `x`, telling the compiler to shard it by these logical axes."""
        if self.mesh.size == 1:
            return x
        return jax.lax.with_sharding_constraint(x, self.sharding(x.shape, axes))

    def assemble(self, shape: Sequence[int], axes: Axes, read: Callable[..., Any]) -> Array:
        """Builds a sharded array from its parts, so that no host needs the whole.

        Args:
            shape: The whole array's shape.
            axes: Its logical axes.
            read: Returns the part at an `Index`. It is asked only for this host's parts.
        """
        return jax.make_array_from_callback(tuple(shape), self.sharding(shape, axes), read)

    def put(self, tree: Any, *axes: str | None) -> Any:
        """Returns a pytree on the devices, each leaf sharded by these logical axes.

        Every host must pass the same whole arrays. Each feeds its devices their share.
        """

        def put_leaf(leaf: Any) -> Array:
            shape = np.shape(leaf)
            if isinstance(leaf, jax.Array) and leaf.sharding == self.sharding(shape, axes):
                return leaf
            whole = fetch(leaf)
            return self.assemble(shape, axes, lambda index: whole[index])

        return jax.tree.map(put_leaf, tree)

    def abstract(self, shape: Sequence[int], dtype: DTypeLike, axes: Axes = ()) -> Any:
        """Returns a sharded array that has no values, for compiling ahead of time."""
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.sharding(shape, axes))


def fetch(x: Any) -> np.ndarray:
    """Returns the whole of an array in host memory. All hosts must call it together."""
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        x = multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def place(
    sizes: Mapping[str, int] | None, model: ModelSize, devices: Sequence[Any] | None = None
) -> Placement:
    """Arranges devices into a mesh.

    Args:
        sizes: The user's size for each axis of the mesh, or None for sizes that suit the model.
            On one host they may leave devices out.
        model: The model's config.
        devices: The devices to arrange; by default, all that there are.
    """
    devices = devices or jax.devices()
    sizes = sizes or _suitable_sizes(model, devices)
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


def _suitable_sizes(model: ModelSize, devices: Sequence[Any]) -> dict[str, int]:
    """Splits the weights no further than memory demands, by heads first. The rest split rows."""
    num_devices = len(devices)
    budget = _WEIGHT_SHARE * (memory_bytes(devices[0]) or math.inf)
    divisors = [count for count in range(1, num_devices + 1) if num_devices % count == 0]
    sufficient = [count for count in divisors if model.weight_bytes / count <= budget]
    weight_shards = min(sufficient, default=num_devices)

    tensor = math.gcd(weight_shards, model.num_kv_heads)
    if devices[0].platform != "tpu":  # other links between hosts are too slow for this axis
        tensor = math.gcd(tensor, num_devices // jax.process_count())
    return {"data": num_devices // weight_shards, "fsdp": weight_shards // tensor, "tensor": tensor}
