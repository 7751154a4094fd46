"""Dask, AnnData and PyTorch input, against the PCA that each of those communities uses."""

import pickle
from time import perf_counter

import numpy as np
import pytest

from benchmarks import data
from pca_gpu import PCA
from pca_gpu.anndata import pca


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, distributed.Client(cluster) as client:
        yield client


def on_workers(client, n, d, n_chunks):
    """A persisted array that the workers made."""
    import dask
    import dask.array as da
    from distributed import wait

    chunks = [dask.delayed(data.dense)(n // n_chunks, d, seed=seed) for seed in range(n_chunks)]
    X = da.concatenate([da.from_delayed(chunk, (n // n_chunks, d), "f4") for chunk in chunks]).persist()
    wait(X)
    return X


@pytest.mark.parametrize(("n", "d", "k"), [(2_000_000, 64, 10), (400_000, 256, 32)])
def test_dask(race, client, n, d, k):
    theirs = pytest.importorskip("dask_ml.decomposition").PCA
    X = on_workers(client, n, d, 8)
    peers = {
        f"dask-ml, {solver}": lambda s=solver: theirs(k, svd_solver=s).fit(X.copy()) for solver in ("auto", "full")
    }
    error = data.eigenvalue_error(data.eigenvalues(X.compute(), k))
    race(f"Dask: fit {n:,} x {d}, k={k}", lambda: PCA(k, device="cpu").fit(X), peers, error, 1e-5, target=5)


def test_dask_scaling_inputs(report, client):
    """The rates from which the Dask page estimates where scaling stops."""

    def best(call):
        def once():
            started = perf_counter()
            call()
            return perf_counter() - started

        return min(once() for _ in range(3))

    tiny = on_workers(client, 4000, 4, 400)
    report(f"Dask: {best(lambda: PCA(2).fit(tiny)) / 400 * 1e3:.1f} ms of overhead for each partition")
    for d in (256, 1024, 4096):
        moments = PCA(2, svd_solver="covariance_eigh").partial_fit(data.dense(100, d)).moments_
        merge, size = best(lambda moments=moments: moments.merge(moments)), len(pickle.dumps(moments))
        report(f"Dask: at d={d}, a message is {size / 1e6:.3g} MB and a merge takes {merge * 1e3:.3g} ms")


@pytest.mark.parametrize("backed", [False, True], ids=["in memory", "backed"])
def test_single_cell(race, tmp_path, backed):
    anndata, scanpy = pytest.importorskip("anndata"), pytest.importorskip("scanpy")
    adata = anndata.AnnData(data.counts(40_000, 8_000, 0.08).log1p())
    adata.var["highly_variable"] = np.arange(8_000) % 4 == 0
    exact = data.eigenvalues(adata.X[:, ::4], 50)
    adata.write_h5ad(path := tmp_path / "cells.h5ad")

    def run(function, mode=None, **options):
        cells = anndata.read_h5ad(path, backed=mode) if backed else adata
        function(cells, 50, **options)
        return cells.uns["pca"]["variance"]

    solvers = ("arpack", "covariance_eigh")
    race(
        f"AnnData{', from a file' * backed}: 40,000 cells, 2,000 of 8,000 genes, k=50",
        lambda: run(pca, "r", device="cpu"),
        {f"scanpy, {solver}": lambda s=solver: run(scanpy.pp.pca, svd_solver=s) for solver in solvers},
        lambda found: np.abs(found / exact - 1).max(),
        1e-5,
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch(race, dtype):
    torch = pytest.importorskip("torch")
    X = torch.from_numpy(data.dense(400_000, 256)).to(getattr(torch, dtype))
    exact = data.eigenvalues(X.float().numpy(), 32)
    peers = {
        "torch.pca_lowrank": lambda: torch.pca_lowrank(X.float(), 32)[1].numpy() ** 2 / (len(X) - 1),
        "torch.cov and eigh": lambda: torch.linalg.eigh(torch.cov(X.float().T))[0].flip(0)[:32].numpy(),
    }
    race(
        f"PyTorch: fit 400,000 x 256 {dtype}, k=32",
        lambda: PCA(32, device="cpu").fit(X).explained_variance_,
        peers,
        lambda found: np.abs(found / exact - 1).max(),
        1e-5,
    )
