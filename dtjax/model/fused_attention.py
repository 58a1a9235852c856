"""Attention within packed rows by cuDNN's fused kernel, on the GPUs where it proves right.

The kernel takes the prefix tree as a whole mask, which limits a row's width. What cuDNN supports
depends on its version and on the GPU, so each shape is first compared with `attention.py` there.

Each device calls the kernel on its own rows and heads. A vmapped axis becomes more rows, because
JAX's own rule for vmapping the kernel needs a copy of the mask for every head.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from dtjax.base import progress
from dtjax.model.attention import Attention, Windows, packed_attention
from dtjax.model.config import ModelConfig
from dtjax.runtime import hosts
from dtjax.runtime.device import DevicePlan
from dtjax.runtime.sharding import Placement

_WIDEST_ROW = 16_384  # its mask takes 32 kB for each token, less than the scores of a block do
_LARGEST_HEAD = 256  # before Hopper it is 128, which the comparison finds out
_TOLERANCE = 0.03  # rounding to bfloat16 stays under a third of this
_WANTS_MASK_GRADIENT = "jax._src.cudnn.fused_attention_stablehlo.should_export_dbias"


class _Sight(NamedTuple):
    """Which queries see which keys in one layer.

    Attributes:
        segment_ends: For each key, the first later column that does not see it.
        positions: Each column's position, if the model has sliding windows.
        first_seen: With them, the first position that each query sees.
    """

    segment_ends: Int[Array, "rows columns"]
    positions: Int[Array, "rows columns"] | None = None
    first_seen: Int[Array, "rows columns"] | None = None


def can_fuse(config: ModelConfig, placement: Placement, num_columns: int) -> bool:
    """Returns whether rows of this width are to use `fused_attention`.

    It may be called while tracing. All hosts must call it together.
    """
    meets_conditions = (
        placement.plan.fused_attention is not None
        and config.dtype == "bfloat16"
        and config.head_dim % 8 == 0
        and config.head_dim <= _LARGEST_HEAD
        and num_columns % 2 == 0
        and num_columns <= _WIDEST_ROW
    )
    if not meets_conditions:
        return False
    num_kv_heads = config.num_kv_heads // placement.shards("heads", config.num_kv_heads)
    group_size = config.num_heads // config.num_kv_heads
    with jax.core.eval_context():  # runs the probe now, outside the caller's trace
        return _passes_probe(placement, (num_columns, num_kv_heads, group_size, config.head_dim))


def fused_attention(
    segment_ends: Int[Array, "rows columns"], placement: Placement, windows: Windows | None = None
) -> Attention:
    """Returns the attention of packed rows, as `packed_attention` does, for bfloat16 operands."""
    return jax.tree_util.Partial(
        functools.partial(_attend_in_rows, placement), segment_ends, windows
    )


def _attend_in_rows(
    placement: Placement,
    segment_ends: Int[Array, "rows columns"],
    windows: Windows | None,
    queries: Float[Array, "rows columns kv group head"],
    keys: Float[Array, "rows columns kv head"],
    values: Float[Array, "rows columns kv head"],
    layer: Int[Array, ""],
    plan: DevicePlan,
) -> Float[Array, "rows columns kv group head"]:
    del plan
    sight = _Sight(segment_ends)
    if windows:
        first_seen = windows.positions - jnp.asarray(windows.sizes)[layer] + 1
        sight = _Sight(segment_ends, windows.positions, first_seen)
    return _attend(placement, sight, queries, keys, values)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    placement: Placement, sight: _Sight, queries: Array, keys: Array, values: Array
) -> Array:
    output: Array = _on_each_device(_kernel, placement, sight, queries, keys, values)
    return output


def _attend_forward(placement: Placement, *operands: Any) -> tuple[Array, tuple]:
    return _attend(placement, *operands), operands


def _attend_backward(placement: Placement, operands: tuple, d_output: Array) -> tuple:
    """Runs the kernel forwards again, so that no layer keeps a mask."""
    return None, *_on_each_device(_kernel_gradients, placement, *operands, d_output)


_attend.defvjp(_attend_forward, _attend_backward)


def _kernel(
    plan: DevicePlan,
    sight: _Sight,
    queries: Float[Array, "rows columns kv group head"],
    keys: Float[Array, "rows columns kv head"],
    values: Float[Array, "rows columns kv head"],
) -> Float[Array, "rows columns kv group head"]:
    query_column = jnp.arange(queries.shape[1])[:, None]
    visible = query_column < sight.segment_ends[:, None]
    if sight.positions is not None and sight.first_seen is not None:
        visible &= sight.first_seen[:, :, None] <= sight.positions[:, None]
    output = jax.nn.dot_product_attention(
        jax.lax.collapse(queries, 2, 4),
        keys,
        values,
        mask=visible[:, None],  # one for all heads
        is_causal=True,  # apart from the mask, so that the kernel skips the blocks of later keys
        scale=1.0,  # the queries are already scaled
        implementation=plan.fused_attention,
    )
    return output.reshape(queries.shape)


def _kernel_gradients(
    plan: DevicePlan, sight: _Sight, queries: Array, keys: Array, values: Array, d_output: Array
) -> tuple[Array, ...]:
    # JAX 0.10 has the kernel compute the mask's gradient too, and no argument turns that off.
    with mock.patch(_WANTS_MASK_GRADIENT, return_value=False, create=True):
        _, pull_back = jax.vjp(functools.partial(_kernel, plan, sight), queries, keys, values)
    return tuple(pull_back(d_output))


def _on_each_device(
    function: Callable[..., Any], placement: Placement, sight: _Sight, *operands: Array
) -> Any:
    """Calls `function(plan, sight, *operands)` on each device's own rows and heads."""
    by_row = placement.sharding(sight.segment_ends.shape, ["batch"]).spec
    by_row_and_head = placement.sharding(operands[0].shape, ["batch", None, "heads"]).spec
    sharded = jax.shard_map(
        _vmapped_as_rows(functools.partial(function, placement.plan)),
        mesh=placement.mesh,
        in_specs=(by_row, *[by_row_and_head] * len(operands)),
        out_specs=by_row_and_head,
        check_vma=False,
    )
    return sharded(sight, *operands)


def _vmapped_as_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function`, which under `vmap` gets the rows of all entries in one call."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def call_once(axis_size: int, in_batched: list[Any], *arguments: Any) -> tuple[Any, Any]:
        def join_rows(x: Array, is_batched: bool) -> Array:
            stacked = x if is_batched else jnp.broadcast_to(x, (axis_size, *x.shape))
            return jax.lax.collapse(stacked, 0, 2)

        outputs = wrapped(*jax.tree.map(join_rows, arguments, tuple(in_batched)))
        outputs = jax.tree.map(lambda x: x.reshape(axis_size, -1, *x.shape[1:]), outputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return wrapped


@functools.cache
def _passes_probe(placement: Placement, shape: tuple[int, int, int, int]) -> bool:
    """Returns whether the kernel works on every host, for one device's queries of one row."""
    mesh = Mesh(np.array([[[placement.device]]]), placement.mesh.axis_names)
    try:
        error = _error_against_blocks(Placement(mesh), shape)
        objection = None if error < _TOLERANCE else f"it is off by {error:.0%}"
    except Exception as refusal:  # JAX, XLA and cuDNN each refuse with errors of their own
        objection = f"{type(refusal).__name__}: {refusal}".splitlines()[0]
    if objection:
        progress.note(f"Not using fused attention for rows of {shape[0]} tokens ({objection})")
    return not hosts.anyone(objection is not None)


def _error_against_blocks(placement: Placement, shape: tuple[int, int, int, int]) -> float:
    """Returns the largest relative error of the output and the three gradients, on random rows."""
    num_columns, num_kv_heads, _, head_dim = shape
    plan = placement.plan

    def results(attention: Attention, d_output: Array, *operands: Array) -> tuple[Array, ...]:
        output, pull_back = jax.vjp(
            lambda q, k, v: attention(q, k, v, jnp.int32(0), plan), *operands
        )
        return output, *pull_back(d_output)

    def both_results(ends: Array, *arrays: Array) -> tuple[tuple[Array, ...], ...]:
        fused = results(fused_attention(ends, placement), *arrays)
        return fused, results(packed_attention(ends, plan, "bfloat16"), *arrays)

    rng = np.random.default_rng(0)
    d_output, queries = rng.standard_normal((2, 2, *shape), np.float32)
    keys, values = rng.standard_normal((2, 2, num_columns, num_kv_heads, head_dim), np.float32)
    arrays = [x.astype(jnp.bfloat16) for x in (d_output, queries * head_dim**-0.5, keys, values)]
    arguments = placement.put((_probe_segment_ends(num_columns), *arrays))
    fused, blockwise = jax.jit(both_results)(*arguments)

    errors = []
    for found, wanted in zip(fused, blockwise, strict=True):
        wanted = np.asarray(wanted, np.float32)
        difference = np.asarray(found, np.float32) - wanted
        errors.append(np.linalg.norm(difference) / np.linalg.norm(wanted))
    return float(np.max(errors))  # NaN if any is


def _probe_segment_ends(num_columns: int) -> Int[np.ndarray, "2 columns"]:
    """One row with a shared start and two branches, and one with a sequence and then padding."""
    columns = np.arange(num_columns, dtype=np.int32)
    middle = num_columns // 2
    in_first_branch = (middle // 3 <= columns) & (columns < middle)
    tree = np.where(in_first_branch, middle, num_columns)
    padded = np.where(columns < middle, middle, columns + 1)
    return np.stack([tree, padded]).astype(np.int32)
