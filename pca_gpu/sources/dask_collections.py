"""Dask arrays and data frames."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

import dask.array as da
import numpy as np

from pca_gpu.core.arrays import Array, namespace
from pca_gpu.core.blocks import Block
from pca_gpu.sources import as_source
from pca_gpu.sources.array import check_matrix
from pca_gpu.sources.base import Result, Source
from pca_gpu.sources.changes import SameEachPass
from pca_gpu.sources.partitions import Partition, Partitioned, Partitions
from pca_gpu.sources.prefetch import prefetched
from pca_gpu.sources.read_options import listing

LARGEST_PARTITION_BYTES = 512 << 20  # that joining the chunks of a row may make
GATHERED_BYTES = 1 << 30
JOINED_BYTES = 8 << 20
FETCHED_BYTES = 128 << 20
ROUND_TRIP_SECONDS = 0.05


def dask_source(collection: Any) -> Source:
    if isinstance(collection, da.Array):
        return _array_source(collection)
    if not hasattr(type(collection), "select_dtypes"):
        raise TypeError(f"Cannot read rows from a Dask {type(collection).__name__}. Pass a 2-D Dask array or a frame.")
    from pandas.api.types import is_numeric_dtype

    if others := [name for name, dtype in collection.dtypes.items() if not is_numeric_dtype(dtype)]:
        raise ValueError(
            f"Column {listing(others)} is not numeric. Pass only the features, as in frame.select_dtypes('number')."
        )
    parts = collection.to_delayed()
    return DaskSource(collection._meta, parts, [None] * len(parts))


def _array_source(array: da.Array) -> Source:
    check_matrix(array.shape, array.dtype)
    if math.isnan(array.shape[1]):
        raise ValueError("This Dask array's number of columns is unknown. Pass X.compute_chunk_sizes().")
    if array.numblocks[1] > 1:
        largest = max(array.chunks[0]) * array.shape[1] * array.itemsize
        split = largest > LARGEST_PARTITION_BYTES and not math.isnan(array.shape[0]) and hasattr(array._meta, "strides")
        array = array.rechunk({0: "auto", 1: -1} if split else {1: -1}, method="tasks")
    source = DaskArray(array)
    # A few wide rows are less to send than their d x d moments, and the solver for wide data needs them together.
    source.partitioned = not (array.shape[0] < array.shape[1] and array.nbytes <= GATHERED_BYTES)
    return source


class DaskSource(Partitioned):
    """`header` has the columns and no rows. `chunk` is an empty array of the kind that the chunks are."""

    bytes_per_second = 1e9
    is_lazy = True

    def __init__(self, header: Any, parts: list[Any], lengths: list[int | None], chunk: Any = None) -> None:
        columns = as_source(header)
        self.n_features, self.dtype, self.feature_names = columns.n_features, columns.dtype, columns.feature_names
        self.partitions = Partitions(parts, partial(_open_chunk, self.n_features, self.feature_names), lengths)
        self.n_rows, self._chunk = self.partitions.n_rows, chunk
        self._passes = SameEachPass()
        self._longest = max(length or 0 for length in lengths)
        longest_bytes = self._longest * self.n_features * self.dtype.itemsize
        self.sample_seconds = ROUND_TRIP_SECONDS + longest_bytes / self.bytes_per_second

    @cached_property
    def density(self) -> float | None:  # type: ignore[override]
        return self._ask_one(attrgetter("density")) or 0.0 if hasattr(self._chunk, "nnz") else None

    def reduce(self, task: Callable[[Source], Result], merge: Callable[[Result, Result], Result]) -> Result:
        counted = Partitioned.reduce(self._for_reducing(), partial(_with_length, task), partial(_merged, merge))
        self._passes.compare(counted[1])
        return counted[0]

    def _for_reducing(self) -> "DaskSource":
        return self

    def sample(self, n_rows: int) -> Array:
        return self._ask_one(methodcaller("sample", n_rows))

    def blocks(self, max_rows: int) -> Iterator[Block]:
        """The rows on this machine."""
        values = self._fetched(self.partitions.parts, self.n_features, min(FETCHED_BYTES, max_rows * self.row_bytes))
        sources = (self.partitions.open_part(value, number, None) for number, value in enumerate(values))
        return _in_one_run(source.blocks(max_rows) for source in sources)

    def map_blocks(self, task: Callable[[Source], Iterable[Block]], n_columns: int) -> Iterator[Block]:
        """Run `task` on each partition, where it lives, and bring its blocks of `n_columns` here in order."""
        return _in_one_run(self._fetched(self.partitions.map(task), n_columns))

    def map_rows(self, task: Callable[[Source], Array], n_columns: int, dtype: np.dtype) -> Any:
        first, meta = self.partitions.map(task)[0], namespace(self._chunk).empty((0, 0), dtype)
        heights = tuple(math.nan if length is None else length for length in self.partitions.lengths)
        return da.Array(first.dask, first.key[0], (heights, (n_columns,)), meta=meta)

    def _fetched(self, results: Sequence[Any], n_columns: int, most_bytes: float = FETCHED_BYTES) -> Iterator[Any]:
        """Each partition's result, computed as many at a time as take the room of one partition or of a block."""
        count = max(1, self.n_features // n_columns)
        if self.n_rows is not None:
            count = max(count, int(most_bytes // max(1, self._longest * n_columns * 8)))
        groups = (self.partitions.compute(results[first : first + count]) for first in range(0, len(results), count))
        return (result for group in prefetched(groups) for result in group)

    def _ask_one(self, question: Callable[[Source], Any]) -> Any:
        """Compute one partition only: the longest, which is the first where lengths are unknown."""
        all_parts = self.partitions
        longest = all_parts.parts[int(np.argmax([length or 0 for length in all_parts.lengths]))]
        return all_parts.compute(replace(all_parts, parts=[longest]).map(question))[0]


class DaskArray(DaskSource):
    """An array with one column of chunks."""

    def __init__(self, array: da.Array) -> None:
        lengths = [None if math.isnan(length) else int(length) for length in array.chunks[0]]
        header, parts = np.empty((0, array.shape[1]), array.dtype), list(array.to_delayed()[:, 0])
        super().__init__(header, parts, lengths, da.utils.meta_from_array(array))
        self._array = array

    def _for_reducing(self) -> DaskSource:
        """Short chunks are joined first: each task has a fixed cost, and sends d x d moments."""
        height = JOINED_BYTES // (self.n_features * self.dtype.itemsize)
        joins = self.n_rows and type(self._chunk) is np.ndarray and self._longest < min(height // 4, self.n_rows)
        return DaskArray(self._array.rechunk({0: height}, method="tasks")) if joins else self


def _with_length(task: Callable[[Source], Result], partition: Source) -> tuple[Result, int]:
    return task(partition), partition.n_rows or 0


def _merged(
    merge: Callable[[Result, Result], Result], first: tuple[Result, int], second: tuple[Result, int]
) -> tuple[Result, int]:
    return merge(first[0], second[0]), first[1] + second[1]


def _in_one_run(partitions: Iterable[Iterable[Block]]) -> Iterator[Block]:
    start = 0
    for block in chain.from_iterable(partitions):
        yield replace(block, start=start)
        start += len(block)


def _open_chunk(n_features: int, names: tuple[str, ...] | None, chunk: Any, number: int, row: int | None) -> Source:
    source = as_source(chunk)
    if (source.n_features, source.feature_names) != (n_features, names):
        raise ValueError(
            f"The columns of partition {number} differ in number, name or order from those that Dask declares. "
            "Give every partition the same columns, and check the `meta` or `chunks` that was passed to Dask."
        )
    return Partition(source, number, row)
