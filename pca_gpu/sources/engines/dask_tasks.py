"""Work on the partitions of an input as Dask tasks, and files that the workers of a cluster read."""

import copy
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

import dask
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from pca_gpu.core.arrays import Array
from pca_gpu.core.blocks import Block
from pca_gpu.sources.base import (
    Carrier,
    Partitioned,
    Reopenable,
    Rereadable,
    Result,
    Selectable,
    Source,
    carrying,
    selected,
    shards,
)
from pca_gpu.sources.engines import Merge
from pca_gpu.sources.runs import total_rows
from pca_gpu.sources.wrappers import Partition, Wrapper

FAN_IN = 4  # results merged by one task: fewer make more tasks, and more hold more d x d matrices at once
COUNTED_ROWS = 2**20  # at a time


@dataclass(frozen=True)
class Partitions:
    """The partitions of one input, as Dask holds them."""

    parts: Sequence[Delayed]
    open_part: Callable[[Any, int, int | None], Source]  # from its value, its number and its first row, if known
    lengths: Sequence[int | None]
    scheduler: Any = None  # by default Dask's current one

    def map(self, task: Callable[[Source], Any]) -> list[Delayed]:
        """A result for each partition. All share one graph, since `dask.delayed` takes longer than a short task."""
        work = constant((task, self.open_part, len(self.parts)))
        starts: list[int | None] = [0]
        for length in self.lengths:
            starts.append(None if starts[-1] is None or length is None else starts[-1] + length)
        calls = [
            (TaskRef(work.key), TaskRef(part.key), number, starts[number]) for number, part in enumerate(self.parts)
        ]
        return _layer(run_on_partition, calls, [work, *self.parts])

    @property
    def n_rows(self) -> int | None:
        return total_rows(self.lengths)

    def compute(self, results: Sequence[Any]) -> tuple[Any, ...]:
        return dask.compute(*results, scheduler=self.scheduler)

    def reduce(self, task: Callable[[Source], Result], merge: Merge[Result]) -> Result:
        """The tree depends only on the number of partitions, so the bits do not depend on which finishes first."""
        results = self.map(task)
        while len(results) > 1:
            keys = [TaskRef(result.key) for result in results]
            calls = [(merge, *keys[first : first + FAN_IN]) for first in range(0, len(keys), FAN_IN)]
            results = _layer(merge_results, calls, results[:1])
        return self.compute(results)[0]


class DaskPartitioned(Partitioned):
    """What Dask collections and files on a cluster share."""

    partitions: Partitions

    def counted(self) -> Self:
        if self.n_rows is not None:
            return self
        source = copy.copy(self)
        lengths = self.partitions.compute(self.partitions.map(_count_rows))
        source.partitions = replace(self.partitions, lengths=lengths)
        source.n_rows = source.partitions.n_rows
        return source


class ClusterFiles(Wrapper, DaskPartitioned, Selectable, Carrier, Reopenable):
    """Passes run on the workers. Headers, samples and `blocks` are read on this machine."""

    _inner: Rereadable

    def __init__(self, files: Source, scheduler: Any) -> None:
        assert isinstance(files, Rereadable)  # as files are
        super().__init__(files)
        self.sample_seconds = files.sample_seconds
        parts = shards(files)
        self.partitions = Partitions([*map(constant, parts)], _open_shard, [part.n_rows for part in parts], scheduler)
        if isinstance(files, Reopenable) and (reopen := files.reopen):
            self.reopen = lambda **arguments: ClusterFiles(reopen(**arguments), scheduler)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return self._inner.blocks(max_rows)

    def sample(self, n_rows: int) -> Array:
        return self._inner.sample(n_rows)

    def select(self, names: Sequence[str]) -> Source | None:
        files = selected(self._inner, names)
        return None if files is self._inner else ClusterFiles(files, self.partitions.scheduler)

    def carrying(self) -> Source:
        return carrying(self._inner)

    def reduce(self, task: Callable[[Source], Result], merge: Merge[Result]) -> Result:
        return self.partitions.reduce(task, merge)

    def map_rows(self, task: Callable[[Source], Array], n_columns: int, dtype: np.dtype) -> Any:
        return np.concatenate(self.partitions.compute(self.partitions.map(task)))


def _open_shard(shard: Source, number: int, first_row: int | None) -> Partition:
    """A message names the shard's file, and so counts rows from its start."""
    start = first_row or 0
    return Partition(shard, start, lambda row, column: shard.locate(row - start, column))


def constant(value: object) -> Delayed:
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


def merge_results(merge: Merge[Result], *results: Result) -> Result:
    return reduce(merge, results)


def _count_rows(source: Source) -> int:
    return sum(map(len, source.blocks(COUNTED_ROWS))) if source.n_rows is None else source.n_rows
