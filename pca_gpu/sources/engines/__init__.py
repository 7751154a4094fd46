"""Inputs whose partitions are worked on where they live: by Dask, Spark or Ray."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pca_gpu.sources.base import Partitioned, Source
from pca_gpu.sources.changes import SameEachPass

Merge = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class UnnamedColumns:
    """Lazy results for a Spark frame or a Ray dataset, which become one once their columns have names."""

    build: Callable[[Sequence[str], bool], Any]

    def named(self, names: Sequence[str], may_be_vector: bool = True) -> Any:
        """If the features were a column of vectors, the results may take its place and its name."""
        return self.build(names, may_be_vector)


class EngineSource(Partitioned):
    """Rows that an engine computes anew for each pass. Every pass must give as many as the first."""

    @abstractmethod
    def run_and_merge(self, task: Callable[[Source], Any], merge: Merge) -> Any:
        """What `reduce` does, without its check."""

    def reduce(self, task: Callable[[Source], Any], merge: Merge) -> Any:
        result, n_rows = self.run_and_merge(
            lambda partition: (task(partition), partition.n_rows or 0),
            lambda first, second: (merge(first[0], second[0]), first[1] + second[1]),
        )
        self._passes.compare(n_rows)
        return result

    @cached_property
    def _passes(self) -> SameEachPass:
        return SameEachPass()
