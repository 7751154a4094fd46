"""Cases that are drawn afresh for each run, so that nothing can be tuned to them, through each interface."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import decomposition

import pca_gpu
from benchmarks import data
from benchmarks.test_sweep import name_of, race_fit
from pca_gpu import PCA
from tests.engines.local import local_ray, local_spark

DTYPES = ["float32", "float32", "float32", "float64", "float64", "float16", "uint8"]
N_ARRAYS = 20


def drawn_shape(rng, most_features=5_000, most_cells=1e8):
    """Sizes drawn evenly on a log scale, from about 10 ms of work to a few hundred megabytes; and a count."""
    while True:
        n, d = (int(np.exp(rng.uniform(*np.log(limits)))) for limits in ((1_000, 2e7), (3, most_features)))
        k = (2, 10, 50, 0.9, None)[rng.integers(5)]
        if n * d < most_cells and 1e9 < n * d * (50 + min(n, d)) < 5e10 and (k or 0) < d:
            return n, d, k


@pytest.mark.parametrize("number", range(N_ARRAYS))
def test_array(race, rng, number):
    n, d, k = drawn_shape(rng)
    dtype, order, is_flat = str(rng.choice(DTYPES)), str(rng.choice(["C", "C", "F"])), bool(rng.integers(2))
    X = data.dense(n, d, dtype, order, strength=0 if is_flat else 8)
    race_fit(race, f"drawn: fit {name_of(n, d, k, dtype, order)}{', pure noise' * is_flat}", X, k)


def theirs(k, X):
    return decomposition.PCA(k, svd_solver="covariance_eigh").fit(X)


def named(X):
    return pd.DataFrame(X).add_prefix("c")


# Each interface gives our job and the peer's, as functions that return the fitted model.


def scores(X, k, folder):
    def job(pca):
        pca.fit_transform(X)
        return pca

    return lambda: job(PCA(k)), lambda: job(decomposition.PCA(k, svd_solver="covariance_eigh"))


def pandas_frame(X, k, folder):
    frame = named(X)
    return lambda: PCA(k).fit(frame), partial(theirs, k, frame)


def polars_frame(X, k, folder):
    frame = pl.DataFrame(X)
    return lambda: PCA(k).fit(frame), partial(theirs, k, frame)


def torch_tensor(X, k, folder):
    import torch

    return lambda: PCA(k).fit(torch.from_numpy(X)), partial(theirs, k, X)


def batches(X, k, folder):
    parts = np.array_split(X, 16)

    def ours():
        pca = PCA(k)
        for part in parts:
            pca.partial_fit(part)
        return pca if pca.components_.size else None  # reading them solves the model

    return ours, lambda: theirs(k, np.concatenate(parts))


def npy_file(X, k, folder):
    np.save(path := folder / "rows.npy", X)
    return lambda: PCA(k).fit(path), lambda: theirs(k, np.load(path))


def parquet_file(X, k, folder):
    named(X).to_parquet(path := folder / "rows.parquet")
    return lambda: PCA(k).fit(path), lambda: theirs(k, pl.read_parquet(path).to_numpy())


def csv_file(X, k, folder):
    pl.DataFrame(X.astype("f8")).write_csv(path := folder / "rows.csv")
    return lambda: PCA(k).fit(path), lambda: theirs(k, pl.read_csv(path).to_numpy())


def dask_array(X, k, folder):
    import dask.array

    chunked = dask.array.from_array(X, chunks=(len(X) // 8 + 1, -1), name=False)
    return lambda: PCA(k).fit(chunked), lambda: theirs(k, chunked.compute())


def patched_scikit_learn(X, k, folder):
    def ours():
        pca_gpu.patch_sklearn()
        try:
            return decomposition.PCA(k).fit(X)
        finally:
            pca_gpu.unpatch_sklearn()

    return ours, partial(theirs, k, X)


INTERFACES = [
    *(scores, pandas_frame, polars_frame, torch_tensor, batches),
    *(npy_file, parquet_file, csv_file, dask_array, patched_scikit_learn),
]


@pytest.mark.parametrize("interface", INTERFACES)
def test_interface(race, rng, tmp_path, interface):
    n, d, k = drawn_shape(rng, most_features=1_000, most_cells=1e7 if interface is csv_file else 5e7)
    dtype = str(rng.choice(["float32", "float64"]))
    X = data.dense(n, d, dtype)
    ours, peer = interface(X, k, tmp_path)
    error = data.eigenvalue_error(data.eigenvalues(X, ours().n_components_))
    job = f"drawn: {interface.__name__.replace('_', ' ')}, {name_of(n, d, k, dtype, 'C')}"
    race(job, ours, {"scikit-learn": peer}, error, 1e-8 if dtype == "float64" else 1e-5, 1)


# Each engine gives a cached table of the shards, and a function that brings its rows to the driver.


@contextmanager
def spark_frame(folder):
    with local_spark(memory="2200m") as spark:
        frame = spark.read.parquet(str(folder)).cache()
        frame.count()
        yield frame, frame.toPandas


@contextmanager
def ray_dataset(folder):
    with local_ray() as ray:
        dataset = ray.data.read_parquet(str(folder)).materialize()
        yield dataset, dataset.to_pandas


@pytest.mark.parametrize("engine", [spark_frame, ray_dataset])
def test_engine(race, rng, tmp_path, engine):
    n, d, k = drawn_shape(rng, most_features=300, most_cells=2e7)
    X = data.dense(n, d)
    for number, shard in enumerate(np.array_split(X, 4)):
        named(shard).to_parquet(tmp_path / f"{number}.parquet")
    job = f"drawn: {engine.__name__.replace('_', ' ')}, {name_of(n, d, k, 'float32', 'C')}"
    with engine(tmp_path) as (table, collect):
        error = data.eigenvalue_error(data.eigenvalues(X, PCA(k).fit(table).n_components_))
        peers = {"scikit-learn on the driver": lambda: theirs(k, collect())}
        race(job, lambda: PCA(k).fit(table), peers, error, 1e-5, 1)
