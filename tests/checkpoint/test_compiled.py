"""Weights saved after torch.compile are the same weights, under longer keys."""

import re
import shutil

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch

from dtjax import DtjaxError
from dtjax.checkpoint.reader import Checkpoint
from dtjax.model.tensors import EMBEDDING, stored_shapes
from tests import references
from tests.checkpoint.editing import assert_reads_as, edit_json, put_tensors, take_tensors
from tests.checkpoint.test_lora import save_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def compiled(module):
    return torch.compile(module, backend="eager")


def compile_layers(model):
    for number, layer in enumerate(model.model.layers):
        model.model.layers[number] = compiled(layer)
    return model


def assert_same_weights(folder, plain_folder):
    read, plain = Checkpoint(str(folder)), Checkpoint(str(plain_folder))
    assert read.config == plain.config
    for key, shape in stored_shapes(plain.config).items():
        np.testing.assert_array_equal(read.tensor(key, shape), plain.tensor(key, shape))


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "modules_to_save": ["lm_head"]}])
@pytest.mark.parametrize("part", ["whole", "layers"])
def test_a_compiled_adapter_gives_the_plain_one_s_weights(tiny, tmp_path, part, options):
    tuned = save_adapter(tiny, tmp_path / "plain", **options)
    if part == "whole":
        state = compiled(tuned).state_dict()
    else:
        compile_layers(tuned.get_base_model())
        state = tuned.state_dict()
    folder = shutil.copytree(tmp_path / "plain", tmp_path / "compiled")
    path = folder / "adapter_model.safetensors"
    plain_keys = safetensors.numpy.load_file(path).keys()
    # PEFT leaves the adapter's name out of the keys that it saves.
    name = re.compile(r"(?<=vector)\.default\.weight|(\.modules_to_save)?\.default")
    state = {name.sub("", key): tensor for key, tensor in state.items()}
    saved = {k: v.numpy() for k, v in state.items() if k.replace("_orig_mod.", "") in plain_keys}
    safetensors.numpy.save_file(saved, path)
    assert saved.keys() != plain_keys
    assert_same_weights(folder, tmp_path / "plain")


@pytest.mark.parametrize("compile_first", [compiled, compile_layers])
def test_an_adapter_of_a_compiled_model_loads(tiny, tmp_path, compile_first):
    model = compile_first(references.load_reference(tiny))
    names = [name for name, _ in model.named_modules() if name.endswith("v_proj")]
    config = peft.LoraConfig(target_modules=names, init_lora_weights=False)
    tuned = peft.get_peft_model(model, config).eval()
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    edit_json(tmp_path, "adapter_config.json", base_model_name_or_path=str(tiny))
    assert "_orig_mod." in "".join(
        safetensors.numpy.load_file(tmp_path / "adapter_model.safetensors")
    )
    with torch.compiler.set_stance("force_eager"):
        assert_reads_as(Checkpoint(str(tmp_path)), tuned)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("compile_first", [compiled, compile_layers])
def test_a_compiled_model_gives_the_plain_one_s_weights(tiny, tmp_path, compile_first, sharded):
    folder = shutil.copytree(tiny, tmp_path / "compiled")
    take_tensors(folder)
    state = compile_first(references.load_reference(tiny)).state_dict()
    put_tensors(folder, {key: tensor.numpy() for key, tensor in state.items()}, sharded)
    assert_same_weights(folder, tiny)


def test_a_tensor_under_both_keys_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "both")
    tensors = take_tensors(folder)
    put_tensors(folder, tensors | {f"_orig_mod.{EMBEDDING}": tensors[EMBEDDING] + 1})
    with pytest.raises(DtjaxError, match="both with and without _orig_mod"):
        _ = Checkpoint(str(folder)).config
