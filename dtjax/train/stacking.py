"""Pads the batches of a sweep's members to one shape and stacks them, for `vmap`.

A member is one of the runs that a sweep trains together. Each seed has different examples, so the
members' batches differ in number and shape. Sorting all of them by shape before stacking pads far
less than giving each member a fixed place in the stack.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from dtjax.model.weights import Params
from dtjax.runtime.device import activation_budget_bytes
from dtjax.runtime.packing import empty_batch
from dtjax.runtime.sharding import Placement
from dtjax.train.loss import LabelledBatch

NO_MEMBER = -1
_SOFTMAX_BYTES = 12  # for each score or logit: itself, its exponential and its gradient, in float32


class BatchStack(NamedTuple):
    """Batches of one shape, for one vmapped call.

    Attributes:
        labelled: The batches. Every leaf has a leading axis that counts them.
        members: The member that each batch belongs to, or `NO_MEMBER` if it only fills the stack.
    """

    labelled: LabelledBatch
    members: Int[Array | np.ndarray, " stack"]


def max_stack_size(params: Params, batch_tokens: int, other_bytes: int = 0) -> int:
    """Returns how many batches a device can differentiate at once.

    Args:
        params: The frozen weights.
        batch_tokens: The size of the largest batch.
        other_bytes: What else stays on each device, such as a teacher's weights.
    """
    placement = params.placement
    budget = activation_budget_bytes(placement.device, params.bytes_per_device + other_bytes)
    return max(1, min(budget // batch_bytes(params, batch_tokens), placement.plan.max_stack_size))


def even_stack_size(num_members: int, largest: int) -> int:
    """Returns the smallest stack size that needs no more calls than stacks of `largest` do.

    The last stack is filled up with copies, so 8 members in stacks of 7 would do the work of 14.
    """
    num_stacks = math.ceil(num_members / largest)
    return math.ceil(num_members / num_stacks)


def batch_bytes(params: Params, batch_tokens: int) -> int:
    """Estimates one device's memory for the gradient of a batch of `batch_tokens` tokens."""
    config = params.config
    placement = params.placement
    plan = placement.plan
    activation_bytes = plan.activation_bytes(config.dtype)

    # These are for one token on one device.
    attention_width = (config.num_heads + config.num_kv_heads) * config.head_dim
    sharded_projections = 2 * (config.mlp_width + attention_width) // placement.shards("mlp")
    projections = 2 * config.width + sharded_projections
    layer_bytes = config.width * activation_bytes if config.remat else projections * config.itemsize
    working_bytes = 4 * projections * activation_bytes  # of the layer that the backward pass is in
    num_heads = config.num_heads // placement.shards("heads", config.num_kv_heads)
    score_bytes = _SOFTMAX_BYTES * num_heads * plan.query_block
    token_bytes = config.num_layers * layer_bytes + working_bytes + score_bytes

    vocab_size = config.vocab_size // placement.shards("vocab", config.vocab_size)
    logit_bytes = _SOFTMAX_BYTES * plan.loss_chunk * vocab_size
    return (batch_tokens * token_bytes + logit_bytes) // plan.batch_shards


def largest_batch(batches: Sequence[Sequence[LabelledBatch]]) -> int:
    """Returns the size, in tokens, of the largest of all members' batches."""
    return max(labelled.batch.ids.size for member in batches for labelled in member)


def stack_batches(
    batches: Sequence[Sequence[LabelledBatch]], stack_size: int
) -> Iterator[BatchStack]:
    """Stacks all members' batches.

    Args:
        batches: For each member, its batches of one step.
        stack_size: The number of batches in a stack. The last stack is filled up with copies.

    Yields:
        Stacks on the host, those with the widest batches first.
    """
    entries: list[tuple[int, LabelledBatch]] = []
    for member, member_batches in enumerate(batches):
        entries.extend((member, labelled) for labelled in member_batches)
    entries.sort(key=lambda entry: _columns_and_rows(entry[1]), reverse=True)

    for start in range(0, len(entries), stack_size):
        group = entries[start : start + stack_size]
        members = [member for member, _ in group]
        stacked = [labelled for _, labelled in group]
        num_missing = stack_size - len(group)
        members += [NO_MEMBER] * num_missing
        stacked += [stacked[-1]] * num_missing
        yield BatchStack(_pad_and_stack(stacked), np.array(members, np.int32))


def place_stack(stack: BatchStack, placement: Placement) -> BatchStack:
    """Returns the stack on the devices, with each batch's rows split between them."""
    batch = placement.put(stack.labelled.batch, None, "batch")
    targets = placement.put(stack.labelled.targets)
    members = placement.put(stack.members)
    return BatchStack(LabelledBatch(batch, targets), members)


def _columns_and_rows(labelled: LabelledBatch) -> tuple[int, int]:
    num_rows, num_columns = labelled.batch.ids.shape
    return num_columns, num_rows


def _pad_and_stack(batches: list[LabelledBatch]) -> LabelledBatch:
    num_rows = max(labelled.batch.ids.shape[0] for labelled in batches)
    num_columns = max(labelled.batch.ids.shape[1] for labelled in batches)
    most_targets = max(len(labelled.targets.places) for labelled in batches)
    # Nearly always the batch's size, so that the number of targets adds no compilations.
    num_targets = max(num_rows * num_columns, most_targets)
    padded = [_pad(labelled, num_rows, num_columns, num_targets) for labelled in batches]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *padded)


def _pad(
    labelled: LabelledBatch, num_rows: int, num_columns: int, num_targets: int
) -> LabelledBatch:
    batch, targets = labelled
    old_rows, old_columns = batch.ids.shape
    padded_batch = empty_batch(num_rows, num_columns)
    for padded, original in zip(padded_batch, batch, strict=True):
        padded[:old_rows, :old_columns] = original

    # Places index the flattened batch, so they move when its rows get wider.
    row, column = np.divmod(targets.places, old_columns)
    moved = targets._replace(places=row * num_columns + column)
    padding = (0, num_targets - len(targets.places))
    padded_targets = moved.map_positions(
        lambda rows: np.pad(rows, [padding] + [(0, 0)] * (rows.ndim - 1))
    )
    return LabelledBatch(padded_batch, padded_targets)
