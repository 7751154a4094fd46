"""Workbooks, as openpyxl writes them."""

import datetime

import fsspec
import numpy as np
import openpyxl
import polars as pl
import pytest
from numpy.testing import assert_allclose

from pca_gpu import PCA, read

X = np.random.default_rng(0).normal(size=(30, 3)) * [1, 1e-12, 1e20]
IDS = [f"{row:03}" for row in range(len(X))]
DAY = datetime.datetime(2024, 2, 1)
TABLE = [["code", "day", "a", "b", "c"], *([name, DAY, *row] for name, row in zip(IDS, X.tolist(), strict=True))]


@pytest.fixture
def workbook(tmp_path):
    def write(**sheets):
        book = openpyxl.Workbook()  # whose first sheet stays empty
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            sheet.sheet_state = "hidden" if name == "hidden" else "visible"
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return write


def values(source):
    return np.vstack([block.values for block in source.blocks(1000)])


def with_cell(row, column, value):
    rows = [list(cells) for cells in TABLE]
    rows[row][column] = value
    return rows


@pytest.mark.parametrize(
    "rows",
    [
        TABLE,
        [["Plant 7"], [], *TABLE],
        [[], [], *([None, *row] for row in TABLE)],
        [*TABLE, [], ["Checked on Monday"]],
        [TABLE[0], [None, None, "m", "kg", "s"], *TABLE[1:]],
    ],
    ids=["plain", "title", "indented", "note", "units"],
)
def test_numbers_keep_their_digits_and_ids_their_zeros(workbook, tmp_path, rows):
    source = read(workbook(data=rows, hidden=[[1, 2]]))
    assert source.feature_names == ("a", "b", "c")
    assert_allclose(values(source), X, rtol=1e-15)
    scores = pl.read_parquet(*PCA(2, standardize=True).fit(source).transform_to(source, f"{tmp_path}/out/"))
    assert scores["code"].to_list() == IDS and scores["day"][0].startswith("2024-02-01")


@pytest.mark.parametrize("cell", [None, "NA", "#DIV/0!", "Offline", -999])
def test_missing_values(workbook, cell):
    found = values(read(workbook(data=with_cell(4, 2, cell)), na_values=["Offline", -999]))
    assert np.argwhere(np.isnan(found)).tolist() == [[3, 0]]


def test_a_word_among_numbers_is_an_error_that_names_its_cell(workbook):
    with pytest.raises(ValueError, match=r"book.xlsx, sheet 'data', line 7, column 'a'.*Offline"):
        PCA().fit(workbook(data=[[], [], *with_cell(4, 2, "Offline")]))


def test_sheets_are_chosen_by_name(workbook):
    path = workbook(first=TABLE, second=X[:, :2].tolist())
    assert_allclose(values(read(path, dataset="second")), X[:, :2], rtol=1e-15)
    for dataset, message in {
        None: "several sheets: 'first', 'second'",
        "x": "no sheet 'x'",
        "Sheet": "no cells",
    }.items():
        with pytest.raises(ValueError, match=message):
            read(path, dataset=dataset)


def test_a_workbook_beside_the_data_is_passed_over_and_one_in_a_store_is_read(workbook, tmp_path):
    fsspec.filesystem("memory").pipe_file("/books/1.xlsx", workbook(data=TABLE).read_bytes())
    assert_allclose(values(read("memory://books/*.xlsx")), X, rtol=1e-15)
    np.save(tmp_path / "x.npy", X[:5])
    assert read(tmp_path).n_rows == 5


def test_an_empty_row_is_no_sample_and_keeps_the_numbers_of_later_rows(workbook):
    rows = with_cell(3, 0, "a\n,,\nb")
    source = read(workbook(data=[*rows[:11], [], [], *rows[11:]]), exclude="code")
    assert_allclose(values(source), X, rtol=1e-14)
    assert next(source.carrying().blocks(100)).carried["code"][2] == "a\n,,\nb"
    assert read(workbook(data=[*TABLE[:11], [], *TABLE[11:]])).locate(10, 0).endswith("line 13, column 'a'")
