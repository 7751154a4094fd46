"""Bare data frames."""

import datetime
import decimal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

pl = pytest.importorskip("polars")
pd = pytest.importorskip("pandas")
pa = pytest.importorskip("pyarrow")

from pca_gpu import PCA, read  # noqa: E402
from pca_gpu.sources import as_source  # noqa: E402
from pca_gpu.sources.memory import frames  # noqa: E402

KINDS = {
    "pandas": pd.DataFrame,
    "nullable": lambda columns: pd.DataFrame({name: pd.array(column) for name, column in columns.items()}),
    "arrow-backed": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "lazy": pl.LazyFrame,
    "pyarrow": pa.table,
}


def values(source):
    return np.concatenate([block.values for block in source.blocks(1000)])


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


@pytest.fixture(autouse=True, params=[4, frames.BLOCK_CELLS], ids=["in blocks", "whole"])
def block_cells(request, monkeypatch):
    monkeypatch.setattr(frames, "BLOCK_CELLS", request.param)


def test_every_column_is_a_feature_and_nulls_are_nan(make):
    source = as_source(make({"id": [1, None, 3], "x": [0.5, 1.5, None], "flag": [True, None, False]}))
    expected = [[1, 0.5, 1], [np.nan, 1.5, np.nan], [3, np.nan, 0]]
    assert source.feature_names == ("id", "x", "flag")
    assert source.select(["x"]) is None
    assert_array_equal(values(source), expected)
    assert_array_equal(source.sample(10), expected)
    assert [block.start for block in source.blocks(1)] == [0, 1, 2]


@pytest.mark.parametrize("cell", ["text", datetime.datetime(2024, 1, 2)])
def test_what_is_not_a_number_raises(make, cell):
    with pytest.raises(ValueError, match=r"Column 'b' is not numeric.*pca_gpu\.read"):
        values(as_source(make({"a": [1.0, 2.0, 3.0], "b": [cell] * 3})))


def test_float32_stays_float32(make):
    source = as_source(make({"a": np.ones(5, "float32"), "b": np.ones(5, "int8")}))
    assert source.dtype == values(source).dtype == np.float32


def test_wide_integers_keep_their_digits(make):
    stamps = [2**62 + 3, 2**62 + 1, 2**62 + 2]
    assert values(as_source(make({"t": stamps, "n": [3, 1, 2]})))[:, 0].tolist() == stamps


def test_wide_integers_beside_decimals_are_refused_if_they_are_too_close_for_floats(make):
    source = as_source(make({"x": [0.5, 1.5, 1.0], "t": [2**62 + 3, 2**62 + 1, 2**62 + 2]}))
    with pytest.raises(ValueError, match="'t' holds integers near"):
        values(source)
    assert values(source.select(["x", "t"])).shape == (3, 2)


def test_floats_alone(make):
    source = as_source(make({"a": [0.5, None, 1.5], "b": [1.5, 2.5, 3.5]}))
    assert source.feature_names == ("a", "b")
    assert_array_equal(values(source), [[0.5, 1.5], [np.nan, 2.5], [1.5, 3.5]])


def test_decimals(make):
    assert values(as_source(make({"price": [decimal.Decimal("1.25")]}))).tolist() == [[1.25]]


def test_a_pandas_frame_of_one_dtype_is_not_copied():
    matrix = np.ones((10, 3), "float32")
    source = as_source(pd.DataFrame(matrix, copy=False))
    assert np.shares_memory(source.matrix, matrix)
    assert source.feature_names is None


def test_a_mixed_frame_is_never_copied_whole(monkeypatch):
    monkeypatch.setattr(frames, "BLOCK_CELLS", 10_000)
    frame = pd.DataFrame({"a": np.ones(500_000), "b": np.ones(500_000, "int64")})
    tracemalloc.start()
    total = sum(block.values.sum() for block in as_source(frame).blocks(10**6))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == frame.size
    assert peak < frame.size * 8 / 10


def test_objects_that_start_as_integers_keep_their_later_fractions():
    frame = pd.DataFrame({"a": pd.Series([1, 2] * 600 + [2.5], dtype=object), "b": 0.5})
    assert values(as_source(frame))[-1, 0] == values(read(frame))[-1, 0] == 2.5


def test_a_column_of_none_is_missing():
    pca = PCA(1, missing="mean").fit(pd.DataFrame({"a": [0.0, 1, 2], "b": [0.0, 1, 2]}))
    assert_array_equal(pca.transform(pd.DataFrame([{"a": 1.0, "b": None}])), [[0]])


@pytest.mark.parametrize("block_cells", [None])
def test_a_pandas_frame_of_plain_numbers_does_not_start_polars(block_cells):
    script = """
import sys
sys.modules["polars"] = None
import pandas
from pca_gpu import PCA
print(PCA(1).fit(pandas.DataFrame({"a": [1, 3], "b": [0.5, 2]})).mean_.tolist())
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == "[2.0, 1.25]"
