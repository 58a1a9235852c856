import json

import numpy as np
import peft
import pytest
import torch
import transformers

import dtjax
from dtjax.checkpoint.reader import Checkpoint
from dtjax.model.tensors import stored_shapes
from tests import references

IDS = torch.tensor([[1000, *range(3, 30)]])


def save_adapter(base, folder, grow=0, **options):
    model = references.load_reference(base)
    if grow:
        model.resize_token_embeddings(model.config.vocab_size + grow, mean_resizing=False)
    torch.manual_seed(0)
    options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options
    tuned = peft.get_peft_model(model, peft.LoraConfig(**options))
    for weight in tuned.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    tuned.save_pretrained(folder)
    return tuned.eval()


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return references.save_tiny_llama(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("base", ["tiny", "tied"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 3}},
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "v_proj"]},
        {"modules_to_save": ["embed_tokens", "lm_head", "norm"], "grow": 3},
    ],
    ids=str,
)
def test_merged_weights_compute_what_peft_does(request, base, options, tmp_path):
    tuned = save_adapter(request.getfixturevalue(base), tmp_path, **options)
    checkpoint = Checkpoint(str(tmp_path))
    changes = {
        "vocab_size": checkpoint.config.vocab_size,
        "tie_word_embeddings": checkpoint.config.tied_head,
    }
    merged = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**checkpoint.raw_config | changes)
    )
    for key, shape in stored_shapes(checkpoint.config).items():
        merged.get_parameter(key).data = torch.tensor(checkpoint.tensor(key, shape))
    with torch.no_grad():
        np.testing.assert_allclose(merged(IDS).logits, tuned(IDS).logits, atol=1e-3)


def test_an_adapter_is_a_model_to_every_command(tiny, tiny_tokens, tmp_path):
    adapter, options = tmp_path / "adapter", {"instruction": "Sum up.", "input": "A cat sat."}
    save_adapter(tiny, adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    references.tiny_tokenizer().save_pretrained(tmp_path / "merged")
    short = {"generation": dtjax.GenerateSettings(max_new_tokens=12), **options}
    answers = [
        dtjax.run_generate(m, tokens=tiny_tokens, **short)
        for m in (adapter, tmp_path / "merged", tiny)
    ]
    assert answers[0] == answers[1] != answers[2]
    dtjax.run_export(adapter, tokens=tiny_tokens, out=tmp_path / "export")
    assert dtjax.run_generate(tmp_path / "export", **short) == answers[0]
    assert Checkpoint(str(adapter)).weights_digest != Checkpoint(tiny).weights_digest


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "uses IA3"),
        ({"init_lora_weights": "pissa"}, "uses pissa"),
        ({"base_model_name_or_path": "/moved/away"}, "put its folder in adapter_config.json"),
    ],
)
def test_adapters_that_cannot_be_merged_say_why(tiny, tmp_path, change, message):
    save_adapter(tiny, tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(dtjax.DtjaxError, match=message):
        Checkpoint(str(tmp_path))
