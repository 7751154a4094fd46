"""A sample's spectrum keeps a fit from routes that it would have to give up."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pca_gpu import PCA, plan
from pca_gpu.planning.outlook import outlook_of


def factors_in_noise(n_rows, n_features, deviations):
    rng = np.random.default_rng(0)
    axes = rng.standard_normal((len(deviations), n_features)) * np.array(deviations)[:, None] / np.sqrt(n_features)
    noise = rng.standard_normal((n_rows, n_features), "f4")
    return noise + rng.standard_normal((n_rows, len(axes)), "f4") @ axes.astype("f4")


@pytest.fixture(scope="module")
def four_factors():
    return factors_in_noise(1_500, 6_000, [60, 50, 40, 30])


@pytest.mark.parametrize("k", [3, 8])
def test_the_steps_foreseen_are_about_those_taken(four_factors, k):
    pca = PCA(k, svd_solver="arpack", device="cpu").fit(four_factors)
    assert 2 / 3 < plan(four_factors, k, svd_solver="arpack", device="cpu").passes / pca.plan_.passes < 3 / 2


def test_an_iteration_is_planned_only_for_components_above_the_noise(four_factors):
    assert plan(four_factors, 3, device="cpu").solver == "krylov"
    assert plan(four_factors, 8, device="cpu").solver == "gram"


def test_a_share_is_counted_from_the_sample(four_factors):
    pca = PCA(0.5, device="cpu").fit(four_factors)
    assert outlook_of(four_factors[::8], len(four_factors), pca._options()).n_components == pca.n_components_ == 3


def test_a_low_noise_floor_costs_no_second_attempt():
    X = factors_in_noise(1_500, 6_000, [5_000, 3_000])
    pca = PCA(10, device="cpu").fit(X)
    assert (pca.plan_.solver, pca.plan_.passes) == ("gram", 2)
    rows = X - X.mean(axis=0, dtype="f8")
    assert_allclose(pca.explained_variance_, np.linalg.eigvalsh(rows @ rows.T)[:-11:-1] / (len(X) - 1), rtol=1e-5)


@pytest.mark.parametrize("value", [0.0, np.nan, np.inf, 1e300])
def test_a_sample_that_shows_nothing(value):
    sample = np.full((64, 500), value)
    sample[::2] *= -1
    assert outlook_of(sample, 10_000, PCA(3)._options()) is None
