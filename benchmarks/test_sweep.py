"""Shapes, dtypes and layouts off the beaten track, each against the fastest peer that is equally accurate."""

from functools import partial

import numpy as np
import pytest
from sklearn import decomposition
from sklearn.base import clone
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

from benchmarks import data, peers
from pca_gpu import PCA

CASES = [
    (1_000, 3, 2, "float64", "C"),
    (20_000_000, 3, 2, "float32", "C"),
    (1_000, 17, 5, "float64", "C"),
    (25_000, 17, 5, "float32", "C"),
    (100_000, 17, None, "float64", "C"),
    (5_000_000, 17, 5, "float32", "F"),
    (1_000, 100, 10, "float64", "C"),
    (10_000, 100, 0.9, "float32", "C"),
    (1_000_000, 100, 10, "float16", "C"),
    (1_000_000, 100, 10, "uint8", "C"),
    (500_000, 100, None, "float64", "F"),
    (1_000, 300, 20, "float32", "C"),
    (200_000, 300, None, "float32", "C"),
    (200_000, 300, 20, "float64", "C"),
    (1_200, 1_000, 20, "float64", "C"),
    (1_000, 1_000, None, "float32", "C"),
    (60_000, 1_000, 0.5, "uint8", "C"),
    (40_000, 1_536, 256, "float32", "C"),
    (40_000, 1_536, 2, "float16", "F"),
    (100, 5_000, None, "float64", "C"),
    (1_000, 5_000, 10, "float32", "C"),
    (6_000, 5_000, 10, "float32", "C"),
]


def name_of(n, d, k, dtype, order):
    return f"{n:,} x {d:,} {dtype}{' column-major' * (order == 'F')}, k={k}"


def race_fit(race, job, X, k):
    (n, d), ours = X.shape, PCA(k, device="cpu")
    error = data.eigenvalue_error(data.eigenvalues(X, ours.fit(X).n_components_))
    rivals, squarish = peers.fits(X, k), n < 10 * d <= 10_000
    solvers = [(name, "covariance_eigh") for name in peers.LIBRARIES if squarish]
    solvers += [("scikit-learn", "full")] * (squarish or n < d)
    solvers += [("scikit-learn", "arpack")] * (isinstance(k, int) and k <= 50 and d >= 1_000)
    for name, solver in solvers:
        rivals[f"{name}, {solver}"] = partial(peers.LIBRARIES[name](k, svd_solver=solver).fit, X)
    if X.dtype == "float32" and d <= 2_000:  # for when no float32 peer is accurate
        exact_peer = decomposition.PCA(k, svd_solver="covariance_eigh")
        rivals["scikit-learn, as float64"] = lambda: exact_peer.fit(X.astype("f8"))
    tolerance = 1e-8 if X.dtype == "float64" else 1e-5
    race(job, lambda: ours.fit(X), rivals, error, tolerance, 1, equally_accurate=True)


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_fit(race, case):
    n, d, k, dtype, order = case
    race_fit(race, f"sweep: fit {name_of(*case)}", data.dense(n, d, dtype, order), k)


@pytest.mark.parametrize("method", ["transform", "inverse_transform"])
@pytest.mark.parametrize("case", [CASES[i] for i in (1, 2, 3, 5, 7, 8, 9, 12, 13, 17, 20)], ids=str)
def test_apply(race, method, case):
    n, d, k, dtype, order = case
    X = data.dense(n, d, dtype, order)
    ours = PCA(k, device="cpu").fit(X)
    fitted = {name: kind(ours.n_components_).fit(X[:10_000]) for name, kind in peers.LIBRARIES.items()}
    rows = X if method == "transform" else ours.transform(X)
    exact = (X[:500] - ours.mean_) @ ours.components_.T
    exact = exact if method == "transform" else exact @ ours.components_ + ours.mean_
    assert np.allclose(getattr(ours, method)(rows)[:500], exact, atol=1e-4)
    rivals = {name: lambda peer=peer: getattr(peer, method)(rows) for name, peer in fitted.items()}
    race(f"sweep: {method} {name_of(*case)}", lambda: getattr(ours, method)(rows), rivals, target=1)


@pytest.mark.parametrize(("d", "batch"), [(17, 8), (300, 8), (1_536, 32)])
def test_tiny_batches(race, d, batch):
    X = data.dense(200 * batch, d)

    def feed(pca):
        pca = clone(pca)
        for rows in np.split(X, 200):
            pca.partial_fit(rows)
        return pca if pca.components_.size else None

    rivals = {"IncrementalPCA": lambda: feed(decomposition.IncrementalPCA(5))}
    error = data.eigenvalue_error(data.eigenvalues(X, 5))
    race(f"sweep: partial_fit {d:,} columns, {batch} rows a batch", lambda: feed(PCA(5)), rivals, error, 1e-5, 1)


@pytest.mark.parametrize("missing", ["drop", "mean"])
@pytest.mark.parametrize(("n", "d"), [(2_000_000, 17), (100_000, 300)])
def test_missing_values(race, missing, n, d):
    X = data.dense(n, d)
    X[np.random.default_rng(0).random(X.shape, "f4") < 0.2 / d] = np.nan
    if missing == "drop":
        clean = X[~np.isnan(X).any(axis=1)]
        rivals = {"NumPy + scikit-learn": lambda: decomposition.PCA(5).fit(X[~np.isnan(X).any(axis=1)])}
    else:
        clean = np.where(np.isnan(X), np.nanmean(X, axis=0, dtype="f8"), X)
        rivals = {"SimpleImputer + scikit-learn": lambda: make_pipeline(SimpleImputer(), decomposition.PCA(5)).fit(X)}
    error, ours = data.eigenvalue_error(data.eigenvalues(clean, 5)), PCA(5, missing=missing, device="cpu")
    race(f"sweep: fit with missing={missing!r} {n:,} x {d}", lambda: ours.fit(X), rivals, error, 1e-5, 1)
