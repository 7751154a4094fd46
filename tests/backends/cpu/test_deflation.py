"""Taking the leading directions out of the rows before they are rounded to int16."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pca_gpu import PCA, load
from pca_gpu.backends import open_backend
from pca_gpu.core.accuracy import SINGLE
from pca_gpu.core.arrays import Block
from pca_gpu.core.precision import Precision
from pca_gpu.planning.outlook import deflation_of
from pca_gpu.solvers import covariance
from pca_gpu.solvers.problem import Problem
from tests.backends.cpu.test_int16 import KINDS as ROUNDED_KINDS
from tests.backends.cpu.test_int16 import exact_variances, on_any_processor  # noqa: F401


def low_floor(n, d, rng, strength=100, rank=4):
    strong = rng.standard_normal((n, rank), "f4") @ rng.standard_normal((rank, d), "f4")
    return strength * strong + rng.standard_normal((n, d), "f4") + 3


def changing(n, d, rng):
    """The first rows, which are the sample, have other directions than the rest."""
    return np.concatenate([low_floor(100, d, rng), low_floor(n - 100, d, rng)])


KINDS = ROUNDED_KINDS | {
    "low floor": low_floor,
    "very low floor": lambda n, d, rng: low_floor(n, d, rng, strength=1_000),
    "whole numbers": lambda n, d, rng: np.rint(3 * low_floor(n, d, rng)),
    "repeated rows": lambda n, d, rng: np.repeat(low_floor(100, d, rng, strength=200), n // 100, axis=0),
    "changing": changing,
}


@pytest.fixture(scope="module")
def floor():
    X = low_floor(60_000, 384, np.random.default_rng(0))
    return X, exact_variances(X)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=6)
@given(
    n=st.sampled_from([3_000, 20_000]),
    d=st.integers(17, 40),
    count=st.sampled_from([5, 16]),
    share=st.floats(0, 1),
    standardize=st.booleans(),
    order=st.sampled_from("CF"),
    seed=st.integers(0, 999),
)
def test_the_estimate_covers_the_error(kind, n, d, count, share, standardize, order, seed):
    X = KINDS[kind](n, d, np.random.default_rng(seed)).astype("f4", order)
    cpu = open_backend("cpu")
    options = PCA(max(1, round(share * d)), standardize=standardize)._options()
    moments = cpu.deflated_moments([Block(X)], Precision.INT16, deflation_of(X[:64], options, count))
    spectrum = covariance.solve(Problem(moments, options, SINGLE), cpu)
    resolved = spectrum.values > 0
    by_size = np.argsort(-X.std(axis=0, dtype="f8"))  # in which order an SVD keeps the digits of small columns
    exact = exact_variances(X[:, by_size], standardize)[: len(resolved)] * (n - 1)
    is_hopeless = spectrum.error > 0.01  # the estimate is of the first order
    assert is_hopeless or np.abs(spectrum.values[resolved] / exact[resolved] - 1).max() <= spectrum.error
    assert (np.abs(moments.mean - X.mean(axis=0, dtype="f8")) <= 1e-7 * X.std(axis=0, dtype="f8")).all()
    assert_allclose(moments.variance(), X.var(axis=0, ddof=1, dtype="f8"), rtol=5e-7)


@pytest.mark.parametrize("k", [20, 150])
def test_a_low_floor_takes_one_pass_of_integers(floor, k):
    X, exact = floor
    first, second = (PCA(k, device="cpu").fit(X) for _ in range(2))
    assert (first.plan_.precision, first.plan_.n_deflated, first.plan_.passes) == ("int16", 16, 1)
    assert_allclose(first.explained_variance_, exact[:k], rtol=1e-5)
    assert_allclose(first.noise_variance_, exact[k:].mean(), rtol=1e-5)
    assert_array_equal(first.components_, second.components_)


def test_rows_that_the_sample_missed_are_read_again_in_float64(floor):
    X = floor[0].copy()
    X[1_001:1_003] = 3e4 * np.random.default_rng(1).standard_normal((2, X.shape[1]))
    pca = PCA(20, device="cpu").fit(X)
    assert (pca.plan_.precision, pca.plan_.passes) == ("float64", 2)
    assert_allclose(pca.explained_variance_, exact_variances(X)[:20], rtol=1e-5)


def test_bad_cells_are_named_and_huge_ones_overflow_nothing(floor):
    X = floor[0].copy()
    X[1_001] = 3e38
    assert_allclose(PCA(1, device="cpu").fit(X).explained_variance_, X.shape[1] * 9e76 / len(X), rtol=1e-5)
    deflation = deflation_of(X[:64], PCA()._options(), 16)
    moments = open_backend("cpu").deflated_moments([Block(X[:2_000])], Precision.INT16, deflation)
    assert_allclose(moments.variance(), 9e76 / 2_000, rtol=1e-5)
    X[1_001] = np.nan
    with pytest.raises(ValueError, match="row 1001"):
        PCA(20, device="cpu").fit(X)


def test_columns_that_are_nearly_always_zero_cost_no_second_pass(floor):
    X = floor[0].copy()
    X[:, :100] = 50 * (np.random.default_rng(0).random((len(X), 100)) < 3e-4)
    ran = PCA(20, device="cpu").fit(X).plan_
    assert (ran.n_deflated, ran.passes) == (16, 1)


def test_a_constant_column_stays_constant(floor):
    X = floor[0].copy()
    X[:, 7] = 0.3
    pca = PCA(20, standardize=True, device="cpu").fit(X)
    assert pca.plan_.n_deflated
    assert pca.var_[7] == 0
    assert not pca.components_[:, 7].any()
    assert_allclose(pca.explained_variance_, exact_variances(X, standardize=True)[:20], rtol=1e-5)


def test_a_saved_model_takes_more_rows(floor, tmp_path):
    X, exact = floor
    fitted = PCA(20, device="cpu").fit(X[:50_000])
    fitted.save(tmp_path / "model.npz")
    pca = load(tmp_path / "model.npz").partial_fit(X[50_000:])
    assert len(pca.moments_.shared_errors) == 16
    assert_array_equal(pca.moments_.shared_errors, fitted.moments_.shared_errors)
    assert_allclose(pca.explained_variance_, exact[:20], rtol=1e-5)
