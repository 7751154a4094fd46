"""Inputs whose partitions are worked on where they live: by Dask, Spark or Ray."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from pca_gpu.sources.base import Result, Source, StreamsResults
from pca_gpu.sources.changes import SameEachPass

Merge = Callable[[Result, Result], Result]
Counted = tuple[Result, int]  # a result, and how many rows it comes from


@dataclass(frozen=True)
class UnnamedColumns:
    """Lazy results for a Spark frame or a Ray dataset, which become one once their columns have names."""

    build: Callable[[Sequence[str], bool], Any]

    def named(self, names: Sequence[str], may_be_vector: bool = True) -> Any:
        """If the features were a column of vectors, the results may take its place and its name."""
        return self.build(names, may_be_vector)


class LazyCollection(StreamsResults):
    """Rows that an engine computes anew for each pass. Every pass must give as many as the first."""

    @abstractmethod
    def run_and_merge(self, task: Callable[[Source], Result], merge: Merge[Result]) -> Result:
        """What `reduce` does, without its check."""

    def reduce(self, task: Callable[[Source], Result], merge: Merge[Result]) -> Result:
        result, n_rows = self.run_and_merge(partial(_with_length, task), partial(_merged, merge))
        self._passes.compare(n_rows)
        return result

    @cached_property
    def _passes(self) -> SameEachPass:
        return SameEachPass()


def _with_length(task: Callable[[Source], Result], partition: Source) -> Counted[Result]:
    return task(partition), partition.n_rows or 0


def _merged(merge: Merge[Result], first: Counted[Result], second: Counted[Result]) -> Counted[Result]:
    return merge(first[0], second[0]), first[1] + second[1]
