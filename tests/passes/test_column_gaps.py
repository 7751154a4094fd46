import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pca_gpu import PCA
from pca_gpu.backends import open_backend
from pca_gpu.core.arrays import Block, to_host
from pca_gpu.passes.missing import measured_with_gaps
from tests.reference import assert_exact, planted, reference


def punched(X, share=0.1, seed=0):
    X = X.copy(order="K")
    X[1:][np.random.default_rng(seed).random(X[1:].shape) < share] = np.nan
    return X


def mean_filled(X):
    return np.where(np.isnan(X), np.nanmean(X.astype(np.longdouble), axis=0), X).astype("f8")


@pytest.mark.parametrize("order", "CF")
def test_large_float32_blocks_fill_their_own_gaps(order):
    X = punched(np.asarray(planted(120, 5_001, dtype="f4", offset=1e3), order=order))
    X[:, 7] = 0.1
    X[::2, 7] = np.nan
    pca = PCA(3, standardize=True, missing="mean", svd_solver="full", device="cpu").fit(X)
    assert (pca.plan_.solver, pca.plan_.passes) == ("gram", 2)
    assert pca.n_cells_filled_ == np.isnan(X).sum()
    assert pca.var_[7] == 0
    assert_allclose(pca.explained_variance_, reference(mean_filled(X), standardize=True).variances[:3], rtol=1e-7)


@pytest.mark.parametrize("center", [True, False])
def test_gaps_with_weights(device, center):
    X = punched(planted(30, 700, offset=3))
    weights = np.random.default_rng(0).integers(1, 4, len(X))
    pca = PCA(4, missing="mean", center=center, svd_solver="full", device=device).fit(X, sample_weight=weights)
    assert pca.plan_.solver == "gram"
    assert_exact(pca, mean_filled(np.repeat(X, weights, axis=0)))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("order", "CF")
def test_sums_and_filling_in_any_layout(device, dtype, order):
    backend = open_backend(device)
    X = punched(np.asarray(planted(301, 140, dtype=dtype, offset=2), order=order))
    weights = np.linspace(1, 2, len(X))
    with backend.active():
        piece = Block(backend.put(X)[:, 3:], weights=weights)
        sums = to_host(backend.observed_sums(piece, backend.put(np.full(137, 2.0))))
        filled = to_host(backend.filled(backend.put(X.astype("f4")), backend.put(np.arange(140, dtype="f4"))))
    gaps = np.isnan(X[:, 3:])
    shifted = np.nan_to_num(X[:, 3:].astype("f8") - 2)
    assert_allclose(sums, [gaps.sum(axis=0), weights @ ~gaps, weights @ shifted, weights @ shifted**2], atol=1e-11)
    assert_array_equal(filled, np.where(np.isnan(X), np.arange(140), X).astype("f4"))


def test_infinity_beside_gaps_is_named(device):
    X = punched(planted(30, 700))
    X[20, 600] = np.inf
    with pytest.raises(ValueError, match="infinity at row 20, column 600"):
        PCA(missing="mean", device=device).fit(X)


@settings(max_examples=30)
@given(st.integers(0, 100), st.sampled_from([0, 1e4, 1e9]), st.integers(0, 150))
def test_moments_keep_their_digits_wherever_the_values_begin(seed, offset, n_empty_rows):
    X = punched(np.random.default_rng(seed).standard_normal((200, 5)) + offset, seed=seed)
    X[:n_empty_rows] = np.nan
    found = measured_with_gaps(Block(X), open_backend("cpu"))
    assert_allclose(found.moments.spread, np.nanvar(X - offset, axis=0) * found.weight, rtol=1e-13)
    assert_allclose(found.moments.mean, np.nanmean(X, axis=0), rtol=1e-13, atol=1e-15)
    assert_allclose(found.n_gaps, np.isnan(X).sum(axis=0))
