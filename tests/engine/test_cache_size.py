import types

import pytest

from dtjax.engine.cache_size import affordable_slots
from dtjax.engine.decoding import decode, prefill
from dtjax.engine.programs import decode_arguments, prefill_arguments
from dtjax.model.weights import abstract_params
from dtjax.runtime import device, sharding
from tests.shapes import LLAMA_8B


@pytest.mark.parametrize("num_models", [1, 2])
def test_the_cache_leaves_memory_for_a_teacher_and_the_logits(num_models, monkeypatch):
    plan = device.device_plan(types.SimpleNamespace(platform="gpu"))
    memory = 40 * 10**9
    monkeypatch.setattr(sharding, "device_plan", lambda _: plan)
    monkeypatch.setattr(device, "memory_bytes", lambda _: memory)
    params = abstract_params(LLAMA_8B, sharding.place({"data": 1}, LLAMA_8B))
    weight_bytes = params.bytes_per_device

    num_slots = affordable_slots(params, other_bytes=(num_models - 1) * weight_bytes)

    cache_bytes = num_slots * 2 * 32 * 8 * 128 * 2
    logits_bytes = 4 * plan.decode_rows[-1] * LLAMA_8B.vocab_size
    spare_bytes = memory - num_models * weight_bytes - logits_bytes
    assert spare_bytes / 3 < cache_bytes < spare_bytes / 2


@pytest.mark.slow
def test_a_longer_prompt_needs_no_more_working_memory(tiny_target):
    params = tiny_target.model.params

    def working_bytes(num_slots):
        programs = [
            prefill.lower(*prefill_arguments(params, 0, num_slots)),
            decode.lower(*decode_arguments(params, num_slots)),
        ]
        return max(program.compile().memory_analysis().temp_size_in_bytes for program in programs)

    assert working_bytes(32_768) < 1.5 * working_bytes(2048)
