"""Embedding shards from raw vectors to small ones, and jobs on servers on this machine that answer late."""

import io
import multiprocessing
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import fsspec
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from sklearn.decomposition import PCA as Reference

from benchmarks.data import dense, eigenvalue_error, eigenvalues
from benchmarks.test_cli import peak_megabytes
from pca_gpu import PCA
from tests.stores.servers import WebServer, only_this_s3, s3_endpoint

K = 64
N_SHARDS = 8
N_OBJECTS = 120
DELAY = 0.03  # seconds before each answer, as from an object store
WORKFLOWS = {
    "pca_gpu": f"""
from pca_gpu import PCA
pca = PCA({K}, normalize="l2", whiten=True, device="cpu").fit("in")
pca.transform_to("in", "out/", unit_length=True, dtype="float16")
""",
    "pyarrow + scikit-learn": f"""
import os
import numpy as np, pyarrow as pa, pyarrow.parquet as pq
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize
tables = {{name: pq.read_table(f"in/{{name}}") for name in sorted(os.listdir("in"))}}
X = np.concatenate([chunk.flatten().to_numpy() for table in tables.values() for chunk in table["v"].chunks])
X = normalize(X.reshape(sum(map(len, tables.values())), -1), copy=False)
scores = normalize(PCA({K}, whiten=True).fit_transform(X), copy=False).astype(np.float16)
for name, table in tables.items():
    own, scores = scores[: len(table)], scores[len(table) :]
    vectors = pa.FixedSizeListArray.from_arrays(own.ravel(), {K})
    pq.write_table(table.set_column(1, "v", vectors), f"out/{{name}}", use_dictionary=False)
""",
}


def write_shards(X, folder):
    folder.mkdir()
    table = pl.DataFrame({"v": X}).select(pl.format("doc-{}", pl.int_range(len(X))).alias("id"), "v")
    for number, shard in enumerate(table.iter_slices(len(X) // N_SHARDS)):
        shard.write_parquet(folder / f"{number}.parquet", compression="snappy", row_group_size=10_000)


def test_embedding_workflow(race, report, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shards(X := dense(240_000, 384), tmp_path / "in")
    (tmp_path / "out").mkdir()
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    mean = X.mean(axis=0, dtype="f8")
    variances, axes = np.linalg.eigh(sum((rows - mean).T @ (rows - mean) for rows in np.array_split(X, 24)))
    exact = (X[:500] - mean) @ axes[:, -K:] / np.sqrt(variances[-K:])
    exact /= np.linalg.norm(exact, axis=1, keepdims=True)
    del X

    def error(_):
        """Of the cosines between some rows, which do not depend on the components' signs."""
        written = pl.read_parquet("out/0.parquet", n_rows=len(exact))
        assert written["id"][-1] == f"doc-{len(exact) - 1}"
        found = written["v"].to_numpy().astype("f8")
        return np.abs(found @ found.T - exact @ exact.T).max()

    ours, peer = (partial(exec, script, {}) for script in WORKFLOWS.values())
    job = f"embedding shards, 240,000 x 384: normalise, fit, write k={K} as float16"
    race(job, ours, {"pyarrow + scikit-learn": peer}, error, 1e-3, 2)
    if sys.platform == "linux":
        peaks = ", ".join(f"{name} {peak_megabytes(script):.0f} MB" for name, script in WORKFLOWS.items())
        report(f"Peak memory for 370 MB of embedding shards, imports included: {peaks}")
    shutil.rmtree(tmp_path / "in")


def as_object(rows, suffix):
    file = io.BytesIO()
    np.save(file, rows) if suffix == "npy" else pl.DataFrame({"v": rows}).write_parquet(file, compression="snappy")
    return file.getvalue()


def from_object(data, suffix):
    if suffix == "npy":
        return np.load(io.BytesIO(data))
    vectors = pq.read_table(io.BytesIO(data), use_threads=False)["v"].combine_chunks()
    return vectors.flatten().to_numpy().reshape(len(vectors), -1)


def serve(scheme, pipe):
    """In a process of its own, so that it does not share our GIL."""
    objects = pipe.recv()
    with WebServer(DELAY) if scheme == "http" else s3_endpoint(DELAY) as server:
        if scheme == "http":
            server.pages = objects
        pipe.send(getattr(server, "url", server))
        pipe.recv()


@contextmanager
def slow_store(scheme, objects):
    """A file system that has these objects, and the URL before their names."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (process := context.Process(target=serve, args=[scheme, theirs], daemon=True)).start()
    ours.send(objects if scheme == "http" else None)
    address = ours.recv()
    try:
        if scheme == "http":
            yield fsspec.filesystem("http"), address
            return
        with only_this_s3(address) as options:
            s3 = fsspec.filesystem("s3", **options)
            s3.mkdir("data")
            s3.pipe({f"data{name}": data for name, data in objects.items()})
            yield s3, "s3://data"
    finally:
        ours.send(None)
        process.join()


@pytest.mark.parametrize("suffix", ["parquet", "npy"])
@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_fit_from_a_slow_store(race, scheme, suffix):
    X = dense(N_OBJECTS * 1500, 384)
    objects = {f"/in/{at}.{suffix}": as_object(rows, suffix) for at, rows in enumerate(np.split(X, N_OBJECTS))}
    with slow_store(scheme, objects) as (system, root):
        urls = [root + name for name in objects]

        def whole(url):
            return from_object(system.cat_file(url, start=0, end=len(objects[url.removeprefix(root)])), suffix)

        def with_threads():
            with ThreadPoolExecutor(16) as pool:
                return Reference(K).fit(np.concatenate(list(pool.map(whole, urls))))

        race(
            f"fit {N_OBJECTS} .{suffix} shards of 1,500 x 384 over {scheme}, with {DELAY * 1e3:.0f} ms of delay",
            lambda: PCA(K, device="cpu").fit(urls if scheme == "http" else f"{root}/in/"),
            {"16 threads + scikit-learn": with_threads},
            eigenvalue_error(eigenvalues(X, K)),
            1e-5,
            1.2,
        )


def test_fit_the_same_shards_from_disk(race, tmp_path):
    X = dense(N_OBJECTS * 1500, 384)
    paths = [tmp_path / f"{at}.parquet" for at in range(N_OBJECTS)]
    for path, rows in zip(paths, np.split(X, N_OBJECTS), strict=True):
        path.write_bytes(as_object(rows, "parquet"))

    def with_threads():
        with ThreadPoolExecutor(16) as pool:
            shards = list(pool.map(lambda path: from_object(path.read_bytes(), "parquet"), paths))
        return Reference(K).fit(np.concatenate(shards))

    job = f"fit {N_OBJECTS} .parquet shards of 1,500 x 384 from disk"
    peers = {"16 threads + scikit-learn": with_threads}
    race(job, lambda: PCA(K, device="cpu").fit(tmp_path), peers, eigenvalue_error(eigenvalues(X, K)), 1e-5, 2.5)


def test_transform_from_and_to_a_slow_store(race):
    X = dense(N_OBJECTS * 1500, 384)
    objects = {f"/in/{at}.npy": as_object(rows, "npy") for at, rows in enumerate(np.split(X, N_OBJECTS))}
    ours, theirs = PCA(K, device="cpu").fit(X[:5000]), Reference(K, svd_solver="full").fit(X[:5000].astype("f8"))
    lengths = np.linalg.norm(theirs.transform(X[:1500]), axis=1)
    with slow_store("s3", objects) as (s3, root):

        def one(name):
            rows = from_object(s3.cat_file(root + name, start=0, end=len(objects[name])), "npy")
            s3.pipe_file(root + name.replace("/in/", "/out/"), as_object(theirs.transform(rows).astype("f4"), "npy"))

        def with_threads():
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(one, objects))

        def error(_):
            scores = from_object(s3.cat_file(f"{root}/out/0.npy"), "npy")
            return np.abs(np.linalg.norm(scores, axis=1) / lengths - 1).max()

        job = f"transform {N_OBJECTS} .npy shards from s3 to s3, with {DELAY * 1e3:.0f} ms of delay"
        race(
            job,
            lambda: ours.transform_to(f"{root}/in/", f"{root}/out/"),
            {"16 threads + scikit-learn": with_threads},
            error,
            1e-3,
        )
