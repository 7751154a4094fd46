"""The CPU back end on arrays in memory, against its targets."""

import numpy as np
import pytest
from scipy.sparse.linalg import LinearOperator, eigsh, svds
from sklearn import decomposition
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import data, peers
from pca_gpu import PCA

TALL = [(10_000_000, 16, 4), (3_000_000, 64, 10), (750_000, 256, 32), (200_000, 768, 64)]


def race_fit(race, job, X, k, target=None, rivals=None, exact=None):
    error = data.eigenvalue_error(data.eigenvalues(X, k) if exact is None else exact)
    tolerance = 1e-8 if X.dtype == "f8" else 1e-5
    race(job, lambda: PCA(k, device="cpu").fit(X), rivals or peers.fits(X, k), error, tolerance, target)


@pytest.mark.parametrize(
    ("n", "d", "k", "dtype", "target"),
    [
        *((*shape, "float32", target) for shape, target in zip(TALL, [6, 2.9, 2, 1.6], strict=True)),
        (1_500_000, 64, 10, "float64", 2),
        (50_000, 2_048, 50, "float32", 2),
        (2_000, 50_000, 50, "float32", 2.5),
        (300_000, 384, 64, "float16", 2),
    ],
)
def test_fit(race, n, d, k, dtype, target):
    race_fit(race, f"fit {n:,} x {d:,} {dtype}, k={k}", data.dense(n, d, dtype), k, target)


def test_fit_real_embeddings(race):
    race_fit(race, "fit GPT-2 token embeddings, 50,257 x 768, k=64", data.gpt2_embeddings(), 64, 1.6)


@pytest.mark.parametrize(("strength", "given"), [(300, "float32"), (3_000, "float64")])
def test_fit_into_a_low_noise_floor(race, strength, given):
    """At the greater strength, the peers are over 1e-3 off unless they are given float64."""
    X = data.dense(100_000, 768, strength=strength)
    rivals = {f"{name}, given {given}": fit for name, fit in peers.fits(X.astype(given), 256).items()}
    race_fit(race, f"fit 100,000 x 768 float32, k=256, noise at 1/{strength:,} of the signal", X, 256, 1.5, rivals)


def test_fit_many_components_in_a_noise_floor(race):
    X = data.dense(50_000, 1_280, strength=3_000)
    rivals = {f"{name}, given float64": fit for name, fit in peers.fits(X.astype("f8"), 200).items()}
    race_fit(race, "fit 50,000 x 1,280 float32, k=200, in a noise floor", X, 200, 2, rivals)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("n", "d"), [(2_000, 40), (3_000, 300), (20_000, 300)])
def test_fit_all_components(race, n, d, dtype):
    race_fit(race, f"fit {n:,} x {d:,} {dtype}, all components", data.dense(n, d, dtype), None, 1)


def test_fit_all_of_a_steep_spectrum(race):
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((256, 256)))[0]
    X = data.dense(400_000, 256) @ (np.logspace(0, -3, 256)[:, None] * axes).astype("f4")
    rivals = {f"{name}, given float64": fit for name, fit in peers.fits(X.astype("f8"), None).items()}
    race_fit(race, "fit 400,000 x 256, all of a steep spectrum", X, None, rivals=rivals)


@pytest.mark.parametrize(("n", "d", "k"), TALL)
def test_standardised_fit(race, n, d, k):
    X = data.dense(n, d)
    scaled = {name: make_pipeline(StandardScaler(), peer) for name, peer in peers.estimators(k, d).items()}
    rivals = {f"StandardScaler + {name}": lambda peer=peer: peer.fit(X) for name, peer in scaled.items()}
    error, ours = data.eigenvalue_error(data.eigenvalues(X, k, True)), PCA(k, standardize=True, device="cpu")
    race(f"standardised fit {n:,} x {d}", lambda: ours.fit(X), rivals, error, 1e-5, 8 if d <= 64 else 2)


@pytest.mark.parametrize("batch", [10_000, 1_000])
def test_partial_fit(race, batch):
    X = data.dense(400_000, 256, "f8")

    def feed(pca):
        pca = clone(pca)
        for start in range(0, len(X), batch):
            pca.partial_fit(X[start : start + batch])
        return pca if pca.components_.size else None

    job = f"partial_fit 400,000 x 256 float64, {batch:,} rows a batch"
    rivals = {"IncrementalPCA": lambda: feed(decomposition.IncrementalPCA(32))}
    race(job, lambda: feed(PCA(32, device="cpu")), rivals, data.eigenvalue_error(data.eigenvalues(X, 32)), 1e-8, 15)


def test_sparse_fit(race):
    X = data.counts(100_000, 2_000, 0.09)
    rivals = {
        f"scikit-learn, {solver}": lambda solver=solver: decomposition.PCA(50, svd_solver=solver).fit(X)
        for solver in ("arpack", "covariance_eigh")
    }
    race_fit(race, "fit sparse 100,000 x 2,000, 9% filled, k=50", X, 50, 4, rivals)


def test_large_sparse_fit(race):
    X = data.counts(100_000, 30_000, 0.02)
    rows = X.astype("f8")
    mean = rows.mean(axis=0)
    scatter = LinearOperator((30_000, 30_000), lambda v: rows.T @ (rows @ v - mean @ v), dtype="f8")
    exact = np.sort(eigsh(scatter, 50, tol=1e-6, return_eigenvectors=False))[::-1] / (X.shape[0] - 1)
    rivals = {"scikit-learn, arpack": lambda: decomposition.PCA(50, svd_solver="arpack").fit(X)}
    ours = PCA(50, device="cpu", memory_limit="2GB")
    job = "fit sparse 100,000 x 30,000, 2% filled, k=50"
    race(job, lambda: ours.fit(X), rivals, data.eigenvalue_error(exact), 1e-5, 2)


def test_uncentred_sparse_fit(race):
    X = data.counts(4_000, 40_000, 0.005)
    exact = np.sort(svds(X.astype("f8"), 50, return_singular_vectors=False))[::-1]
    ours = PCA(50, center=False, device="cpu")
    race(
        "fit sparse 4,000 x 40,000, 0.5% filled, k=50, center=False",
        lambda: ours.fit(X).singular_values_,
        {"SciPy's svds": lambda: np.sort(svds(X, 50)[1])[::-1]},
        lambda found: np.abs((found / exact) ** 2 - 1).max(),
        1e-5,
        1.2,
    )


def race_transform(race, job, X, rows, k, target):
    ours = PCA(k, device="cpu").fit(X)
    fitted = {name: peer.fit(X) for name, peer in peers.estimators(k, X.shape[1]).items()}
    exact = (rows[:1_000] - ours.mean_) @ ours.components_[0]

    def error(scores):
        return np.abs(np.abs(scores[:1_000, 0]) - np.abs(exact)).max() / np.sqrt(ours.explained_variance_[0])

    rivals = {name: lambda peer=peer: peer.transform(rows) for name, peer in fitted.items()}
    race(job, lambda: ours.transform(rows), rivals, error, 1e-5, target)


@pytest.mark.parametrize(("shape", "target"), list(zip(TALL, [2, 1.5, 1.2, 1.15], strict=True)))
def test_transform(race, shape, target):
    n, d, k = shape
    X = data.dense(n, d)
    race_transform(race, f"transform {n:,} x {d}, k={k}", X, X, k, target)


@pytest.mark.parametrize("k", [2, None])
def test_small_fit(race, k):
    X = load_breast_cancer().data
    exact = np.linalg.svd(X - X.mean(axis=0), compute_uv=False)[:k] ** 2 / (len(X) - 1)
    race_fit(race, f"fit breast cancer, 569 x 30 float64, k={k}", X, k, 1, exact=exact)


def test_one_row(race):
    X = load_breast_cancer().data
    race_transform(race, "transform one row of 30", X, X[:1], 2, 2)
