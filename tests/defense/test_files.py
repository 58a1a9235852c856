import hashlib
import json
import pathlib

import numpy as np
import pytest
import safetensors.numpy

from dtjax import DtjaxError, Tokens
from dtjax.base import pins
from dtjax.chat.templates import PLAIN, recorded_template
from dtjax.defense import published
from dtjax.defense.loading import load_tokens
from tests.references import ROOT

FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "tokens-v1.safetensors"


def test_format_1_opens_whole_and_survives_saving(tmp_path):
    Tokens.load(FIXTURE).save(tmp_path / "tokens.safetensors")
    for tokens in (Tokens.load(FIXTURE), Tokens.load(tmp_path)):
        fields = dict(vars(tokens))
        assert fields.pop("values").tolist() == [[0, 1, 2], [3, 4, 5]]
        assert fields == {
            "model": "org/model",
            "revision": "abc",
            "fingerprint": "f00d",
            "layout": "llama3",
            "licence": "CC-BY-NC-4.0",
            "history": ({"method": "adapt", "contaminated": True},),
            "trained_rows": {"0123456789ab"},
            "prompt_template": "",
            "trust": "user",
            "placement": "front",
        }
        assert tokens.contaminated


def test_format_3_records_the_policy_and_survives_saving(tmp_path):
    Tokens.load(FIXTURE.with_name("tokens-v3.safetensors")).save(tmp_path / "tokens.safetensors")
    tokens = Tokens.load(tmp_path)
    assert (tokens.trust, tokens.values.tolist()) == ("tools", [[0, 1, 2], [3, 4, 5]])
    assert tokens.placement == "front"


def test_format_4_records_the_placement_and_survives_saving(tmp_path):
    Tokens.load(FIXTURE.with_name("tokens-v4.safetensors")).save(tmp_path / "tokens.safetensors")
    tokens = Tokens.load(tmp_path)
    assert (tokens.placement, tokens.values.tolist()) == ("data", [[0, 1, 2], [3, 4, 5]])
    assert b'"format_version":"4"' in (tmp_path / "tokens.safetensors").read_bytes()


def test_a_transposed_array_is_saved_correctly(tmp_path):
    values = np.arange(6.0).reshape(3, 2).T
    Tokens(values).save(tmp_path / "t")
    np.testing.assert_array_equal(safetensors.numpy.load_file(tmp_path / "t")["tokens"], values)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FIXTURE.read_bytes()[:-3], "truncated"),
        (b"", "truncated"),
        (safetensors.numpy.save({"other": np.ones((5, 4))}), "tensor 'tokens'"),
        (safetensors.numpy.save({"tokens": np.full((5, 4), np.nan)}), "not finite"),
        (safetensors.numpy.save({"tokens": np.ones((65, 4))}), "k from 1 to 64"),
        (safetensors.numpy.save({"tokens": np.ones(4)}), "shape"),
        (safetensors.numpy.save({"tokens": np.ones((5, 4))}, {"format_version": "5"}), "newer"),
        (safetensors.numpy.save({"tokens": np.ones((5, 4))}, {"placement": "end"}), "placement"),
    ],
    ids=range(8),
)
def test_bad_files_are_refused(tmp_path, content, message):
    (tmp_path / "t").write_bytes(content)
    with pytest.raises(DtjaxError, match=message):
        Tokens.load(tmp_path / "t")


def test_an_entry_is_picked_by_id_folder_name_or_suffix(tmp_path):
    path = tmp_path / "defensivetokens.json"
    path.write_text(json.dumps({published.LLAMA_3: [[1, 2]], published.LLAMA_3_1: [[3, 4]]}))
    tokens = load_tokens(path, ["/models/Meta-Llama-3.1-8B-Instruct/"])
    assert tokens.values.tolist() == [[3, 4]]
    assert (tokens.layout, tokens.licence) == ("llama3", "CC-BY-NC-4.0")
    assert load_tokens(f"{path}#{published.LLAMA_3}", ["mine"]).values.tolist() == [[1, 2]]
    with pytest.raises(DtjaxError, match="no tokens for mine"):
        load_tokens(path, ["mine"])


def test_the_published_tokens_load(public_data):
    path = public_data / "defensivetokens.json"
    assert hashlib.sha256(path.read_bytes()).hexdigest() == pins.PINS[path.name].sha256
    norms = [load_tokens(path, [m]).norms.mean() for m in (published.LLAMA_3, published.LLAMA_3_1)]
    assert norms == pytest.approx([83.02, 85.35], abs=0.005)
    assert all(load_tokens(path, [model]).layout for model in json.loads(path.read_text()))


def test_a_version_2_file_keeps_its_prompt_template(tmp_path):
    tokens = Tokens.load(ROOT / "tests" / "fixtures" / "tokens-v2.safetensors")
    assert recorded_template(tokens.prompt_template) == PLAIN
    tokens.save(tmp_path / "again")
    assert Tokens.load(tmp_path / "again").prompt_template == tokens.prompt_template
    assert b'"format_version":"4"' in (tmp_path / "again").read_bytes()
