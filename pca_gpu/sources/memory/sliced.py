"""Arrays that are read or converted a slice at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pca_gpu.core.arrays import Array, Block, Matrix, to_dense, to_host
from pca_gpu.sources.base import ColumnReadable, Owner, Source
from pca_gpu.sources.memory.array import check_matrix
from pca_gpu.sources.runs import BLOCK_BYTES, LARGEST_BLOCK_BYTES, sampled_runs, whole_chunks

LEAST_LINE_BYTES = 8  # even an empty row or column of a sparse matrix has a pointer


@dataclass(frozen=True)
class Slices:
    """`convert` turns each slice of `array` into the values of a new block, which are on `device`."""

    array: Any
    convert: Callable[[Any], Matrix]
    device: str = "cpu"

    def rows(self, row_bytes: float, max_rows: int) -> Iterator[Block]:
        step = self.step(row_bytes, max_rows, axis=0)
        for start in range(0, self.array.shape[0], step):
            yield from Block(self.convert(self.array[start : start + step, :]), start).pieces(max_rows)

    def columns(self, column_bytes: float, max_columns: int) -> Iterator[Block]:
        step = self.step(column_bytes, max_columns, axis=1)
        for start in range(0, self.array.shape[1], step):
            yield from Block(self.convert(self.array[:, start : start + step]).T, start).pieces(max_columns)

    def sample(self, n_rows: int) -> Array:
        runs = sampled_runs(self.array.shape[0], n_rows)
        return np.concatenate([to_dense(to_host(self.convert(self.array[run, :]))) for run in runs])

    def step(self, line_bytes: float, most: int, axis: int) -> int:
        """How many rows or columns to take at once: whole chunks, where the array has them and they are not huge."""
        chunks = getattr(self.array, "chunks", None)
        chunk = chunks[axis] if chunks and isinstance(chunks[axis], int) else 1
        block_bytes = BLOCK_BYTES if self.device == "cpu" else LARGEST_BLOCK_BYTES
        line_bytes = max(line_bytes, LEAST_LINE_BYTES)
        return whole_chunks(max(1, min(int(block_bytes // line_bytes), most)), chunk, line_bytes)


class SlicedSource(ColumnReadable):
    """Slices that are converted to `dtype`."""

    bytes_per_second = 1e10

    def __init__(self, slices: Slices, dtype: np.dtype, owner: Owner = Source.owner) -> None:
        check_matrix(tuple(slices.array.shape), dtype)
        self._slices = slices
        self.n_rows, self.n_features = slices.array.shape
        self.dtype = dtype
        self.device = slices.device
        self.owner = owner

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return self.owner.lend(self._slices.rows(self.row_bytes, max_rows))

    def column_blocks(self, max_columns: int) -> Iterator[Block]:
        return self.owner.lend(self._slices.columns(self.n_rows * self.dtype.itemsize, max_columns))

    def sample(self, n_rows: int) -> Array:
        return self._slices.sample(n_rows)
