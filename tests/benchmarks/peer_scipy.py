"""Alignment as published: both tables whole in memory, through SciPy."""

import ml_dtypes  # noqa: F401  (registers bfloat16 with numpy)
import safetensors.numpy
import scipy.linalg


def transfer(source, target, tokens, dtype):
    """Work: `tokens` moved by the Procrustes map between two folders' tables."""

    def read(folder):
        (table,) = safetensors.numpy.load_file(f"{folder}/model.safetensors").values()
        return table.astype(dtype)

    def work():
        x = read(source)
        y = read(target)
        rotation, _ = scipy.linalg.orthogonal_procrustes(x, y, check_finite=False)
        return tokens @ rotation

    return work
