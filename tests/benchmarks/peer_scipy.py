"""Alignment as published: both tables whole in memory, through SciPy."""

import ml_dtypes  # noqa: F401  (registers bfloat16 with numpy)
import safetensors.numpy
import scipy.linalg


def transfer(source, target, tokens, dtype):
    """Work: `tokens` moved by the Procrustes map between two folders' tables."""

    def read(folder):
        tensors = safetensors.numpy.load_file(f"{folder}/model.safetensors")
        return tensors["model.embed_tokens.weight"].astype(dtype)

    def work():
        x = read(source)
        y = read(target)
        rotation, _ = scipy.linalg.orthogonal_procrustes(x, y, check_finite=False)
        return tokens @ rotation

    return work
