"""Stacks the batches of a sweep's members into lanes of one shape, for `vmap`.

Each seed has examples of its own, so its batches differ in number and shape. All members' batches
are sorted by shape and dealt out together, which pads far less than one lane for each member.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from dtjax.model.weights import Params
from dtjax.runtime.device import activation_budget_bytes
from dtjax.runtime.packing import Batch
from dtjax.runtime.sharding import Placement
from dtjax.train.loss import LabelledBatch, Targets


class BatchStack(NamedTuple):
    labelled: LabelledBatch  # every leaf has a leading axis of lanes
    members: Int[Array | np.ndarray, " lanes"]  # whose batch each is; -1 where it only fills up


def max_stack_size(params: Params, tokens_in_lane: int) -> int:
    """By what the backward pass keeps of each layer, and works on in one."""
    c, placement = params.config, params.placement
    split = (
        2 * (c.mlp_width + (c.num_heads + c.num_kv_heads) * c.head_dim) // placement.shards("mlp")
    )
    projections = 2 * c.width + split
    kept = c.num_layers * (c.width if c.remat else projections) + 4 * projections
    token_bytes = kept * placement.plan.activation_bytes(c.dtype)
    lane_bytes = tokens_in_lane // placement.shards("batch") * token_bytes
    fitting = activation_budget_bytes(placement.device, params.bytes_per_device) // lane_bytes
    return max(1, min(fitting, placement.plan.max_stack_size))


def stack_batches(batches: Sequence[Sequence[LabelledBatch]], count: int) -> Iterator[BatchStack]:
    owned = [(member, labelled) for member, own in enumerate(batches) for labelled in own]
    owned.sort(key=lambda entry: entry[1].batch.ids.shape[::-1], reverse=True)
    for start in range(0, len(owned), count):
        group = owned[start : start + count]
        members, parts = zip(*group, *[(-1, group[-1][1])] * (count - len(group)), strict=True)
        rows, width = np.max([part.batch.ids.shape for part in parts], axis=0)
        targets = max(rows * width, *(len(part.targets.places) for part in parts))
        padded = [_padded(part, rows, width, targets) for part in parts]
        yield BatchStack(jax.tree.map(lambda *x: np.stack(x), *padded), np.array(members, np.int32))


def place_stack(lanes: BatchStack, placement: Placement) -> BatchStack:
    batch = placement.put(lanes.labelled.batch, None, "batch")
    targets, members = placement.put((lanes.labelled.targets, lanes.members))
    return BatchStack(LabelledBatch(batch, targets), members)


def _padded(labelled: LabelledBatch, rows: int, width: int, targets: int) -> LabelledBatch:
    (ids, positions, ends), (places, *distribution, total) = labelled
    height, narrow = ids.shape
    wide_ends = np.tile(np.arange(1, width + 1, dtype=np.int32), (rows, 1))  # padding sees itself
    wide_ends[:height, :narrow] = ends
    margins, extra = ((0, rows - height), (0, width - narrow)), (0, targets - len(places))
    top_ids, probabilities = (np.pad(x, (extra, (0, 0))) for x in distribution)
    places = np.pad(places // narrow * int(width) + places % narrow, extra)
    return LabelledBatch(
        Batch(np.pad(ids, margins), np.pad(positions, margins), wide_ends),
        Targets(places, top_ids, probabilities, total),
    )
