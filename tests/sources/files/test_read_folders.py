"""Which files a folder or glob means, and what its subfolders' names say."""

import json

import deltalake
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from pca_gpu import PCA, read

X = np.random.default_rng(0).normal(size=(12, 3))
FRAME = pl.DataFrame(X, list("abc"))


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(*names):
    for name in names:
        FRAME.write_parquet(name, mkdir=True)


def names(given):
    return [path.name for path in read(given).origin.paths]


def values(given):
    return np.concatenate([block.values for block in read(given).blocks(5)])


@pytest.mark.parametrize("others", [[], ["in/0.parquet"]])
def test_data_in_a_plain_subfolder_is_neither_skipped_nor_guessed_at(others):
    save("in/2024/may/1.parquet", *others)
    with pytest.raises(ValueError, match=r"'in/\*\*/\*\.parquet' to read them too.*'2024'"):
        read("in")
    assert len(names("in/**/*.parquet")) == len(names("in/**")) == 1 + len(others)


def test_results_and_other_formats_in_a_subfolder_are_no_data():
    save("in/0.parquet", "in/docs/table.csv")
    pca = PCA(2).fit("in")
    pca.transform_to("in", "in/scores/")
    pca.transform_to(read("in"), "in/scores/all.parquet")
    assert names("in") == ["0.parquet"]
    assert names("in/scores") == ["0.parquet", "all.parquet"]
    save("in/scores/more.parquet")
    with pytest.raises(ValueError, match="'scores'"):
        read("in")


def test_a_writers_unfinished_files_are_passed_over():
    save("in/0.parquet", "in/_temporary/0/1.parquet", "in/_temporary/2.parquet", "in/_k=1/3.parquet")
    for given in "in", "in/*", "in/**", "in/**/*.parquet":
        assert names(given) == ["0.parquet", "3.parquet"]
    assert names("in/_temporary/*.parquet") == names("in/_temp*/*.parquet") == ["2.parquet"]


def test_a_hugging_face_dataset_is_the_files_that_it_lists(tmp_path):
    for name in "data-0.arrow", "data-1.arrow", "cache-9f.arrow":
        FRAME.write_ipc_stream(name)
    (tmp_path / "dataset_info.json").write_text("{}")
    assert names(".") == names("*.arrow") == ["data-0.arrow", "data-1.arrow"]
    (tmp_path / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data-0.arrow"}]}))
    assert names(".") == names("*.arrow") == ["data-0.arrow"]


def test_a_delta_table_is_its_current_files():
    table = FRAME.with_columns(site=pl.lit("a b/c"))
    deltalake.write_deltalake("t", table[:5], partition_by="site")
    deltalake.write_deltalake("t", table, mode="overwrite")
    for given in "t", "t/**/*.parquet", "t/*", "t/site=a%20b%2Fc":
        assert_array_equal(values(given), X)
    PCA(2).fit("t").transform_to("t", "out.csv")
    assert pl.read_csv("out.csv")["site"].to_list() == ["a b/c"] * 12


def test_files_under_a_delta_tables_prefixes_are_its_own_only_if_it_lists_them():
    deltalake.write_deltalake("t", FRAME)
    save("t/x7/replaced.parquet", "t/staging/uncommitted.parquet")
    assert_array_equal(values("t/**/*.parquet"), X)
    for given in "t/x7", "t/x7/*.parquet":
        with pytest.raises(FileNotFoundError):
            read(given)
    assert names("t/staging") == ["uncommitted.parquet"]


@pytest.mark.parametrize("given", ["s", "s/**/*.parquet", "s/k=1"])
def test_a_spark_stream_is_the_files_that_it_has_committed(tmp_path, given):
    save(*(f"s/k=1/{name}.parquet" for name in ("a b", "c", "retried", "unfinished")))
    (tmp_path / "s/_spark_metadata").mkdir()
    for log, name in {"9.compact": "a%20b", "10": "c", ".11.tmp": "unfinished"}.items():
        entry = {"path": f"s3a://elsewhere/s/k=1/{name}.parquet", "action": "add"}
        (tmp_path / "s/_spark_metadata" / log).write_text(f"v1\n{json.dumps(entry)}")
    assert names(given) == ["a b.parquet", "c.parquet"]


def test_tables_that_are_more_than_their_files_are_refused(tmp_path):
    deltalake.write_deltalake("t", FRAME, configuration={"delta.enableDeletionVectors": "true"})
    with pytest.raises(ValueError, match=r"deletionVectors.*scan_delta"):
        read("t")
    save("iceberg/data/0.parquet", "iceberg/metadata/v1.metadata.json")
    for given in "iceberg", "iceberg/**/*.parquet":
        with pytest.raises(ValueError, match="Iceberg"):
            read(given)


SHARDS = ["run=1/in/year=007/site=a%20b/0.parquet", "run=1/in/year=8/site=__HIVE_DEFAULT_PARTITION__/0.parquet"]


@pytest.mark.parametrize("given", ["run=1/in", "run=1/in/**/*.parquet", SHARDS])
def test_folder_keys_are_carried(given):
    save(*SHARDS)
    pca = PCA(2).fit(read(given, exclude="year"))
    with pytest.raises(ValueError, match="'year' comes from the folders"):
        read(given, columns=["a", "year"])
    assert pca.unused_columns_ == ["year", "site"]
    pca.transform_to(given, "out.parquet")
    written = pl.read_parquet("out.parquet")
    assert written.columns == ["year", "site", "PC1", "PC2"]
    assert written["year", "site"].rows() == [("007", "a b")] * 12 + [("8", None)] * 12


def test_keys_stay_in_the_folders_of_one_output_for_each_file():
    save("in/year=2024/0.parquet")
    PCA(2).fit("in").transform_to("in", "out/")
    assert pq.read_table("out").to_pydict()["year"] == [2024] * 12


def test_keys_of_arrays_and_of_files_that_repeat_them(tmp_path):
    FRAME.with_columns(site=pl.lit("x")).write_parquet("tables", partition_by="site")
    assert read("tables").columns.unused == ("site",)
    (tmp_path / "arrays/site=x").mkdir(parents=True)
    np.save("arrays/site=x/0.npy", X)
    PCA(2).fit("arrays").transform_to("arrays", "out.csv")
    assert pl.read_csv("out.csv")["site"].to_list() == ["x"] * 12


@pytest.mark.parametrize("name", ["a %41#?[1]é", "a\tb", "../x/./y", "a\\b*"])
@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_any_file_name(tmp_path, monkeypatch, name, suffix):
    (tmp_path / "x").mkdir()
    monkeypatch.chdir("x")
    with open(f"{name}.{suffix}", "wb") as file:
        (FRAME.write_parquet if suffix == "parquet" else FRAME.write_ipc)(file)
    assert_array_equal(values(f"{name}.{suffix}"), X)


def test_an_open_file_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "rows.csv").write_text("a,b\n1,2\n3,5\n")
    with (tmp_path / "rows.csv").open() as file, pytest.raises(TypeError, match="Pass the file's path"):
        read(file)
