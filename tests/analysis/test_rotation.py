import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer, load_wine

from pca_gpu import PCA

WINE = load_wine().data


def matrix(rotated):
    return rotated.loadings[:, 1:].to_numpy()


def polished(loadings):
    """statsmodels' line search stalls about 1e-6 short, where rounding hides any gain. R's iteration has no search."""
    for _ in range(1000):
        left, _, right = np.linalg.svd(loadings.T @ (loadings**3 - loadings * (loadings**2).mean(axis=0)))
        loadings = loadings @ left @ right
    return loadings


@pytest.mark.parametrize("kaiser", [True, False])
@pytest.mark.parametrize("data, k", [(WINE, 2), (WINE, 4), (load_breast_cancer().data, 6)], ids=["2", "4", "6"])
def test_varimax_agrees_with_statsmodels(data, k, kaiser):
    rotation = pytest.importorskip("statsmodels.multivariate.factor_rotation")
    pca = PCA(k, standardize=True).fit(data)
    loadings = pca.components_.T * np.sqrt(pca.explained_variance_)
    lengths = np.linalg.norm(loadings, axis=1, keepdims=True) if kaiser else 1
    theirs = rotation.rotate_factors(loadings / lengths, "varimax", tol=2e-8, max_tries=400)[0]
    wanted = polished(theirs)
    assert_allclose(wanted, theirs, atol=1e-5)
    wanted *= lengths
    wanted = (wanted * np.sign(wanted.sum(axis=0)))[:, np.argsort(-(wanted**2).sum(axis=0))]
    rotated = pca.varimax(kaiser)
    assert_allclose(matrix(rotated), wanted, atol=1e-6)
    assert_allclose(rotated.variance, (wanted**2).sum(axis=0), rtol=1e-6)
    assert_allclose(loadings @ rotated.rotation, wanted, atol=1e-6)


@pytest.mark.parametrize("dtype, tolerance", [("f8", 1e-10), ("f4", 1e-5)])
def test_rotated_scores_correlate_with_features_as_the_loadings_say(device, dtype, tolerance):
    pca = PCA(3, standardize=True, device=device).fit(WINE)
    rotated = pickle.loads(pickle.dumps(pca.varimax()))
    scores = rotated.transform(WINE.astype(dtype))
    assert scores.dtype == dtype
    assert_allclose(np.cov(scores.T), np.eye(3), atol=tolerance)
    assert_allclose(np.corrcoef(WINE.T, scores.T)[:13, 13:], matrix(rotated), atol=tolerance)


def test_a_start_with_no_slope_is_left():
    """Two standardised features load equally on both components, which is the worst rotation."""
    loadings = matrix(PCA(standardize=True).fit(WINE[:, :2]).varimax())
    half_angle = np.arcsin(np.corrcoef(WINE[:, :2].T)[0, 1]) / 2
    assert_allclose(np.sort(loadings, axis=1), [[np.sin(half_angle), np.cos(half_angle)]] * 2, atol=1e-7)


def test_constant_columns_and_later_fits_change_nothing():
    pca = PCA(standardize=True).fit(np.c_[WINE[:, :4], np.ones(len(WINE))])
    rotated = pca.varimax()
    plain = pca.fit(WINE[:, :4]).varimax()
    assert_allclose(matrix(rotated), np.r_[matrix(plain), np.zeros((1, 4))], atol=1e-7)
    assert_allclose(rotated.transform(np.c_[WINE[:, :4], np.ones(len(WINE))]), plain.transform(WINE[:, :4]), atol=1e-6)
    with pytest.raises(ValueError, match="nothing to rotate"):
        PCA().fit(np.ones((3, 2))).varimax()


def test_standard_errors_match_the_spread_of_repeated_samples():
    rng = np.random.default_rng(0)
    tables = [PCA().fit(rng.standard_normal((400, 3)) * [4, 2, 1]).summary() for _ in range(400)]
    spread = np.std([table["eigenvalue"] for table in tables], axis=0)
    assert_allclose(np.mean([table["standard_error"] for table in tables], axis=0), spread, rtol=0.1)
