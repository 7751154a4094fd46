"""Diagnostics and likelihoods, against our own transform and scikit-learn."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import datasets, decomposition

from benchmarks import data
from pca_gpu import PCA

SHAPES = [(8_000_000, 16, 4), (500_000, 256, 32), (150_000, 768, 64)]
MOST_TRANSFORMS = 2.5
CHECKED = 2000


def both_fitted(X, k):
    return PCA(k, device="cpu").fit(X), decomposition.PCA(k, svd_solver="covariance_eigh").fit(X.astype(np.float32))


def race_transform(race, job, pca, X):
    centred = (X[:CHECKED].toarray() if sparse.issparse(X) else X[:CHECKED]) - pca.mean_
    scores = centred @ pca.components_.T
    spe = ((centred - scores @ pca.components_) ** 2).sum(axis=1)

    def error(result):
        if isinstance(result, np.ndarray):
            return np.abs(result[:CHECKED] - scores).max() / np.abs(scores).max()
        return np.abs(result["spe"][:CHECKED].to_numpy() / spe - 1).max()

    race(job, lambda: pca.diagnose(X), {"our transform": lambda: pca.transform(X)}, error, 1e-4, 1 / MOST_TRANSFORMS)


@pytest.mark.parametrize(
    "n_rows, n_features, k, dtype", [*((*s, np.float32) for s in SHAPES), (10**6, 64, 10, np.float64)]
)
def test_diagnose(race, n_rows, n_features, k, dtype):
    X = data.dense(n_rows, n_features, dtype)
    race_transform(race, f"diagnose {n_rows:,} x {n_features} {X.dtype}, k={k}", PCA(k, device="cpu").fit(X), X)


def test_diagnose_sparse(race):
    X = data.counts(100_000, 1000, 0.05)
    race_transform(race, "diagnose sparse 100,000 x 1,000, 5% filled, k=50", PCA(50, device="cpu").fit(X), X)


@pytest.mark.parametrize("n_rows, n_features, k", SHAPES[::2])
def test_score_samples(race, n_rows, n_features, k):
    X = data.dense(n_rows // 2, n_features)
    ours, theirs = both_fitted(X, k)
    exact = (
        decomposition.PCA(k, svd_solver="covariance_eigh").fit(X.astype(float)).score_samples(X[:CHECKED].astype(float))
    )
    race(
        f"score_samples {len(X):,} x {n_features}, k={k}",
        lambda: ours.score_samples(X),
        {"scikit-learn": lambda: theirs.score_samples(X)},
        lambda result: np.abs(result[:CHECKED] - exact).max() / np.abs(exact).max(),
        1e-4,
    )


def distances_by_hand(pca, X):
    scores = pca.transform(X)
    residuals = X - pca.inverse_transform(scores)
    return {"t2": scores**2 @ (1 / pca.explained_variance_), "spe": np.einsum("ij,ij->i", residuals, residuals)}


@pytest.mark.parametrize(
    "n_rows, n_features, k, dtype", [(1000, 17, 5, "f4"), (150_000, 3, 2, "f4"), (100_000, 100, 10, "f2")]
)
def test_diagnose_against_scikit_learn(race, n_rows, n_features, k, dtype):
    X = data.dense(n_rows, n_features, dtype)
    ours, theirs = both_fitted(X, k)
    exact = distances_by_hand(ours, X[:CHECKED].astype(float))["spe"]
    race(
        f"diagnose {n_rows:,} x {n_features} {X.dtype}, k={k}",
        lambda: ours.diagnose(X),
        {"scikit-learn + NumPy": lambda: distances_by_hand(theirs, X)},
        lambda found: np.abs(np.asarray(found["spe"][:CHECKED]) - exact).max() / exact.max(),
        1e-4,
        target=1,
    )


def patches():
    """The 8 x 8 squares of a grey photograph."""
    grey = datasets.load_sample_image("china.jpg").mean(axis=2)[:424]
    return grey.reshape(53, 8, 80, 8).transpose(0, 2, 1, 3).reshape(-1, 64)


REAL_ROWS = {
    "digits": (lambda: datasets.load_digits().data, 1_000, 30, {}),
    "patches of a photograph": (patches, 2_500, 10, {}),
    "breast cancer, standardised": (lambda: datasets.load_breast_cancer().data, 300, 5, {"standardize": True}),
}


@pytest.mark.parametrize("name", REAL_ROWS)
def test_false_alarms(report, name):
    """The table of false alarms on held-out rows, in docs/reference/analysis.md."""
    load, n, k, options = REAL_ROWS[name]
    splits = [np.split(np.random.default_rng(seed).permutation(load()), [n]) for seed in range(5)]
    found = [PCA(k, **options).fit(fitted).diagnose(held_out) for fitted, held_out in splits]
    rates = [np.mean([frame[alarm].mean() for frame in found]) for alarm in ("t2_alarm", "spe_alarm")]
    report(f"False alarms | {name} | {n:,} x {splits[0][0].shape[1]} | {k} | {rates[0]:.1%} | {rates[1]:.1%} |")
