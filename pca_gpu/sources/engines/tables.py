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

from pca_gpu.core.arrays import Array, Block, Floats, to_host
from pca_gpu.sources.base import LAZY, Carrier, Reopenable, Rereadable, Selectable, Source, carrying
from pca_gpu.sources.engines import EngineSource, Merge, UnnamedColumns
from pca_gpu.sources.read_options import ReadOptions, listing
from pca_gpu.sources.reading import read
from pca_gpu.sources.runs import in_one_run
from pca_gpu.sources.tables.table import HEAD_ROWS
from pca_gpu.sources.weight_column import weights_in
from pca_gpu.sources.wrappers import Wrapper


@dataclass(frozen=True)
class WorkerRows:
    """Some rows that an engine has handed to one of its workers."""

    table: pa.Table
    place: str  # what an error message calls them
    gpu: str | None = None  # the one that the engine gave the task, as "cuda:N"


Work = Callable[[WorkerRows], Any]


class EngineTable(Wrapper, EngineSource, Selectable, Carrier, Reopenable):
    """A table in an engine. Its first rows are fetched once, and show which columns are the features."""

    sample_seconds = 0.2  # for the engine to run a short job
    _weights_of: Callable[[pa.Table], Floats] | None = None

    def __init__(self, frame: Any, options: ReadOptions) -> None:
        options.allow(["columns", "exclude", "na_values"], "a Spark frame or Ray dataset")
        self.frame = frame
        self._head = self.head(HEAD_ROWS)
        self._read = partial(read, na_values=options.na_values)
        self._choose(options.columns or None, options.exclude)

    @abstractmethod
    def head(self, n_rows: int) -> pa.Table:
        """The first rows, on this machine."""

    @abstractmethod
    def results(self, work: Work, names: Sequence[str], merge: Merge | None = None) -> Iterator[bytes]:
        """The `pickled` results of `work` on these columns, in the order of the rows. Neighbours may be merged."""

    @abstractmethod
    def derived(self, work: Work, added: pa.Schema) -> Any:
        """A lazy frame of the engine's own kind, of the unused and the `added` columns that `work` gives."""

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

    def weighted_by(self, name: str) -> Self:
        """This table with a column's values as the weights of its blocks, so that no weight leaves its worker."""
        table = copy.copy(self)
        read_weights = partial(self._read, columns=name)
        table._weights_of = lambda rows: weights_in(read_weights(rows))
        table.columns = replace(self.columns, weights=name)
        table.has_weights = True
        reopen: Any = self.reopen
        if reopen:
            table.reopen = lambda **options: reopen(**options).weighted_by(name)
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
        names = self._features if self.carried_columns is None else self.columns.names
        return in_one_run(chain.from_iterable(map(unpickled, self.results(self._work(task), names))))

    def run_and_merge(self, task: Callable[[Source], Any], merge: Merge) -> Any:
        names = [*self._features, str(self.columns.weights)] if self.has_weights else self._features
        results = map(unpickled, self.results(self._work(task, self._weights_of), names, merge))
        if (first := next(results, None)) is None:
            raise ValueError("The data frame has no rows.")
        return reduce(merge, results, first)

    def map_rows(self, task: Callable[[Source], Array], n_columns: int, dtype: np.dtype) -> UnnamedColumns:
        return UnnamedColumns(partial(self._with_results, self._work(task), dtype))

    def _with_results(self, work: Work, dtype: np.dtype, names: Sequence[str], may_be_vector: bool) -> Any:
        """The columns that are not features, and then the results: a vector if the features were one."""
        carried = self.columns.unused
        number = pa.from_numpy_dtype(dtype)
        vector = self.columns.vector if may_be_vector else None
        added = pa.schema({vector: pa.list_(number)} if vector else dict.fromkeys(names, number))
        if taken := [name for name in added.names if name in carried]:
            raise ValueError(f"The input has a column {listing(taken)}, as the results do. Rename or drop it.")

        def beside_carried(rows: WorkerRows) -> pa.Table:
            values = to_host(work(rows))
            starts = np.arange(len(values) + 1) * values.shape[1]
            columns = [pa.ListArray.from_arrays(starts, values.ravel())] if vector else values.T
            return pa.table([*rows.table.select(carried).columns, *columns], [*carried, *added.names])

        return self.derived(beside_carried, added)

    def _work(self, task: Callable[[Source], Any], weights_of: Callable[[pa.Table], Floats] | None = None) -> Work:
        """A task as a worker runs it. It must not refer to this object, whose frame cannot be sent."""
        read_features = partial(self._read, columns=self._features)
        n_features = self.n_features
        carries = self.carried_columns is not None

        def work(rows: WorkerRows) -> Any:
            try:
                source = read_features(rows.table)
                if source.n_features != n_features:
                    raise ValueError(f"The vectors have {source.n_features} numbers, and the first rows {n_features}.")
                weights = weights_of(rows.table) if weights_of else None
                return task(_WorkerSource(carrying(source) if carries else source, weights, rows.gpu))
            except ValueError as error:
                raise ValueError(f"In {rows.place}: {error}") from None

        return work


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
