import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from pca_gpu import PCA
from tests.reference import assert_exact, assert_same_model, planted

ROUTES = {
    "tall": ((400, 9), "auto"),
    "large": ((30_000, 20), "auto"),
    "qr": ((400, 9), "full"),
    "wide": ((40, 600), "auto"),
    "krylov": ((300, 60), "arpack"),
}


@pytest.fixture(params=ROUTES)
def route(request, device):
    shape, solver = ROUTES[request.param]
    X = planted(*shape, offset=1e4)
    return X, lambda **params: PCA(3, standardize=True, svd_solver=solver, device=device, **params)


@pytest.fixture(params=[np.asarray, csr_array], ids=["dense", "sparse"])
def stored(request):
    return request.param


def with_gaps(X, share=0.3):
    rng, X = np.random.default_rng(0), X.copy()
    rows = np.flatnonzero(rng.random(len(X)) < share)
    X[rows, rng.integers(0, 5, len(rows))] = np.nan
    return X, rows


def test_a_weight_repeats_its_row(route, stored):
    X, make = route
    weights = np.random.default_rng(0).integers(0, 4, len(X))
    X[weights == 0] = 1e15
    assert_same_model(make().fit(stored(X), sample_weight=weights), make().fit(np.repeat(X, weights, axis=0)), 1e-8)


def test_weights_in_float32_and_in_batches(device):
    X, weights = planted(30_000, 20, dtype="f4", offset=100), np.random.default_rng(0).integers(1, 4, 30_000)
    added = PCA(3, device=device).partial_fit(X[:7], sample_weight=weights[:7])
    streamed = PCA(3, device=device).fit(iter(np.array_split(X, 5)), sample_weight=weights)
    whole = PCA(3, device=device).fit(X, sample_weight=weights)
    for pca in added.partial_fit(X[7:], sample_weight=weights[7:]), streamed, whole:
        assert_exact(pca, np.repeat(X, weights, axis=0))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 1, 1], "rescale"),
        ([0.25] * 4, "rescale"),
        ([1, np.nan, 1, 1], "rescale"),
        ([1] * 3, "each"),
        ([1] * 5, "each"),
    ],
)
@pytest.mark.parametrize("kind", [np.asarray, lambda X: iter([X])], ids=["array", "iterator"])
def test_bad_weights(weights, message, kind):
    with pytest.raises(ValueError, match=message):
        PCA().fit(kind(planted(4, 2)), sample_weight=weights)


def test_dropping_rows(route, stored):
    X, make = route
    gappy, rows = with_gaps(X)
    pca = make(missing="drop").fit(stored(gappy))
    assert_exact(pca, np.delete(X, rows, axis=0))
    assert (pca.n_rows_dropped_, pca.n_cells_filled_) == (len(rows), 0)
    scores, expected = pca.transform(stored(gappy)), pca.transform(X)
    expected[rows] = np.nan
    assert_allclose(scores, expected, atol=1e-8)
    assert_array_equal(np.isnan(pca.inverse_transform(scores)).all(axis=1), np.isnan(gappy).any(axis=1))
    assert_allclose(pca.score(gappy), pca.score(np.delete(X, rows, axis=0)))


def test_filling_cells(route, stored):
    X, make = route
    X[:, 1] = 0.1
    gappy, rows = with_gaps(X)
    filled = np.where(np.isnan(gappy), np.nanmean(gappy - X[0], axis=0) + X[0], gappy)
    pca = make(missing="mean").fit(stored(gappy))
    assert_exact(pca, filled)
    assert (pca.n_rows_dropped_, pca.n_cells_filled_, pca.var_[1]) == (0, len(rows), 0)
    assert_allclose(pca.transform(stored(gappy)), pca.transform(filled), atol=1e-8)


def test_filling_with_weights(route):
    X, make = route
    gappy, weights = with_gaps(X)[0], np.random.default_rng(0).integers(0, 4, len(X))
    repeated = make(missing="mean").fit(np.repeat(gappy, weights, axis=0))
    assert_same_model(make(missing="mean").fit(gappy, sample_weight=weights), repeated, 1e-8)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("solver", ["auto", "full"])
def test_filling_in_batches_uses_the_final_mean(device, dtype, solver):
    X = with_gaps(planted(200, 6, offset=1e4) + np.linspace(0, 9, 200)[:, None])[0].astype(dtype)
    X[:30, 2], X[100:120] = np.nan, 1e4
    pca = PCA(missing="mean", svd_solver=solver, device=device)
    for batch in np.split(X, [1, 2, 20, 100, 120]):
        pca.partial_fit(batch)
    assert_exact(pca, np.where(np.isnan(X), np.nanmean(X, axis=0, dtype="f8"), X))
    assert pca.n_cells_filled_ == np.isnan(X).sum()


def test_masked_cells_are_missing(device):
    X = (planted(50, 6) * 100).astype(int)
    masked = np.ma.masked_array(X, np.isnan(with_gaps(X * 1.0)[0]))
    assert_exact(PCA(missing="drop", device=device).fit(masked), X[~masked.mask.any(axis=1)])
    with pytest.raises(ValueError, match="missing='drop'"):
        PCA(device=device).fit(masked)


@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_what_cannot_be_mended(route, missing):
    X, make = route
    X[::2, 2] = X[1::2, 3] = np.nan
    with pytest.raises(ValueError, match="at least 2 rows"):
        make(missing="drop").fit(X)
    X[9, 4] = np.inf
    with pytest.raises(ValueError, match="infinity at row 9, column 4"):
        make(missing=missing).fit(X)


@pytest.mark.parametrize("missing", ["drop", "mean"])
@pytest.mark.parametrize("kind", [np.asarray, csr_array, lambda X: iter(np.array_split(X, 3))])
def test_threads_that_clean_their_own_rows(monkeypatch, missing, kind):
    monkeypatch.setattr("pca_gpu.passes.executors.thread_count", lambda: 5)
    X, weights = planted(120_000, 16), np.arange(120_000) % 3
    X[::7, 2] = X[5::1001, 9] = X[:50_000, 4] = np.nan
    pca = PCA(4, missing=missing, device="cpu").fit(kind(X), sample_weight=weights)
    rows = X.repeat(weights, axis=0)
    gaps = np.isnan(rows)
    assert_exact(pca, rows[~gaps.any(axis=1)] if missing == "drop" else np.where(gaps, np.nanmean(rows, axis=0), rows))
    counted = np.isnan(X[weights > 0])
    assert pca.n_rows_dropped_ + pca.n_cells_filled_ == (counted.any(axis=1) if missing == "drop" else counted).sum()
    filled = np.where(np.isnan(X) & (missing == "mean"), pca.mean_, X)
    assert_allclose(pca.transform(kind(X)), (filled - pca.mean_) @ pca.components_.T, atol=1e-12)
    X[100_001, 3] = X[110_000, 1] = np.inf
    with pytest.raises(ValueError, match=r"infinity at .*row 100001, column 3"):
        pca.fit(kind(X))


@pytest.mark.parametrize("shape", [(50, 6), (50, 700)], ids=["tall", "wide"])
@pytest.mark.parametrize("start", [PCA.fit, PCA.partial_fit])
def test_dropping_many_rows_is_never_silent(shape, start):
    X = np.random.default_rng(0).normal(size=shape)
    X[:5, 3] = np.nan
    with warnings.catch_warnings(action="error"):
        assert start(PCA(2, missing="drop"), X).n_samples_ == 45
    X[:30, 3] = np.nan
    with pytest.warns(UserWarning, match="left out 30 of the 50 rows"):
        assert start(PCA(2, missing="drop"), X).n_samples_ == 20
