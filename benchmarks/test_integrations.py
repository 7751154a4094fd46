"""Ray, Dask, AnnData and PyTorch input, against the PCA that each of those communities uses."""

import json
import pickle
import subprocess
import sys
from time import perf_counter

import numpy as np
import pytest
from scipy import sparse
from sklearn import decomposition

from benchmarks import data
from pca_gpu import PCA
from pca_gpu.anndata import pca
from tests.engines.local import local_ray


def test_ray(race, tmp_path):
    pl, X = pytest.importorskip("polars"), data.dense(300_000, 384)
    for number, rows in enumerate(np.split(X, 8)):
        vectors = pl.Series("embedding", rows).arr.to_list()
        vectors.to_frame().write_parquet(tmp_path / f"{number}.parquet", compression="uncompressed")
    exact = data.eigenvalues(X, 32)
    del X, rows
    with local_ray(store_bytes=900 << 20) as ray:
        dataset = ray.data.read_parquet(str(tmp_path)).materialize()

        def batches():
            for table in dataset.iter_batches(batch_size=20_000, batch_format="pyarrow"):
                yield table["embedding"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)

        def incrementally():
            model = decomposition.IncrementalPCA(32)
            for batch in batches():
                model.partial_fit(batch)
            return model

        peers = {
            "its batches into IncrementalPCA": incrementally,
            "all its rows on the driver + scikit-learn": lambda: decomposition.PCA(32).fit(np.vstack(list(batches()))),
        }
        job = "Ray on 2 cores: fit 300,000 x 384, k=32"
        race(job, lambda: PCA(32).fit(dataset), peers, data.eigenvalue_error(exact), 1e-5)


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


@pytest.mark.parametrize(("n", "d", "k"), [(1_000_000, 64, 10), (200_000, 256, 32)])
def test_dask(race, client, n, d, k):
    theirs = pytest.importorskip("dask_ml.decomposition").PCA
    X = on_workers(client, n, d, 8)
    peers = {
        f"dask-ml, {solver}": lambda s=solver: theirs(k, svd_solver=s).fit(X.copy()) for solver in ("auto", "full")
    }
    error = data.eigenvalue_error(data.eigenvalues(X.compute(), k))
    race(f"Dask: fit {n:,} x {d}, k={k}", lambda: PCA(k, device="cpu").fit(X), peers, error, 1e-5, target=5)


@pytest.mark.parametrize(("n", "d", "n_chunks"), [(100_000, 17, 200), (10_000, 1000, 10)])
def test_dask_that_fits_in_memory(race, n, d, n_chunks):
    dask, da, X = pytest.importorskip("dask"), pytest.importorskip("dask.array"), data.dense(n, d)
    with dask.config.set(scheduler="threads"):
        chunks = da.from_array(X, (n // n_chunks, -1), name=False).persist()
        race(
            f"Dask threads: fit {n:,} x {d:,} in {n_chunks} chunks, k=5",
            lambda: PCA(5, device="cpu").fit(chunks),
            {"compute + scikit-learn": lambda: decomposition.PCA(5).fit(chunks.compute())},
            data.eigenvalue_error(data.eigenvalues(X, 5)),
            1e-5,
            target=1,
        )


def test_dask_scaling_inputs(report, client):
    """The rates from which the Dask page estimates where scaling stops."""

    def best(call):
        def once():
            started = perf_counter()
            call()
            return perf_counter() - started

        return min(once() for _ in range(3))

    tiny = on_workers(client, 4000, 4, 400)
    tiny = tiny[tiny[:, 0] < np.inf].persist()  # chunks of known height would be joined
    report(f"Dask: {best(lambda: PCA(2).fit(tiny)) / 400 * 1e3:.1f} ms of overhead for each partition")
    for d in (256, 1024, 4096):
        moments = PCA(2, svd_solver="covariance_eigh").partial_fit(data.dense(100, d)).moments_
        merge, size = best(lambda moments=moments: moments.merge(moments)), len(pickle.dumps(moments))
        report(f"Dask: at d={d}, a message is {size / 1e6:.3g} MB and a merge takes {merge * 1e3:.3g} ms")


@pytest.fixture(scope="module")
def counted_cells():
    adata = pytest.importorskip("anndata").AnnData(data.counts(20_000, 8_000, 0.08).log1p())
    adata.var["highly_variable"] = np.arange(8_000) % 4 == 0
    return adata, data.eigenvalues(adata.X[:, ::4], 50)


@pytest.mark.parametrize("backed", [False, True], ids=["in memory", "backed"])
def test_single_cell(race, tmp_path, counted_cells, backed):
    anndata, scanpy = pytest.importorskip("anndata"), pytest.importorskip("scanpy")
    adata, exact = counted_cells
    adata.write_h5ad(path := tmp_path / "cells.h5ad")

    def run(function, mode=None, **options):
        cells = anndata.read_h5ad(path, backed=mode) if backed else adata
        function(cells, 50, **options)
        return cells.uns["pca"]["variance"]

    solvers = ("arpack", "covariance_eigh")
    race(
        f"AnnData{', from a file' * backed}: 20,000 cells, 2,000 of 8,000 genes, k=50",
        lambda: run(pca, "r", device="cpu"),
        {f"scanpy, {solver}": lambda s=solver: run(scanpy.pp.pca, svd_solver=s) for solver in solvers},
        lambda found: np.abs(found / exact - 1).max(),
        1e-5,
    )


SCANPY_SCRIPT = """
import json, sys, time
import scanpy as sc

adata = sc.read_h5ad(sys.argv[1])
sc.pp.normalize_total(adata)
sc.pp.log1p(adata)
sc.pp.highly_variable_genes(adata, n_top_genes=2000, subset=True)
sc.pp.scale(adata, max_value=10)
started = time.perf_counter()
sc.pp.pca(adata, 50)
print(json.dumps([time.perf_counter() - started, adata.uns["pca"]["variance"].tolist()]))
"""


def test_a_scanpy_script_under_the_patch(report, tmp_path):
    """Each run is a new process, as a user's is."""
    pytest.importorskip("scanpy")
    pytest.importorskip("anndata").AnnData(sparse.csr_matrix(data.counts(30_000, 8_000, 0.08))).write_h5ad(
        tmp_path / "cells.h5ad"
    )
    (tmp_path / "script.py").write_text(SCANPY_SCRIPT)
    variances = []
    for python in (["-m", "pca_gpu.accel"], []):
        started = perf_counter()
        printed = subprocess.check_output([sys.executable, *python, tmp_path / "script.py", tmp_path / "cells.h5ad"])
        seconds, found = json.loads(printed)
        variances.append(found)
        command = " ".join(["python", *python])
        report(f"scanpy, 30,000 cells, {command}: {perf_counter() - started:.1f} s, of which PCA {seconds:.2f} s")
    np.testing.assert_allclose(*variances, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch(race, dtype):
    torch = pytest.importorskip("torch")
    X = torch.from_numpy(data.dense(200_000, 256)).to(getattr(torch, dtype))
    exact = data.eigenvalues(X.float().numpy(), 32)
    peers = {
        "torch.pca_lowrank": lambda: torch.pca_lowrank(X.float(), 32)[1].numpy() ** 2 / (len(X) - 1),
        "torch.cov and eigh": lambda: torch.linalg.eigh(torch.cov(X.float().T))[0].flip(0)[:32].numpy(),
    }
    race(
        f"PyTorch: fit 200,000 x 256 {dtype}, k=32",
        lambda: PCA(32, device="cpu").fit(X).explained_variance_,
        peers,
        lambda found: np.abs(found / exact - 1).max(),
        1e-5,
    )


@pytest.mark.parametrize(("batch_rows", "d"), [(32, 100), (256, 300), (64, 1000)])
def test_torch_batches(race, batch_rows, d):
    torch = pytest.importorskip("torch")
    X = torch.from_numpy(data.dense(100 * batch_rows, d)).bfloat16()
    exact = data.eigenvalues(X.float().numpy(), 10)

    def stepwise():
        model = PCA(10, device="cpu")
        for batch in X.split(batch_rows):
            model.partial_fit(batch)
        return model.explained_variance_

    def raw_sums():
        sums, products = torch.zeros(d, dtype=torch.float64), torch.zeros(d, d, dtype=torch.float64)
        for batch in map(torch.Tensor.double, X.split(batch_rows)):
            sums += batch.sum(0)
            products.addmm_(batch.T, batch)
        return torch.linalg.eigh((products - sums.outer(sums) / len(X)) / (len(X) - 1))[0].flip(0)[:10].numpy()

    race(
        f"PyTorch: partial_fit {d:,} bfloat16 columns, {batch_rows} rows a batch",
        stepwise,
        {"raw float64 sums in torch": raw_sums},
        lambda found: np.abs(found / exact - 1).max(),
        1e-5,
        target=1,
    )
