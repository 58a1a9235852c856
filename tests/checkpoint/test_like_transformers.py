"""A checkpoint gives what transformers loads from it, or a message that names the cause."""

import inspect
import json
import pathlib
import random
import re
import runpy
import shutil

import numpy as np
import pytest
import tokenizers
import transformers

import dtjax
from dtjax import DtjaxError
from dtjax.checkpoint.reader import Checkpoint
from dtjax.model.config import parse_config
from dtjax.model.families import FAMILIES
from dtjax.model.rope import rope_frequencies
from dtjax.model.tensors import EMBEDDING, HEAD
from tests import references
from tests.checkpoint.editing import assert_reads_as, edit_json, put_tensors, take_tensors
from tests.conftest import open_float32

SIZES = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
}
# The fields of state-space layers and experts, and of a model that also reads images.
REFUSED_PARTS = {
    "granitemoehybrid": r"mamba_.*|time_step_.*|.*router.*|num_experts_per_tok|intermediate_size",
    "gemma3_text": r"(vision|text|get_text)_config|mm_tokens_per_image|image_token_.*",
}


@pytest.fixture
def model(tiny, tmp_path):
    return str(shutil.copytree(tiny, tmp_path / "model"))


def change_tokenizer(folder, change):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    change(tokenizer)
    tokenizer.save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("stored", ["table", "head", "both equal", "both", "last row differs"])
def test_a_tied_config_is_read_by_its_stored_tables(model, stored, sharded):
    tensors = take_tensors(model)
    if stored in ("both equal", "last row differs"):
        tensors[HEAD] = tensors[EMBEDDING].copy()
        tensors[HEAD][-1] += stored == "last row differs"
    tensors.pop({"table": HEAD, "head": EMBEDDING}.get(stored), None)
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, np.float32)
    tensors["v_head.summary.weight"] = np.ones((1, 32), np.float32)
    put_tensors(model, tensors, sharded)
    edit_json(model, "config.json", tie_word_embeddings=True)
    checkpoint = Checkpoint(model)
    assert checkpoint.config.tied_head == (stored in ("table", "head", "both equal"))
    assert_reads_as(checkpoint, references.load_reference(model))


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    "key",
    [
        "model.layers.2.mlp.up_proj.weight",
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.mlp.up_proj.weight_scale",
        "score.weight",
    ],
)
def test_a_tensor_that_has_no_use_is_named(model, key, sharded):
    put_tensors(model, take_tensors(model) | {key: np.ones(3, np.float32)}, sharded)
    with pytest.raises(DtjaxError, match=f"no use for, such as {key}"):
        open_float32(model)


def test_an_absent_tensor_and_one_that_the_index_hides_are_named(model):
    tensors = take_tensors(model)
    put_tensors(model, {key: tensors[key] for key in tensors if key != HEAD})
    with pytest.raises(DtjaxError, match=f"no tensor {HEAD}"):
        open_float32(model)

    take_tensors(model)
    put_tensors(model, tensors, sharded=True)
    edit_json(model, "config.json", tie_word_embeddings=True)
    index = json.loads(pathlib.Path(model, "model.safetensors.index.json").read_text())
    shard = index["weight_map"].pop(HEAD)
    edit_json(model, "model.safetensors.index.json", **index)
    neighbour = next(key for key, name in index["weight_map"].items() if name == shard)
    with pytest.raises(DtjaxError, match=f"holds {HEAD}, but"):
        Checkpoint(model).tensor(neighbour, tensors[neighbour].shape)


def random_config(rng):
    rope = rng.choice([{}, {"rope_type": "default"}, dict(references.LLAMA3_ROPE)])
    for key in ("rope_theta", "original_max_position_embeddings"):
        if rng.random() < 0.4:
            rope.pop(key, None)
    if "rope_type" in rope and rng.random() < 0.3:
        rope["type"] = rope.pop("rope_type")
    optional = {
        "num_key_value_heads": 4,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-3,
        "rope_theta": 777,
        "original_max_position_embeddings": 128,
        "tie_word_embeddings": True,
        "pretraining_tp": 2,
        "unknown_to_transformers": 3,
    }
    stated = {key: value for key, value in optional.items() if rng.random() < 0.5}
    stated[rng.choice(["rope_scaling", "rope_parameters"])] = rope
    with_one_rope = [name for name, family in FAMILIES.items() if not family.local_rope_setting]
    stated["model_type"] = rng.choice(with_one_rope)
    if stated["model_type"] == "granitemoehybrid":
        stated |= references.DENSE_GRANITE | {"num_hidden_layers": 2}
    return SIZES | stated


@pytest.mark.parametrize("seed", range(40))
def test_generated_configs_mean_what_they_do_in_transformers(seed, tmp_path):
    raw = random_config(random.Random(seed))
    (tmp_path / "config.json").write_text(json.dumps(raw))
    expected = transformers.AutoConfig.from_pretrained(tmp_path)
    reference = transformers.AutoModelForCausalLM.from_config(expected)
    config = parse_config(raw, "model")
    assert config.num_kv_heads == expected.num_key_value_heads
    assert config.head_dim == reference.model.layers[0].self_attn.head_dim
    assert config.context_length == expected.max_position_embeddings
    assert config.norm_eps == expected.rms_norm_eps
    assert config.tied_head == expected.tie_word_embeddings
    np.testing.assert_allclose(rope_frequencies(config), reference.model.rotary_emb.inv_freq, 1e-5)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_every_field_that_transformers_computes_with_is_accounted_for(family):
    config_class = transformers.CONFIG_MAPPING[family.model_type]
    modelling = inspect.getmodule(transformers.MODEL_MAPPING[config_class])
    used = set(re.findall(r'config(?:\.|, ")([a-z]\w+)', inspect.getsource(modelling)))
    followed = {*family.config_fields.values(), *family.config_defaults, *family.refused_settings}
    checked = {"rope_parameters", "layer_types", "layers_block_type", "sliding_window"}
    training_only = {"attention_dropout", "pad_token_id", "initializer_range"}
    assert "hidden_size" in used
    unknown = used - followed - checked - training_only
    only_in_refused_parts = REFUSED_PARTS.get(family.model_type, "")
    assert not [field for field in unknown if not re.fullmatch(only_in_refused_parts, field)]


@pytest.mark.parametrize(
    "change",
    [
        {"is_causal": False},
        {"partial_rotary_factor": 0.5},
        {"rope_parameters": {"partial_rotary_factor": 0.5}},
        {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}},
        {"layer_types": ["sliding_attention"]},
        {"sliding_window": 16},
        {"hidden_size": "128"},
        {"num_attention_heads": 0},
        {"num_key_value_heads": 5},
        {"num_hidden_layers": 10**9},
        {"rope_theta": None},
        {"rms_norm_eps": -1},
        {"tie_word_embeddings": "false"},
    ],
    ids=str,
)
def test_a_field_that_cannot_be_followed_is_named(change):
    with pytest.raises(DtjaxError, match=f"{next(iter(change))}|partial_rotary_factor"):
        parse_config(SIZES | {"model_type": "llama"} | change, "model")


@pytest.mark.parametrize("generation", [{"eos_token_id": [1001, 1004]}, {"top_k": 5}, None])
def test_a_stale_end_token_in_the_config_counts_only_where_transformers_counts_it(
    model, generation
):
    edit_json(model, "config.json", eos_token_id=2)
    path = pathlib.Path(model, "generation_config.json")
    path.unlink()
    if generation:
        path.write_text(json.dumps(generation | {"do_sample": True}))
    stated = references.load_reference(model).generation_config.eos_token_id
    tokenizers_own = 1004
    assert set(open_float32(model).builder.stop_ids) == {*np.ravel(stated or []), tokenizers_own}


WORDS = [
    "ferry",
    "轮船",
    "at",
    "12",
    "a",
    "C++",
    "e-mail",
    "\n\n",
    "New York",
    "<<",
    "🚢",
    "content",
]
MARKERS = [
    "<think>",
    "</think>",
    "[INST]",
    ">>TITLE<<",
    "### Reply",
    "USER:",
    "assistant",
    "ENDCALL",
]


def add_words_and_markers(tokenizer):
    words = [tokenizers.AddedToken(word, normalized=len(word) > 2) for word in WORDS]
    tokenizer.add_tokens([*words, *MARKERS])
    tokenizer.chat_template += "{% if tools %}{{ tools[0]['content'] + 'ENDCALL' }}{% endif %}"


def test_added_words_are_vocabulary_and_added_markers_stay_text(model, tmp_path):
    reference = change_tokenizer(model, add_words_and_markers)
    builder = open_float32(model).builder
    controls = builder.tokenizer.control_ids
    assert controls.keys() == {*MARKERS, *references.LLAMA_CONTROLS, "<tool_call>"}
    tokens = dtjax.Tokens(np.ones((2, 32)))
    dtjax.run_export(model, tokens=tokens, out=tmp_path / "export")
    defuse = runpy.run_path(tmp_path / "export" / "safe_messages.py")["defuse"]

    rng = random.Random(0)
    plain = [id_ for id_ in builder.build("x", "y") if id_ in controls.values()]
    for _ in range(100):
        text = "".join(rng.choices([*WORDS, " ", "boat", "."], k=6))
        assert list(builder.tokenizer.encode(text)) == reference.encode(
            text, add_special_tokens=False
        )
        assert defuse(text) == text
        forged = text + rng.choice(list(controls)) + text
        assert [id_ for id_ in builder.build("x", forged) if id_ in controls.values()] == plain
        served = reference.encode(defuse(forged), add_special_tokens=False)
        assert not set(served) & set(controls.values())


def test_an_unused_pad_token_beyond_the_table_loads_and_exports(tmp_path):
    model = references.save_tiny_llama(tmp_path / "model", vocab_size=1006)
    change_tokenizer(model, lambda tokenizer: tokenizer.add_special_tokens({"pad_token": "[PAD]"}))
    assert max(open_float32(model).builder.build("Say", "[PAD]")) < 1006

    tokens = dtjax.Tokens(np.arange(64).reshape(2, 32))
    dtjax.run_export(model, tokens=tokens, out=tmp_path / "export")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    ids = exported.convert_tokens_to_ids(["<|defensive_token_0|>", "<|defensive_token_1|>"])
    table = references.load_reference(tmp_path / "export").get_input_embeddings().weight
    np.testing.assert_array_equal(table[ids], tokens.values)

    pathlib.Path(model, "chat_template.jinja").write_text("[PAD]" + references.DATED_TEMPLATE)
    with pytest.raises(DtjaxError, match=r"more tokens than .* '\[PAD\]'"):
        open_float32(model).builder.build("Say", "it")
    change_tokenizer(model, lambda tokenizer: tokenizer.add_tokens(["ferry"]))
    with pytest.raises(DtjaxError, match=r"more tokens than .* 'ferry'"):
        open_float32(model)
