import numpy as np
import pytest
import scipy.linalg

from dtjax import procrustes


@pytest.mark.parametrize("rows", [50, 4096, 10_000])
def test_agrees_with_scipy_and_keeps_norms(rows):
    rng = np.random.default_rng(rows)
    x = rng.normal(size=(rows, 48)) + 0.5
    y = x @ np.linalg.qr(rng.normal(size=(48, 48)))[0] + rng.normal(size=x.shape)
    rotation = np.asarray(procrustes(x, y), np.float64)
    np.testing.assert_allclose(rotation, scipy.linalg.orthogonal_procrustes(x, y)[0], atol=1e-4)
    tokens = rng.normal(0, 12, (5, 48))
    np.testing.assert_allclose(*np.linalg.norm([tokens @ rotation, tokens], axis=2), rtol=1e-5)


def test_every_product_is_at_full_precision():
    table = np.zeros((5000, 8), np.float32)
    lines = procrustes.lower(table, table).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert len(products) >= 2
    assert all("HIGHEST, HIGHEST" in line for line in products)


@pytest.mark.parametrize("y_shape", [(9, 4), (10,), (10, 4, 1)])
def test_rows_that_do_not_match_are_refused(y_shape):
    with pytest.raises(ValueError, match="matching rows"):
        procrustes(np.ones((10, 4)), np.ones(y_shape))
