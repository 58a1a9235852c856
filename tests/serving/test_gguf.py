"""llama.cpp computes from an exported GGUF file what transformers computes from the model."""

import numpy as np
import pytest
import tokenizers
import torch

from dtjax import DtjaxError
from dtjax.export.gguf_file import ARCHITECTURES
from dtjax.model.families import FAMILIES
from tests import llama_cpp, references
from tests.model.test_families import SETTINGS
from tests.serving import models

IDS = list(range(300, 340))


def test_every_family_has_an_architecture():
    assert ARCHITECTURES.keys() == FAMILIES.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [*((family, "float32", 0.02) for family in FAMILIES), ("llama", "bfloat16", 0.2)],
)
def test_the_next_tokens_chances_are_those_of_transformers(family, dtype, tolerance, tmp_path):
    settings = SETTINGS.get(family, {})
    if family == "mistral":  # llama.cpp is given no more context than the window
        settings = settings | {"sliding_window": 512}
    if family in ("qwen2", "qwen3"):
        settings = settings | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    model = references.save_tiny_llama(tmp_path / "model", family=family, **settings)
    tokens, _ = models.export(model, tmp_path / "export", "gguf", dtype)
    reference = references.load_reference(model)
    embedded = references.embed(reference, torch.tensor(tokens.values), IDS)
    logits = reference(inputs_embeds=embedded[None], use_cache=False).logits[0, -1].numpy()

    with llama_cpp.serve(tmp_path / "export" / "model.gguf", "--flash-attn", "off") as server:
        request = {"n_predict": 1, "n_probs": 20, "logit_bias": [[IDS[0], 100]]}
        reply = server.post("/completion", prompt=[*models.PREFIX, *IDS], **request)
    likeliest = reply["completion_probabilities"][0]["top_logprobs"]
    served = np.array([token["logprob"] for token in likeliest])
    expected = logits[[token["id"] for token in likeliest]]
    np.testing.assert_allclose(served - served[0], expected - logits.max(), atol=tolerance)


def test_a_tokenizer_that_llama_cpp_would_split_otherwise_is_refused(tmp_path):
    tokenizer = references.tiny_tokenizer()
    steps = [tokenizers.pre_tokenizers.Punctuation(), tokenizer.backend_tokenizer.pre_tokenizer]
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    model = references.save_tiny_llama(tmp_path / "model", tokenizer=tokenizer)
    with pytest.raises(DtjaxError, match="; export with --format hf, and convert"):
        models.export(model, tmp_path / "export", "gguf")
