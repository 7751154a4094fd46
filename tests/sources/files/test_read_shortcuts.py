"""Small Parquet files that are read together, and text that is parsed once."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pca_gpu import PCA, read
from pca_gpu.cli import main
from pca_gpu.sources.files.concatenated import cache_parsed_tables
from pca_gpu.sources.files.formats.csv import CsvFile

X = np.random.default_rng(0).normal(size=(90, 3))
FRAME = pl.DataFrame(X, list("abc")).with_columns(id=pl.format("00{}", pl.int_range(len(X))))


def test_small_parquet_files_keep_their_rows_whatever_their_columns(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for last in FRAME[50:], FRAME[50:].select("id", "c", "b", "a"):
        for number, part in enumerate([FRAME[:0], FRAME[:7], FRAME[7:50], last]):
            part.write_parquet(folder / f"{number}.parquet")
        pca = PCA(2).fit(folder)
        scores = pl.read_parquet(*pca.transform_to(folder, tmp_path / "scores.parquet"))
        assert scores["id"].equals(FRAME["id"])
        assert_allclose(scores.drop("id"), (X - X.mean(0)) @ pca.components_.T, atol=1e-12)


def test_a_fault_names_its_own_file(tmp_path):
    for number in range(3):
        pl.DataFrame({"v": [[1.0, 2.0], [3.0, 5.0], [0.0] * (2 + (number == 2))]}).write_parquet(
            tmp_path / f"{number}.parquet"
        )
    with pytest.raises(ValueError, match=r"2\.parquet, row 2"):
        PCA().fit(tmp_path)


def test_each_file_has_its_own_index(tmp_path):
    frame = pd.DataFrame(X, columns=list("abc"))
    frame.set_index("c").to_parquet(tmp_path / "0.parquet")
    frame.to_parquet(tmp_path / "1.parquet")
    assert [part.index_names for part in read(tmp_path).parts] == [("c",), ()]


def test_fit_with_scores_parses_text_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME[:40].write_csv("1.csv")
    FRAME[40:].write_csv("2.csv")
    parsed = []
    blocks = CsvFile.blocks
    monkeypatch.setattr(CsvFile, "blocks", lambda file, rows: (parsed.append(file.path.name), blocks(file, rows))[1])
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "1.csv", "2.csv", "--scores", "out/{name}.parquet"])
    assert sorted(parsed) == ["1.csv", "2.csv"]
    scores = pl.read_parquet("out/*.parquet")
    assert scores["id"].equals(FRAME["id"])
    assert_allclose(scores.drop("id"), PCA().fit_transform(X), atol=1e-12)


def test_the_copy_serves_only_whole_passes_of_an_unchanged_file(tmp_path):
    FRAME.write_csv(path := tmp_path / "x.csv")
    cache_parsed_tables(source := read(path))
    next(source.blocks(10))
    for max_rows in 50, 7:
        assert_array_equal(np.vstack([block.values for block in source.blocks(max_rows)]), X)
    assert_array_equal(next(source.select(["c", "a"]).blocks(100)).values, X[:, [2, 0]])
    FRAME.reverse().write_csv(path)
    with pytest.raises(ValueError, match="has changed"):
        list(source.blocks(50))
