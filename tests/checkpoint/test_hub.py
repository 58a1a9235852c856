"""huggingface_hub's real client, against a Hub on loopback."""

import pathlib
import time

import huggingface_hub
import peft
import pytest
from huggingface_hub import constants

import dtjax
from dtjax.checkpoint.reader import Checkpoint
from dtjax.model.tensors import EMBEDDING
from tests import references
from tests.checkpoint import mock_hub
from tests.checkpoint.test_reader import shard_of
from tests.runs.test_nothing_left_or_lost import files_of_at_most


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with mock_hub.serving() as hub:
        hub.models["org/model"] = tiny
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # the client's pauses between tries
        yield hub


def identity(model):
    """Reads every file that a command needs."""
    checkpoint = Checkpoint(str(model))
    return checkpoint.tokenizer_digest(), checkpoint.eos_ids(), checkpoint.weights_digest


def test_transfer_fetches_only_the_shard_with_the_table(hub, tiny, tiny_tokens, tmp_path):
    dtjax.run_transfer("org/model", tokens=tiny_tokens, out=tmp_path / "out")
    fetched = [name for method, name, _ in hub.requests if method == "GET"]
    assert len(list(pathlib.Path(tiny).glob("*.safetensors"))) > 2
    assert [name for name in fetched if name.endswith("tensors")] == [shard_of(tiny, EMBEDDING)]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("org/gated", "gated; accept its terms"),
        ("org/absent", "check the name"),
        ("./no/such/folder", "is not a folder"),
        ("org/model@v9", "no revision 'v9'"),
        ("org/empty", "has no config.json"),
    ],
)
def test_refusals_name_their_cure(hub, tmp_path, model, message):
    hub.models["org/empty"] = tmp_path
    with pytest.raises(dtjax.DtjaxError, match=message):
        Checkpoint(model)


def test_a_connection_that_drops_twice_is_taken_up_again(hub, tiny):
    hub.drops = 2
    assert identity("org/model") == identity(tiny)
    assert hub.drops == 0


def test_a_connection_that_keeps_dropping_names_the_shard(hub, tiny):
    hub.drops = 1000
    with pytest.raises(dtjax.DtjaxError, match=r"of model-00001.* failed .*check the connection"):
        identity("org/model")
    hub.drops = 0
    assert identity("org/model") == identity(tiny)


def test_a_full_disk_is_named(hub, tiny, tmp_path):
    checkpoint = Checkpoint("org/model")
    with pytest.raises(dtjax.DtjaxError, match="free some space") as error, files_of_at_most(4096):
        _ = checkpoint.weights_digest
    assert str(tmp_path / "hub") in str(error.value)
    assert identity("org/model") == identity(tiny)


@pytest.mark.parametrize("outage", ["silent", "refused", 503, 429])
@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_cached_model_needs_no_hub(hub, tiny, capsys, outage, is_mirror):
    hub.is_mirror = is_mirror
    assert identity("org/model") == identity(tiny)
    hub.requests.clear()
    hub.outage = outage
    if outage == "refused":
        hub.shutdown()
        hub.server_close()
    assert identity("org/model") == identity(tiny)
    assert len(hub.requests) == (outage != "refused")  # it is asked once, and never again
    assert "the Hub does not answer" in capsys.readouterr().err


def test_a_cached_adapter_needs_no_hub(hub, tiny, tmp_path):
    adapter = peft.get_peft_model(references.load_reference(tiny), peft.LoraConfig(r=1))
    adapter.save_pretrained(tmp_path / "adapter")
    hub.models["org/adapter"] = tmp_path / "adapter"
    online = identity("org/adapter")
    hub.outage = 503
    assert identity("org/adapter") == online


def test_offline_mode_asks_nothing(hub, tiny, monkeypatch):
    identity("org/model")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert identity("org/model") == identity(tiny)
    assert not hub.requests


def test_a_half_cached_model_says_what_it_lacks(hub):
    huggingface_hub.hf_hub_download("org/model", "config.json")
    hub.outage = 503
    with pytest.raises(dtjax.DtjaxError, match="not in the cache, and the Hub is out of reach"):
        _ = Checkpoint("org/model").weights_digest


def test_an_outage_after_opening_never_makes_a_file_seem_absent(hub):
    checkpoint = Checkpoint("org/model")
    hub.outage = 503
    with pytest.raises(dtjax.DtjaxError, match=r"download of generation_config\.json"):
        checkpoint.eos_ids()
