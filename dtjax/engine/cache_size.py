"""How many slots each pool of the KV cache gets."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from dtjax.engine.kv_cache import PAGE_SIZE
from dtjax.model.weights import Params
from dtjax.runtime.device import cache_budget_bytes
from dtjax.runtime.packing import bucket

SMALL_POOL_SLOTS = 2048
SPARE_SLOTS = 2 * PAGE_SIZE  # what a pool needs beside its longest row
_SLOTS_PER_ROW = 512  # a cache larger than this for each row of the batch would stay empty


def pool_slots(
    params: Params,
    lengths_by_pool: Sequence[Int[np.ndarray, " rows"]],
    kept_slots: int,
    other_bytes: int,
) -> int:
    """Returns one of a few sizes, so that calls share compiled code. It holds the longest row.

    The size is small for as long as that has space for everything, and then all that is affordable.

    Args:
        params: The weights.
        lengths_by_pool: The length that each row of each pool may reach.
        kept_slots: The most that earlier calls take up in a pool.
        other_bytes: What another model's weights take on each device.
    """
    # A row wastes less than a page, and one page is spare.
    total = max((lengths + PAGE_SIZE).sum() for lengths in lengths_by_pool) + PAGE_SIZE
    if kept_slots + total <= SMALL_POOL_SLOTS:
        return SMALL_POOL_SLOTS
    longest = int(np.concatenate(lengths_by_pool).max()) + SPARE_SLOTS
    affordable = affordable_slots(params, other_bytes)
    return affordable if longest <= affordable else bucket(longest, SMALL_POOL_SLOTS)


def affordable_slots(params: Params, other_bytes: int = 0) -> int:
    """Returns how many slots each pool may have beside the weights and a call's own arrays.

    Args:
        params: The weights.
        other_bytes: What another model's weights take on each device.
    """
    config = params.config
    placement = params.placement
    heads_per_device = config.num_kv_heads // placement.shards("heads", config.num_kv_heads)
    numbers_per_slot = 2 * config.num_layers * heads_per_device * config.head_dim
    slot_bytes = numbers_per_slot * jnp.dtype(config.dtype).itemsize
    taken_bytes = params.bytes_per_device + other_bytes + _working_bytes(params, slot_bytes)
    budget = cache_budget_bytes(placement.device, taken_bytes)
    useful_slots = placement.plan.decode_rows[-1] * _SLOTS_PER_ROW
    return int(min(budget // slot_bytes, useful_slots)) // PAGE_SIZE * PAGE_SIZE


def _working_bytes(params: Params, slot_bytes: int) -> int:
    """Estimates the largest arrays of `prefill` and `decode`, taking activations as float32."""
    config = params.config
    plan = params.placement.plan
    width = plan.prefill_widths[-1]
    logits = plan.decode_rows[-1] * config.vocab_size
    scores = width * config.num_heads * plan.prefill_key_block
    mlp = width * config.mlp_width
    return 4 * 2 * (logits + scores + mlp) + width * slot_bytes  # each is an input and an output
