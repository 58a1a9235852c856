"""The decoder against transformers, in float32."""

import numpy as np
import pytest
import torch

from dtjax import AdaptSettings
from dtjax.data.builtin import builtin_tasks
from dtjax.defense.defense import with_soft_tokens
from dtjax.engine.engine import Request
from dtjax.model.decoder import forward
from dtjax.runtime.packing import pack
from dtjax.train.start import random_start
from tests import references
from tests.conftest import open_float32
from tests.generating import generate


def mixed_prompts(target):
    by_length = sorted(builtin_tasks(), key=lambda task: len(task.input))
    return [target.builder.build(t.instruction, t.input) for t in by_length[:960:50]]


def soft_tokens(target, count):
    return random_start(target.model.checkpoint, AdaptSettings()) if count else None


def assert_same_logits(target, reference, prompts, count):
    tokens = soft_tokens(target, 5)
    for packed in pack(
        [with_soft_tokens(count, prompt) for prompt in prompts], target.model.placement.plan
    ):
        logits = np.asarray(forward(target.model.params, tokens, packed.batch))
        logits = logits.reshape(-1, logits.shape[-1])
        for index, places in packed.places.items():
            embedded = references.embed(reference, tokens[:count], prompts[index])
            expected = reference(inputs_embeds=embedded[None]).logits[0]
            np.testing.assert_allclose(logits[places], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("count", [0, 5])
def test_packed_logits_match_each_prompt_alone(pair, count):
    prompts = mixed_prompts(pair[0])
    branch = (*prompts[19][:-9], *prompts[3][-20:])
    assert_same_logits(*pair, [prompts[0], prompts[7], prompts[19], branch, prompts[7]], count)


@pytest.mark.parametrize("count", [0, 5])
def test_greedy_tokens_match(pair, count):
    target, reference = pair
    prompts, tokens = mixed_prompts(target), soft_tokens(target, count)
    assert len(prompts) == 20
    stop_ids = target.builder.stop_ids
    done = generate(target.model.params, tokens, [Request(p, 32) for p in prompts], stop_ids)
    ours = [completion.ids for completion in sorted(done, key=lambda c: c.index)]
    assert ours == references.greedy(reference, tokens, prompts, 32, stop_ids)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16, "tie_word_embeddings": True},
        {"head_dim": 16, "num_key_value_heads": 4, "rope_parameters": {"rope_theta": 1e4}},
        {"family": "qwen2", "tie_word_embeddings": True, "rope_parameters": {"rope_theta": 1e6}},
        # Falcon3: heads that are wider in all than the model, in groups of three.
        {
            "num_attention_heads": 6,
            "hidden_size": 36,
            "head_dim": 16,
            "rope_parameters": {"rope_theta": 1000042},
        },
    ],
)
def test_other_storage_types_and_shapes(tmp_path, variant):
    folder = references.save_tiny_llama(tmp_path, **variant)
    target = open_float32(folder)
    reference, prompts = references.load_reference(folder), mixed_prompts(target)[:3]
    assert_same_logits(target, reference, prompts, 5)
    done = generate(target.model.params, None, [Request(prompts[0], 8)], [1001])
    assert [c.ids for c in done] == references.greedy(reference, None, prompts[:1], 8, [1001])
