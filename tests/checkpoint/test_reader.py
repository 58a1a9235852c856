import json
import pathlib
import shutil

import numpy as np
import pytest
import safetensors.numpy

import dtjax
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.checkpoint.reader import Checkpoint
from dtjax.model.config import parse_config
from dtjax.model.tensors import EMBEDDING
from tests.references import LLAMA3_ROPE


@pytest.fixture
def raw(tiny):
    return json.loads(pathlib.Path(tiny, "config.json").read_text())


def shard_of(folder, key):
    index = json.loads(pathlib.Path(folder, "model.safetensors.index.json").read_text())
    return index["weight_map"][key]


def test_both_spellings_of_rope_load(raw):
    scaling = dict(LLAMA3_ROPE)
    old = raw | {"rope_parameters": None, "rope_theta": scaling.pop("rope_theta")}
    config = parse_config(old | {"rope_scaling": scaling}, "m")
    assert config == parse_config(raw, "m")
    assert (config.rope_theta, config.rope_scaling.factor) == (500000, 8)


@pytest.mark.parametrize(
    "change",
    [
        {"rope_parameters": {"rope_type": "yarn"}},
        {"model_type": "gpt2"},
        {"attention_bias": True},
        {"hidden_act": "gelu"},
        {"quantization_config": {"bits": 4}},
    ],
)
def test_what_the_decoder_cannot_compute_is_refused(raw, change):
    with pytest.raises(dtjax.DtjaxError, match="does not support"):
        parse_config(raw | change, "m")


def test_rows_come_in_the_order_asked(tiny):
    table = safetensors.numpy.load_file(f"{tiny}/{shard_of(tiny, EMBEDDING)}")[EMBEDDING]
    ids = np.array([900, 3, 4, 5, 1023, 0, 4])
    np.testing.assert_array_equal(Checkpoint(tiny).embedding_rows(ids), table[ids])


def test_identity_covers_every_weight_the_template_and_the_type(tiny, tmp_path):
    def identity(dtype="float32"):
        return LanguageModel(Checkpoint(str(folder)), dtjax.ModelSettings(dtype=dtype)).identity

    folder = shutil.copytree(tiny, tmp_path / "model")
    seen = [identity(), identity("bfloat16")]
    shard = folder / shard_of(folder, "model.norm.weight")
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x01")
    seen.append(identity())
    (folder / "chat_template.jinja").write_text("other")
    assert len({*seen, identity()}) == 4
