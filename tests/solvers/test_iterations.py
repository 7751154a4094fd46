"""The two Lanczos iterations, on matrices with planted eigenvalues."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pca_gpu import PCA
from pca_gpu.backends import open_backend
from pca_gpu.backends.cpu import eigen
from pca_gpu.core.errors import NotConvergedError
from pca_gpu.solvers import lanczos, symmetric
from pca_gpu.solvers.lanczos import BLOCK, Budget

CPU = open_backend("cpu")
SIZE = 400
SMALL_BLOCK = 8
AXES = np.linalg.qr(np.random.default_rng(0).standard_normal((SIZE, SIZE)))[0]
FALLING = 1 / np.arange(1, SIZE + 1)


def by_vector(values, k, seed=0):
    return eigen.by_lanczos(AXES * values @ AXES.T, k, 1e-7, np.random.default_rng(seed), np.inf)


def by_block(values, k, block, budget=None, seed=0):
    matrix = AXES * values @ AXES.T
    operator = lanczos.Operator(matrix.__rmatmul__, matrix[:0], CPU)
    goal = lanczos.Goal(lambda _: k, lambda _: 1e-7)
    budget = budget or Budget(np.inf)
    return lanczos.leading_eigenpairs(operator, goal, np.random.default_rng(seed), budget, block)


def assert_leading(pairs, values, k):
    assert_allclose(pairs.values, np.sort(values)[::-1][:k], rtol=1e-7)
    assert_allclose(pairs.vectors @ pairs.vectors.T, np.eye(k), atol=1e-12)
    residuals = pairs.vectors @ (AXES * values @ AXES.T) - pairs.values[:, None] * pairs.vectors
    assert (np.linalg.norm(residuals, axis=1) <= 1.01e-7 * pairs.values).all()


@settings(max_examples=25)
@given(st.integers(1, 25), st.floats(0.5, 2), st.integers(-120, 120), st.integers(0, 99))
def test_one_vector_on_a_falling_spectrum(k, power, exponent, seed):
    values = FALLING**power * 10.0**exponent
    pairs = by_vector(values, k, seed)
    assert_leading(pairs, values, k)
    assert_allclose(np.hypot(pairs.rest_norm, np.linalg.norm(pairs.later)), np.linalg.norm(values[k:]), rtol=1e-6)


@settings(max_examples=60)
@given(st.integers(2, 12), st.integers(0, 10), st.sampled_from([0, 1e-12, 1e-8, 1e-5]), st.integers(0, 99))
def test_one_vector_never_passes_over_a_copy(k, place, gap, seed):
    values = FALLING.copy()
    values[-1] = values[place] * (1 - gap)
    try:
        pairs = by_vector(values, k, seed)
    except NotConvergedError:
        assert place < k
    else:
        assert_leading(pairs, values, k)


def test_one_vector_never_passes_over_a_near_twin_of_the_last_but_one():
    """It may decline, and then the fit solves directly."""
    values = np.r_[2, 1.6, 1.2, 1, 1 - 1.6e-7, 0.99, np.linspace(0.8, 0.01, SIZE - 6)]
    outcomes = Counter()
    for seed in range(100):
        try:
            assert_allclose(by_vector(values, 5, seed).values, values[:5], rtol=3e-7)
            outcomes["solved"] += 1
        except NotConvergedError as error:
            outcomes[str(error)] += 1
    assert outcomes["solved"] >= 50
    assert outcomes.keys() <= {"solved", "An eigenvalue is repeated"}


def test_the_second_run_is_what_finds_a_copy(monkeypatch):
    values = np.r_[FALLING[:-1] ** 0.2, FALLING[3] ** 0.2]
    with pytest.raises(NotConvergedError, match="repeated"):
        by_vector(values, 5)
    monkeypatch.setattr(eigen, "_check_all_under", lambda *_: None)
    assert_allclose(by_vector(values, 5).values, values[:5])


@pytest.mark.parametrize("values", [np.ones(SIZE), np.arange(SIZE) < 7, 0.1 ** np.arange(SIZE) + 1e-13])
def test_one_vector_declines_what_it_cannot_resolve(values):
    with pytest.raises(NotConvergedError):
        by_vector(values, 10)


@settings(max_examples=25)
@given(st.integers(1, 60), st.sampled_from([SMALL_BLOCK, BLOCK]), st.integers(1, 20), st.floats(0.05, 2))
def test_a_block_finds_every_copy(k, block, copies, power):
    values = np.minimum(FALLING, FALLING[copies - 1]) ** power
    assert_leading(by_block(values, k, block), values, k)


@pytest.mark.parametrize("scale", [1e-250, 1e250])
def test_extreme_magnitudes(scale):
    for pairs in by_block(scale * FALLING, 5, SMALL_BLOCK), by_vector(scale * FALLING, 5):
        assert_allclose(pairs.values, scale * FALLING[:5], rtol=1e-7)


def test_a_flat_spectrum_is_given_up_early():
    flat, falling = Budget(40), Budget(40)
    assert_leading(by_block(FALLING, 50, SMALL_BLOCK, falling), FALLING, 50)
    with pytest.raises(NotConvergedError):
        by_block(np.linspace(1, 0.1, SIZE), 50, SMALL_BLOCK, flat)
    assert flat.spent <= 8 < falling.spent


@pytest.mark.parametrize("power", [0.02, 1, 20])
def test_a_large_matrix_takes_block_lanczos_or_else_a_direct_solver(device, monkeypatch, power):
    monkeypatch.setattr(symmetric, "BLOCK_LANCZOS_ABOVE_SIZE", SIZE - 1)
    values = np.maximum(FALLING**power, 1e-12)
    X = np.r_[AXES.T, -AXES.T] * np.sqrt(np.tile(values, 2))[:, None]
    pca = PCA(4, svd_solver="covariance_eigh", device=device).fit(X)
    assert_allclose(pca.singular_values_**2, 2 * values[:4], rtol=1e-8)
