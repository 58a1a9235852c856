"""How work is sized for the kind of device at hand."""

import contextlib
import dataclasses
import functools
import timeit
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from dtjax.base import clock
from dtjax.base.errors import DtjaxError
from dtjax.base.storage import cache_root

# GPUs and TPUs would otherwise round float32 operands. It changes nothing for bfloat16 ones.
einsum = functools.partial(jnp.einsum, precision="highest")


@dataclasses.dataclass(frozen=True)
class DevicePlan:
    name: str
    dtype: str
    row_width: int  # tokens in a packed row
    row_step: int  # a narrower row is a multiple of this
    rows_per_pack: int
    max_stack_size: int  # the most packs of a sweep in one vmapped call
    query_block: int  # queries per block of attention in a packed row
    loss_chunk: int  # answer positions whose logits exist at one time
    decode_rows: tuple[int, ...]  # the batch sizes that decoding is compiled for
    decode_steps: int  # tokens between two looks at the verdicts
    attention_rows: int  # rows and keys per block of attention to the cache
    key_block: int
    few_tokens: int  # up to this many, products are taken with the weights on the left
    svd_on_host: bool = False
    batch_shards: int = 1  # the counts of rows above are for each shard
    wide_activations: bool = False  # only products with the weights are in the compute type

    def activations(self, dtype: str) -> str:
        return "float32" if self.wide_activations else dtype

    def activation_bytes(self, dtype: str) -> int:
        return int(jnp.dtype(self.activations(dtype)).itemsize)


_CPU = DevicePlan(
    name="CPU",
    dtype="float32",
    row_width=512,
    row_step=64,
    rows_per_pack=1,
    max_stack_size=1,  # one pack already fills a CPU; more only add padding and cache misses
    query_block=128,
    loss_chunk=64,
    decode_rows=(4, 16, 32, 64, 128),
    decode_steps=2,
    attention_rows=16,
    key_block=64,
    few_tokens=128,
    wide_activations=True,
)
_ACCELERATOR = DevicePlan(
    name="accelerator",
    dtype="bfloat16",
    row_width=512,
    row_step=256,
    rows_per_pack=8,
    max_stack_size=16,
    query_block=512,
    loss_chunk=512,
    decode_rows=(8, 32, 128, 256),
    decode_steps=16,
    attention_rows=256,
    key_block=256,
    few_tokens=0,
)
# An SVD of width 4096 takes a TPU's compiler far longer than it takes LAPACK.
_TPU = dataclasses.replace(_ACCELERATOR, svd_on_host=True)
_CPU_CACHE_BYTES, _CPU_ACTIVATION_BYTES = 2**30, 2**31
# Less what the runtime keeps. A slice that is only compiled for cannot be asked.
_TPU_GIB = {"TPU v4": 30.75, "TPU v5 lite": 15.75, "TPU v5": 95.0, "TPU v6 lite": 31.25}


def device_plan(device: Any) -> DevicePlan:
    return {"cpu": _CPU, "tpu": _TPU}.get(device.platform, _ACCELERATOR)


def memory_bytes(device: Any) -> int | None:
    """None for a CPU, whose memory is shared with everything else."""
    if device.device_kind in _TPU_GIB:
        return int(_TPU_GIB[device.device_kind] * 2**30)
    # Another host's device cannot be asked, and is like ours.
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def _spare_bytes(device: Any, weight_bytes: int) -> int | None:
    """Half of what the weights leave. It depends on no passing load, so that shapes repeat."""
    memory = memory_bytes(device)
    return memory and max(1, (memory - weight_bytes) // 2)


def cache_budget_bytes(device: Any, weight_bytes: int) -> int:
    return _spare_bytes(device, weight_bytes) or _CPU_CACHE_BYTES


def activation_budget_bytes(device: Any, weight_bytes: int) -> int:
    return _spare_bytes(device, weight_bytes) or _CPU_ACTIVATION_BYTES


def product_speed(dtype: str) -> float:
    """One device's floating-point operations a second, in a large matrix product."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    square = jnp.ones((size, size), dtype)
    times = timeit.repeat(lambda: einsum("ab,bc", square, square).block_until_ready(), number=1)
    return 2 * size**3 / min(times)


def is_out_of_memory(error: Exception) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or "resource_exhausted" in text or "out of memory" in text


@contextlib.contextmanager
def advice_when_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise DtjaxError(
            "a device ran out of memory, and finished work is kept; try --remat, --dtype bfloat16,"
            " --sweep_chunk 1 or more devices on the tensor or fsdp axis of --mesh, and see what"
            " fits with --dry_run"
        ) from error


def _set_compilation_aside(event: str, duration_secs: float, **_: str | int) -> None:
    if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
        clock.set_aside(duration_secs)


jax.monitoring.register_event_duration_secs_listener(_set_compilation_aside)


def keep_compilations() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has placed it already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_root() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
