"""Alignment as published: both tables whole in memory, through SciPy."""

import ml_dtypes  # noqa: F401  (registers bfloat16 with numpy)
import safetensors.numpy
import scipy.linalg


def transfer(source, target, tokens, dtype):
    def work():
        x, y = (
            safetensors.numpy.load_file(f"{folder}/model.safetensors").popitem()[1].astype(dtype)
            for folder in (source, target)
        )
        return tokens @ scipy.linalg.orthogonal_procrustes(x, y, check_finite=False)[0]

    return work
