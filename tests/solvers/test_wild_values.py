"""Sentinels and other wild values must not hide the ordinary rows' components, nor fool the error estimate."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, sparse

from pca_gpu import PCA, load
from tests.reference import assert_exact, planted, reference

SENTINEL = 999_999_999


def in_batches(pca, X, n_batches=7):
    for batch in np.array_split(X, n_batches):
        pca.partial_fit(batch)
    return pca


def merged(pca, X):
    for part in np.array_split(X, 3):
        pca.merge(PCA(**pca.get_params()).partial_fit(part))
    return pca


WAYS = {
    "fit": lambda pca, X: pca.fit(X),
    "iterator": lambda pca, X: pca.fit(iter(np.array_split(X, 7))),
    "batches": in_batches,
    "merge": merged,
}


def assert_as_good_as_an_svd(pca, X):
    """The promise, and an estimate that covers the error. The reference itself is good to 1e-15 of the largest."""
    exact = reference(X, pca.standardize).variances
    found, wanted = pca.explained_variance_, exact[: pca.n_components_]
    error, svd_error = np.abs(found / wanted - 1), 2e-15 * np.sqrt(exact[0] / wanted)
    assert (error <= np.maximum(1e-5 if X.dtype == "f4" else 1e-8, 10 * svd_error)).all()
    assert (error <= pca.plan_.estimated_error + svd_error).all()


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=25)
@given(
    n=st.sampled_from([60, 3_000, 40_000]),
    d=st.integers(2, 20),
    digits=st.floats(2, 11),
    n_wild=st.sampled_from([1, 1, 3, 20]),
    share=st.sampled_from([0.3, 1]),
    dtype=st.sampled_from(["f4", "f8"]),
    standardize=st.booleans(),
    seed=st.integers(0, 999),
)
def test_wild_rows(device, way, n, d, digits, n_wild, share, dtype, standardize, seed):
    rng = np.random.default_rng(seed)
    n = min(n, 3_000) if device != "cpu" else n
    X = planted(n, d, dtype=dtype, offset=rng.choice([0, 20]), seed=seed)
    columns = rng.permutation(d)[: max(1, round(share * d))]
    X[np.ix_(rng.choice(n, n_wild, replace=False), columns)] = 10**digits * rng.choice([1, -1], len(columns))
    assert_as_good_as_an_svd(WAYS[way](PCA(standardize=standardize, device=device), X), X)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("shape", "solver", "ran"), [((40, 900), "auto", "gram"), ((900, 60), "arpack", "krylov")])
def test_the_other_solvers(device, shape, solver, ran, dtype):
    X = planted(*shape, dtype=dtype)
    X[7] = SENTINEL
    pca = PCA(6, svd_solver=solver, device=device).fit(X)
    assert pca.plan_.solver == ran
    assert_as_good_as_an_svd(pca, X)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("rows", [slice(0, 1), slice(0, 1_000), slice(2_000, 5_000), slice(-1, None)], ids=str)
def test_runs_of_sentinels(way, rows):
    X = planted(7_000, 6)
    X[rows] = SENTINEL
    assert_as_good_as_an_svd(WAYS[way](PCA(memory_limit="200KB"), X), X)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("form", ["sparse", "gaps"])
def test_sentinels_among_zeros_and_gaps(way, form):
    X = planted(3_000, 6) * (np.random.default_rng(0).random((3_000, 6)) < 0.4)
    X[1_500, :4] = SENTINEL
    if form == "sparse":
        blocks = [sparse.csr_array(block) for block in np.array_split(X, 3)]
        pca = PCA().fit(iter(blocks)) if way == "iterator" else PCA().fit(blocks)
    else:
        X[1_500::9, 5] = np.nan
        pca = WAYS[way](PCA(missing="mean"), X)
    assert_as_good_as_an_svd(pca, np.where(np.isnan(X), np.nanmean(X, axis=0), X))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_variance_left_over_is_the_ordinary_rows(dtype):
    X = planted(3_000, 6, dtype=dtype)
    X[5] = SENTINEL
    assert_allclose(PCA(1).fit(X).noise_variance_, reference(X).variances[1:].mean(), rtol=1e-6)


def test_a_saved_model_goes_on_from_wild_rows(tmp_path):
    X = planted(3_000, 6)
    X[5] = SENTINEL
    PCA().partial_fit(X[:1_000]).save(tmp_path / "model.npz")
    assert_as_good_as_an_svd(load(tmp_path / "model.npz").partial_fit(X[1_000:]), X)


@pytest.mark.parametrize("way", WAYS)
def test_wild_float32_rows_under_the_full_solver(way):
    X = planted(3_000, 6, dtype="f4")
    X[5] = SENTINEL
    assert_as_good_as_an_svd(WAYS[way](PCA(svd_solver="full"), X), X)


def test_one_wild_column_needs_no_factor():
    X = planted(3_000, 6)
    X[5, 2] = SENTINEL
    for way in WAYS.values():
        pca = way(PCA(), X)
        assert (pca.plan_.solver, pca.plan_.passes) == ("covariance", 1)


def test_float64_components_are_null_only_if_an_svd_cannot_find_them(device):
    X = planted(400, 5, np.array([1, 1e-3, 1e-9, 1e-12, 0]))
    variances = PCA(device=device).fit(X).explained_variance_
    assert_allclose(variances[:4], reference(X).variances[:4], rtol=1e-3)
    assert variances[4] == 0


@pytest.mark.parametrize(("dtype", "offset"), [("f4", 0), ("f8", 0), ("f8", 1e6)])
def test_the_rounding_of_a_derived_column_is_null(dtype, offset):
    X = planted(3_000, 5, dtype=dtype, offset=offset)
    X[:, 4] = X[:, 0] + X[:, 1]
    pca = PCA(whiten=True).fit(X)
    assert_allclose(pca.transform(X).std(axis=0, ddof=1), [1, 1, 1, 1, 0], atol=1e-4)
    assert pca.plan_.passes == 1 or dtype == "f8"


@pytest.mark.parametrize("way", ["fit", "batches"])
@pytest.mark.parametrize(
    ("shape", "solver"), [((300, 6), "auto"), ((300, 6), "full"), ((20, 300), "auto"), ((300, 30), "arpack")]
)
@pytest.mark.parametrize("level", [0.3, 3e17])
def test_a_column_that_is_constant_apart_from_rounding(device, way, shape, solver, level):
    X = planted(*shape)
    X[:, 2] = np.where(X[:, 0] > 0, level, np.nextafter(level, np.inf))
    pca = WAYS[way](PCA(4, standardize=True, svd_solver=solver, device=device), X)
    assert (pca.scale_[2], pca.var_[2]) == (1, 0)
    assert_array_equal(pca.components_[:, 2], 0)
    assert_allclose(pca.explained_variance_, reference(np.delete(X, 2, 1), True).variances[:4], rtol=1e-8)


def test_the_last_digits_of_huge_integers_are_no_rounding():
    X = np.random.default_rng(0).integers(0, 9, (200, 3)) + 2**62
    assert_exact(PCA(standardize=True).fit(X), X)


@pytest.mark.parametrize("solver", ["covariance_eigh", "arpack"])
def test_small_float64_components_are_right_to_the_last_digits(solver):
    X = sparse.random_array((1_000, 300), density=0.1, format="csr", rng=np.random.default_rng(0))
    found = PCA(10, svd_solver=solver).fit(X).components_
    assert_allclose(np.abs(found), np.abs(reference(X).components[:10]), rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize(
    ("shape", "k", "solver"),
    [
        ((200, 6), None, "auto"),
        ((200, 6), None, "full"),
        ((2_000, 600), 5, "covariance_eigh"),
        ((300, 90), 5, "arpack"),
    ],
)
@pytest.mark.filterwarnings("ignore:cuSOLVER failed")
def test_a_decomposition_that_does_not_converge_hands_over(device, monkeypatch, shape, k, solver):
    def fails(*args, **kwargs):
        raise np.linalg.LinAlgError("did not converge")

    X = planted(*shape)
    with monkeypatch.context() as patch:
        for module, name in [(np.linalg, "eigh"), (np.linalg, "svd"), (linalg, "eigh_tridiagonal")]:
            patch.setattr(module, name, fails)
        patch.setattr("pca_gpu.backends.cpu.eigen.eigh_tridiagonal", fails)
        pca = PCA(k, svd_solver=solver, device=device).fit(X)
    assert_exact(pca, X)


@pytest.mark.parametrize("n_wild", [0, 1])
def test_long_narrow_batches_are_screened_by_their_moments(n_wild):
    X = planted(280_000, 4)
    X[200_001 : 200_001 + n_wild, 1:] = SENTINEL
    pca = in_batches(PCA(device="cpu"), X, n_batches=2)
    assert pca.moments_.form == ("factor" if n_wild else "scatter")
    assert_as_good_as_an_svd(pca, X)
