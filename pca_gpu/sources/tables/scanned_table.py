"""What Parquet and Arrow files share: polars can read any run of their rows."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

from pca_gpu.core.arrays import Array
from pca_gpu.sources.base import Origin, Rereadable
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.runs import SAMPLED_RUNS, sampled_runs
from pca_gpu.sources.tables.typed_table import TypedTable

BYTES_PER_SAMPLED_RUN = 2**29  # a run costs a whole row group, so a small file gives only its first rows


class ScannedTable(TypedTable, Rereadable):
    n_rows: int

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.origin = Origin(paths=(path,))
        self.label = str(path)
        with self.naming(0):
            query = self.scan()
            super().__init__(query.collect_schema(), options)
            self.n_rows = query.select(pl.len()).collect().item()
        self.bytes_per_row = path.stat().st_size // max(1, self.n_rows)

    @property
    def uri(self) -> str:
        """polars maps a file that it is given by path, which kills the process if the file is then cut short."""
        return Path(self.path).resolve().as_uri()

    @abstractmethod
    def scan(self) -> pl.LazyFrame: ...

    def frames(self, names: Sequence[str], step: int) -> Iterator[pl.DataFrame]:
        # One query for each slice: `collect_batches` reads gigabytes ahead of a slower consumer.
        query = self.scan().select(pl.selectors.by_name(names))
        return (query[start:stop].collect() for start, stop in pairwise([*self.starts(step), self.n_rows]))

    def starts(self, step: int) -> Sequence[int]:
        """Where to cut the rows into slices of about `step`."""
        return range(0, self.n_rows, step)

    def head(self, names: Sequence[str], n_rows: int) -> pl.DataFrame:
        with self.naming(0):
            return self.scan().select(pl.selectors.by_name(names)).head(n_rows).collect()

    def sample(self, n_rows: int) -> Array:
        n_runs = min(SAMPLED_RUNS, 1 + self.n_rows * self.bytes_per_row // BYTES_PER_SAMPLED_RUN)
        with self.naming(0):
            query = self.scan().select(pl.selectors.by_name(self.features))
            runs = {run.start: query[run].collect() for run in sampled_runs(self.n_rows, n_rows, n_runs)}
        return np.concatenate([self.values(frame, start) for start, frame in runs.items()])
