"""Pipelines that people already run: Spark against Spark ML's PCA, and scanpy with and without `patch_sklearn`."""

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_matrix

import pca_gpu
from benchmarks import data
from tests.engines.local import local_spark


@pytest.mark.parametrize("are_vectors", [False, True])
def test_spark(race, tmp_path, are_vectors):
    """Both fit the same cached column. Spark ML takes only its own float64 vectors, so it converts arrays."""
    n, d, k = 300_000, 384, 20
    X = data.dense(n, d)
    for number, shard in enumerate(np.split(X, 4)):
        pl.DataFrame({"v": shard}).write_parquet(tmp_path / f"{number}.parquet", compression="uncompressed")
    exact = data.eigenvalues(X, k)
    shares = exact / X.var(axis=0, ddof=1, dtype=float).sum()
    del X

    def error(fitted):
        found = fitted.explained_variance_ratio_ if isinstance(fitted, pca_gpu.PCA) else fitted.explainedVariance
        return np.abs(np.array(found) / shares - 1).max()

    with local_spark(memory="2200m") as spark:
        from pyspark.ml.feature import PCA as SparkPCA
        from pyspark.ml.functions import array_to_vector

        stored = spark.read.parquet(str(tmp_path))
        frame = (stored.select(array_to_vector("v").alias("v")) if are_vectors else stored).cache()
        frame.count()
        vectors = frame if are_vectors else frame.select(array_to_vector("v").alias("v"))
        job = f"Spark, local[2]: fit {n:,} x {d}, k={k}, {'ML vectors' if are_vectors else 'float32 arrays'}"
        SparkPCA(k=k, inputCol="v").fit(vectors.sample(0.05))  # it is timed once, so the JVM compiles it first
        peers = {"Spark ML": lambda: SparkPCA(k=k, inputCol="v").fit(vectors)}
        race(job, lambda: pca_gpu.PCA(k).fit(frame), peers, error, 1e-5, target=5)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_scanpy_under_the_patch(race, is_scaled):
    scanpy = pytest.importorskip("scanpy")
    cells = scanpy.AnnData(csr_matrix(data.counts(30_000, 2000, 0.1)))  # scanpy runs out of memory on a csr_array
    scanpy.pp.normalize_total(cells)
    scanpy.pp.log1p(cells)
    if is_scaled:
        scanpy.pp.scale(cells, max_value=10)
    exact = data.eigenvalues(cells.X, 50)

    def plain():
        scanpy.pp.pca(cells)
        return cells.uns["pca"]["variance"]

    def patched():
        pca_gpu.patch_sklearn()
        try:
            return plain()
        finally:
            pca_gpu.unpatch_sklearn()

    job = f"scanpy.pp.pca under the patch: 30,000 x 2,000, {'scaled' if is_scaled else 'sparse'} {cells.X.dtype}"
    race(job, patched, {"scanpy": plain}, lambda variances: np.abs(variances / exact - 1).max(), 1e-5)
