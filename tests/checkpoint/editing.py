"""Edits saved checkpoints, and compares what dtjax reads from them with a reference model."""

import json
import pathlib

import numpy as np
import safetensors.numpy
import torch
import transformers

from dtjax.model.tensors import stored_shapes

IDS = torch.tensor([[1000, *range(3, 30)]])


def edit_json(folder, filename, **changes):
    path = pathlib.Path(folder, filename)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def take_tensors(folder):
    """Removes a model's shards and index, and returns their tensors."""
    tensors = {}
    for shard in pathlib.Path(folder).glob("model*.safetensors"):
        tensors |= safetensors.numpy.load_file(shard)
    for file in pathlib.Path(folder).glob("model*.safetensors*"):
        file.unlink()
    return tensors


def put_tensors(folder, tensors, sharded=False):
    shard_of = {
        key: f"model-{number % 3}.safetensors" if sharded else "model.safetensors"
        for number, key in enumerate(tensors)
    }
    for name in set(shard_of.values()):
        shard = {key: tensors[key] for key in tensors if shard_of[key] == name}
        safetensors.numpy.save_file(shard, pathlib.Path(folder, name), {"format": "pt"})
    if sharded:
        index = {"metadata": {}, "weight_map": shard_of}
        pathlib.Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))


def assert_reads_as(checkpoint, reference):
    """The tensors that dtjax reads give the reference's logits. No JAX program is compiled."""
    changes = {
        "vocab_size": checkpoint.config.vocab_size,
        "tie_word_embeddings": checkpoint.config.tied_head,
    }
    config = transformers.AutoConfig.for_model(**checkpoint.raw_config | changes)
    read = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for key, shape in stored_shapes(checkpoint.config).items():
        read.get_parameter(key).data = torch.tensor(np.float32(checkpoint.tensor(key, shape)))
    with torch.no_grad():
        np.testing.assert_allclose(read(IDS).logits, reference(IDS).logits, atol=2e-3)
