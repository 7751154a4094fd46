"""Rows are scored and judged from the cells that they have."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.sparse import csr_array
from sklearn.datasets import load_breast_cancer, load_wine

from pca_gpu import PCA
from pca_gpu.analysis import diagnostics
from pca_gpu.analysis.diagnostics.incomplete_distances import GapSpread, noise_of
from pca_gpu.backends import open_backend
from pca_gpu.estimator.fitted import view_of
from pca_gpu.passes.incomplete import IncompleteRows
from pca_gpu.sources import as_source
from tests.devices import device  # noqa: F401
from tests.reference import conditional_means, planted, with_holes


def measured(pca, X, alpha=0.01):
    monitor = diagnostics.monitor_for(view_of(pca), X.dtype, alpha)
    return monitor.judge(diagnostics.distances(view_of(pca), as_source(X), monitor))


# The systems have an equation for each component, or for each gap, and are swept or go to LAPACK.
@pytest.mark.parametrize(
    ("n_features", "k", "share"), [(9, 3, 0.4), (9, 9, 0.3), (30, 20, 0.2), (60, 35, 0.7), (24, 24, 0.3)]
)
@pytest.mark.parametrize("standardize", [False, True])
def test_scores_and_likelihoods_are_those_of_the_gaussian(device, n_features, k, share, standardize):
    X = planted(300, n_features, offset=100)
    pca = PCA(k, standardize=standardize, whiten=standardize, device=device).fit(X).set_params(missing="pairwise")
    rows = with_holes(X[:30], share)
    rows[0], rows[1, 1:], rows[1, 0] = X[0], np.nan, 101
    assert_allclose(pca.transform(rows), pca.transform(conditional_means(pca, rows)), atol=1e-7)
    covariance = pca.get_covariance()
    expected = [
        stats.multivariate_normal.logpdf(row[seen], cov=covariance[seen][:, seen])
        for row, seen in zip((rows - pca.mean_) / (pca.scale_ if standardize else 1), ~np.isnan(rows), strict=True)
    ]
    assert_allclose(pca.score_samples(rows), expected, rtol=1e-7, atol=1e-7)


def test_gaps_do_not_shrink_scores(device):
    X = planted(500, 40, decay=np.r_[9, 7, np.full(38, 0.1)], dtype="f4")
    pca = PCA(2, device=device).fit(X).set_params(missing="pairwise")
    for stored in np.asarray, csr_array:
        scores = pca.transform(stored(with_holes(X, 0.5)))
        assert scores.dtype == np.float32
        assert_allclose(scores.var(axis=0, ddof=1), pca.explained_variance_, rtol=0.01)
    imported = PCA.from_arrays(pca.components_, pca.mean_, pca.explained_variance_).set_params(missing="pairwise")
    assert_allclose(imported.transform(with_holes(X, 0.5)), scores, atol=0.01)


def population(kind, n_rows, seed):
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.standard_normal((24, 24)))[0]
    variances = 0.8 ** np.arange(24) if kind == "falling" else np.r_[12, 8, 5, np.full(21, 0.1)]
    own_noise = 0.3 * np.exp(0.6 * rng.standard_normal(24)) * (kind == "uneven")
    rng = np.random.default_rng(seed)
    return rng.normal(0, variances**0.5, (n_rows, 24)) @ axes + rng.normal(5, own_noise, (n_rows, 24))


@pytest.mark.parametrize("kind", ["even", "falling", "uneven"])
@pytest.mark.parametrize(("fitted", "share"), [("raise", 0.1), ("raise", 0.6), ("pairwise", 0.3), ("em", 0.3)])
def test_alarms_keep_their_rate(kind, fitted, share):
    X = population(kind, 8_000, seed=1)
    pca = PCA(3, missing=fitted).fit(X if fitted == "raise" else with_holes(X, share)).set_params(missing="pairwise")
    new = with_holes(population(kind, 20_000, seed=2), share, seed=3)
    for alpha in 0.01, 0.05:
        found = measured(pca, new, alpha)
        for name in ("t2_alarm", "spe_alarm"):
            assert 0.6 * alpha < found[name].mean() < 1.4 * alpha


@pytest.mark.parametrize(("load", "k"), [(load_wine, 2), (load_breast_cancer, 2), (load_breast_cancer, 4)])
@pytest.mark.parametrize("fitted", ["raise", "em"])
def test_alarms_keep_their_rate_in_columns_of_any_size(load, k, fitted):
    covariance = np.cov(load().data.T)
    X = np.random.default_rng(0).multivariate_normal(np.zeros(len(covariance)), covariance, 22_000)
    gappy = with_holes(X, 0.3)
    pca = PCA(k, missing=fitted).fit((X if fitted == "raise" else gappy)[:2_000]).set_params(missing="em")
    found = measured(pca, gappy[2_000:])
    for name in ("t2_alarm", "spe_alarm"):
        assert 0.006 < found[name].mean() < 0.014


def test_a_gap_that_hides_a_whole_component(device):
    X = np.random.default_rng(0).normal(0, [1e4, 1e3, 1, 1, 1, 1, 1], (6_000, 7))
    found = measured(PCA(2, device=device).fit(X).set_params(missing="em"), with_holes(X, 0.3))
    for name in ("t2", "spe"):
        assert 0.006 < found[f"{name}_alarm"][~np.isnan(found[name])].mean() < 0.014


@pytest.mark.parametrize("k", [3, 18], ids=["by component", "by gap"])
def test_the_spread_is_that_of_the_full_matrices(k):
    X = population("uneven", 300, seed=1)
    pca = PCA(k).fit(X)
    rows = with_holes(X[:5], 0.08)
    spread = GapSpread(IncompleteRows(pca._model, open_backend("cpu", compiled=False), rows))
    t2, (spe, freedom) = spread.of_t2(), spread.of_spe()

    axes = pca.components_
    outside = np.eye(24) - axes.T @ axes
    noise = outside * noise_of(pca._model).levels @ outside
    covariance = axes.T * pca.explained_variance_ @ axes + pca.noise_variance_ * noise
    assumed = pca.get_covariance()
    for row, seen in enumerate(~np.isnan(rows)):
        pairs = np.ix_(seen, seen)
        scoring = axes / np.sqrt(pca.explained_variance_)[:, None] @ assumed[:, seen] @ np.linalg.inv(assumed[pairs])
        leaving = np.eye(seen.sum()) - np.linalg.pinv(axes[:, seen]) @ axes[:, seen]
        for found, matrix in (t2, scoring @ covariance[pairs] @ scoring.T), (spe, leaving @ noise[pairs] @ leaving):
            assert_allclose(found.mean[row], matrix.trace(), rtol=1e-4)
            assert_allclose(found.second[row], (matrix**2).sum() / matrix.trace() ** 2, rtol=1e-4)
        assert_allclose(freedom[row], leaving.trace(), rtol=1e-4)


@pytest.mark.parametrize("missing", ["mean", "pairwise"])
def test_a_gap_raises_no_alarm_and_hides_no_fault(device, missing):
    pca = PCA(3, device=device).fit(population("even", 2_000, seed=1)).set_params(missing=missing)
    rows = with_holes(population("even", 2_000, seed=2), 0.1)
    assert measured(pca, rows)["spe_alarm"].mean() < 0.02
    rows[:, 7] += 4
    assert measured(pca, rows)["spe_alarm"][~np.isnan(rows[:, 7])].mean() > 0.99


@pytest.mark.parametrize("missing", ["mean", "pairwise"])
@pytest.mark.parametrize("k", [3, 18, 25])
def test_contributions_add_up(device, missing, k):
    pytest.importorskip("polars")
    X = np.column_stack([population("falling", 300, seed=1), np.full(300, 2.0)])
    pca = PCA(k, device=device).fit(X).set_params(missing=missing)
    rows = with_holes(X[:20], 0.2)
    rows[3], rows[4, -1], rows[5, -1] = np.nan, 3, np.nan
    found, parts = measured(pca, rows), pca.contributions(rows)
    assert found["spe_alarm"][4]
    assert not found["spe_alarm"][5]
    for name in ("t2", "spe"):
        assert_array_equal(np.flatnonzero(np.isnan(found[name])), [3])
        assert_allclose(parts[name].to_numpy().reshape(rows.shape).sum(axis=1), found[name], rtol=1e-6, atol=1e-12)
    assert not np.nansum(parts["spe"].to_numpy().reshape(rows.shape)[np.isnan(rows)])


def test_both_forms_of_the_system_agree(monkeypatch):
    X = population("falling", 300, seed=1)
    pca, rows = PCA(18).fit(X).set_params(missing="pairwise"), with_holes(X[:50], 0.2)
    by_gap = measured(pca, rows)
    monkeypatch.setattr("pca_gpu.passes.incomplete.FEW_COMPONENTS", 99)
    for name in ("t2", "spe"):
        assert_allclose(measured(pca, rows)[name], by_gap[name], rtol=1e-5)


def test_a_row_with_no_cell_gets_nothing(device):
    X = planted(100, 6)
    X[:, 2] = np.nan
    pca = PCA(2, missing="pairwise", device=device).fit(X)
    X[7], X[7, 2] = np.nan, 1
    for found in pca.transform(X)[:, 0], pca.score_samples(X), measured(pca, X)["t2"], measured(pca, X)["spe"]:
        assert_array_equal(np.flatnonzero(np.isnan(found)), [7])


def genotypes(n_samples, n_variants=600, seed=0):
    frequencies = np.random.default_rng(0).uniform(0.1, 0.9, (3, n_variants))
    return np.random.default_rng(seed).binomial(2, frequencies[np.arange(n_samples) % 3]).astype(float)


@pytest.mark.parametrize(("k", "share"), [(2, 0.5), (20, 0.01)], ids=["by component", "by gap"])
@pytest.mark.parametrize("whiten", [False, True])
def test_genotypes_are_placed_by_least_squares_on_their_calls(device, k, share, whiten):
    pca = PCA(k, standardize="binomial", missing="mean", whiten=whiten, device=device)
    reference = with_holes(genotypes(90), 0.02)
    assert_allclose(pca.fit_transform(reference), pca.transform(reference), atol=1e-9)
    calls = with_holes(genotypes(12, seed=1), share)
    expected = [
        np.linalg.lstsq(pca.components_.T[seen], row[seen])[0]
        for row, seen in zip((calls - pca.mean_) / pca.scale_, ~np.isnan(calls), strict=True)
    ]
    assert_allclose(pca.transform(calls), expected / pca.explained_variance_ ** (whiten / 2), atol=1e-6)


def test_rotated_scores_of_incomplete_rows_are_rotated(device):
    X = planted(300, 9)
    pca, rows = PCA(3, device=device).fit(X).set_params(missing="em"), with_holes(X[:20], 0.3)
    assert_allclose(pca.varimax().transform(rows), pca.varimax().transform(conditional_means(pca, rows)), atol=1e-7)
