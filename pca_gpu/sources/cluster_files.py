"""Files that the workers of a cluster read, one task for each."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pca_gpu.core.arrays import Array
from pca_gpu.sources.base import Source
from pca_gpu.sources.partitions import Partition, Partitioned, Partitions, constant
from pca_gpu.sources.wrapped import Wrapped


class ClusterFiles(Partitioned, Wrapped):
    """Passes run on the workers. Headers, samples and `blocks` are read on this machine."""

    def __init__(self, files: Source, scheduler: Any) -> None:
        Wrapped.__init__(self, files)
        self.partitioned, self.matrix = True, None
        shards = files.shards()
        self.partitions = Partitions([*map(constant, shards)], Shard, [shard.n_rows for shard in shards], scheduler)

    def select(self, names: Sequence[str]) -> Source | None:
        selected = self.inner.select(names)
        return selected and ClusterFiles(selected, self.partitions.scheduler)

    def carrying(self) -> Source:
        return self.inner.carrying()

    def map_rows(self, task: Callable[[Source], Array], n_columns: int, dtype: np.dtype) -> Any:
        return np.concatenate(self.partitions.compute(self.partitions.map(task)))


class Shard(Partition):
    def locate(self, row: int, column: int) -> str:
        return self.inner.locate(row - self.first_row, column)
