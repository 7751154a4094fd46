"""``missing="pairwise"`` against pandas."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.sparse import csr_array

from pca_gpu import PCA, load
from tests.reference import assert_exact, assert_same_model, planted, with_holes

pd = pytest.importorskip("pandas")


def gappy(n, d, share=0.3, seed=0, **kwargs):
    X = planted(n, d, seed=seed, **kwargs)
    X[np.random.default_rng(seed).random(X.shape) < share] = np.nan
    return X


def assert_as_pandas(pca, X, tolerance=1e-9):
    frame = pd.DataFrame(X.astype("f8"))
    assert_allclose(pca.mean_, frame.mean(), rtol=tolerance)
    frame -= frame.mean()
    assert_allclose(pca.moments_.covariance(), frame.cov(), atol=tolerance)
    assert_allclose(pca.moments_.correlation(), frame.corr().fillna(0), atol=tolerance)
    matrix = (frame.corr().fillna(0) if pca.standardize else frame.cov()).to_numpy()
    values = np.linalg.eigvalsh(matrix)[::-1][: pca.n_components_]
    assert_allclose(pca.explained_variance_, np.maximum(values, 0), atol=10 * tolerance)
    assert_allclose(pca.components_ @ matrix @ pca.components_.T, np.diag(values), atol=10 * tolerance)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize(("stored", "dtype"), [(np.asarray, "f8"), (np.asarray, "f4"), (csr_array, "f8")])
def test_it_equals_pandas(device, monkeypatch, standardize, stored, dtype):
    monkeypatch.setattr("pca_gpu.passes.rows.COPIED_BLOCK_BYTES", 6_000)
    X = gappy(400, 7, offset=1e6 if dtype == "f8" else 10, dtype=dtype)
    X[:150, 2] = X[17] = np.nan
    X[~np.isnan(X[:, 5]), 5] = 0.1
    assert_as_pandas(PCA(4, missing="pairwise", standardize=standardize, device=device).fit(stored(X)), X)


@pytest.mark.parametrize("n_components", [2, 0.9, None])
@pytest.mark.parametrize("shape", [(40, 12), (40, 150)])
def test_negative_eigenvalues_are_null(device, n_components, shape, tmp_path):
    X = gappy(*shape, decay=0.5)
    assert np.linalg.eigvalsh(pd.DataFrame(X).cov())[0] < -1e-3
    PCA(n_components, missing="pairwise", device=device).fit(X).save(tmp_path / "model.npz")
    pca = load(tmp_path / "model.npz")
    if pca.n_components_ < len(X):
        assert_as_pandas(pca, X)
    assert pca.explained_variance_ratio_.sum() <= 1 + 1e-12
    assert pca.control_limits().spe > 0


@pytest.mark.parametrize("params", [{}, {"standardize": True}, {"center": False}], ids=str)
@pytest.mark.parametrize("shape", [(40, 12), (40, 150)])
def test_select_has_the_limits_of_a_fit(params, shape, tmp_path):
    X = gappy(*shape, decay=0.6, offset=0.2)
    PCA(missing="pairwise", **params).fit(X).drop_moments().save(tmp_path / "all.npz")
    for k in 1, 3, 7:
        selected = load(tmp_path / "all.npz").select(k)
        fitted = PCA(k, missing="pairwise", **params).fit(X)
        assert_allclose(selected.control_limits().spe, fitted.control_limits().spe, rtol=1e-6)
        assert_allclose(selected.explained_variance_ratio_, fitted.explained_variance_ratio_)


def test_the_spe_limit_allows_for_the_errors_of_the_pairs():
    deviations = 1 / np.arange(1, 151)
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((150, 150)))[0]
    X = np.random.default_rng(1).normal(0, deviations, (5_200, 150)) @ axes
    pca = PCA(5, missing="pairwise").fit(with_holes(X[:200], 0.3))
    residuals = X[200:] - pca.inverse_transform(pca.transform(X[200:]))
    assert_allclose(pca.control_limits().spe, np.quantile((residuals**2).sum(axis=1), 0.99), rtol=0.15)


def test_without_gaps_it_is_the_plain_fit(device):
    X = planted(200, 6, decay=0.1)
    assert_exact(PCA(missing="pairwise", device=device).fit(X), X)


def test_a_weight_repeats_its_row(device):
    X, weights = gappy(200, 6), np.arange(200) % 4
    X[weights == 0] *= 1e12
    assert_as_pandas(PCA(3, missing="pairwise", device=device).fit(X, sample_weight=weights), X.repeat(weights, axis=0))


@settings(max_examples=30)
@given(st.lists(st.integers(1, 79), unique=True), st.integers(0, 99), st.booleans())
def test_batches_and_merges_equal_one_fit(cuts, seed, standardize):
    X = gappy(80, 5, share=0.15, seed=seed, offset=100)
    X[: seed % 40, 1] = np.nan
    added, merged = (PCA(3, missing="pairwise", standardize=standardize) for _ in range(2))
    for batch in np.split(X, sorted(cuts)):
        added.partial_fit(batch)
        merged.merge(PCA(3, missing="pairwise").partial_fit(batch))
    assert_as_pandas(added, X)
    assert_as_pandas(merged, X)


def test_a_saved_model_goes_on_and_lists_empty_columns(tmp_path):
    X = gappy(100, 5)
    X[:50, 2] = np.nan
    PCA(2, missing="pairwise").fit(X[:50]).save(tmp_path / "model.npz")
    pca = load(tmp_path / "model.npz")
    assert pca.empty_columns_ == [2]
    assert_allclose(pca.explained_variance_, np.linalg.eigvalsh(pd.DataFrame(X[:50]).drop(columns=2).cov())[:1:-1])
    assert_as_pandas(pca.partial_fit(X[50:]), X)


def test_dask_and_streams():
    da = pytest.importorskip("dask.array")
    X = gappy(600, 6)
    expected = PCA(3, missing="pairwise").fit(X)
    for rows in da.from_array(X, (70, -1)), iter(np.split(X, 6)):
        assert_same_model(PCA(3, missing="pairwise").fit(rows), expected)


def test_columns_that_are_never_seen_together():
    frame = pd.DataFrame(planted(40, 3), columns=["flow", "heat", "mass"])
    apart = frame.assign(flow=frame.flow[:20], mass=frame.mass[20:])
    message = "Columns 'flow' and 'mass' are seen together in fewer than 2 rows"
    with pytest.raises(ValueError, match=message):
        PCA(missing="pairwise").fit(apart)
    pca = PCA(missing="pairwise").partial_fit(apart)
    with pytest.raises(ValueError, match=message):
        _ = pca.components_
    assert_as_pandas(pca.partial_fit(frame), pd.concat([apart, frame]).to_numpy())
    with pytest.raises(ValueError, match="Column 'mass' has fewer than 2 values"):
        PCA(missing="pairwise").fit(frame.assign(mass=frame.mass[:1]))


def test_filled_rows_do_not_merge_with_pairs():
    X = gappy(50, 4)
    pca = PCA(2, missing="pairwise").fit(X)
    with pytest.raises(ValueError, match="cannot be merged"):
        pca.merge(PCA(2, missing="mean").fit(X))
    assert_as_pandas(pca, X)


@pytest.mark.parametrize("n_complete", [1, 50])
def test_a_lone_row_is_not_stored(n_complete):
    X = np.random.default_rng(0).normal(5, 1, (51, 4))
    X[np.arange(n_complete, 51), np.arange(n_complete, 51) % 4] = np.nan
    pca = PCA(1, missing="pairwise").partial_fit(X[:1]).partial_fit(X[1:])
    pickled = pickle.dumps(pca)
    assert not any(cell.tobytes() in pickled for cell in X[~np.isnan(X)])
    assert_as_pandas(pickle.loads(pickled).partial_fit(X[:9]), np.vstack([X, X[:9]]))
