"""Every row of the table of families, against transformers."""

import dataclasses
import json
import pathlib

import jax
import numpy as np
import peft
import pytest
import torch
import transformers

import dtjax
from dtjax import DtjaxError
from dtjax.checkpoint.reader import Checkpoint
from dtjax.engine.engine import Request
from dtjax.model.config import parse_config
from dtjax.model.families import FAMILIES
from dtjax.runtime import device
from dtjax.train import start
from dtjax.train.batches import labelled_batches
from dtjax.train.labels import Label
from dtjax.train.loss import loss
from tests import references
from tests.checkpoint.editing import IDS, assert_reads_as
from tests.checkpoint.test_lora import save_adapter
from tests.conftest import open_float32, slow_except
from tests.generating import generate
from tests.model.test_parity import assert_same_logits, mixed_prompts, soft_tokens

WINDOW = 12  # shorter than every prompt
MULTIPLIERS = {
    "embedding_multiplier": 12,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.263,
    "logits_scaling": 3,
}
# With these, whatever sets a family apart changes its logits.
SETTINGS = {
    "qwen3": {"head_dim": 16},
    # With fewer layers, the windows would not carry anything from the tokens to the answer.
    "mistral": {"sliding_window": WINDOW, "num_hidden_layers": 12},
    "granite": MULTIPLIERS,
    "granitemoehybrid": MULTIPLIERS | references.DENSE_GRANITE | {"shared_intermediate_size": 48},
    "gemma3_text": {
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "num_hidden_layers": 3,
        "sliding_window": WINDOW,
        "sliding_window_pattern": 2,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    },
}
SIZES = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,  # the default number of KV heads of every family divides this
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A tiny checkpoint of each family."""
    tokenizer = references.tiny_tokenizer()
    return {
        name: references.save_tiny_llama(
            tmp_path_factory.mktemp(name),
            tokenizer=tokenizer,
            family=name,
            **SETTINGS.get(name, {}),
        )
        for name in FAMILIES
    }


def branching_prompts(target):
    """Prompts that share starts, so that columns and positions differ in their packed row."""
    first, second, third = mixed_prompts(target)[:3]
    assert min(map(len, (first, second, third))) > 2 * WINDOW
    return [first, second, (*first[:-9], *third[-20:])]


def assert_same_answers(target, reference, prompts, new_tokens):
    tokens, stop_ids = soft_tokens(target, 5), target.builder.stop_ids
    requests = [Request(prompt, new_tokens) for prompt in prompts]
    done = sorted(generate(target.model.params, tokens, requests, stop_ids), key=lambda c: c.index)
    expected = references.greedy(reference, tokens, prompts, new_tokens, stop_ids)
    assert [completion.ids for completion in done] == expected


def assert_same_loss_and_gradient(target, reference, prompts):
    tokens, answer = soft_tokens(target, 5), (7, 300, 41)
    leaf = torch.tensor(tokens, requires_grad=True)
    expected = 0
    for prompt in prompts:
        embedded = references.embed(reference, leaf, prompt + answer[:-1])
        logits = reference(inputs_embeds=embedded[None]).logits[0, -len(answer) :]
        expected += torch.nn.functional.cross_entropy(logits, torch.tensor(answer)) / len(prompts)
    expected.backward()

    examples = [(prompt, Label.certain(answer)) for prompt in prompts]
    (batch,) = labelled_batches(examples, 5, target.model.placement.plan)
    value, gradient = jax.value_and_grad(loss)(tokens, target.model.params, batch)
    assert value == pytest.approx(expected.item(), rel=1e-4)
    assert np.linalg.norm(gradient - leaf.grad.numpy()) < 1e-3 * np.linalg.norm(leaf.grad)


@pytest.mark.parametrize("name", slow_except(FAMILIES, "granitemoehybrid", "gemma3_text"))
def test_logits_and_answers_match_transformers(name, saved):
    assert json.loads(pathlib.Path(saved[name], "config.json").read_text())["model_type"] == name
    target, reference = open_float32(saved[name]), references.load_reference(saved[name])
    prompts = branching_prompts(target)
    assert_same_logits(target, reference, prompts, 5)
    assert_same_answers(target, reference, prompts, WINDOW + 4)


@pytest.mark.parametrize(
    "name", slow_except(["qwen3", "mistral", "granitemoehybrid", "gemma3_text"], "granitemoehybrid")
)
def test_loss_and_gradient_match_transformers(name, saved):
    target, reference = open_float32(saved[name]), references.load_reference(saved[name])
    assert_same_loss_and_gradient(target, reference, branching_prompts(target))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["granitemoehybrid", "gemma3_text"])
def test_the_plan_of_a_gpu_matches_transformers(name, saved, monkeypatch):
    """Its blocks are short here, so that these prompts need several."""
    plan = dataclasses.replace(
        device._GPU,
        prefill_widths=(32, 32),
        prefill_chunk=16,
        prefill_key_block=16,
        decode_key_block=16,
        query_block=128,
        loss_chunk=4,
    )
    monkeypatch.setattr(device, "_CPU", plan)
    target, reference = open_float32(saved[name]), references.load_reference(saved[name])
    prompts = branching_prompts(target)
    assert_same_answers(target, reference, prompts, WINDOW + 4)
    assert_same_loss_and_gradient(target, reference, prompts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("granitemoehybrid", {"position_embedding_type": "nope", "tie_word_embeddings": True}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"] * 6, "head_dim": 8}),
    ],
    ids=["no RoPE", "a window in some layers"],
)
def test_variants_match_transformers(name, change, tmp_path):
    folder = references.save_tiny_llama(tmp_path, family=name, **SETTINGS[name] | change)
    target = open_float32(folder)
    assert_same_logits(target, references.load_reference(folder), branching_prompts(target), 5)


@pytest.mark.real_model
def test_the_real_granite_matches_transformers(monkeypatch):
    # Huge random tokens break this model, and magnify float32's rounding along the way.
    monkeypatch.setattr(start, "_START_PER_DEVIATION", 1)
    target, reference = (
        open_float32(references.GRANITE),
        references.load_reference(references.GRANITE),
    )
    prompts = [target.builder.build("Name the capital.", "France")]
    assert_same_logits(target, reference, prompts, 5)
    assert_same_loss_and_gradient(target, reference, prompts)
    assert_same_answers(target, reference, prompts, 8)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize(
    "name", slow_except(["granitemoehybrid", "gemma3_text"], "granitemoehybrid")
)
def test_both_exports_multiply_the_tokens_as_a_row_of_the_table(name, saved, tmp_path):
    values = np.random.default_rng(0).normal(0, 0.2, (3, 32)).astype(np.float32)
    for form in ("hf", "peft"):
        settings = dtjax.ExportSettings(format=form)
        dtjax.run_export(
            saved[name], tokens=dtjax.Tokens(values), out=tmp_path / form, export=settings
        )
    reference = references.load_reference(saved[name])
    embedded = references.embed(reference, values, IDS[0].tolist())
    expected = reference(inputs_embeds=embedded[None]).logits

    baked = references.load_reference(tmp_path / "hf")
    with_tokens = torch.cat([torch.tensor([[1024, 1025, 1026]]), IDS], dim=1)
    np.testing.assert_allclose(baked(with_tokens).logits[..., :1024], expected, atol=1e-4)
    adapted = peft.PeftModel.from_pretrained(reference, tmp_path / "peft")
    np.testing.assert_allclose(adapted(input_ids=IDS).logits.detach(), expected[:, 3:], atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("granitemoehybrid", {}),
        ("granitemoehybrid", {"target_modules": ["input_linear"], "use_dora": True}),
        ("gemma3_text", {"target_modules": ["embed_tokens", "up_proj"]}),
    ],
    ids=str,
)
def test_an_adapter_merges_as_in_peft(name, options, saved, tmp_path):
    tuned = save_adapter(saved[name], tmp_path, **options)
    assert_reads_as(Checkpoint(str(tmp_path)), tuned)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_each_refused_setting_is_named(family):
    accepted = {"model_type": family.model_type, **SIZES, **SETTINGS.get(family.model_type, {})}
    assert parse_config(accepted, "model").family is family
    for setting in family.refused_settings:
        with pytest.raises(DtjaxError, match=f"sets {setting}, which dtjax does not support"):
            parse_config(accepted | {setting: 1}, "model")


@pytest.mark.parametrize("name", FAMILIES)
def test_absent_settings_mean_what_they_do_in_transformers(name):
    raw = SIZES | {"num_hidden_layers": 7}
    if name == "granitemoehybrid":
        raw |= {"layer_types": ["attention"] * 7, "num_local_experts": 0}
    filled_in = transformers.AutoConfig.for_model(name, **raw).to_dict()
    assert parse_config(raw | {"model_type": name}, "m") == parse_config(filled_in, "m")


def test_gemma_is_read_as_transformers_4_wrote_it():
    raw = SIZES | {
        "model_type": "gemma3_text",
        "rope_theta": 5e5,
        "rope_local_base_freq": 500,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window_pattern": 2,
    }
    config = parse_config(raw, "m")
    assert config == parse_config(transformers.AutoConfig.for_model(**raw).to_dict(), "m")
    assert (config.rope_theta, config.local_rope_theta, config.local_layers) == (5e5, 500, (0,))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("granitemoehybrid", {"layer_types": ["attention", "mamba"]}, "state-space"),
        ("granitemoehybrid", {"layer_types": ["linear_attention"] * 2}, "state-space"),
        ("granitemoehybrid", {"layer_types": None}, "state-space"),
        ("granitemoehybrid", {"num_local_experts": 4}, "mixture-of-experts"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granitemoehybrid", {"logits_scaling": 0}, "logits_scaling cannot be 0"),
        ("qwen3_moe", {"num_experts": 128}, "mixture-of-experts"),
        ("mixtral", {"num_local_experts": 8}, "mixture-of-experts"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("mistral", {"sliding_window": -1}, "sliding_window cannot be -1"),
        ("gemma3_text", {"sliding_window": None}, "sliding_window cannot be None"),
        ("gemma3_text", {"sliding_window_pattern": 0}, "sliding_window_pattern cannot be 0"),
        ("gemma3_text", {"layer_types": ["sliding_attention"]}, "layer_types cannot be"),
        ("gemma3_text", {"layer_types": ["chunked_attention"] * 3}, "layer_types other than"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "activation 'gelu'"),
        ("gemma3_text", {"query_pre_attn_scalar": None}, "query_pre_attn_scalar cannot be"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters"),
        ("gemma3_text", {"rope_scaling": {"rope_type": "yarn"}}, "'yarn' RoPE"),
    ],
    ids=str,
)
def test_what_cannot_be_computed_is_named(name, change, message):
    with pytest.raises(DtjaxError, match=message):
        parse_config({"model_type": name} | SIZES | SETTINGS.get(name, {}) | change, "model")


def test_a_gemma_that_reads_images_is_refused_with_a_cure_that_works(tmp_path):
    small = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=SIZES | {"head_dim": 4},
        vision_config=small | {"num_hidden_layers": 1, "image_size": 32},
        mm_tokens_per_image=4,
    )
    whole = transformers.Gemma3ForConditionalGeneration(config).eval()
    whole.save_pretrained(tmp_path / "whole")
    with pytest.raises(DtjaxError, match="also reads images"):
        Checkpoint(str(tmp_path / "whole"))
    references.tiny_tokenizer(["a"]).save_pretrained(tmp_path / "whole")
    manual = (references.ROOT / "docs" / "reference.md").read_text()
    cure = manual.partition("## Models")[2].partition("```python")[2].partition("```")[0]
    names = {"name": tmp_path / "whole", "folder": tmp_path / "text"}
    exec(cure, names | {"torch": torch, "transformers": transformers})
    assert_reads_as(Checkpoint(str(tmp_path / "text")), whole)
