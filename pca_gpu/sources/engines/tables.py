"""What Spark frames and Ray datasets share: a worker gets Arrow tables, and reads each as `read` would anywhere."""

import copy
import pickle
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain
from typing import Any, NoReturn, Self

import numpy as np
import pyarrow as pa

from pca_gpu.core.arrays import Array, Floats, to_host
from pca_gpu.core.blocks import Block
from pca_gpu.sources.base import (
    LAZY,
    Carrier,
    Reopenable,
    Rereadable,
    Result,
    Selectable,
    Source,
    carrying,
)
from pca_gpu.sources.engines import LazyCollection, Merge, UnnamedColumns
from pca_gpu.sources.read_options import ReadOptions, listing
from pca_gpu.sources.runs import in_one_run
from pca_gpu.sources.tables.table import HEAD_ROWS
from pca_gpu.sources.wrappers import Wrapper


@dataclass(frozen=True)
class WorkerRows:
    """Some rows that an engine has handed to one of its workers."""

    table: pa.Table
    place: str  # what an error message calls them
    gpu: str | None = None  # the one that the engine gave the task, as "cuda:N"


Work = Callable[[WorkerRows], Any]


class EngineTable(Wrapper, LazyCollection, Selectable, Carrier, Reopenable):
    """A table in an engine. Its first rows are fetched once, and show which columns are the features."""

    sample_seconds = 0.2  # for the engine to run a short job

    def __init__(self, frame: Any, options: ReadOptions, read: Callable[..., Source]) -> None:
        options.allow(["columns", "exclude", "na_values"], "a Spark frame or Ray dataset")
        self.frame = frame
        self._head = self.head(HEAD_ROWS)
        self._read = partial(read, na_values=options.na_values)
        self._weights: _WeightColumn | None = None
        self._choose(options.columns or None, options.exclude)

    @abstractmethod
    def head(self, n_rows: int) -> pa.Table:
        """The first rows, on this machine."""

    @abstractmethod
    def results(self, work: Work, names: Sequence[str]) -> Iterator[bytes]:
        """The `pickled` results of `work` on these columns, in the order of the rows."""

    @abstractmethod
    def derived(self, work: Work, schema: pa.Schema) -> Any:
        """A lazy frame of the engine's own kind, made of the tables that `work` gives for all the columns."""

    def merged(self, work: Work, names: Sequence[str], merge: Merge[Any]) -> bytes | None:
        """The `results` as one, or None if there are no rows. By default they are merged here, as they arrive."""
        return merge_pickled(merge, self.results(work, names))

    def _choose(self, columns: Sequence[str] | None, exclude: Sequence[str] = ()) -> None:
        super().__init__(self._read(self._head, columns=columns, exclude=exclude))
        self.n_rows = None
        self.origin = replace(LAZY, na_values=self.origin.na_values)
        self._features = self.feature_names or (str(self.columns.vector),)

    @property
    def expected_rows(self) -> None:
        return None

    def select(self, names: Sequence[str]) -> Self:
        table = copy.copy(self)
        table._choose(names)
        table.columns = replace(table.columns, weights=self.columns.weights)
        table.reopen = None
        return table

    def carrying(self) -> Self:
        table = copy.copy(self)
        table.carried_columns = carrying(self._inner).carried_columns  # type: ignore[attr-defined]
        return table

    def weighted_by(self, name: str, values_of: Callable[[Source], Floats]) -> Self:
        """This table with a column's values as the weights of its blocks, so that no weight leaves its worker."""
        table = copy.copy(self)
        table._weights = _WeightColumn(name, values_of)
        table.has_weights = True
        reopen: Any = self.reopen
        if reopen:
            table.reopen = lambda **options: reopen(**options).weighted_by(name, values_of)
        return table

    def counted(self) -> NoReturn:
        raise ValueError(
            "The rows of a Spark frame or Ray dataset have no fixed order, so an array cannot hold their weights. "
            "Put the weights in a column, and pass its name as sample_weight."
        )

    def for_fitting(self) -> Self:
        next(self._inner.blocks(HEAD_ROWS), None)  # which warns, on this machine, of a feature that looks like an id
        return self

    def sample(self, n_rows: int) -> Array:
        head = self._head if n_rows <= HEAD_ROWS else self.head(n_rows)
        return self._read(head, columns=self._features).sample(n_rows)  # type: ignore[attr-defined]

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return self.map_blocks(lambda partition: list(partition.blocks(max_rows)), self.n_features)

    def map_blocks(self, task: Callable[[Source], Iterable[Block]], n_columns: int) -> Iterator[Block]:
        work = self._work(task)
        return in_one_run(chain.from_iterable(map(unpickled, self.results(work, work.names))))

    def run_and_merge(self, task: Callable[[Source], Result], merge: Merge[Result]) -> Result:
        work = self._work(task)
        if (merged := self.merged(work, work.names, merge)) is None:
            raise ValueError("The data frame has no rows.")
        return unpickled(merged)

    def map_rows(self, task: Callable[[Source], Array], n_columns: int, dtype: np.dtype) -> UnnamedColumns:
        return UnnamedColumns(partial(self._with_results, replace(self._work(task), weights=None), dtype))

    def _with_results(self, work: Work, dtype: np.dtype, names: Sequence[str], may_be_vector: bool) -> Any:
        """The columns that are not features, and then the results: a vector if the features were one."""
        carried = [self._head.schema.field(name) for name in self.columns.unused]
        number = pa.from_numpy_dtype(dtype)
        vector = self.columns.vector if may_be_vector else None
        added = [pa.field(vector, pa.list_(number))] if vector else [pa.field(name, number) for name in names]
        if taken := [field.name for field in added if field.name in self.columns.unused]:
            raise ValueError(f"The input has a column {listing(taken)}, as the results do. Rename or drop it.")
        beside = partial(_beside_carried, work, self.columns.unused, pa.schema(added))
        return self.derived(beside, pa.schema(carried + added))

    def _work(self, task: Callable[[Source], Any]) -> "_TaskOnRows":
        carried = () if self.carried_columns is None else self.columns.unused
        return _TaskOnRows(task, self._read, self._features, self.n_features, carried, self._weights)


@dataclass(frozen=True)
class _WeightColumn:
    name: str
    values_of: Callable[[Source], Floats]  # which checks them


@dataclass(frozen=True)
class _TaskOnRows:
    """A task, with what a worker needs in order to open its rows for it."""

    task: Callable[[Source], Any]
    read: Callable[..., Source]
    features: tuple[str, ...]
    n_features: int
    carried: tuple[str, ...]
    weights: _WeightColumn | None

    @property
    def names(self) -> list[str]:
        """The columns that the engine must hand over."""
        return list(dict.fromkeys([*self.features, *self.carried, *([self.weights.name] if self.weights else [])]))

    def __call__(self, rows: WorkerRows) -> Any:
        try:
            return self.task(self._opened(rows))
        except ValueError as error:
            raise ValueError(f"In {rows.place}: {error}") from None

    def _opened(self, rows: WorkerRows) -> Source:
        source = self.read(rows.table, columns=self.features)
        if source.n_features != self.n_features:
            raise ValueError(f"The vectors have {source.n_features} numbers, and the first rows {self.n_features}.")
        weights = self.weights.values_of(self.read(rows.table, columns=self.weights.name)) if self.weights else None
        return _WorkerSource(carrying(source) if self.carried else source, weights, rows.gpu)


class _WorkerSource(Wrapper, Rereadable):
    """A worker's rows, each block with its weights if there are any."""

    def __init__(self, inner: Source, weights: Floats | None, gpu: str | None) -> None:
        super().__init__(inner)
        self._weights = weights
        self.has_weights = weights is not None
        self.given_gpu = gpu

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for block in self._inner.blocks(max_rows):
            weights = None if self._weights is None else np.array(self._weights[block.rows])
            yield block if weights is None else replace(block, weights=weights).keeping(weights > 0)

    def locate(self, row: int, column: int) -> str:
        return Source.locate(self, row, column)


def _beside_carried(work: Work, carried: Sequence[str], added: pa.Schema, rows: WorkerRows) -> pa.Table:
    values = to_host(work(rows))
    if pa.types.is_list(added.types[0]):
        starts = np.arange(len(values) + 1) * values.shape[1]
        columns = [pa.ListArray.from_arrays(starts, values.ravel())]
    else:
        columns = list(values.T)
    return pa.table([*rows.table.select(carried).columns, *columns], [*carried, *added.names])


def pickled(compute: Callable[..., Any], *arguments: Any) -> bytes:
    """A result, or an error that a second try would only repeat. The engine retries a task after any other."""
    try:
        return pickle.dumps(compute(*arguments))
    except (ValueError, MemoryError) as error:
        return pickle.dumps(error)


def unpickled(outcome: bytes) -> Any:
    """The result that a worker of the user's own cluster has `pickled`. Its error is raised here."""
    result = pickle.loads(outcome)
    if isinstance(result, Exception):
        raise result
    return result


def merge_pickled(merge: Merge[Any], outcomes: Iterator[bytes]) -> bytes | None:
    """The outcomes merged in order, one at a time, or the first error among them. None if there are none."""
    first = next(outcomes, None)
    return first and pickled(reduce, merge, map(unpickled, chain([first], outcomes)))
