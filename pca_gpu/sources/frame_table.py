"""A data frame given to `read`, which treats it as it would the same table in a file."""

from collections.abc import Iterator, Sequence
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl

from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.table import HEAD_ROWS
from pca_gpu.sources.typed_table import OPTIONS, TypedTable


def open_frame(given: Any, options: ReadOptions) -> TypedTable:
    if isinstance(given, pl.LazyFrame):
        table: TypedTable = QueryTable(given, options)
    elif nw.dependencies.is_pandas_dataframe(given):
        table = PandasTable(given, options)
    elif isinstance(frame := nw.from_native(given, eager_only=True, pass_through=True), nw.DataFrame):
        table = FrameTable(frame, options)
    else:
        raise ValueError(f"`read` takes a path, glob, folder, list of these or data frame, not {type(given).__name__}.")
    options.allow(OPTIONS, "a data frame")
    return table


class QueryTable(TypedTable):
    label = "The data frame"

    def __init__(self, query: pl.LazyFrame, options: ReadOptions) -> None:
        self.query = query
        with self.naming(0):
            super().__init__(query.collect_schema(), options)

    def frames(self, names: Sequence[str], step: int) -> Iterator[pl.DataFrame]:
        return iter(self.query.select(pl.selectors.by_name(names)).collect_batches(chunk_size=step))

    def head(self, names: Sequence[str], n_rows: int) -> pl.DataFrame:
        with self.naming(0):
            return self.query.select(pl.selectors.by_name(names)).head(n_rows).collect()


class FrameTable(TypedTable):
    label = "The data frame"
    n_rows: int

    def __init__(self, frame: Any, options: ReadOptions) -> None:
        self.frame, self.n_rows = frame, len(frame)
        super().__init__(self.whole_schema(), options)

    def whole_schema(self) -> pl.Schema:
        return self.frame.head(0).to_polars().schema

    def rows(self, names: Sequence[str], rows: slice) -> pl.DataFrame:
        return self.frame[:, list(names)][rows].to_polars()

    def frames(self, names: Sequence[str], step: int) -> Iterator[pl.DataFrame]:
        return (self.rows(names, slice(start, start + step)) for start in range(0, self.n_rows, step))


class PandasTable(FrameTable):
    """Converted here, as polars converts no column of mixed words and numbers."""

    def __init__(self, frame: Any, options: ReadOptions) -> None:
        self.columns = {str(name): column for name, column in frame.items()}
        if len(self.columns) < frame.shape[1]:
            raise ValueError("The data frame has two columns of the same name. Rename or drop one.")
        if any(frame.index.names) or not frame.index.equals(nw.dependencies.get_pandas().RangeIndex(len(frame))):
            levels = {str(name or "index"): level for level, name in enumerate(frame.index.names)}
            index = {
                name: frame.index.get_level_values(level).to_series()
                for name, level in levels.items()
                if name not in self.columns
            }
            self.columns, self.index_names = index | self.columns, tuple(index)
        super().__init__(frame, options)

    def whole_schema(self) -> pl.Schema:
        def dtype(column: Any) -> pl.DataType:
            found = _to_polars((column if _is_plain(column) else column.dropna()).iloc[:HEAD_ROWS]).dtype
            return pl.String() if found in (pl.Null, pl.Object) else found

        return pl.Schema({name: dtype(column) for name, column in self.columns.items()})

    def rows(self, names: Sequence[str], rows: slice) -> pl.DataFrame:
        return pl.DataFrame({name: _to_polars(self.columns[name].iloc[rows], self.schema[name]) for name in names})


def _is_plain(column: Any) -> bool:
    return isinstance(column.dtype, np.dtype) and column.dtype.kind != "O"


def _to_polars(column: Any, dtype: pl.DataType | None = None) -> pl.Series:
    if _is_plain(column):
        return pl.Series(column.to_numpy())
    if column.dtype != object:
        return pl.Series(column)
    cells = column.to_numpy(object, na_value=None).tolist()
    types = set(map(type, cells)) - {type(None)}
    if dtype == pl.String or str in types:
        return pl.Series([cell if cell is None else str(cell) for cell in cells], dtype=pl.String)
    if np.ndarray in types and type(None) in set(map(type, cells)):  # polars takes arrays only if none is missing
        cells = [cell if cell is None else pl.Series(cell) for cell in cells]
    series = pl.Series(cells, strict=False)
    return series if dtype is None else series.cast(dtype)
