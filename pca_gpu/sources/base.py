"""What every input is: blocks of rows and a few facts about them. Then the abilities that only some inputs have.

A source has an ability by inheriting its class, so `isinstance` tells. Where there is a natural thing to do without the
ability, a function beside the class does that.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pca_gpu.core.arrays import Array, Block, Matrix, to_dense, to_host
from pca_gpu.core.features import Features
from pca_gpu.core.grid import Grid
from pca_gpu.sources.read_options import NO_OPTIONS, ReadOptions

INDEX_BYTES = 4  # of the column number that a sparse matrix stores beside each value
Result = TypeVar("Result")


@dataclass(frozen=True)
class Origin:
    """Where the rows come from."""

    paths: tuple[Path, ...] = ()  # the files behind them, which no output may replace
    hides_files: bool = False  # whether other files may be read too, as by a query or a generator
    given: tuple[str | os.PathLike[str], ...] = ()  # the paths, folders and globs that `read` was given
    na_values: tuple[str, ...] = ()  # the words and numbers that have been turned into NaN, by `read` or since
    options: ReadOptions = NO_OPTIONS  # that `read` was given
    is_logged: bool = False  # whether it is an AnnData's X, taken by default, that scanpy marks as logarithms
    notes: tuple[str, ...] = ()  # how the files were understood, for a summary
    mapped_from: tuple[str, ...] | None = None  # after `map`, the names of the columns that it was given, if any
    index: Any = field(default=None, compare=False)  # of an AnnData, or of a pandas frame that `read` was given


LAZY = Origin(hides_files=True)


@dataclass(frozen=True)
class TableColumns:
    """How the features sit among the columns of a table. For an array, it is all empty."""

    names: tuple[str, ...] = ()  # every column, of the first file if there are several
    unused: tuple[str, ...] = ()  # those that are not features
    vector: str | None = None  # the list column that holds the features, if one does
    numbered: tuple[str, ...] | None = None  # the features of a table without a header: column_2, column_3
    passed_over: tuple[str, ...] = ()  # unused ones that were left out for holding no numbers, and not by request
    weights: str | None = None  # the unused one that gave the rows' weights


def _unchanged(result: Array) -> Array:
    return result


@dataclass(frozen=True)
class Owner:
    """How to work with the library whose memory holds the rows. The defaults suit NumPy and CuPy."""

    hand_back: Callable[[Array], Any] = _unchanged  # turns a result into one of its arrays
    active: Callable[[], AbstractContextManager[object]] = nullcontext  # in it, our GPU work is ordered after its own
    lend: Callable[[Iterator[Block]], Iterator[Block]] = iter  # keeps it from reusing a block that is still being read
    shares_stream: bool = True  # whether it too works on CuPy's current stream while `active`


class Source(ABC):
    """Rows of real numbers, in blocks. A missing value is NaN. Making a source reads little or nothing."""

    n_features: int
    dtype: np.dtype  # as stored: it sets the accuracy aimed at and the dtype of scores
    n_rows: int | None = None  # None if only reading would tell
    feature_names: tuple[str, ...] | None = None
    density: float | None = None  # the share of cells stored, if blocks are sparse
    device: str = "cpu"  # where blocks are: "cpu" or "cuda:N"
    bytes_per_second: float = float("inf")  # a round figure for how fast blocks are made
    n_partitions: int = 1  # of the whole input, if this is one partition of it
    given_gpu: str | None = None  # the one that a cluster's scheduler has set aside for this partition
    has_weights: bool = False  # whether the blocks bring their own `weights`
    columns: TableColumns = TableColumns()
    origin: Origin = Origin()
    owner: Owner = Owner()
    grid: Grid | None = None  # the axes that the features lie along, if the input is N-D
    sample_grid: Grid | None = None  # and those of the samples
    mapper: Any = None  # the function behind `map`, which `read` supplies, as it can open whatever `map` returns

    @abstractmethod
    def blocks(self, max_rows: int) -> Iterator[Block]:
        """Every row in order, in blocks of at most `max_rows`."""

    def map(self, function: Callable[[Any], Any]) -> "Source":
        """This input with a function applied to each block of rows, as they are read.

        Ids, carried columns and shards are kept. The function is not saved with a model, which from then on takes
        only mapped input.

        Parameters
        ----------
        function : callable
            It is given a copy of some rows of the features: a NumPy array, a SciPy CSR array, or for data on a GPU
            a CuPy array. It returns an array, sparse matrix or data frame with a row for each row, of any width.
            Each row's result must depend on that row alone.

        Returns
        -------
        An input for `PCA`.

        Examples
        --------
        >>> import numpy as np
        >>> from pca_gpu import PCA, read
        >>> counts = np.array([[0, 0], [9, 16], [36, 64]])
        >>> PCA(1).fit(read(counts).map(np.sqrt)).components_
        array([[0.6, 0.8]])
        """
        return self.mapper(self, function)

    def locate(self, row: int, column: int) -> str:
        """Where a cell is, in the user's terms."""
        name = repr(self.feature_names[column]) if self.feature_names else column
        return f"row {row}, column {name}"

    @property
    def expected_rows(self) -> int | None:
        """The number of rows, or a guess that is good enough to plan by."""
        return self.n_rows

    @property
    def row_bytes(self) -> float:
        if self.density is None:
            return self.n_features * self.dtype.itemsize
        return self.n_features * self.density * (self.dtype.itemsize + INDEX_BYTES)


def features_of(source: Source) -> Features:
    return Features(source.n_features, source.feature_names, source.grid)


class Rereadable(Source):
    """A source that gives the same rows each time that it is read, and so can be sampled too."""

    sample_seconds: float = 0.0  # what a sample costs, however small it is

    def sample(self, n_rows: int) -> Array:
        """About `n_rows` rows as a dense host array, spread out where that is cheap."""
        for block in self.blocks(n_rows):
            return to_dense(to_host(block.values))
        return np.empty((0, self.n_features))


class ColumnReadable(Rereadable):
    """A source that can be read a few columns at a time, as the solver for wide data needs."""

    n_rows: int
    prefers_columns = False  # whether that is much quicker than reading rows

    @abstractmethod
    def column_blocks(self, max_columns: int) -> Iterator[Block]:
        """The blocks of the transpose."""


class InMemory(ColumnReadable):
    """A source that is one array, in host or GPU memory."""

    matrix: Matrix

    def column_blocks(self, max_columns: int) -> Iterator[Block]:
        starts = range(0, self.n_features, max_columns)
        return self.owner.lend(Block(self.matrix[:, start : start + max_columns].T, start) for start in starts)


class Selectable(Source):
    """A source whose columns may be matched to a model's by name."""

    @abstractmethod
    def select(self, names: Sequence[str]) -> Source | None:
        """This input with exactly these features, in this order; None if it turns out to have no names to match."""


def selected(source: Source, names: Sequence[str]) -> Source:
    """The source with these features if it can match them by name, and otherwise as it is."""
    matched = source.select(names) if isinstance(source, Selectable) else None
    return matched or source


class Alignable(Selectable):
    """A source whose features lie along axes, which may be matched to a model's by name and coordinates."""

    @abstractmethod
    def aligned(self, features: Grid, owner: str) -> Source:
        """This input with its features as in the grid of `owner`, which a refusal names."""


def matched(source: Source, features: Features, owner: str) -> Source:
    """The source with the features of `owner` in their order, as far as its labels and its abilities allow."""
    if features.grid and source.grid and isinstance(source, Alignable):
        return source.aligned(features.grid, owner)
    names = features.names_beside(features_of(source))
    return selected(source, names) if names else source


class Carrier(Source):
    """A source that may have columns that are not features, and can carry them to an output."""

    carried_columns: Any = None  # a polars frame with those columns and no rows, while they are being carried

    @abstractmethod
    def carrying(self) -> Source:
        """This input with its other columns in each block's `carried`."""

    def carrying_only(self, names: Sequence[str]) -> Source:
        """As `carrying`, but it need not read the columns that are not named."""
        return self.carrying()


def carrying(source: Source) -> Source:
    return source.carrying() if isinstance(source, Carrier) else source


class Sharded(Source):
    """A source that is made of files that can be read one by one."""

    @abstractmethod
    def shards(self) -> list[Source]:
        """One source for each file, with rows counted from 0."""


def shards(source: Source) -> list[Source]:
    return source.shards() if isinstance(source, Sharded) else [source]


class Reopenable(Source):
    """A source that `read` has made, and can make again with other arguments."""

    reopen: Callable[..., Source] | None = None  # None once it has been narrowed to some columns or one file


def with_na_values(source: Source, na_values: Sequence[str]) -> Source:
    """The source with these marks of a missing value besides its own, if it can be opened again."""
    if not na_values or not isinstance(source, Reopenable) or source.reopen is None:
        return source
    own = source.origin.na_values
    return source if set(na_values) <= set(own) else source.reopen(na_values=dict.fromkeys([*own, *na_values]))


class Partitioned(Rereadable):
    """A source whose rows live on other machines or threads. The tasks sent there, and their results, must pickle."""

    @abstractmethod
    def reduce(self, task: Callable[[Source], Result], merge: Callable[[Result, Result], Result]) -> Result:
        """Run `task` on each partition, and merge the results in a fixed order."""

    @abstractmethod
    def map_rows(self, task: Callable[[Source], Array], n_columns: int, dtype: np.dtype) -> Any:
        """Run `task`, which gives a row for each row, on each partition. The result is of the caller's kind."""

    @abstractmethod
    def map_blocks(self, task: Callable[[Source], Iterable[Block]], n_columns: int) -> Iterator[Block]:
        """Run `task` on each partition, and bring its blocks of `n_columns` here in order."""

    @abstractmethod
    def counted(self) -> "Partitioned":
        """This input with every partition's first row known, which may take a pass."""

    def on_gpus(self) -> "Partitioned":
        """This input with tasks that each ask for a GPU, if its scheduler must be asked."""
        return self

    def for_fitting(self) -> Source:
        """This input or, if a fit is better done on this machine, a source that brings the rows here."""
        return self


def for_fitting(source: Source) -> Source:
    return source.for_fitting() if isinstance(source, Partitioned) else source


def for_device(source: Source, device: str) -> Source:
    return source.on_gpus() if isinstance(source, Partitioned) and device.startswith("cuda") else source
