"""Shrink embeddings in Parquet shards from 256 to 32 dimensions, a block at a time, keeping their identifiers."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import pca_gpu

with tempfile.TemporaryDirectory() as name:
    folder, rng = Path(name), np.random.default_rng(0)
    topics = rng.standard_normal((24, 256), np.float32)
    for shard in range(4):
        vectors = rng.standard_normal((2000, 24), np.float32) @ topics + rng.standard_normal((2000, 256), np.float32)
        identifiers = [f"doc-{shard}-{row}" for row in range(2000)]
        pl.DataFrame({"id": identifiers, "embedding": vectors}).write_parquet(folder / f"part-{shard}.parquet")

    shards = folder / "part-*.parquet"
    pca = pca_gpu.PCA(32).fit(shards)
    pca.transform_to(shards, folder / "small.parquet")
    pca.save(folder / "model.npz")
    small = pl.read_parquet(folder / "small.parquet")
    print(f"{pca.n_samples_:,} vectors, {pca.explained_variance_ratio_.sum():.0%} of the variance kept: {small.schema}")

    # Later, a query goes through the same model.
    query = pca_gpu.load(folder / "model.npz").transform(vectors[-1:])[0]
    distances = np.linalg.norm(small["embedding"].to_numpy() - query, axis=1)
    print("Nearest to the last vector:", small["id"][int(distances.argmin())])
