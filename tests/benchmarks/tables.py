"""Two checkpoints that hold only an embedding table: one random, the other a noisy image of it."""

import json
import pathlib

import ml_dtypes
import numpy as np
import safetensors.numpy

from dtjax.checkpoint.reader import EMBEDDING


def write_pair(folder, rows, width):
    rng = np.random.default_rng(0)
    source, target = np.empty((2, rows, width), ml_dtypes.bfloat16)
    shuffle = rng.permutation(width)
    for start in range(0, rows, 4096):
        block, noise = rng.standard_normal((2, min(4096, rows - start), width), np.float32) / 100
        source[start : start + 4096] = block
        target[start : start + 4096] = block.take(shuffle, axis=1) + noise / 3
    config = {"model_type": "llama", "vocab_size": rows, "hidden_size": width}
    config |= {"intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 1}
    vocabulary = {"model": {"vocab": {str(id_): id_ for id_ in range(rows)}}}
    paths = [pathlib.Path(folder, name) for name in ("source", "target")]
    for path, table in zip(paths, (source, target), strict=True):
        path.mkdir()
        (path / "config.json").write_text(json.dumps(config))
        (path / "tokenizer.json").write_text(json.dumps(vocabulary))
        safetensors.numpy.save_file({EMBEDDING: table}, path / "model.safetensors")
    return *map(str, paths), rng.standard_normal((5, width), np.float32)
