"""Fitting files and data frames, against loading them and fitting with scikit-learn."""

import shutil

import numpy as np
import pytest
from sklearn.decomposition import PCA as Reference

from pca_gpu import PCA

pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")

K = 10


def measurements(n_rows, n_features, dtype="float64"):
    rng = np.random.default_rng(0)
    return (rng.normal(size=(n_rows, n_features)) * np.geomspace(3, 0.3, n_features) + 1).astype(dtype)


def error_against(matrix):
    """The largest relative error of a model's eigenvalues."""
    centred = matrix - matrix.mean(axis=0, dtype=np.float64)
    gram = centred.T @ centred if len(matrix) > matrix.shape[1] else centred @ centred.T
    exact = np.linalg.eigvalsh(gram)[::-1][:K] / (len(matrix) - 1)
    return lambda model: np.abs(model.explained_variance_ / exact - 1).max()


def race_file(race, job, path, matrix, peer, load, target):
    peers = {f"{peer} + scikit-learn": lambda: Reference(K).fit(load(path))}
    tolerance = 1e-8 if matrix.dtype == np.float64 else 1e-5
    race(job, lambda: PCA(K, device="cpu").fit(path), peers, error_against(matrix), tolerance, target)
    shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize(("peer", "load", "target"), [("pandas", pd.read_csv, None), ("polars", pl.read_csv, 1.1)])
def test_csv(race, tmp_path, peer, load, target):
    matrix = measurements(420_000, 64).round(6)
    pl.DataFrame(matrix).write_csv(path := tmp_path / "table.csv", float_precision=6)
    race_file(race, "fit a 250 MB CSV", path, matrix, peer, load, target)


def test_csv_with_text_and_all_digits(race, tmp_path):
    matrix = measurements(400_000, 24)
    labels = {"site": np.resize(["North, upper", "South"], len(matrix)), "id": np.arange(len(matrix))}
    pl.DataFrame(labels).hstack(pl.DataFrame(matrix)).write_csv(path := tmp_path / "table.csv")
    job = "fit a 190 MB CSV with text and 17 digits"
    race_file(race, job, path, matrix, "polars", lambda path: pl.read_csv(path).drop(*labels), None)


@pytest.mark.parametrize(
    ("job", "name", "n_rows"),
    [("0.2 MB CSV", "table.csv", 500), ("10 MB CSV", "table.csv", 25_000), ("40 MB CSV, gzipped", "t.csv.gz", 100_000)],
)
def test_smaller_csv(race, tmp_path, job, name, n_rows):
    matrix = measurements(n_rows, 20)
    pl.DataFrame(matrix).to_pandas().to_csv(path := tmp_path / name, index=False)
    race_file(race, f"fit a {job}", path, matrix, "polars", pl.read_csv, None)


@pytest.mark.parametrize(
    ("kind", "peer", "load", "target"),
    [("CSV", "polars", pl.read_csv, None), ("Parquet", "pandas", pd.read_parquet, 1)],
)
def test_small_shards(race, tmp_path, kind, peer, load, target):
    matrix, suffix = measurements(300_000, 20), kind.lower()
    (folder := tmp_path / "shards").mkdir()
    for index, shard in enumerate(pl.DataFrame(matrix).iter_slices(3000)):
        getattr(shard, f"write_{suffix}")(folder / f"{index}.{suffix}")
    pattern = folder / "*.csv" if kind == "CSV" else folder
    race_file(race, f"fit 100 {kind} files of 3,000 x 20", folder, matrix, peer, lambda _: load(pattern), target)


def test_wide_csv(race, tmp_path):
    matrix = measurements(100, 50_000).round(5)
    pl.DataFrame(matrix).write_csv(path := tmp_path / "table.csv", float_precision=5)
    race_file(race, "fit a 100 x 50,000 CSV", path, matrix, "polars", pl.read_csv, None)


@pytest.mark.parametrize("writer", ["pandas", "polars"])
def test_parquet(race, tmp_path, writer):
    matrix, path = measurements(1_000_000, 64, "float32"), tmp_path / "table.parquet"
    frame = pl.DataFrame(matrix)
    frame.to_pandas().to_parquet(path) if writer == "pandas" else frame.write_parquet(path)
    race_file(race, f"fit 1M x 64 Parquet from {writer}", path, matrix, "pandas", pd.read_parquet, 1.5)


def test_parquet_of_float64(race, tmp_path):
    matrix = measurements(1_000_000, 40)
    pl.DataFrame(matrix).to_pandas().to_parquet(path := tmp_path / "table.parquet")
    race_file(race, "fit 1M x 40 float64 Parquet", path, matrix, "pandas", pd.read_parquet, 2)


def test_parquet_vectors(race, tmp_path):
    matrix = measurements(150_000, 384, "float32")
    frame = pl.DataFrame({"embedding": pl.Series(matrix).arr.to_list()})
    frame.write_parquet(path := tmp_path / "table.parquet", row_group_size=10_000)

    def load(path):
        return np.stack(pd.read_parquet(path)["embedding"])

    race_file(race, "fit 150k x 384 Parquet vectors", path, matrix, "pandas", load, 1.5)


FRAMES = {
    "pandas": pl.DataFrame.to_pandas,
    "mixed pandas": lambda frame: frame.to_pandas().astype({"column_0": "float64"}),
    "polars": pl.DataFrame.clone,
    "Arrow": pl.DataFrame.to_arrow,
}


@pytest.mark.parametrize("kind", FRAMES)
def test_frame(race, kind):
    matrix = measurements(1_000_000, 32, "float32")
    frame = FRAMES[kind](pl.DataFrame(matrix))
    peers = {"scikit-learn": lambda: Reference(K).fit(frame)}
    race(f"fit a 1M x 32 {kind} frame", lambda: PCA(K, device="cpu").fit(frame), peers, error_against(matrix), 1e-5)


@pytest.mark.parametrize("kind", ["pandas", "polars"])
def test_one_row_of_a_frame(race, kind):
    frame = FRAMES[kind](pl.DataFrame(measurements(569, 30)))
    ours, theirs, row = PCA(K, device="cpu").fit(frame), Reference(K, svd_solver="full").fit(frame), frame[:1]
    exact = theirs.transform(row)
    peers = {"scikit-learn": lambda: theirs.transform(row)}
    job = f"transform one row of a {kind} frame"
    race(job, lambda: ours.transform(row), peers, lambda scores: np.abs(scores - exact).max(), 1e-8, 1)
