import numpy as np
import pytest
import scipy.linalg
import scipy.spatial

import dtjax
from dtjax.checkpoint.target import open_model


@pytest.mark.draws
def test_geometry_matches_scipy(tiny_target, other_tiny, tiny_tokens, tmp_path):
    words = np.arange(max(tiny_target.builder.tokenizer.added_ids.values()) + 1)
    source, target = tiny_target.model.checkpoint, open_model(other_tiny)
    x, y = (table.embedding_rows(words).astype(float) for table in (source, target))
    w, _ = scipy.linalg.orthogonal_procrustes(x, y)
    tokens, native = (
        dtjax.Tokens.load(tiny_tokens).values,
        np.random.default_rng(1).normal(size=(5, 32)),
    )

    geometry = dtjax.run_geometry(
        other_tiny, tokens=tiny_tokens, native_tokens=dtjax.Tokens(native), out=tmp_path
    ).geometry

    norm = np.linalg.norm
    assert [geometry.residual, geometry.copy_residual, geometry.identity_distance] == pytest.approx(
        [norm(x @ w - y) / norm(y), norm(x - y) / norm(y), norm(w - np.eye(32))], rel=1e-4
    )
    cosines = 1 - scipy.spatial.distance.cdist(tokens @ w, native, "cosine")
    np.testing.assert_allclose(geometry.cosines, cosines, atol=1e-4)
    assert geometry.norms["transferred"].l1 == pytest.approx(
        norm(tokens @ w, 1, 1).mean(), rel=1e-4
    )
    vocabulary = norm(target.embedding_rows(np.arange(1024)), axis=1).mean()
    assert geometry.ratios["native / target vocabulary"][1] == pytest.approx(
        norm(native, axis=1).mean() / vocabulary, rel=1e-4
    )
    assert geometry.norm_change < 1e-5
    assert (tmp_path / "figures" / "cosines.pdf").read_bytes().startswith(b"%PDF")
