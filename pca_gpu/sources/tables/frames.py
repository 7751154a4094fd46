"""Data frames as tables, which are read as the same table in a file would be."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl

from pca_gpu.sources.base import LAZY, Origin, Rereadable, Selectable, Source, TableColumns
from pca_gpu.sources.files.concatenated import Concatenated, Opening, concatenated
from pca_gpu.sources.memory.array import check_matrix
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.recognise import is_arrow_batches, is_from
from pca_gpu.sources.tables.table import HEAD_ROWS, Kind
from pca_gpu.sources.tables.typed_table import OPTIONS, TypedTable
from pca_gpu.sources.tables.vectors import element_type, is_number
from pca_gpu.sources.wrappers import SameRows

# For Python objects that start as numbers: the type that holds all of them, by what pandas infers of the whole column.
LATER_TYPES = {"mixed-integer-float": pl.Float64(), "mixed-integer": pl.String(), "mixed": pl.String()}


def open_frame(given: Any, options: ReadOptions) -> TypedTable:
    if isinstance(given, pl.LazyFrame):
        table: TypedTable = QueryTable(given, options)
    elif is_from(given, "pandas.DataFrame"):
        table = PandasTable(given, options)
    elif is_from(given, "pyarrow.Table", "pyarrow.RecordBatch"):
        table = FrameTable(nw.from_native(nw.dependencies.get_pyarrow().table(given)), options)
        table.note_arrow_schema(given.schema)
    elif is_arrow_batches(given):
        from pca_gpu.sources.tables.arrow_batches import open_batches

        table = open_batches(given, options)
    elif isinstance(frame := nw.from_native(given, eager_only=True, pass_through=True), nw.DataFrame):
        table = FrameTable(frame, options)
    else:
        raise ValueError(f"`read` takes a path, glob, folder, list of these or data frame, not {type(given).__name__}.")
    options.allow(OPTIONS, "a data frame")
    return table


def all_columns(given: Any) -> Concatenated:
    """A frame, or an Arrow dataset or reader, that is passed without `read`. All columns but the index are features."""
    table = open_frame(given, ReadOptions())
    features = [name for name in table.names if name not in table.index_names]
    check_matrix((0, len(features)), np.dtype(float))
    if isinstance(table, PandasTable):
        table.refuse_complex(features)
    for name in features:
        dtype = table.schema[name]
        if element_type(dtype) is not None:
            advice = f"To use them as the features, pass pca_gpu.read(frame, columns={name!r})."
            raise ValueError(f"Column {name!r} holds vectors. {advice}")
        if not is_number(dtype) and not table.is_null(name):
            raise ValueError(
                f"Column {name!r} is not numeric ({dtype}). Pass only numeric columns, or pass pca_gpu.read(frame) "
                "to leave out text, dates and identifiers."
            )
    return concatenated([table.using(features)], Opening())


class BareFrame(SameRows, Selectable):
    """A frame under scikit-learn's rules: it carries no other column, and its columns are never put in order."""

    _inner: Any

    def __init__(self, frame: Any) -> None:
        super().__init__(all_columns(frame))
        self.columns = TableColumns()

    def locate(self, row: int, column: int) -> str:
        return Source.locate(self, row, column)

    def select(self, names: Sequence[str]) -> Source | None:
        if tuple(names) != self.feature_names:
            return None
        matched = copy(self)
        matched._inner = self._inner.select(names)
        return matched


def index_table(frame: Any) -> pl.DataFrame | None:
    """The index of a pandas frame as columns, or None if it only numbers the rows."""
    table = PandasTable(frame.iloc[:, :0], ReadOptions())
    return table.rows(table.index_names, slice(None)) if table.index_names else None


class QueryTable(TypedTable, Rereadable):
    """A polars lazy frame, which is run again for each pass."""

    label = "The data frame"
    origin = LAZY

    def __init__(self, query: pl.LazyFrame, options: ReadOptions) -> None:
        self.query = query
        with self.naming(0):
            super().__init__(query.collect_schema(), options)

    def frames(self, names: Sequence[str], step: int) -> Iterator[pl.DataFrame]:
        return iter(self.query.select(pl.selectors.by_name(names)).collect_batches(chunk_size=step))

    def head(self, names: Sequence[str], n_rows: int) -> pl.DataFrame:
        with self.naming(0):
            return self.query.select(pl.selectors.by_name(names)).head(n_rows).collect()


class FrameTable(TypedTable, Rereadable):
    """A frame in memory, of any library that narwhals knows."""

    label = "The data frame"
    n_rows: int

    def __init__(self, frame: Any, options: ReadOptions) -> None:
        self.frame = frame
        self.n_rows = len(frame)
        super().__init__(self.whole_schema(), options)

    def whole_schema(self) -> pl.Schema:
        return self.frame.head(0).to_polars().schema

    def rows(self, names: Sequence[str], rows: slice) -> pl.DataFrame:
        return self.frame[:, list(names)][rows].to_polars()

    def frames(self, names: Sequence[str], step: int) -> Iterator[pl.DataFrame]:
        return (self.rows(names, slice(start, start + step)) for start in range(0, self.n_rows, step))


class PandasTable(FrameTable):
    """A pandas frame. It is converted here, as polars converts no column of mixed words and numbers."""

    def __init__(self, frame: Any, options: ReadOptions) -> None:
        self._series = {str(name): column for name, column in frame.items()}
        if len(self._series) < frame.shape[1]:
            raise ValueError("The data frame has two columns of the same name. Rename or drop one.")
        if any(frame.index.names) or not frame.index.equals(nw.dependencies.get_pandas().RangeIndex(len(frame))):
            unnamed = "index" if frame.index.nlevels == 1 else "level_{}"  # as `reset_index` calls them
            levels = {str(name or unnamed.format(level)): level for level, name in enumerate(frame.index.names)}
            index = {
                name: frame.index.get_level_values(level).to_series()
                for name, level in levels.items()
                if name not in self._series
            }
            self._series = index | self._series
            self.index_names = tuple(index)
        super().__init__(frame, options)
        self.origin = Origin(index=frame.index)
        self.labels = {name for name, column in self._series.items() if column.dtype == "category"}

    def kinds(self, names: Sequence[str]) -> list[Kind]:
        self.refuse_complex(names)
        return super().kinds(names)

    def measure(self) -> None:
        self.refuse_complex(self.features)
        super().measure()

    def is_null(self, name: str) -> bool:
        return self._series[name].dtype == object and self._series[name].isna().all()

    def refuse_complex(self, names: Sequence[str]) -> None:
        for name in names:
            if _inferred(self._series[name]) == "complex":
                raise ValueError(
                    f"Complex data not supported, and column {name!r} holds complex numbers. "
                    "Replace it with its real and imaginary parts or its magnitude, or leave it out."
                )

    def whole_schema(self) -> pl.Schema:
        def dtype(column: Any) -> pl.DataType:
            found = _to_polars((column if _is_plain(column) else column.dropna()).iloc[:HEAD_ROWS]).dtype
            if column.dtype == object and is_number(found):  # later cells may be of another kind
                return LATER_TYPES.get(_inferred(column), found)
            return pl.String() if found in (pl.Null, pl.Object) else found

        return pl.Schema({name: dtype(column) for name, column in self._series.items()})

    def rows(self, names: Sequence[str], rows: slice) -> pl.DataFrame:
        return pl.DataFrame({name: _to_polars(self._series[name].iloc[rows], self.schema[name]) for name in names})


def _inferred(column: Any) -> str:
    """pandas' name for the kind of value that a whole column holds."""
    return str(nw.dependencies.get_pandas().api.types.infer_dtype(column))


def _is_plain(column: Any) -> bool:
    return isinstance(column.dtype, np.dtype) and column.dtype.kind != "O"


def _to_polars(column: Any, dtype: pl.DataType | None = None) -> pl.Series:
    pandas = nw.dependencies.get_pandas()
    if isinstance(column.dtype, pandas.SparseDtype):
        column = column.sparse.to_dense()
    kind = getattr(column.dtype, "categories", column).dtype
    if kind.kind == "c" or isinstance(kind, pandas.PeriodDtype | pandas.IntervalDtype):  # polars has no such types
        return _to_polars(column.astype(object), pl.String())
    if column.dtype == np.longdouble:
        column = column.astype(np.float64)
    if _is_plain(column):
        is_in_seconds = column.dtype.kind in "mM" and np.datetime_data(column.dtype)[0] == "s"
        return pl.Series((column.dt.as_unit("ms") if is_in_seconds else column).to_numpy())
    if column.dtype != object:
        return pl.Series(column)
    cells = column.to_numpy(object, na_value=None).tolist()
    types = set(map(type, cells)) - {type(None)}
    if dtype == pl.String or str in types:
        return pl.Series([cell if cell is None else str(cell) for cell in cells], dtype=pl.String)
    if np.ndarray in types:  # a tensor, such as an image, is one vector
        cells = [cell.ravel() if isinstance(cell, np.ndarray) else cell for cell in cells]
    if np.ndarray in types and type(None) in set(map(type, cells)):  # polars takes arrays only if none is missing
        cells = [cell if cell is None else pl.Series(cell) for cell in cells]
    series = pl.Series(cells, strict=False)
    return series if dtype is None else series.cast(dtype)
