"""PCA on a Dask cluster, of a Dask array and of files. Needs the dask extra."""

import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

import pca_gpu.distributed


def main():
    # For one worker on each GPU, use dask_cuda.LocalCUDACluster() instead.
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster), tempfile.TemporaryDirectory() as folder:
        X = da.random.default_rng(0).standard_normal((80_000, 20), chunks=(20_000, -1)) / np.arange(1, 21)
        pca = pca_gpu.PCA(3).fit(X)
        scores = pca.transform(X)  # lazy
        print("Eigenvalues:        ", pca.explained_variance_)
        print("Variances of scores:", scores.var(axis=0, ddof=1).compute())

        da.to_npy_stack(folder, X)
        with pca_gpu.distributed.on_cluster(Path(folder, "*.npy"), cluster.scheduler_address) as files:
            print("From files:         ", pca_gpu.PCA(3).fit(files).explained_variance_)


if __name__ == "__main__":  # the workers import this file
    main()
