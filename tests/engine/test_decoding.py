import chex
import jax
import numpy as np
import pytest

import dtjax
from dtjax.engine import decoding, steps
from dtjax.engine.engine import Request
from dtjax.engine.kv_cache import empty_cache
from dtjax.engine.paged_attention import Reads, blank_labels
from dtjax.runtime.packing import empty_batch
from dtjax.train.loss import LabelledBatch, Targets
from tests.generating import generate


def test_prefill_and_decode_are_traced_once_for_any_small_job(tiny_target, monkeypatch):
    chex.clear_trace_counter()
    prefill = chex.assert_max_traces(decoding.prefill.__wrapped__, n=1)
    decode = chex.assert_max_traces(decoding.decode.__wrapped__, n=1)
    monkeypatch.setattr(steps, "prefill", jax.jit(prefill))
    monkeypatch.setattr(steps, "decode", jax.jit(decode))
    params = tiny_target.model.params

    for num_tokens, prompt_lengths, answer_length in [(0, [9], 3), (5, [20, 31], 8), (2, [70], 5)]:
        tokens = np.ones((num_tokens, params.config.width)) if num_tokens else None
        requests = [Request(tuple(range(length)), answer_length) for length in prompt_lengths]
        completions = generate(params, tokens, requests, [params.config.vocab_size])
        assert [len(done.ids) for done in completions] == [answer_length] * len(requests)

    # The counter does notice a new shape.
    with pytest.raises(AssertionError, match="traced > 1 times"):
        list(generate(params, None, [Request(tuple(range(1000)), 1)], [params.config.vocab_size]))


def test_wrong_shapes_are_caught_at_the_borders(tiny_target):
    params = tiny_target.model.params
    tokens = np.zeros((5, params.config.width), np.float32)
    batch = empty_batch(1, 8)
    cache = empty_cache(params.config, params.placement, 16)
    four = np.zeros(4, np.int32)
    # One probability for each position would broadcast silently against two ids.
    targets = Targets(four, np.zeros((4, 2), np.int32), np.ones((4, 1)), np.int32(4))
    state = decoding.DecodeState(cache, four, np.zeros((4, 2), np.int32), four, four, four[:1])
    reads = Reads(blank_labels(1, 16), np.zeros((1, 1, 1, 1), np.int32), four[:1])
    prompts = decoding.PromptTokens(batch.ids, batch.ids, batch.ids, four)

    with pytest.raises(AssertionError, match="assert_shape"):
        dtjax.forward(params, tokens[:, :1], batch)
    with pytest.raises(AssertionError, match="assert_equal_shape"):
        dtjax.loss(tokens, params, LabelledBatch(batch, targets))
    with pytest.raises(AssertionError, match="assert_shape"):
        decoding.prefill(params, tokens, prompts, cache, reads, reads)
    with pytest.raises(AssertionError, match="assert_shape"):
        decoding.decode(params, state, reads, four)
