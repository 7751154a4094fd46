"""One file or frame with named columns, some of which are the features."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any, Self

import numpy as np
import polars as pl

from pca_gpu._util.threads import check_not_forked
from pca_gpu.core.arrays import Array, float_dtype
from pca_gpu.sources.base import Rereadable, TableColumns
from pca_gpu.sources.part import Part
from pca_gpu.sources.read_options import listing, option
from pca_gpu.sources.runs import staggered

HEAD_ROWS = 1000  # how many rows show what a column holds
SEARCHED_ROWS = 2**16  # at a time, in the search for a column's first value
FEWEST_RISING = 3  # rows; fewer rise by chance
INT64_HOLDS = {pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32}


class Kind(Enum):
    """What a column holds."""

    NUMBER = auto()
    COUNTER = auto()  # numbers that may well be row numbers or identifiers
    VECTOR = auto()
    OTHER = auto()


def increasing(values: Array) -> Array:
    """For each column, whether it rises strictly, over enough rows to mean something."""
    return (values[1:] > values[:-1]).all(axis=0) & (len(values) >= FEWEST_RISING)


class Table(Part):
    """A part with named columns. As opened, it has no features: `using` gives it some."""

    is_table = True
    runs_polars = True  # whether reading it needs polars' threads
    label: str  # what messages call it
    has_names: bool = True  # False where `names` were made up, and so match nothing in a model
    index_names: tuple[str, ...] = ()  # the columns that the file marks as its index
    features: tuple[str, ...] = ()  # the columns that hold them
    vector_column: str | None = None  # the list column that holds the features, if one does
    unused_columns: tuple[str, ...] = ()
    passed_over: tuple[str, ...] = ()  # left out on the evidence of the first rows, not by request or by name

    def __new__(cls, *_: Any, **__: Any) -> Self:
        if cls.runs_polars:
            check_not_forked()  # here, so that it covers every format, and tables that are copied or unpickled
        return super().__new__(cls)

    def check_process(self) -> None:
        if self.runs_polars:
            check_not_forked()

    @abstractmethod
    def kinds(self, names: Sequence[str]) -> list[Kind]: ...

    @abstractmethod
    def measure(self) -> None:
        """Set `dtype` and `integer_columns` and, for a vector, `vector_column` and `n_features`."""

    @abstractmethod
    def empty(self, names: Sequence[str]) -> pl.DataFrame:
        """These columns as they are carried, with no rows."""

    @abstractmethod
    def place(self, row: int) -> str:
        """Where a row is, in the user's terms."""

    def stored_type(self, feature: str) -> pl.DataType:
        """The type of number that holds a feature as the table has it."""
        return pl.Float32() if float_dtype(self.dtype) == np.float32 else pl.Float64()

    def using(self, features: Sequence[str], passed_over: Sequence[str] = ()) -> Self:
        """A copy of this table with these features."""
        present = set(self.names)
        used = set(features)
        if absent := [name for name in features if name not in present]:
            has = listing(self.names) if self.has_names else "no header"
            raise ValueError(f"{self.label} has no column {listing(absent)}. It has {has}.")
        table = copy.copy(self)
        table.features = tuple(features)
        table.passed_over = tuple(passed_over)
        table.carried = ()
        table.unused_columns = tuple(name for name in self.names if name not in used)
        table.n_features = len(features)
        table.vector_column = None
        table.measure()
        table.feature_names = table.features if self.has_names and table.vector_column is None else None
        numbered = None if self.has_names else table.features
        table.columns = TableColumns(self.names, table.unused_columns, table.vector_column, numbered, table.passed_over)
        return table

    def select(self, names: Sequence[str]) -> Self | None:
        return self.using([str(name) for name in names]) if self.has_names else None

    def carrying(self, names: Sequence[str]) -> Self:
        table = copy.copy(self)
        wanted = set(names)
        table.carried = tuple(name for name in (*self.unused_columns, *self.features) if name in wanted)
        return table

    def locate(self, row: int, column: int) -> str:
        if self.vector_column is not None:
            return f"{self.place(row)}, column {self.vector_column!r}, element {column}"
        name = self.features[column]
        place = f"{self.place(row)}, column {name!r}"
        return f"{place} (the whole column is empty: use {option('exclude')})" if self._is_empty(name) else place

    def _is_empty(self, name: str) -> bool:
        """Whether a feature has no value in any row. Reading stops at its first value."""
        if not isinstance(self, Rereadable):
            return False
        with suppress(ValueError):  # a fault further on must not hide the one that is being located
            return all(np.isnan(block.values).all() for block in self.using([name]).blocks(SEARCHED_ROWS))
        return False


def to_matrix(frame: pl.DataFrame, dtype: np.dtype) -> Array:
    """Columns of numbers as `dtype`, with nulls as NaN. Integers without a null stay integers, to keep their digits."""
    types = set(frame.dtypes)
    fit_one_integer = types == {pl.UInt64} or types <= INT64_HOLDS
    if not fit_one_integer or frame.null_count().to_numpy().any():
        target = pl.Series(np.empty(0, dtype)).dtype
        frame = frame if types == {target} else frame.cast(target)
    # Spare rows, which are cut off again, keep the columns from lying a round number of bytes apart.
    n_spare = staggered(len(frame)) - len(frame) if frame.width > 1 else 0
    return (frame.vstack(frame.head(n_spare)) if n_spare else frame).to_numpy()[: len(frame)]


def common_carried(parts: Sequence[Part]) -> pl.DataFrame:
    """The carried columns of all tables, each of a type that holds every table's values, with no rows."""
    frames = [part.empty(part.carried) for part in parts if isinstance(part, Table)]
    try:
        return pl.concat(frames, how="diagonal_relaxed")
    except pl.exceptions.PolarsError:
        raise ValueError(
            "The files disagree on the type of a column that is not a feature. Write one output for each file."
        ) from None


def aligned(carried: Any, common: pl.DataFrame, n_rows: int) -> pl.DataFrame:
    """Carried columns in the order and types of `common`, and null where this table lacks one."""
    if carried is None:
        return common.clear(n_rows)
    return carried if carried.schema == common.schema else pl.concat([common, carried], how="diagonal_relaxed")
