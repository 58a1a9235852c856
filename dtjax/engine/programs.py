"""Prefill and decoding at their largest shapes, for a dry run."""

import jax

from dtjax.engine.cache_size import SMALL_POOL_SLOTS, affordable_slots
from dtjax.engine.decoding import DecodeState, PromptTokens, decode, prefill
from dtjax.engine.kv_cache import CACHE_AXES, cache_dtype, cache_shape
from dtjax.engine.paged_attention import KeyLabels, Reads, page_list_shape
from dtjax.engine.steps import MIN_TOKENS
from dtjax.model.decoder import KeyValues
from dtjax.model.weights import Params
from dtjax.runtime.programs import Program
from dtjax.runtime.sharding import Placement


def sampling_programs(params: Params, num_tokens: int, other_bytes: int = 0) -> list[Program]:
    """Returns the widest prefill and the decoding of a full batch, with a full cache.

    Args:
        params: The weights, which need no values.
        num_tokens: The number of soft tokens.
        other_bytes: What another model's weights take on each device.
    """
    num_slots = max(affordable_slots(params, other_bytes), SMALL_POOL_SLOTS)
    prefilling = prefill.lower(*prefill_arguments(params, num_tokens, num_slots))
    decoding = decode.lower(*decode_arguments(params, num_slots, num_tokens))
    return [Program("reading prompts", [prefilling]), Program("decoding", [decoding])]


def prefill_arguments(params: Params, num_tokens: int, num_slots: int) -> tuple:
    """Returns the shapes of the arguments of the widest `prefill`."""
    placement = params.placement
    plan = placement.plan
    width = plan.prefill_widths[-1]
    num_chunks = width // plan.prefill_chunk
    tokens = _abstract_tokens(params, num_tokens)
    per_token = placement.abstract((plan.batch_shards, width), "int32", ["batch"])
    prompts = PromptTokens(ids=per_token, rows=per_token, positions=per_token, slots=per_token)
    cache_reads = _abstract_reads(placement, num_slots, num_chunks, plan.prefill_key_block)
    new_reads = _abstract_reads(placement, width, num_chunks, plan.prefill_key_block)
    if plan.static_loops:  # the two lists share their blocks
        new_reads = new_reads._replace(pages=cache_reads.pages)
    return params, tokens, prompts, _abstract_cache(params, num_slots), cache_reads, new_reads


def decode_arguments(params: Params, num_slots: int, num_tokens: int = 0) -> tuple:
    """Returns the shapes of the arguments of `decode` for a full batch."""
    placement = params.placement
    plan = placement.plan
    num_rows = plan.decode_rows[-1] * plan.batch_shards
    num_chunks = plan.decode_rows[-1] // plan.decode_chunk
    per_row = placement.abstract((num_rows,), "int32", ["batch"])
    state = DecodeState(
        cache=_abstract_cache(params, num_slots),
        rows=per_row,
        slots=placement.abstract((num_rows, plan.decode_steps), "int32", ["batch"]),
        lengths=per_row,
        last_ids=per_row,
        remaining=per_row,
    )
    reads = _abstract_reads(placement, num_slots, num_chunks, plan.decode_key_block)
    stop_ids = placement.abstract((2,), "int32")
    return params, state, reads, stop_ids, _abstract_tokens(params, num_tokens)


def _abstract_tokens(params: Params, num_tokens: int) -> jax.ShapeDtypeStruct:
    shape = (max(MIN_TOKENS, num_tokens), params.config.width)
    tokens: jax.ShapeDtypeStruct = params.placement.abstract(shape, "float32")
    return tokens


def _abstract_cache(params: Params, num_slots: int) -> KeyValues:
    shape = cache_shape(params.config, params.placement, num_slots)
    dtype = cache_dtype(params.config, params.placement)
    cached = params.placement.abstract(shape, dtype, CACHE_AXES)
    return KeyValues(keys=cached, values=cached)


def _abstract_reads(
    placement: Placement, num_slots: int, num_chunks: int, block_size: int
) -> Reads:
    num_pools = placement.plan.batch_shards
    label = placement.abstract((num_pools, num_slots), "int32", ["batch"])
    pages_shape = (num_pools, num_chunks, *page_list_shape(num_slots, block_size, placement.plan))
    return Reads(
        labels=KeyLabels(first_row=label, end_row=label, position=label),
        pages=placement.abstract(pages_shape, "int32", ["batch"]),
        num_blocks=placement.abstract((num_chunks,), "int32"),
    )
