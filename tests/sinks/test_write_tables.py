"""Writing CSV and Parquet. What polars wrote is read back with the standard library, pandas and pyarrow."""

import csv
import gzip
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pca_gpu import PCA, read

pl = pytest.importorskip("polars")
pd = pytest.importorskip("pandas")
pq = pytest.importorskip("pyarrow.parquet")

from pca_gpu.sinks import parquet  # noqa: E402

X = np.random.default_rng(0).standard_normal((300, 4)) * [4, 3, 2, 1] + 10
NAMES = ["a", "b", "c, d", "e"]
IDS = [f"{row:03}" for row in range(len(X))]
TABLE = pl.from_numpy(X, NAMES).insert_column(0, pl.Series("id", IDS))
VECTORS = pl.DataFrame({"id": IDS, "embedding": X.astype(np.float32)})


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_back(path):
    if str(path).endswith(".parquet"):
        return pd.read_parquet(path)
    return pd.read_csv(path, sep="\t" if ".tsv" in str(path) else ",", dtype={"id": str}, float_precision="round_trip")


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".csv.gz", ".parquet"])
@pytest.mark.parametrize("memory_limit", [None, 10_000])
def test_a_table_goes_to_scores_and_back(suffix, memory_limit):
    TABLE.write_csv("in.csv")
    pca = PCA(standardize=True).fit("in.csv").set_params(memory_limit=memory_limit)
    pca.transform_to("in.csv", f"scores{suffix}")
    scores = read_back(f"scores{suffix}")
    assert list(scores) == ["id", "PC1", "PC2", "PC3", "PC4"] and list(scores["id"]) == IDS
    np.testing.assert_array_equal(scores.iloc[:, 1:], pca.transform("in.csv"))
    pca.inverse_transform_to(f"scores{suffix}", f"rows{suffix}")
    rows = read_back(f"rows{suffix}")
    assert list(rows) == ["id", *NAMES] and list(rows["id"]) == IDS
    assert suffix != ".csv.gz" or len(pl.read_csv("rows.csv.gz")) == len(IDS)  # of several gzip members
    np.testing.assert_allclose(rows[NAMES], X, rtol=1e-12)


@pytest.mark.parametrize("n_rows", [300, 0])
def test_wide_parquet_output_in_several_row_groups(monkeypatch, n_rows):
    monkeypatch.setattr(parquet, "MOST_GROUP_BYTES", 50_000)
    wide = np.random.default_rng(0).standard_normal((300, 70))
    others = {"id": IDS, "kind": pl.Series(["p", None, "q"] * 100, dtype=pl.Categorical), "tags": [["x"], []] * 150}
    table = pl.DataFrame(others).hstack(pl.from_numpy(wide))
    pca = PCA().fit(read(table)).set_params(memory_limit=200_000)
    pca.transform_to(read(table[:n_rows], columns=table.columns[3:]), "scores.parquet")
    scores = pl.read_parquet("scores.parquet")
    assert scores[:, :3].equals(table[:n_rows, :3]) and scores[:, :3].schema == table[:, :3].schema
    np.testing.assert_allclose(scores[:, 3:], (wide - pca.mean_)[:n_rows] @ pca.components_.T, atol=1e-10)
    assert n_rows == 0 or 2 < pq.read_metadata("scores.parquet").num_row_groups < 6


def test_parquet_on_each_device(device):
    pca = PCA(2, device=device).fit(X)
    pca.transform_to(X, "scores.parquet")
    np.testing.assert_allclose(read_back("scores.parquet"), (X - X.mean(0)) @ pca.components_.T, atol=1e-10)


@settings(max_examples=30)
@given(st.lists(st.text(st.sampled_from('a0 ,"\t\né<NA'), min_size=1), min_size=5, max_size=5))
def test_carried_text_is_unchanged(texts):
    data = read(TABLE.head(5).with_columns(id=pl.Series(texts)))
    PCA(1).fit(data).transform_to(data, "scores.csv.gz")
    with gzip.open("scores.csv.gz", "rt", encoding="utf-8", newline="") as file:
        assert [row["id"] for row in csv.DictReader(file)] == texts


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_vectors_stay_vectors(dtype):
    VECTORS.write_parquet("in.parquet")
    pca = PCA().fit("in.parquet")
    pca.transform_to("in.parquet", "scores.parquet", dtype=dtype)
    scores = pq.read_table("scores.parquet")
    assert scores.column_names == ["id", "embedding"]
    assert scores["embedding"].type.value_type.to_pandas_dtype() == np.dtype(dtype or "float32")
    np.testing.assert_allclose(scores["embedding"].to_pylist(), pca.transform(X), rtol=1e-3, atol=1e-5)
    pca.transform_to("in.parquet", "scores.csv", dtype=dtype)
    assert list(read_back("scores.csv")) == ["id", "PC1", "PC2", "PC3", "PC4"]
    for path in ("scores.parquet", "scores.csv"):
        pca.inverse_transform_to(path, "rows.parquet")
        rows = pq.read_table("rows.parquet")
        assert rows["id"].to_pylist() == IDS
        np.testing.assert_allclose(rows["embedding"].to_pylist(), X, atol=1e-2 if dtype else 1e-4)


def test_a_carried_vector_is_not_taken_for_the_scores():
    TABLE.with_columns(place=X[:, :2]).write_parquet("in.parquet")
    pca = PCA(2).fit(read("in.parquet", columns=NAMES))
    pca.transform_to("in.parquet", "scores.parquet")
    pca.inverse_transform_to("scores.parquet", "rows.parquet")
    np.testing.assert_allclose(read_back("rows.parquet")[NAMES], pca.inverse_transform(pca.transform("in.parquet")))
    with pytest.raises(ValueError, match=r"'place' holds Array.*Write \.parquet"):
        pca.transform_to("in.parquet", "scores.csv")


def test_columns_named_like_results_are_kept_under_another_name():
    TABLE.with_columns(PC1=pl.lit("x"), PC1_input=pl.lit("y"), PC3=pl.lit("z"), t2=pl.lit("w")).write_csv("in.csv")
    pca = PCA(2).fit("in.csv")
    with pytest.warns(UserWarning, match="'PC1', 'PC3', 't2' is named like a result"):
        pca.transform_to("in.csv", "scores.csv", diagnostics=True)
    scores = read_back("scores.csv")
    assert dict(scores.iloc[0, 1:5]) == {"PC1_input_input": "x", "PC1_input": "y", "PC3_input": "z", "t2_input": "w"}
    np.testing.assert_array_equal(scores[["PC1", "PC2"]], pca.transform("in.csv"))


def test_scores_of_a_larger_model_are_refused():
    PCA(3).fit(X).transform_to(X, "scores.csv")
    with pytest.raises(ValueError, match="PC3, but this PCA has 2 components"):
        PCA(2).fit(X).inverse_transform_to("scores.csv", "rows.csv")


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_diagnostics_follow_the_scores(suffix):
    data = read(TABLE)
    pca = PCA(2).fit(data)
    pca.transform_to(data, f"scores{suffix}", diagnostics=True, alpha=0.2)
    found, scores = read_back(f"scores{suffix}"), pca.transform(data)
    assert list(found) == ["id", "PC1", "PC2", "t2", "spe", "t2_alarm", "spe_alarm"]
    np.testing.assert_allclose(found["t2"], (scores**2 / scores.var(0, ddof=1)).sum(1))
    np.testing.assert_allclose(found["spe"], ((X - pca.inverse_transform(scores)) ** 2).sum(1))
    assert 0.1 < found["t2_alarm"].mean() < 0.3


def test_a_dropped_row_keeps_its_place():
    TABLE.with_columns(a=pl.when(pl.col("id") != "007").then("a")).write_csv("in.csv")
    pca = PCA(1, missing="drop").fit("in.csv")
    pca.transform_to("in.csv", "scores.csv")
    pca.inverse_transform_to("scores.csv", "rows.csv")
    for path, column in (("scores.csv", "PC1"), ("rows.csv", "e")):
        found = read_back(path)
        assert list(found["id"][found[column].isna()]) == ["007"]


@pytest.mark.parametrize("diagnostics", [False, True])
def test_partitions_keep_their_folders_and_an_empty_one_its_columns(tmp_path, diagnostics):
    for year, rows in ((2024, TABLE), (2025, TABLE.clear())):
        rows.write_parquet(f"in/year={year}/part.parquet", mkdir=True)
    full, empty = PCA(2).fit("in").transform_to("in", "out/", diagnostics=diagnostics)
    assert [str(full), str(empty)] == ["out/year=2024/part.parquet", "out/year=2025/part.parquet"]
    assert pq.read_schema(full) == pq.read_schema(empty) and len(read_back(empty)) == 0


def test_shards_with_other_columns_share_one_file():
    TABLE[:100].write_parquet("1.parquet")
    TABLE[100:].with_columns(site=pl.lit("north")).select(reversed(["site", *TABLE.columns])).write_parquet("2.parquet")
    pca = PCA(2).fit(["1.parquet", "2.parquet"])
    pca.transform_to(["1.parquet", "2.parquet"], "scores.parquet")
    scores = pq.read_table("scores.parquet")
    assert scores["id"].to_pylist() == IDS and scores["site"].to_pylist() == [None] * 100 + ["north"] * 200


def test_two_shards_may_not_share_an_output():
    TABLE.write_csv("a.csv")
    TABLE.write_parquet("a.parquet")
    with pytest.raises(ValueError, match="would both be written"):
        PCA(2).fit("a.csv").transform_to(["a.csv", "a.parquet"], "out/{name}.npy")


@pytest.mark.parametrize("name", ["s.csv", "s.parquet", "s.npy"])
def test_ctrl_c_leaves_the_earlier_output_and_no_thread(tmp_path, name):
    def interrupted():
        yield from [X] * 20
        raise KeyboardInterrupt

    (tmp_path / name).write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        PCA(2).fit(X).set_params(memory_limit=10_000).transform_to(interrupted(), name, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("pca_gpu-write")]


def test_a_failing_parquet_writer_stops_the_run(tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise pl.exceptions.ComputeError("underlying IO error: No space left on device")

    monkeypatch.setattr(pl.LazyFrame, "sink_parquet", full_disk)
    blocks = iter([X] * 1000)
    with pytest.raises(OSError, match="No space"):
        PCA(2).fit(X).set_params(memory_limit=10_000).transform_to(blocks, "s.parquet")
    assert next(blocks) is X and not list(tmp_path.iterdir())


def test_formulas_stay_text_in_a_csv():
    cells = ["=1+1", "@SUM(A1)", "-2+3+cmd|' /C calc'!A0", "-5", "+44 (0) 20", "@name", "=", None]
    TABLE.head(len(cells)).with_columns(id=pl.Series(cells)).write_parquet("in.parquet")
    pca = PCA(2).fit("in.parquet")
    with pytest.warns(UserWarning, match="formulas"):
        pca.transform_to("in.parquet", "out.csv")
    assert pl.read_csv("out.csv")["id"].to_list() == [*(f"'{cell}" for cell in cells[:3]), *cells[3:]]
    pca.transform_to("in.parquet", "out.parquet")
    assert pl.read_parquet("out.parquet")["id"].to_list() == cells


def test_later_files_are_read_with_the_fits_missing_marks():
    from pca_gpu import load

    TABLE.with_columns(a=TABLE["a"].clone().scatter(5, -999)).write_csv("in.csv")
    PCA(2, missing="drop").fit(read("in.csv", na_values=-999)).save("model.npz")
    for later in "in.csv", read("in.csv", exclude="id"):
        assert np.flatnonzero(np.isnan(load("model.npz").transform(later)[:, 0])).tolist() == [5]


def test_an_output_may_not_join_a_folder_that_was_read(tmp_path):
    (tmp_path / "shards").mkdir()
    TABLE.write_csv("shards/1.csv")
    with pytest.raises(ValueError, match="part of the input"):
        PCA(2).fit("shards").transform_to(read("shards"), "shards/scores.csv")
