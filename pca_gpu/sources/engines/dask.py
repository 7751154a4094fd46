"""Dask arrays and data frames, and files that the workers of a Dask cluster read."""

import copy
import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial, reduce
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any, Self

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from pca_gpu.core.arrays import Array, Block, namespace
from pca_gpu.sources import as_source
from pca_gpu.sources.base import LAZY, Carrier, Reopenable, Selectable, Source, carrying, selected, shards
from pca_gpu.sources.engines import EngineSource, Merge
from pca_gpu.sources.memory.array import check_matrix
from pca_gpu.sources.read_options import listing
from pca_gpu.sources.runs import in_one_run, prefetched, total_rows
from pca_gpu.sources.wrappers import Partition, SameRows

FAN_IN = 4  # results merged by one task: fewer make more tasks, and more hold more d x d matrices at once
COUNTED_ROWS = 2**20  # at a time
LARGEST_PARTITION_BYTES = 512 << 20  # that joining the chunks of a row may make
GATHERED_BYTES = 1 << 30  # of a wide array, which is fitted on this machine
JOINED_BYTES = 8 << 20  # of short chunks that make one task
FETCHED_BYTES = 128 << 20  # of partitions that are brought here at once
ROUND_TRIP_SECONDS = 0.05  # to the scheduler and back


def dask_source(collection: Any) -> Source:
    if isinstance(collection, da.Array):
        return DaskArray(_in_whole_rows(collection))
    if not hasattr(type(collection), "select_dtypes"):
        raise TypeError(f"Cannot read rows from a Dask {type(collection).__name__}. Pass a 2-D Dask array or a frame.")
    from pandas.api.types import is_numeric_dtype

    if others := [name for name, dtype in collection.dtypes.items() if not is_numeric_dtype(dtype)]:
        raise ValueError(
            f"Column {listing(others)} is not numeric. Pass only the features, as in frame.select_dtypes('number')."
        )
    parts = collection.to_delayed()
    return DaskCollection(collection._meta, parts, [None] * len(parts))


def _in_whole_rows(array: da.Array) -> da.Array:
    """The array with one column of chunks."""
    check_matrix(array.shape, array.dtype)
    if math.isnan(array.shape[1]):
        raise ValueError("This Dask array's number of columns is unknown. Pass X.compute_chunk_sizes().")
    if array.numblocks[1] == 1:
        return array
    largest_bytes = max(array.chunks[0]) * array.shape[1] * array.itemsize
    can_split = not math.isnan(array.shape[0]) and hasattr(array._meta, "strides")  # of known length, and dense
    must_split = can_split and largest_bytes > LARGEST_PARTITION_BYTES
    return array.rechunk({0: "auto", 1: -1} if must_split else {1: -1}, method="tasks")


class DaskSource(EngineSource):
    """An input with a Dask task for each partition."""

    parts: Sequence[Delayed]
    lengths: Sequence[int | None]
    open_part: Callable[[Any, int, int | None], Source]  # from its value, its number and its first row, if known
    scheduler: Any = None  # by default Dask's current one

    def run_and_merge(self, task: Callable[[Source], Any], merge: Merge) -> Any:
        """Merge in a tree that depends only on the number of partitions, so that timing cannot change the bits."""
        results = self._map(task)
        while len(results) > 1:
            keys = [TaskRef(result.key) for result in results]
            calls = [(merge, *keys[first : first + FAN_IN]) for first in range(0, len(keys), FAN_IN)]
            results = _layer(merge_results, calls, results[:1])
        return self._compute(results)[0]

    def counted(self) -> Self:
        if self.n_rows is not None:
            return self
        source = copy.copy(self)
        source.lengths = self._compute(self._map(_count_rows))
        source.n_rows = total_rows(source.lengths)
        return source

    def map_blocks(self, task: Callable[[Source], Iterable[Block]], n_columns: int) -> Iterator[Block]:
        return in_one_run(chain.from_iterable(self._fetched(self._map(task), n_columns)))

    def _map(self, task: Callable[[Source], Any], parts: Sequence[Delayed] = ()) -> list[Delayed]:
        """A result for each partition. All share one graph, since `dask.delayed` takes longer than a short task."""
        parts = parts or self.parts
        work = _constant((task, self.open_part, len(parts)))
        starts: list[int | None] = [0]
        for length in self.lengths:
            starts.append(None if starts[-1] is None or length is None else starts[-1] + length)
        calls = [(TaskRef(work.key), TaskRef(part.key), number, starts[number]) for number, part in enumerate(parts)]
        return _layer(run_on_partition, calls, [work, *parts])

    def _compute(self, results: Sequence[Any]) -> tuple[Any, ...]:
        return dask.compute(*results, scheduler=self.scheduler)

    def _fetched(self, results: Sequence[Any], n_columns: int, most_bytes: float = FETCHED_BYTES) -> Iterator[Any]:
        """Each partition's result, computed as many at a time as take the room of one partition or of a block."""
        count = max(1, self.n_features // n_columns)
        if self.n_rows is not None:
            result_bytes = max(1, self._longest * n_columns * np.float64().itemsize)
            count = max(count, int(most_bytes // result_bytes))
        groups = (self._compute(results[first : first + count]) for first in range(0, len(results), count))
        return (result for group in prefetched(groups) for result in group)

    @property
    def _longest(self) -> int:
        return max(length or 0 for length in self.lengths)


class DaskCollection(DaskSource):
    """A Dask frame or array. `header` has its columns and no rows."""

    bytes_per_second = 1e9
    origin = LAZY
    _chunk: Any = None  # an empty array of the kind that the chunks are, unless they are frames

    def __init__(self, header: Any, parts: list[Any], lengths: list[int | None]) -> None:
        declared = as_source(header)
        self.n_features = declared.n_features
        self.dtype = declared.dtype
        self.feature_names = declared.feature_names
        self.parts = parts
        self.lengths = lengths
        self.open_part = partial(_open_chunk, (self.n_features, self.feature_names))
        self.n_rows = total_rows(lengths)
        longest_bytes = self._longest * self.n_features * self.dtype.itemsize
        self.sample_seconds = ROUND_TRIP_SECONDS + longest_bytes / self.bytes_per_second

    @cached_property
    def density(self) -> float | None:  # type: ignore[override]
        if not hasattr(self._chunk, "nnz"):
            return None
        return self._ask_one(attrgetter("density")) or 0.0

    def sample(self, n_rows: int) -> Array:
        return self._ask_one(methodcaller("sample", n_rows))

    def blocks(self, max_rows: int) -> Iterator[Block]:
        """The rows on this machine."""
        values = self._fetched(self.parts, self.n_features, min(FETCHED_BYTES, max_rows * self.row_bytes))
        sources = (self.open_part(value, number, None) for number, value in enumerate(values))
        return in_one_run(block for source in sources for block in source.blocks(max_rows))

    def map_rows(self, task: Callable[[Source], Array], n_columns: int, dtype: np.dtype) -> Any:
        first = self._map(task)[0]  # its graph holds the tasks of all
        meta = namespace(self._chunk).empty((0, 0), dtype)
        heights = tuple(math.nan if length is None else length for length in self.lengths)
        return da.Array(first.dask, first.key[0], (heights, (n_columns,)), meta=meta)

    def _ask_one(self, question: Callable[[Source], Any]) -> Any:
        """Compute one partition only: the longest, which is the first where lengths are unknown."""
        longest = self.parts[int(np.argmax([length or 0 for length in self.lengths]))]
        return self._compute(self._map(question, [longest]))[0]


class DaskArray(DaskCollection):
    """An array with one column of chunks."""

    def __init__(self, array: da.Array) -> None:
        lengths = [None if math.isnan(length) else int(length) for length in array.chunks[0]]
        header = np.empty((0, array.shape[1]), array.dtype)
        super().__init__(header, list(array.to_delayed()[:, 0]), lengths)
        self._array = array
        self._chunk = da.utils.meta_from_array(array)

    def for_fitting(self) -> Source:
        """A few wide rows are less to send than their d x d moments, and the solver for wide data needs them all."""
        is_wide = self._array.shape[0] < self.n_features
        return SameRows(self) if is_wide and self._array.nbytes <= GATHERED_BYTES else self

    def run_and_merge(self, task: Callable[[Source], Any], merge: Merge) -> Any:
        """Short chunks are joined first: each task has a fixed cost, and sends d x d moments."""
        height = JOINED_BYTES // (self.n_features * self.dtype.itemsize)
        if self.n_rows and type(self._chunk) is np.ndarray and self._longest < min(height // 4, self.n_rows):
            joined = DaskArray(self._array.rechunk({0: height}, method="tasks"))
            return joined.run_and_merge(task, merge)
        return super().run_and_merge(task, merge)


class ClusterFiles(SameRows, DaskSource, Selectable, Carrier, Reopenable):
    """Files whose passes run on the workers, one task for each file."""

    def __init__(self, files: Source, scheduler: Any) -> None:
        super().__init__(files)
        each_file = shards(files)
        self.parts = [_constant(file) for file in each_file]
        self.lengths = [file.n_rows for file in each_file]
        self.open_part = _open_shard
        self.scheduler = scheduler
        if isinstance(files, Reopenable) and (reopen := files.reopen):
            self.reopen = lambda **arguments: ClusterFiles(reopen(**arguments), scheduler)

    def select(self, names: Sequence[str]) -> Source | None:
        files = selected(self._inner, names)
        return None if files is self._inner else ClusterFiles(files, self.scheduler)

    def carrying(self) -> Source:
        return carrying(self._inner)

    def map_rows(self, task: Callable[[Source], Array], n_columns: int, dtype: np.dtype) -> Any:
        return np.concatenate(self._compute(self._map(task)))


def _open_chunk(declared: tuple[Any, ...], chunk: Any, number: int, first_row: int | None) -> Source:
    """Open a chunk on the machine that holds it, and check its columns against those that Dask declares."""
    source = as_source(chunk)
    if (source.n_features, source.feature_names) != declared:
        raise ValueError(
            f"The columns of partition {number} differ in number, name or order from those that Dask declares. "
            "Give every partition the same columns, and check the `meta` or `chunks` that was passed to Dask."
        )
    label = f"partition {number}, " if first_row is None else ""
    return Partition(source, first_row or 0, lambda row, column: label + source.locate(row, column))


def _open_shard(shard: Source, number: int, first_row: int | None) -> Partition:
    """A message names the shard's file, and so counts rows from its start."""
    start = first_row or 0
    return Partition(shard, start, lambda row, column: shard.locate(row - start, column))


def _constant(value: object) -> Delayed:
    """`value` as one node of a graph: sent once, and neither searched nor hashed."""
    return dask.delayed(value, name=f"pca_gpu-{uuid.uuid4().hex}", traverse=False)


def _layer(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]], inputs: Sequence[Delayed]) -> list[Delayed]:
    """A task for each call. Their keys are those of a 2-D array with one column of chunks."""
    name = f"{function.__name__}-{uuid.uuid4().hex}"
    tasks: dict[Any, Task] = {
        (name, number, 0): Task((name, number, 0), function, *call) for number, call in enumerate(calls)
    }
    distinct: dict[object, Any] = {item.__dask_layers__(): item for item in inputs}
    graph = HighLevelGraph.from_collections(name, tasks, list(distinct.values()))
    return [Delayed(key, graph, layer=name) for key in tasks]


def run_on_partition(work: tuple[Any, ...], value: Any, number: int, first_row: int | None) -> Any:
    task, open_part, n_partitions = work
    partition = open_part(value, number, first_row)
    partition.n_partitions = n_partitions
    return task(partition)


def merge_results(merge: Merge, *results: Any) -> Any:
    return reduce(merge, results)


def _count_rows(source: Source) -> int:
    return sum(map(len, source.blocks(COUNTED_ROWS))) if source.n_rows is None else source.n_rows
