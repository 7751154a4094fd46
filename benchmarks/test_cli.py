"""Files in and files out, from Python and as whole commands, against scripts on pandas or polars and scikit-learn."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from sklearn import decomposition

from pca_gpu import PCA

pl = pytest.importorskip("polars")
pd = pytest.importorskip("pandas")

SCRIPTS = {
    "pandas + scikit-learn": """
import pandas as pd
from sklearn.decomposition import PCA
table = pd.read_csv("in.csv", dtype={"id": str})
scores = PCA(10).fit_transform(table.drop(columns="id"))
pd.concat([table["id"], pd.DataFrame(scores).add_prefix("PC")], axis=1).to_csv("out.csv", index=False)
""",
    "polars + scikit-learn": """
import polars as pl
from sklearn.decomposition import PCA
table = pl.read_csv("in.csv", schema_overrides={"id": pl.String})
table.select("id").hstack(pl.from_numpy(PCA(10).fit_transform(table.drop("id").to_numpy()))).write_csv("out.csv")
""",
}
# A child's ru_maxrss starts at its parent's, so the child reports its own peak.
MEASURED = """
import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
"""
COMMAND = "from pca_gpu.cli import main; main()"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for path in tmp_path.iterdir():
        path.unlink()


def rows(n_rows, n_features, dtype=np.float32):
    rng = np.random.default_rng(n_features)
    return rng.standard_normal((n_rows, n_features), dtype) * np.geomspace(10, 1, n_features, dtype=dtype) + 1


def with_ids(frame):
    return frame.select(pl.format("row-{}", pl.int_range(pl.len())).alias("id"), pl.all())


def write(X, path):
    if path.endswith(".npy"):
        np.save(path, X)
    elif path.endswith(".csv"):
        with_ids(pl.from_numpy(X)).write_csv(path, float_precision=4)
    else:
        with_ids(pl.DataFrame({"vector": X}) if "vectors" in path else pl.from_numpy(X)).write_parquet(
            path, row_group_size=20_000
        )


def numbers(path, n_rows=1000):
    if path.endswith(".npy"):
        return np.load(path, mmap_mode="r")[:n_rows]
    frame = (pl.scan_csv if path.endswith(".csv") else pl.scan_parquet)(path).head(n_rows).drop("id").collect()
    return np.array(frame["vector"].to_list()) if "vector" in frame else frame.to_numpy()


def with_polars(model, source, out):
    table = (pl.read_csv if source.endswith(".csv") else pl.read_parquet)(source)
    if "vector" in table:
        table = table.with_columns(vector=model.transform(table["vector"].to_numpy()))
    else:
        table = table.select("id").hstack(pl.from_numpy(model.transform(table.drop("id").to_numpy())))
    (table.write_csv if out.endswith(".csv") else table.write_parquet)(out)


def with_pandas(model, source, out):
    table = (pd.read_csv if source.endswith(".csv") else pd.read_parquet)(source)
    if "vector" in table:
        table["vector"] = list(model.transform(np.stack(table["vector"])))
    else:
        scores = pd.DataFrame(model.transform(table.drop(columns="id").to_numpy())).add_prefix("PC")
        table = pd.concat([table["id"], scores], axis=1)
    (table.to_csv if out.endswith(".csv") else table.to_parquet)(out, index=False)


def with_numpy(model, source, out):
    np.save(out, model.transform(np.load(source, mmap_mode="r")))


@pytest.mark.parametrize(
    ("source", "out", "shape", "k"),
    [
        ("in.npy", "out.npy", (500_000, 256), 32),
        ("in.csv", "out.csv", (300_000, 50), 10),
        ("in.parquet", "out.parquet", (1_000_000, 50), 10),
        ("vectors.parquet", "out.parquet", (200_000, 384), 64),
    ],
)
def test_transform_to(race, source, out, shape, k):
    write(rows(*shape), source)
    pca, head = PCA(k).fit(source), numbers(source)
    peer = decomposition.PCA(k).fit(head)
    peer.components_, peer.mean_ = pca.components_.astype(head.dtype), pca.mean_.astype(head.dtype)
    if "vectors" in source:
        peer.components_, peer.mean_ = peer.components_.astype(np.float32), peer.mean_.astype(np.float32)
    expected = (head - pca.mean_) @ pca.components_.T
    peers = {"NumPy": with_numpy} if out.endswith(".npy") else {"polars": with_polars, "pandas": with_pandas}
    race(
        f"transform {source} to {out}, {shape[0]:,} x {shape[1]}, k={k}",
        partial(pca.transform_to, source, out),
        {f"{name} + scikit-learn": partial(script, peer, source, out) for name, script in peers.items()},
        lambda _: np.abs(numbers(out) - expected).max() / np.abs(expected).max(),
        1e-5,
    )


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], check=True, capture_output=True, text=True).stdout


def peak_megabytes(code, *arguments):
    return int(python(MEASURED + code, *arguments).split()[-1]) / 1000


def test_fit_command(race):
    write(X := rows(600_000, 50, np.float64), "in.csv")
    expected = np.linalg.eigvalsh(np.cov(X.round(4).T))[:-11:-1]
    race(
        "command: fit a 600,000 x 50 CSV and write its scores",
        partial(python, COMMAND, "fit", "in.csv", "-k", "10", "--scores", "out.csv"),
        {name: partial(python, script) for name, script in SCRIPTS.items()},
        lambda _: np.abs(numbers("out.csv", len(X)).var(axis=0, ddof=1) / expected - 1).max(),
        1e-8,
    )


def test_help(benchmark, report):
    assert "transform" in benchmark.pedantic(python, (COMMAND, "--help"), rounds=5)
    report(f"pca-gpu --help: {benchmark.stats.stats.min:.2f} s (target 0.3 s)")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("source", "out", "shape"),
    [
        ("in.npy", "out.npy", (600_000, 64)),
        ("in.csv", "out.csv", (200_000, 50)),
        ("in.parquet", "out.parquet", (500_000, 50)),
        ("vectors.parquet", "out.parquet", (100_000, 256)),
    ],
)
def test_peak_memory_at_ten_times_the_rows(report, source, out, shape):
    write(rows(*shape), source)
    python(COMMAND, "fit", source, "-k", "16", "-o", "model.npz", "--scores", out)
    imports = peak_megabytes("import pca_gpu.estimator.core, numba, polars")
    once, tenfold = (peak_megabytes(COMMAND, "transform", "model.npz", *[source] * n, "-o", out) for n in (1, 10))
    report(
        f"Peak memory of transform {source} to {out}: {once:.0f} MB for {shape[0]:,} x {shape[1]}, and "
        f"{tenfold:.0f} MB for ten such files, of which the imports take {imports:.0f} MB"
    )
    assert tenfold - imports < 512
