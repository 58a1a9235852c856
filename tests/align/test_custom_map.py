import functools
import json

import jax.numpy as jnp
import numpy as np
import pytest

import dtjax
from dtjax.checkpoint.reader import Checkpoint
from tests import references


def least_squares(x, y):
    return jnp.linalg.lstsq(x, y)[0]


def scaled_identity(x, y, factor):
    return factor * np.eye(x.shape[1], y.shape[1])


def test_a_least_squares_map_agrees_with_numpy_and_is_recorded(tiny, tiny_tokens, tmp_path):
    wide = references.save_tiny_llama(tmp_path / "wide", hidden_size=48)
    ids = np.arange(1006)  # the last 18 rows are padding
    x = Checkpoint(tiny).embedding_rows(ids).astype(float)
    y = Checkpoint(wide).embedding_rows(ids).astype(float)
    expected = dtjax.Tokens.load(tiny_tokens).values @ np.linalg.lstsq(x, y)[0]

    out = tmp_path / "out"
    result = dtjax.run_transfer(wide, tokens=tiny_tokens, out=out, align=least_squares)

    tokens = dtjax.Tokens.load(out)
    stored = json.loads((out / "result.json").read_text())
    np.testing.assert_allclose(tokens.values, expected, atol=1e-4 * np.abs(expected).max())
    assert (result.alignment.method, result.alignment.anchors) == ("least_squares", len(ids))
    assert stored["alignment"]["method"] == stored["settings"]["method"] == "least_squares"
    assert tokens.history[-1]["method"] == "least_squares"


def test_one_folder_never_serves_another_maps_result(other_tiny, tiny_tokens, tmp_path):
    def transfer(align):
        dtjax.run_transfer(other_tiny, tokens=tiny_tokens, out=tmp_path, align=align)
        return dtjax.Tokens.load(tmp_path)

    values = dtjax.Tokens.load(tiny_tokens).values
    built_in = transfer(None).values
    for factor in (2, 4):  # two functions with the same name and the same code
        tokens = transfer(functools.partial(scaled_identity, factor=factor))
        np.testing.assert_array_equal(tokens.values, factor * values)
        assert tokens.history[-1]["method"] == "scaled_identity"
    np.testing.assert_array_equal(transfer(None).values, built_in)
    np.testing.assert_allclose(transfer(dtjax.procrustes).values, built_in, atol=5e-3)


@pytest.mark.parametrize(
    ("align", "method", "message"),
    [
        (lambda x, y: x, "procrustes", r"of shape \(1006, 32\); .* shape \(32, 32\)"),
        (np.linalg.lstsq, "procrustes", "lstsq returned a tuple"),
        (lambda x, y: 1j * np.eye(32), "procrustes", "complex128"),
        (lambda x, y: np.full((32, 32), np.nan), "procrustes", "not finite"),
        ("least_squares", "procrustes", "give a function"),
        (least_squares, "copy", "--method copy uses no map"),
    ],
)
def test_a_bad_map_is_refused(other_tiny, tiny_tokens, tmp_path, align, method, message):
    settings = dtjax.TransferSettings(method=method)
    with pytest.raises(dtjax.DtjaxError, match=message):
        dtjax.run_transfer(
            other_tiny, tokens=tiny_tokens, out=tmp_path, transfer=settings, align=align
        )
    assert not (tmp_path / "tokens.safetensors").exists()
