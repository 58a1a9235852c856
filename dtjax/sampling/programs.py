"""Prefill and decoding at their largest shapes, for a dry run."""

from dtjax.model.decoder import KeyValues
from dtjax.model.weights import Params
from dtjax.runtime.programs import Program, abstract_pack
from dtjax.sampling.decoding import DecodeState, decode, prefill
from dtjax.sampling.kv_cache import CACHE_AXES, cache_shape
from dtjax.sampling.scheduler import MIN_LENGTH, MIN_TOKENS, affordable_slots


def sampling_programs(params: Params, num_tokens: int) -> list[Program]:
    """Returns the prefill of a full pack and the decoding of a full batch, with a full cache.

    Args:
        params: The weights, which need no values.
        num_tokens: The number of soft tokens.
    """
    config = params.config
    placement = params.placement
    plan = placement.plan

    num_slots = max(affordable_slots(params), plan.rows_per_pack * plan.row_width + MIN_LENGTH)
    shape = cache_shape(config, placement, num_slots)
    cached = placement.abstract(shape, plan.activations(config.dtype), CACHE_AXES)
    cache = KeyValues(keys=cached, values=cached)

    tokens = placement.abstract((max(MIN_TOKENS, num_tokens), config.width), "float32")
    batch = abstract_pack(placement)
    slots = placement.abstract((batch.ids.size,), "int32", ["batch"])
    prefilling = prefill.lower(params, tokens, batch, cache, slots)

    num_rows = plan.decode_rows[-1] * plan.batch_shards
    slot_table = placement.abstract((num_rows, MIN_LENGTH), "int32", ["batch"])
    per_row = placement.abstract((num_rows,), "int32", ["batch"])
    state = DecodeState(cache, slot_table, lengths=per_row, last_ids=per_row, remaining=per_row)
    stop_ids = placement.abstract((2,), "int32")
    decoding = decode.lower(params, state, stop_ids, plan.decode_steps)
    return [Program("reading prompts", [prefilling]), Program("decoding", [decoding])]
