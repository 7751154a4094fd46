"""Dask arrays and data frames."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

import dask.array as da
import numpy as np

from pca_gpu.core.arrays import Array, namespace
from pca_gpu.core.blocks import Block
from pca_gpu.sources.base import LAZY, Opener, Rereadable, Result, Source
from pca_gpu.sources.engines import LazyCollection, Merge
from pca_gpu.sources.engines.dask_tasks import DaskPartitioned, Partitions
from pca_gpu.sources.memory.array import check_matrix
from pca_gpu.sources.read_options import listing
from pca_gpu.sources.runs import in_one_run, prefetched
from pca_gpu.sources.wrappers import Partition, Wrapper

LARGEST_PARTITION_BYTES = 512 << 20  # that joining the chunks of a row may make
GATHERED_BYTES = 1 << 30  # of a wide array, which is fitted on this machine
JOINED_BYTES = 8 << 20  # of short chunks that make one task
FETCHED_BYTES = 128 << 20  # of partitions that are brought here at once
ROUND_TRIP_SECONDS = 0.05  # to the scheduler and back


def dask_source(collection: Any, as_source: Opener) -> Source:
    if isinstance(collection, da.Array):
        return DaskArray(_in_whole_rows(collection), as_source)
    if not hasattr(type(collection), "select_dtypes"):
        raise TypeError(f"Cannot read rows from a Dask {type(collection).__name__}. Pass a 2-D Dask array or a frame.")
    from pandas.api.types import is_numeric_dtype

    if others := [name for name, dtype in collection.dtypes.items() if not is_numeric_dtype(dtype)]:
        raise ValueError(
            f"Column {listing(others)} is not numeric. Pass only the features, as in frame.select_dtypes('number')."
        )
    parts = collection.to_delayed()
    return DaskSource(collection._meta, parts, [None] * len(parts), as_source)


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


class DaskSource(DaskPartitioned, LazyCollection):
    """`header` has the columns and no rows."""

    bytes_per_second = 1e9
    origin = LAZY
    _chunk: Any = None  # an empty array of the kind that the chunks are, unless they are frames

    def __init__(self, header: Any, parts: list[Any], lengths: list[int | None], as_source: Opener) -> None:
        declared = as_source(header)
        self.n_features = declared.n_features
        self.dtype = declared.dtype
        self.feature_names = declared.feature_names
        self.partitions = Partitions(parts, _ChunkOpener(as_source, self.n_features, self.feature_names), lengths)
        self.n_rows = self.partitions.n_rows
        self._longest = max(length or 0 for length in lengths)
        longest_bytes = self._longest * self.n_features * self.dtype.itemsize
        self.sample_seconds = ROUND_TRIP_SECONDS + longest_bytes / self.bytes_per_second

    @cached_property
    def density(self) -> float | None:  # type: ignore[override]
        if not hasattr(self._chunk, "nnz"):
            return None
        return self._ask_one(attrgetter("density")) or 0.0

    def run_and_merge(self, task: Callable[[Source], Result], merge: Merge[Result]) -> Result:
        return self.partitions.reduce(task, merge)

    def sample(self, n_rows: int) -> Array:
        return self._ask_one(methodcaller("sample", n_rows))

    def blocks(self, max_rows: int) -> Iterator[Block]:
        """The rows on this machine."""
        values = self._fetched(self.partitions.parts, self.n_features, min(FETCHED_BYTES, max_rows * self.row_bytes))
        sources = (self.partitions.open_part(value, number, None) for number, value in enumerate(values))
        return in_one_run(block for source in sources for block in source.blocks(max_rows))

    def map_blocks(self, task: Callable[[Source], Iterable[Block]], n_columns: int) -> Iterator[Block]:
        """Run `task` on each partition, where it lives, and bring its blocks of `n_columns` here in order."""
        return in_one_run(chain.from_iterable(self._fetched(self.partitions.map(task), n_columns)))

    def map_rows(self, task: Callable[[Source], Array], n_columns: int, dtype: np.dtype) -> Any:
        first = self.partitions.map(task)[0]  # its graph holds the tasks of all
        meta = namespace(self._chunk).empty((0, 0), dtype)
        heights = tuple(math.nan if length is None else length for length in self.partitions.lengths)
        return da.Array(first.dask, first.key[0], (heights, (n_columns,)), meta=meta)

    def _fetched(self, results: Sequence[Any], n_columns: int, most_bytes: float = FETCHED_BYTES) -> Iterator[Any]:
        """Each partition's result, computed as many at a time as take the room of one partition or of a block."""
        count = max(1, self.n_features // n_columns)
        if self.n_rows is not None:
            result_bytes = max(1, self._longest * n_columns * np.float64().itemsize)
            count = max(count, int(most_bytes // result_bytes))
        groups = (self.partitions.compute(results[first : first + count]) for first in range(0, len(results), count))
        return (result for group in prefetched(groups) for result in group)

    def _ask_one(self, question: Callable[[Source], Any]) -> Any:
        """Compute one partition only: the longest, which is the first where lengths are unknown."""
        all_parts = self.partitions
        longest = all_parts.parts[int(np.argmax([length or 0 for length in all_parts.lengths]))]
        return all_parts.compute(replace(all_parts, parts=[longest]).map(question))[0]


class DaskArray(DaskSource):
    """An array with one column of chunks."""

    def __init__(self, array: da.Array, as_source: Opener) -> None:
        lengths = [None if math.isnan(length) else int(length) for length in array.chunks[0]]
        header = np.empty((0, array.shape[1]), array.dtype)
        super().__init__(header, list(array.to_delayed()[:, 0]), lengths, as_source)
        self._array = array
        self._chunk = da.utils.meta_from_array(array)
        self._as_source = as_source

    def for_fitting(self) -> Source:
        """A few wide rows are less to send than their d x d moments, and the solver for wide data needs them all."""
        is_wide = self._array.shape[0] < self.n_features
        return _Gathered(self) if is_wide and self._array.nbytes <= GATHERED_BYTES else self

    def run_and_merge(self, task: Callable[[Source], Result], merge: Merge[Result]) -> Result:
        """Short chunks are joined first: each task has a fixed cost, and sends d x d moments."""
        height = JOINED_BYTES // (self.n_features * self.dtype.itemsize)
        are_short = self.n_rows and type(self._chunk) is np.ndarray and self._longest < min(height // 4, self.n_rows)
        joined = DaskArray(self._array.rechunk({0: height}, method="tasks"), self._as_source) if are_short else self
        return joined.partitions.reduce(task, merge)


class _Gathered(Wrapper, Rereadable):
    """A collection whose rows are brought to this machine."""

    _inner: DaskSource

    def __init__(self, collection: DaskSource) -> None:
        super().__init__(collection)
        self.sample_seconds = collection.sample_seconds

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return self._inner.blocks(max_rows)

    def sample(self, n_rows: int) -> Array:
        return self._inner.sample(n_rows)


@dataclass(frozen=True)
class _ChunkOpener:
    """Opens a chunk on the machine that holds it, and checks its columns against those that Dask declares."""

    as_source: Opener
    n_features: int
    feature_names: tuple[str, ...] | None

    def __call__(self, chunk: Any, number: int, first_row: int | None) -> Partition:
        source = self.as_source(chunk)
        if source.n_features != self.n_features or source.feature_names != self.feature_names:
            raise ValueError(
                f"The columns of partition {number} differ in number, name or order from those that Dask declares. "
                "Give every partition the same columns, and check the `meta` or `chunks` that was passed to Dask."
            )
        label = f"partition {number}, " if first_row is None else ""
        return Partition(source, first_row or 0, lambda row, column: label + source.locate(row, column))
