"""How work is sized for the kind of device at hand."""

import contextlib
import dataclasses
import functools
import pathlib
import timeit
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp

from dtjax.base import clock
from dtjax.base.errors import DtjaxError
from dtjax.base.storage import cache_root

# GPUs and TPUs would otherwise round float32 operands. It changes nothing for bfloat16 ones.
einsum = functools.partial(jnp.einsum, precision="highest")


@dataclasses.dataclass(frozen=True)
class DevicePlan:
    """The sizes in which one kind of device takes its work. Counts of rows are for each shard.

    Attributes:
        name: The kind of device, for messages.
        dtype: The compute type that every such device runs well; see `default_dtype`.
        row_width: The tokens in a packed row.
        training_width: The same in training, unless the examples share a long start.
        row_step: A narrower row's width is a multiple of this.
        rows_per_pack: The rows in a full pack.
        max_stack_size: The most batches of a sweep in one vmapped call.
        query_block: The queries in a block of attention within a packed row.
        loss_chunk: The answer positions whose logits exist at one time.
        decode_rows: The batch sizes that decoding is compiled for, in rising order.
        usual_rows: A batch that keeps the device busy, by which a run's time is estimated.
        decode_steps: The tokens written between two checks for finished answers.
        min_batch_fill: Rows wait rather than fill less than this share of a larger batch.
        decode_chunk: The rows that read the KV cache together in decoding.
        decode_key_block: The keys that they read at a time.
        prefill_widths: The tokens in one call of prefill, for a small job and for any other.
        min_prefill_fill: A wide call that would be filled no more gives way to narrow ones.
        prefill_chunk: The tokens that attend together in prefill.
        prefill_key_block: The keys that they read at a time.
        chunks_in_turn: Whether those chunks attend one after another, and not side by side.
        few_tokens: For up to this many tokens, a product has the weights as its left operand.
        draft_width: The tokens in a step that checks drafts; see `engine.drafts`. 0 for none.
        svd_on_host: Whether LAPACK computes the alignment's SVD, and not the device.
        fused_attention: The implementation of `jax.nn.dot_product_attention` to try for packed
            rows, if any.
        unroll_layers: Whether each layer has arrays and compiled code of its own. A GPU copies a
            slice of stacked weights before it multiplies by it, even in an unrolled scan.
        static_loops: Whether a loop's length must follow from the arrays' shapes. The host runs a
            GPU's loops, and waits for the device in each turn of one whose length is data.
        fixed_widths: If there are any, a pack for training has one row of one of these widths.
            They are in rising order, and only a very long example needs another.
        batch_shards: Into how many shards the mesh splits a batch.
        wide_activations: Whether activations stay float32, so that only the products with the
            weights use the compute type.
    """

    name: str
    dtype: str
    row_width: int
    training_width: int
    row_step: int
    rows_per_pack: int
    max_stack_size: int
    query_block: int
    loss_chunk: int
    decode_rows: tuple[int, ...]
    usual_rows: int
    decode_steps: int
    min_batch_fill: float
    decode_chunk: int
    decode_key_block: int
    prefill_widths: tuple[int, int]
    min_prefill_fill: float
    prefill_chunk: int
    prefill_key_block: int
    chunks_in_turn: bool
    few_tokens: int
    draft_width: int = 0
    svd_on_host: bool = False
    fused_attention: Literal["cudnn", "xla"] | None = None
    unroll_layers: bool = False
    static_loops: bool = False
    fixed_widths: tuple[int, ...] = ()
    batch_shards: int = 1
    wide_activations: bool = False

    def activations(self, dtype: str) -> str:
        """Returns the activations' type when the weights have the type `dtype`."""
        return "float32" if self.wide_activations else dtype

    def activation_bytes(self, dtype: str) -> int:
        """Returns the size of one activation when the weights have the type `dtype`."""
        return int(jnp.dtype(self.activations(dtype)).itemsize)


_CPU = DevicePlan(
    name="CPU",
    dtype="float32",
    row_width=512,
    training_width=1280,  # a usual step is then one row, and has few widths
    row_step=64,
    rows_per_pack=1,
    max_stack_size=1,  # one pack already fills a CPU; more only add padding and cache misses
    query_block=128,
    loss_chunk=128,
    decode_rows=(4, 8, 16, 32, 64, 128),
    usual_rows=16,
    decode_steps=2,
    min_batch_fill=0.7,
    decode_chunk=4,
    decode_key_block=128,
    prefill_widths=(128, 1024),
    min_prefill_fill=0.85,  # a token costs about a sixth more in a narrow call
    prefill_chunk=64,
    prefill_key_block=128,
    chunks_in_turn=True,  # a chunk's keys and scores then stay in the processor's cache
    few_tokens=128,
    draft_width=8,
    wide_activations=True,
)
# The kernels skip padding, so a few loosely filled shapes serve.
KERNEL_PLAN = dataclasses.replace(
    _CPU,
    decode_rows=(8, 32, 96),
    min_batch_fill=0.0,
    prefill_widths=(128, 512),
    min_prefill_fill=0.25,
    draft_width=24,
)
_ACCELERATOR = DevicePlan(
    name="accelerator",
    dtype="bfloat16",
    row_width=512,
    training_width=512,
    row_step=256,
    rows_per_pack=8,
    max_stack_size=16,
    query_block=512,
    loss_chunk=512,
    decode_rows=(8, 32, 128, 256),
    usual_rows=128,
    decode_steps=16,
    min_batch_fill=0.0,  # reading the weights takes the time, however many rows there are
    decode_chunk=8,
    decode_key_block=512,
    prefill_widths=(512, 4096),
    min_prefill_fill=0.5,
    prefill_chunk=128,
    prefill_key_block=256,
    chunks_in_turn=False,
    few_tokens=0,
)
_GPU = dataclasses.replace(
    _ACCELERATOR,
    fused_attention="cudnn",
    unroll_layers=True,
    static_loops=True,
    fixed_widths=(512, 2048, 4096, 6144),  # unrolled layers are slow to compile
)
# An SVD of width 4096 takes a TPU's compiler far longer than it takes LAPACK.
_TPU = dataclasses.replace(_ACCELERATOR, svd_on_host=True)
_CPU_CACHE_BYTES = 2**30
_CPU_ACTIVATION_BYTES = 2**31
# Each TPU's memory less what its runtime takes. A slice that is only compiled for cannot be asked.
_TPU_GIB = {"TPU v4": 30.75, "TPU v5 lite": 15.75, "TPU v5": 95.0, "TPU v6 lite": 31.25}
# A narrower model spends little of its time in products, so rounding would gain nothing.
_NARROWEST_FOR_BFLOAT16 = 256


def device_plan(device: Any) -> DevicePlan:
    """Returns the plan for a JAX device."""
    return {"cpu": _CPU, "gpu": _GPU, "tpu": _TPU}.get(device.platform, _ACCELERATOR)


def default_dtype(device: Any, width: int) -> str:
    """Returns the fastest safe compute type on `device` for a model of that width."""
    if device.platform == "cpu" and width >= _NARROWEST_FOR_BFLOAT16 and _cpu_has_bfloat16():
        return "bfloat16"
    return device_plan(device).dtype


@functools.cache
def _cpu_has_bfloat16() -> bool:
    """Without these instructions, bfloat16 products are emulated and far slower than float32."""
    with contextlib.suppress(OSError):  # only Linux has this file
        return "avx512_bf16" in pathlib.Path("/proc/cpuinfo").read_text()
    return False


def memory_bytes(device: Any) -> int | None:
    """Returns a device's memory, or None for a CPU, which shares its memory with all else."""
    if device.device_kind in _TPU_GIB:
        return int(_TPU_GIB[device.device_kind] * 2**30)
    # Another host's device cannot be asked, so a local one answers for it.
    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit")


def _spare_bytes(device: Any, weight_bytes: int) -> int | None:
    """Half of what the weights leave. It ignores the current load, so that shapes repeat."""
    memory = memory_bytes(device)
    if not memory:
        return None
    return max(1, (memory - weight_bytes) // 2)


def cache_budget_bytes(device: Any, weight_bytes: int) -> int:
    """Returns the memory that the KV cache may take on a device that holds `weight_bytes`."""
    return _spare_bytes(device, weight_bytes) or _CPU_CACHE_BYTES


def activation_budget_bytes(device: Any, weight_bytes: int) -> int:
    """Returns the memory that training may take on a device that holds `weight_bytes`."""
    return _spare_bytes(device, weight_bytes) or _CPU_ACTIVATION_BYTES


def product_speed(dtype: str) -> float:
    """Measures one device's floating-point operations a second, in a large matrix product."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    square = jnp.ones((size, size), dtype)

    def multiply() -> None:
        einsum("ab,bc", square, square).block_until_ready()

    seconds = min(timeit.repeat(multiply, number=1))
    return 2 * size**3 / seconds


def is_out_of_memory(error: Exception) -> bool:
    """Returns whether `error` says that the host or a device ran out of memory."""
    text = str(error).lower()
    return isinstance(error, MemoryError) or "resource_exhausted" in text or "out of memory" in text


@contextlib.contextmanager
def advice_when_out_of_memory() -> Iterator[None]:
    """Turns running out of memory within the block into a `DtjaxError` that names the cures."""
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
    """Keeps the time spent compiling out of the reported working time."""
    if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
        clock.set_aside(duration_secs)


jax.monitoring.register_event_duration_secs_listener(_set_compilation_aside)


def keep_compilations() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has placed it already.

    Several hosts go without. Only the first writes entries, to a home that the others may not
    share. It would then skip a compilation that they run, and GPUs wait for each other in one.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_root() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        if jax.distributed.is_initialized() and jax.process_count() > 1:
            jax.config.update("jax_enable_compilation_cache", False)
