"""Files that the workers of a cluster read, one task for each."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pca_gpu.core.arrays import Array
from pca_gpu.core.blocks import Block
from pca_gpu.sources.base import Carrier, Reopenable, Rereadable, Selectable, Source, carrying, selected, shards
from pca_gpu.sources.dask.partitions import DaskPartitioned, Partitions, constant
from pca_gpu.sources.wrappers import Partition, Wrapper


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

    def map_rows(self, task: Callable[[Source], Array], n_columns: int, dtype: np.dtype) -> Any:
        return np.concatenate(self.partitions.compute(self.partitions.map(task)))


def _open_shard(shard: Source, number: int, first_row: int | None) -> Partition:
    """A message names the shard's file, and so counts rows from its start."""
    start = first_row or 0
    return Partition(shard, start, lambda row, column: shard.locate(row - start, column))
