"""Every row of the table of families, against transformers."""

import json
import pathlib

import pytest
import transformers

from dtjax import DtjaxError
from dtjax.model.config import parse_config
from dtjax.model.families import FAMILIES
from dtjax.sampling.scheduler import Request, generate
from tests import references
from tests.conftest import open_float32
from tests.model.test_parity import assert_same_logits, mixed_prompts

SIZES = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,  # the default number of KV heads of every family divides this
}


def refused_defaults_turned_off(family):
    return {name: None for name in family.refused_settings if family.config_defaults.get(name)}


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_logits_and_answers_match_transformers(family, tmp_path):
    settings = refused_defaults_turned_off(family)
    folder = references.save_tiny_llama(tmp_path, family=family.model_type, **settings)
    saved = json.loads(pathlib.Path(folder, "config.json").read_text())
    assert saved["model_type"] == family.model_type
    target = open_float32(folder)
    reference = references.load_reference(folder)
    prompts = mixed_prompts(target)[:3]

    assert_same_logits(target, reference, prompts, 5)
    (completion,) = generate(target.model.params, None, [Request(prompts[0], 8)], [1001])
    assert [completion.ids] == references.greedy(reference, None, prompts[:1], 8, [1001])


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_each_refused_setting_is_named(family):
    accepted = {"model_type": family.model_type, **SIZES, **refused_defaults_turned_off(family)}
    assert parse_config(accepted, "model").family is family
    for setting in family.refused_settings:
        with pytest.raises(DtjaxError, match=f"sets {setting}, which dtjax does not support"):
            parse_config(accepted | {setting: 1}, "model")


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_absent_settings_mean_what_they_do_in_transformers(model_type):
    raw = SIZES | {"sliding_window": None}
    filled_in = transformers.AutoConfig.for_model(model_type, **raw).to_dict()
    assert parse_config(raw | {"model_type": model_type}, "m") == parse_config(filled_in, "m")


def test_mistral_has_a_sliding_window_unless_its_config_says_otherwise():
    assert transformers.MistralConfig().sliding_window
    with pytest.raises(DtjaxError, match="sets sliding_window"):
        parse_config(SIZES | {"model_type": "mistral"}, "model")
