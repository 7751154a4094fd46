"""The GPU's iteration for a few eigenpairs: its answers, what it declines, and what it asks of the card."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pca_gpu import PCA
from pca_gpu.backends import open_backend
from pca_gpu.core.errors import NotConvergedError
from tests.cuda.stand_in import installed

SIZE = 300
AXES = np.linalg.qr(np.random.default_rng(0).standard_normal((SIZE, SIZE)))[0]
RANKS = np.arange(1.0, SIZE + 1)
ONE_BACKEND = [HealthCheck.function_scoped_fixture]


def solved(gpu, values, count, tolerance=3e-6, seed=0):
    """The eigenpairs of a matrix with these descending eigenvalues, once they have been checked."""
    matrix = AXES * values @ AXES.T
    pairs = gpu.few_eigenpairs(matrix, count, tolerance, np.random.default_rng(seed))
    assert_allclose(pairs.values, values[:count], rtol=tolerance)
    assert_allclose(pairs.vectors @ pairs.vectors.T, np.eye(count), atol=1e-12)
    residuals = np.linalg.norm(pairs.vectors @ matrix - pairs.values[:, None] * pairs.vectors, axis=1)
    assert (residuals <= 1.01 * tolerance * pairs.values).all()
    assert (residuals <= 1.01 * pairs.uncertainty + 1e-14 * values[0]).all()
    return pairs


@settings(max_examples=40, suppress_health_check=ONE_BACKEND)
@given(
    count=st.integers(1, 30),
    power=st.floats(0.4, 3),
    copies=st.integers(1, 20),
    exponent=st.integers(-90, 90),
    tolerance=st.sampled_from([3e-6, 3e-9]),
    seed=st.integers(0, 99),
)
def test_a_falling_spectrum_with_copies_is_solved(gpu, count, power, copies, exponent, tolerance, seed):
    solved(gpu, np.maximum(RANKS, copies) ** -power * 10.0**exponent, count, tolerance, seed)


@settings(max_examples=80, suppress_health_check=ONE_BACKEND)
@given(
    count=st.integers(1, 30),
    levels=st.lists(st.tuples(st.integers(1, 70), st.floats(-9, 0)), min_size=1, max_size=5),
    spread=st.sampled_from([0, 1e-9, 1e-5, 0.1, 1]),
    tolerance=st.sampled_from([3e-6, 3e-9]),
    seed=st.integers(0, 99),
)
def test_plateaus_and_cliffs_are_solved_or_declined(gpu, count, levels, spread, tolerance, seed):
    steps = np.concatenate([*(np.full(length, 10**height) for length, height in levels), np.zeros(SIZE)])[:SIZE]
    values = np.sort(steps * (1 + spread * np.random.default_rng(seed).random(SIZE)))[::-1]
    try:
        solved(gpu, values, count, tolerance, seed)
    except NotConvergedError:
        assert values[count - 1] < 1e-4 * values[0] or values[count + 31] > 0.5 * values[count - 1]


@pytest.mark.parametrize("rank", [10, 11, 42, 43])
def test_a_low_rank_is_solved(gpu, rank):
    solved(gpu, (rank >= RANKS) / RANKS, 10)


def test_the_rest_of_the_spectrum_is_measured(gpu):
    pairs = solved(gpu, 1 / RANKS, 10)
    assert_allclose(np.hypot(pairs.rest_norm, np.linalg.norm(pairs.later)), np.linalg.norm(1 / RANKS[10:]), rtol=0.03)


@pytest.mark.parametrize(
    "values", [0 * RANKS, (RANKS < 5) / RANKS, 0.1**RANKS, 2 - RANKS / 1e4, 1e-150 / RANKS, 1e200 / RANKS]
)
def test_what_is_declined_is_solved_directly(gpu, device, values):
    with pytest.raises(NotConvergedError):
        solved(gpu, values, 10)
    X = np.kron([[1], [-1]], np.pad(np.diag(np.sqrt(values)) @ AXES.T, (0, 100)))
    pca = PCA(10, svd_solver="covariance_eigh", device=device).fit(X)
    assert_allclose(pca.singular_values_**2, 2 * values[:10], rtol=1e-8)


def test_results_repeat(gpu):
    assert_array_equal(solved(gpu, 1 / RANKS, 10).vectors, solved(gpu, 1 / RANKS, 10).vectors)


SOLVES = [(512, 0.5), (512, 2), (768, 1), (1_024, 1), (4_096, 1)]


def solve_counts(size, power):
    """The ledger of a solve for 50 eigenpairs, once its answer has been checked."""
    values = np.arange(1.0, size + 1) ** -power
    with installed() as machine:
        gpu = open_backend("cuda")
        matrix = gpu.put(np.diag(values))  # the start is random, so the axes do not matter
        machine.counts.clear()
        pairs = gpu.few_eigenpairs(matrix, 50, 3e-6, np.random.default_rng(0))
    assert_allclose(pairs.values, values[:50], rtol=1e-9)
    return machine.counts


@pytest.mark.parametrize(("size", "power"), SOLVES)
def test_a_solve_takes_few_calls_and_waits(size, power):
    counts = solve_counts(size, power)
    assert counts.calls <= 120
    assert counts.waits <= 10
    assert len(counts.kernels) <= 1
    assert not counts.reductions
