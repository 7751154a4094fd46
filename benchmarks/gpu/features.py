"""The features around a plain fit: diagnostics, PyTorch tensors, weights, gaps, sparse scores and files."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.data import dense, genotypes
from benchmarks.gpu import peers
from benchmarks.gpu.bench import OURS
from benchmarks.gpu.races import components_for, least_seconds, sparse_rows, stepwise_variances, variances
from pca_gpu import PCA
from pca_gpu.analysis import diagnostics
from pca_gpu.core.arrays import to_host
from pca_gpu.estimator.fitted import view_of
from pca_gpu.sources import as_source

ON_CPU = f"{OURS} on the CPU"


def _on_both(call):
    return {OURS: lambda: call("cuda"), ON_CPU: lambda: call("cpu")}


def _last_rows_against(exact):
    return lambda result: np.abs(to_host(result[-len(exact) :]) - exact).max() / np.abs(exact).max()


def distances(bench, place, n_columns):
    """What `diagnose` measures, without its polars frame, which a GPU machine may lack."""
    data = bench.dataset(n_columns, 1)
    X = data.on(place)
    pca = PCA(components_for(X.shape[1]), device="cuda").fit(X)
    monitor, model = (
        diagnostics.monitor_for(view_of(pca), X.dtype, 0.01),
        (pca.mean_, pca.components_, pca.explained_variance_),
    )
    return bench.compare(
        f"T2 and SPE of {data} on the {place}, k={pca.n_components_}",
        {OURS: lambda: diagnostics.distances(view_of(pca), as_source(X), monitor)},
        _last_rows_against(peers.baseline_distances(to_host(X[-100:]).astype(np.float64), *model)),
        {peers.BASELINE: lambda: peers.baseline_distances(X, *model)},
        least_seconds(bench, place, X.nbytes, 16 * len(X), 4 * X.size * pca.n_components_),
    )


def likelihood(bench, n_columns):
    data = bench.dataset(n_columns, 1)
    X = data.on("device")
    pca = PCA(components_for(X.shape[1]), device="cuda").fit(X)
    entrants = {OURS: lambda: pca.score_samples(X)}
    error = _last_rows_against(pca.score_samples(X[-100:].get().astype(np.float64)))
    limit = least_seconds(bench, "device", X.nbytes, 4 * len(X), 4 * X.size * pca.n_components_)
    return bench.compare(f"score_samples {data} on the device", entrants, error, limit=limit)


def tensors(bench, dtype, batch_rows):
    bench.require_torch()
    import torch

    data = bench.dataset(768, 1)
    X = torch.from_numpy(data.on("host")).to("cpu" if bench.tiny else "cuda", getattr(torch, dtype))
    batches, k = X.split(bench.size(batch_rows)), components_for(X.shape[1])
    exact = variances(X.double())
    return bench.compare(
        f"torch fit {len(X):,} x {X.shape[1]:,} {dtype} on {X.device}; errors are against float64",
        {OURS: lambda: variances(X), f"{OURS}, {len(batches)} batches": lambda: stepwise_variances(batches, k)},
        lambda found: np.abs(found / exact - 1).max(),
        {"torch.pca_lowrank": lambda: peers.torch_fit(X.float(), k)},
    )


def weights_or_gaps(bench, missing):
    data, rng = bench.dataset(128, 0.25), np.random.default_rng(0)
    X, weights = data.on("host"), rng.uniform(0.5, 2, data.shape[0]) if missing == "raise" else None
    if weights is None:
        X[::50, ::7] = np.nan

    def fit(device):
        return PCA(10, device=device, missing=missing).fit(X, sample_weight=weights).explained_variance_

    kind = f"missing={missing}" if weights is None else "weighted"
    return _against_cpu(bench, f"{kind} fit {data} on the host", fit)


def _against_cpu(bench, job, fit, rivals=None):
    exact = fit("cpu")
    job = f"{job}; errors are against the CPU"
    return bench.compare(job, _on_both(fit), lambda found: np.abs(to_host(found) / exact - 1).max(), rivals)


def scattered_gaps(bench, n_rows, n_columns):
    X = dense(bench.size(n_rows), bench.size(n_columns), strength=60)
    X[np.random.default_rng(0).random(X.shape, "f4") < 0.3] = np.nan

    def fit(device):
        return PCA(5, missing="em", device=device).fit(X).explained_variance_

    return _against_cpu(bench, f"missing=em fit {len(X):,} x {X.shape[1]:,}, 30% gaps, on the host, k=5", fit)


def genotypes_with_gaps(bench):
    """An array stands for a .bed file, since a GPU machine may lack bed-reader."""
    calls = genotypes(bench.size(2_500), bench.size(100_000), missing_share=0.02)

    def fit(device):
        return PCA(10, standardize="binomial", missing="mean", device=device).fit(calls).explained_variance_

    job = f"genotypes {len(calls):,} x {calls.shape[1]:,} with gaps on the host, k=10"
    return _against_cpu(bench, job, fit, {peers.BASELINE: lambda: peers.baseline_genotypes(calls, 10)})


def wide_batches(bench):
    """Batches whose moments would not fit, so that their rows are held."""
    X = dense(bench.size(2_000), 5_000 if bench.tiny else 50_000)

    def fit(device):
        pca = PCA(10, device=device)
        for batch in np.array_split(X, 10):
            pca.partial_fit(batch)
        return pca.explained_variance_

    return _against_cpu(bench, f"partial_fit {len(X):,} x {X.shape[1]:,} from the host, k=10", fit)


def sparse_transform(bench, n_rows, n_columns, density):
    X = sparse_rows(bench, n_rows, n_columns, density)
    pca = PCA(components_for(X.shape[1]), device="cuda").fit(X)
    return bench.compare(
        f"sparse transform {X.shape[0]:,} x {X.shape[1]:,}, {density:.1%} filled",
        _on_both(lambda device: pca.set_params(device=device).transform(X)),
        _last_rows_against((X[-100:].toarray() - pca.mean_.astype(np.float64)) @ pca.components_.T),
    )


def embeddings(bench, place):
    """Rows of unit length, fitted and scored."""
    data = bench.dataset(768, 1)
    X = data.on(place)
    k = components_for(X.shape[1])

    def variances_after(rows, **steps):
        pca = PCA(k, device="cuda", whiten=True, **steps)
        pca.fit_transform(rows)
        return pca.explained_variance_

    exact = PCA(k, normalize="l2", device="cpu", matmul_precision="float64").fit(data.on("host")).explained_variance_
    entrants = {OURS: lambda: variances_after(X, normalize="l2")}
    first = {f"{OURS}, on a normalised copy": lambda: variances_after(X / (X * X).sum(axis=1, keepdims=True) ** 0.5)}
    job = f"normalize='l2', fit_transform {data} on the {place}; errors are against the CPU"
    return bench.compare(job, entrants, lambda found: np.abs(found / exact - 1).max(), first)


def raw_counts(bench, normalize):
    """What `anndata.pca` does with the highly variable genes."""
    X = sparse_rows(bench, 100_000, 2_000, 0.05)
    X.data = np.ceil(3 * np.abs(X.data))
    steps = {} if normalize == "pearson" else {"log1p": True, "standardize": True, "clip": 10}

    def fit(device):
        pca = PCA(components_for(X.shape[1]), device=device, normalize=normalize, **steps)
        pca.fit_transform(X)
        return pca.explained_variance_

    exact = fit("cpu")
    job = f"raw counts to scores, normalize={normalize!r}, {X.shape[0]:,} x {X.shape[1]:,}; errors are against the CPU"
    return bench.compare(job, _on_both(fit), lambda found: np.abs(found / exact - 1).max())


def npy_file(bench):
    data = bench.dataset(256, 1)
    with TemporaryDirectory() as folder:
        path = Path(folder, "rows.npy")
        np.save(path, data.on("host"))
        entrants = _on_both(lambda device: variances(path, device, components_for(data.shape[1])))
        return bench.compare(f"fit {data} from a cached .npy file", entrants, data.variance_error())


JOBS = [
    *((distances, *case) for case in [("device", 16), ("device", 256), ("host", 256)]),
    (likelihood, 256),
    *((tensors, dtype, 8_192) for dtype in ("float32", "bfloat16")),
    *((weights_or_gaps, missing) for missing in ("raise", "drop", "mean", "pairwise")),
    *((scattered_gaps, *shape) for shape in [(200_000, 128), (1_000, 20_000)]),
    (genotypes_with_gaps,),
    (wide_batches,),
    (sparse_transform, 100_000, 2_000, 0.02),
    *((embeddings, place) for place in ("device", "host")),
    *((raw_counts, normalize) for normalize in ("total", "pearson")),
    (npy_file,),
]
