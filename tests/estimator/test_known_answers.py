import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer

from pca_gpu import PCA

CANCER = load_breast_cancer().data
POINTS = np.array(
    [[2.5, 0.5, 2.2, 1.9, 3.1, 2.3, 2, 1, 1.5, 1.1], [2.4, 0.7, 2.9, 2.2, 3.0, 2.7, 1.6, 1.1, 1.6, 0.9]]
).T


def test_breast_cancer(device):
    pca = PCA(standardize=True, device=device)
    scores = pca.fit_transform(CANCER)
    expected = [13.2816077, 5.69135461, 2.81794898, 1.98064047, 1.64873055, 1.20735661, 1.33044823e-4]
    assert_allclose(pca.explained_variance_[[0, 1, 2, 3, 4, 5, -1]], expected, rtol=1e-8)
    cumulative = np.cumsum(pca.explained_variance_ratio_)[[0, 1, 2, 9]]
    assert_allclose(cumulative, [0.44272026, 0.63243208, 0.72636371, 0.95156881], atol=1e-8)
    assert_allclose(pca.components_[0, :3], [0.21890244, 0.10372458, 0.22753729], atol=1e-8)
    assert_allclose(pca.components_[1, :2], [-0.23385713, -0.05970609], atol=1e-8)
    expected = [[9.184755, 1.946870], [2.385703, -3.764859], [-5.470430, -0.670047]]
    assert_allclose(scores[[0, 1, 568], :2], expected, atol=1e-6)


@pytest.mark.parametrize("solver", ["auto", "full", "arpack"])
@pytest.mark.parametrize(
    ("wanted", "threshold", "kept"),
    [(0.5, None, 2), (0.95, None, 10), (None, 1, 6), (3, 1, 3), (0.95, 1, 6), (0, None, 0)],
)
def test_counts(device, solver, wanted, threshold, kept):
    pca = PCA(wanted, min_eigenvalue=threshold, standardize=True, svd_solver=solver, device=device).fit(CANCER)
    assert pca.n_components_ == kept
    assert pca.transform(CANCER).shape == (569, kept)


def test_a_threshold_above_every_eigenvalue_is_an_error():
    with pytest.raises(ValueError, match="min_eigenvalue=20"):
        PCA(min_eigenvalue=20, standardize=True).fit(CANCER)


def test_ten_points(device):
    pca = PCA(device=device).fit(POINTS)
    assert_allclose(pca.explained_variance_, [1.28402771, 0.0490834], atol=1e-8)
    assert_allclose(pca.components_[0], [0.6778734, 0.73517866], atol=1e-8)
    assert pca.scale_ is None
    scaled = PCA(standardize=True, scale_ddof=0, device=device).fit(POINTS)
    assert_allclose(scaled.scale_, [0.7449161, 0.80305666], atol=1e-8)
    assert_allclose(scaled.components_, np.array([[1, 1], [1, -1]]) / np.sqrt(2))  # a tie goes to the first entry


def test_a_tie_with_the_threshold_is_kept():
    factorial_design = np.indices([3] * 5).reshape(5, -1).T * np.pi ** np.arange(5)
    assert PCA(min_eigenvalue=1, standardize=True).fit(factorial_design).n_components_ == 5
