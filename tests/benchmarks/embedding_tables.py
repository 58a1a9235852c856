"""Two checkpoints that are nearly all embedding table: one random, the other its noisy image."""

import json
import math
import pathlib

import ml_dtypes
import numpy as np
import safetensors.numpy

from dtjax.model.config import parse_config
from dtjax.model.tensors import EMBEDDING, stored_shapes

_BLOCK_ROWS = 4096
# As in real tables, the rows share a long mean and the directions differ in spread. These values
# give XᵀY a condition number near 1e4, which SmolLM2's tables have.
_MEAN_NORM = 5
_LEAST_SPREAD = 0.2


def write_pair(folder, rows, width):
    """Writes two bfloat16 tables. Returns their two folders, and five tokens to transfer."""
    rng = np.random.default_rng(0)
    spread = np.geomspace(1, _LEAST_SPREAD, width, dtype=np.float32)
    mean = rng.standard_normal(width, np.float32) * _MEAN_NORM / math.sqrt(width)
    shuffle = rng.permutation(width)

    def uniform(num_rows):
        return rng.random((num_rows, width), np.float32) - 0.5

    source = np.empty((rows, width), ml_dtypes.bfloat16)
    target = np.empty_like(source)
    noise = uniform(_BLOCK_ROWS) / 20  # one draw serves every block
    for start in range(0, rows, _BLOCK_ROWS):
        block = uniform(min(_BLOCK_ROWS, rows - start)) * spread + mean
        source[start : start + len(block)] = block
        target[start : start + len(block)] = block.take(shuffle, axis=1) + noise[: len(block)]
    return (
        _write_checkpoint(pathlib.Path(folder, "source"), source),
        _write_checkpoint(pathlib.Path(folder, "target"), target),
        rng.standard_normal((5, width), np.float32),
    )


def _write_checkpoint(path, table):
    rows, width = table.shape
    config = {
        "model_type": "llama",
        "vocab_size": rows,
        "hidden_size": width,
        "intermediate_size": 2,
        "head_dim": 2,
        "tie_word_embeddings": True,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    tokenizer = {"model": {"vocab": {str(id_): id_ for id_ in range(rows)}}}
    shapes = stored_shapes(parse_config(config, path.name))
    tensors = {key: np.zeros(shape, table.dtype) for key, shape in shapes.items()}
    tensors[EMBEDDING] = table
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config))
    (path / "tokenizer.json").write_text(json.dumps(tokenizer))
    safetensors.numpy.save_file(tensors, path / "model.safetensors")
    return str(path)
