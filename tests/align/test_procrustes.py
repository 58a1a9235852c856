import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from dtjax import procrustes
from dtjax.align.procrustes import (
    add_bfloat16_to_gram,
    add_to_gram,
    nearest_orthogonal_by_eigh,
    rotate_rows,
)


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


@pytest.mark.parametrize("add", [add_to_gram, add_bfloat16_to_gram])
def test_products_of_bfloat16_rows_are_summed_in_float32(add):
    x, y = np.random.default_rng(0).normal(size=(2, 1001, 64)).astype(jnp.bfloat16)
    gram = add(jnp.ones((64, 64)), jnp.asarray(x), jnp.asarray(y))
    np.testing.assert_allclose(gram, 1 + x.astype(float).T @ y.astype(float), atol=3e-4)


def with_singular_values(values):
    rng = np.random.default_rng(0)
    u, v = np.linalg.qr(rng.normal(size=(2, len(values), len(values))))[0]
    return (u * values @ v).astype(np.float32)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
@pytest.mark.parametrize("condition", [1, 1e2, 9e4])
def test_eigenvalues_give_the_svds_matrix(condition, scale):
    gram = with_singular_values(scale * np.geomspace(1, condition, 96))
    expected, _ = scipy.linalg.polar(gram.astype(float))
    np.testing.assert_allclose(nearest_orthogonal_by_eigh(gram), expected, atol=1e-6)
    rows = np.eye(96, dtype=np.float32)[[0, 7, 95]]
    np.testing.assert_allclose(rotate_rows(rows, gram), rows @ expected, atol=1e-6)


@pytest.mark.parametrize("values", [np.geomspace(1, 2e5, 96), [1, 1, 0], [0, 0, 0]])
def test_eigenvalues_are_not_trusted_near_a_singular_matrix(values):
    assert nearest_orthogonal_by_eigh(with_singular_values(values)) is None
    assert rotate_rows(np.ones((1, len(values))), with_singular_values(values)) is None
