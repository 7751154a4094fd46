"""What the engine may ask of an input."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pca_gpu.core.arrays import Array, Matrix, to_dense, to_host
from pca_gpu.core.blocks import Block

Result = TypeVar("Result")


class Source(ABC):
    """Rows of real numbers, in blocks. A missing value is NaN. Making a source reads little or nothing."""

    n_features: int
    dtype: np.dtype  # as stored: it sets the accuracy aimed at and the dtype of scores
    n_rows: int | None = None  # None until read
    feature_names: tuple[str, ...] | None = None
    numbered_columns: tuple[str, ...] | None = None  # the features of a table without a header: column_2, column_3
    unused_columns: tuple[str, ...] = ()
    vector_column: str | None = None  # the list column that holds the features, if one does
    is_table: bool = False  # whether it has named columns, as a CSV or Parquet file does
    notes: tuple[str, ...] = ()  # how it was understood, for a summary
    paths: tuple[Path, ...] = ()  # the files behind it, which no output may replace
    given: tuple[str | os.PathLike[str], ...] = ()  # the paths, folders and globs that it was opened from
    na_values: tuple[str, ...] = ()  # the words and numbers that `read` was told mean a missing value
    reopen: Callable[..., "Source"] | None = None  # `read`, with the arguments that made this source
    matrix: Matrix | None = None  # all of the data, where any rows or columns can be sliced from it
    density: float | None = None  # the share of cells stored, if blocks are sparse
    device: str = "cpu"  # where blocks are: "cpu" or "cuda:N"
    rereadable: bool = True
    partitioned: bool = False  # whether `reduce` and `map_rows` run on other machines
    first_row: int = 0  # where a partition starts in the whole input
    bytes_per_second: float = float("inf")  # a round figure for how fast blocks are made
    sample_seconds: float = 0.0  # what a sample costs, however small it is

    @abstractmethod
    def blocks(self, max_rows: int) -> Iterator[Block]:
        """Every row in order, in blocks of at most `max_rows`."""

    def column_blocks(self, max_columns: int) -> Iterator[Block]:
        """The blocks of the transpose. Only if there is a `matrix`."""
        assert self.matrix is not None
        for first in range(0, self.n_features, max_columns):
            yield Block(self.matrix[:, first : first + max_columns].T, first)

    @property
    def row_bytes(self) -> float:
        cell_bytes = self.dtype.itemsize if self.density is None else self.density * (self.dtype.itemsize + 4)
        return self.n_features * cell_bytes

    @property
    def expected_rows(self) -> int | None:
        """The number of rows, or a guess that is good enough to plan by."""
        return self.n_rows

    def sample(self, n_rows: int) -> Array:
        """About `n_rows` rows as a dense host array, spread out where that is cheap. Only if `rereadable`."""
        for block in self.blocks(n_rows):
            return to_dense(to_host(block.values))
        return np.empty((0, self.n_features))

    def locate(self, row: int, column: int) -> str:
        """Where a cell is, in the user's terms."""
        name = repr(self.feature_names[column]) if self.feature_names else column
        return f"row {row}, column {name}"

    def select(self, names: Sequence[str]) -> "Source | None":
        """This input with exactly these features, in this order; None if its columns are not matched by name."""
        return None

    def carrying(self) -> "Source":
        """This input with its other columns in each block's `carried`."""
        return self

    def shards(self) -> list["Source"]:
        """One source for each file, with rows counted from 0."""
        return [self]

    def counted(self) -> "Source":
        """This input with every partition's `first_row` known, which may take a pass. Only if `partitioned`."""
        return self

    def active(self) -> AbstractContextManager[object]:
        """The context in which to read: for GPU arrays, one that orders our work after their owner's."""
        return nullcontext()

    def reduce(self, task: Callable[["Source"], Result], merge: Callable[[Result, Result], Result]) -> Result:
        """Run `task` on each partition, where it lives, and merge the results in a fixed order."""
        return task(self)

    def map_rows(self, task: Callable[["Source"], Array], n_columns: int, dtype: np.dtype) -> Any:
        """Run `task`, which gives a row for each row, on each partition. The result is of the caller's kind."""
        return task(self)
