"""Bare data frames, all of whose columns are features."""

import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

import narwhals as nw
import numpy as np

from pca_gpu._util.forks import check_not_forked
from pca_gpu.core.arrays import Array
from pca_gpu.core.blocks import Block
from pca_gpu.sources.base import LAZY, Rereadable, Selectable, Source
from pca_gpu.sources.changes import SameEachPass
from pca_gpu.sources.memory.array import ArraySource, check_matrix
from pca_gpu.sources.runs import Workers, sampled_runs, staggered
from pca_gpu.sources.tables.arrow_metadata import index_columns, schema_metadata
from pca_gpu.sources.wide_integers import EXACT_UP_TO, is_wide, unrounded

BLOCK_CELLS = 2**22  # a frame this small is converted whole, and a larger one half as much at a time


def frame_source(frame: Any) -> Source:
    """A pandas or polars frame, lazy or not, or an Arrow table."""
    source, names = _opened(frame)
    if set(map(type, names)) <= {str, np.str_}:  # as in scikit-learn, other labels are not names
        source.feature_names = tuple(names)
    return source


def _opened(frame: Any) -> tuple[Source, Sequence[Any]]:
    """The source, and the labels of its columns."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(frame, pandas.DataFrame):
        matrix = _pandas_matrix(frame)
        return PandasSource(frame) if matrix is None else ArraySource(matrix), frame.columns.tolist()
    if nw.dependencies.is_polars_dataframe(frame) or nw.dependencies.is_polars_lazyframe(frame):
        check_not_forked()
    if _is_few_polars_floats(frame):
        return ArraySource(frame.to_numpy()), frame.columns
    if (arrow := as_arrow_table(frame)) is not None:
        frame = _arrow_features(arrow)
    frame = nw.from_native(frame)
    source = LazySource(frame) if isinstance(frame, nw.LazyFrame) else NarwhalsSource(frame)
    return source, source.names


def _arrow_features(table: Any) -> Any:
    """An Arrow table without the index that pandas saved in it."""
    for field in table.schema:
        if getattr(field.type, "extension_name", None) == "arrow.fixed_shape_tensor":
            raise vector_column(field.name)
    index = index_columns(schema_metadata(table.schema))
    return table.drop_columns([name for name in index if name in table.column_names])


def as_arrow_table(frame: Any) -> Any:
    """An Arrow table or record batch as a table, or None for anything else."""
    pyarrow = sys.modules.get("pyarrow")
    if pyarrow is None or not isinstance(frame, pyarrow.Table | pyarrow.RecordBatch):
        return None
    return frame if isinstance(frame, pyarrow.Table) else pyarrow.Table.from_batches([frame])


def _pandas_matrix(frame: Any) -> Array | None:
    """The frame as an array of numbers, if that is a view or a small copy."""
    if frame.size > BLOCK_CELLS and not _is_one_array(frame):
        return None
    matrix = frame.to_numpy()
    may_be_rounded = matrix.dtype == np.float64 and len(matrix) > 1 and (np.abs(matrix[0]) >= EXACT_UP_TO / 2).any()
    is_rounded = may_be_rounded and any(dtype.kind in "iu" for dtype in frame.dtypes)
    return matrix if matrix.dtype.kind in "biuf" and not is_rounded else None


def _is_one_array(frame: Any) -> bool:
    """Whether pandas gives views of it, which shows in two conversions of one row sharing their memory."""
    return np.may_share_memory(frame.iloc[:1].to_numpy(), frame.iloc[:1].to_numpy())


def _is_few_polars_floats(frame: Any) -> bool:
    """Whether converting it whole is quicker than reading its schema through narwhals."""
    polars = sys.modules.get("polars")
    if polars is None or not isinstance(frame, polars.DataFrame) or frame.height * frame.width > BLOCK_CELLS:
        return False
    return set(map(type, frame.dtypes)) <= {polars.Float32, polars.Float64}


def not_numeric(name: object, found: object) -> ValueError:
    return ValueError(
        f"Column {name!r} is not numeric ({found}). Pass only numeric columns, or pass pca_gpu.read(frame) "
        "to leave out text, dates and identifiers."
    )


def vector_column(name: object) -> ValueError:
    return ValueError(
        f"Column {name!r} holds vectors. To use them as the features, pass pca_gpu.read(frame, columns={name!r})."
    )


def complex_column(name: object) -> ValueError:
    return ValueError(
        f"Complex data not supported, and column {name!r} holds complex numbers. "
        "Replace it with its real and imaginary parts or its magnitude, or leave it out."
    )


class ConvertedSource(Rereadable, Selectable):
    """A frame whose rows are copied into an array, a block at a time."""

    bytes_per_second = 3e9

    def __init__(self, frame: Any, dtypes: Sequence[np.dtype]) -> None:
        self.frame = frame
        self.n_features = len(dtypes)
        self.stored = np.result_type(*set(dtypes)) if dtypes else np.dtype(np.float64)
        check_matrix((0, self.n_features), self.stored)
        # Any block may have a null, and so be floats; integers without one stay as they are, to keep their digits.
        self.dtype = self.stored if self.stored.kind == "f" else np.dtype(np.float64)
        self.step = staggered(max(1, BLOCK_CELLS // 2 // self.n_features))
        self.integer_columns = [column for column, dtype in enumerate(dtypes) if is_wide(dtype)]

    @abstractmethod
    def convert(self, rows: Any) -> Array: ...

    def cut(self, rows: slice) -> Any:
        return self.frame[rows]

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return unrounded(self._converted(max_rows), self, self.integer_columns)

    def _converted(self, max_rows: int) -> Iterator[Block]:
        step = min(max_rows, self.step)
        with Workers() as workers:
            stride = step * min(workers.count, max_rows // step)
            for first in range(0, len(self.frame), stride):
                starts = range(first, min(first + stride, len(self.frame)), step)
                parts = [self.cut(slice(start, start + step)) for start in starts]
                yield from map(Block, workers.each(self.convert, parts), starts)

    def sample(self, n_rows: int) -> Array:
        return np.concatenate([self.convert(self.cut(run)) for run in sampled_runs(len(self.frame), n_rows)])

    def select(self, names: Sequence[str]) -> Source | None:
        if tuple(names) != self.feature_names:
            return None
        matched = copy(self)
        matched.integer_columns = []  # the model's fit has shown that rounding them does no harm
        return matched


class PandasSource(ConvertedSource):
    def __init__(self, frame: Any) -> None:
        dtypes = [self._numpy_dtype(name, dtype) for name, dtype in frame.dtypes.items()]
        for place in np.flatnonzero(frame.dtypes == "object"):
            if len(frame) and isinstance(frame.iat[0, place], list | tuple | np.ndarray):
                raise vector_column(frame.columns[place])  # before its width of 1 can cause another error
        super().__init__(frame.copy(deep=False), dtypes)  # whose rows stay, whatever is done to the caller's
        self.n_rows = len(frame)
        self.is_plain = all(isinstance(dtype, np.dtype) and dtype.kind != "O" for dtype in frame.dtypes)

    @staticmethod
    def _numpy_dtype(name: object, dtype: Any) -> np.dtype:
        if dtype.kind in "mM":
            raise not_numeric(name, dtype)
        if dtype.kind == "c":
            raise complex_column(name)
        plain = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))  # under a nullable or sparse dtype
        # Objects and categories may be numbers, which converting them will show.
        return plain if isinstance(plain, np.dtype) and plain.kind in "biuf" else np.dtype(np.float64)

    def cut(self, rows: slice) -> Any:
        return self.frame.iloc[rows]

    def convert(self, rows: Any) -> Array:
        if self.is_plain:
            return rows.to_numpy(self.stored)
        values = np.empty(rows.shape, self.dtype if rows.isna().any(axis=None) else self.stored, order="F")
        missing = {"na_value": np.nan} if values.dtype.kind == "f" else {}
        for index, (name, column) in enumerate(rows.items()):
            try:
                values[:, index] = column.to_numpy(values.dtype, **missing)
            except (TypeError, ValueError) as error:
                cells = column.dropna()
                if any(isinstance(cell, list | tuple | np.ndarray) for cell in cells):
                    raise vector_column(name) from None
                if any(isinstance(cell, complex) for cell in cells):
                    raise complex_column(name) from None
                raise not_numeric(name, error) from None
        return values


class NarwhalsSource(ConvertedSource):
    def __init__(self, frame: Any) -> None:
        schema = frame.collect_schema()
        self.names = schema.names()
        super().__init__(frame, [self._numpy_dtype(name, dtype) for name, dtype in schema.items()])
        self.n_rows = len(frame) if isinstance(frame, nw.DataFrame) else None
        # Booleans with nulls, and decimals, would become Python objects.
        self.casts = [
            nw.col(name).cast(nw.UInt8 if dtype == nw.Boolean else nw.Float64)
            for name, dtype in schema.items()
            if dtype in (nw.Boolean, nw.Decimal, nw.Int128, nw.UInt128)
        ]

    @staticmethod
    def _numpy_dtype(name: str, dtype: Any) -> np.dtype:
        if dtype == nw.Boolean:
            return np.dtype(np.uint8)
        if isinstance(dtype, nw.List | nw.Array) and dtype.inner.is_numeric():
            raise vector_column(name)
        if not dtype.is_numeric():
            raise not_numeric(name, dtype)
        return np.dtype(np.float64 if dtype in (nw.Decimal, nw.Int128, nw.UInt128) else str(dtype).lower())

    def convert(self, rows: Any) -> Array:
        values = (rows.with_columns(self.casts) if self.casts else rows).to_numpy()
        return values.astype(self.dtype, copy=False) if values.dtype.kind == "f" else values


class LazySource(NarwhalsSource):
    """A polars query, run again for each pass."""

    bytes_per_second = 5e8
    origin = LAZY

    def __init__(self, frame: Any) -> None:
        if not frame.implementation.is_polars():
            raise ValueError(f"Lazy {frame.implementation} frames cannot be streamed. Pass Arrow or Parquet data.")
        super().__init__(frame)
        self._passes = SameEachPass()

    def _converted(self, max_rows: int) -> Iterator[Block]:
        return self._passes.checked(self._run_query(max_rows))

    def _run_query(self, max_rows: int) -> Iterator[Block]:
        start = 0
        for batch in self.frame.to_native().collect_batches(chunk_size=min(self.step, max_rows)):
            yield from Block(self.convert(nw.from_native(batch)), start).pieces(max_rows)
            start += len(batch)

    def sample(self, n_rows: int) -> Array:
        return self.convert(self.frame.head(n_rows).collect())
