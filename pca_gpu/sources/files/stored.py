"""What the array formats share: a matrix in a file, read a run of rows at a time."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from pca_gpu._util.paths import map_for
from pca_gpu.core.arrays import Array, Block
from pca_gpu.core.grid import Grid
from pca_gpu.sources.base import Origin, Rereadable
from pca_gpu.sources.files.conventions import integer_columns
from pca_gpu.sources.memory.array import check_matrix
from pca_gpu.sources.part import Part, naming
from pca_gpu.sources.runs import BLOCK_BYTES, rows_at_once, sampled_runs, whole_chunks
from pca_gpu.sources.wide_integers import wide_columns


class StoredArray(Part, Rereadable):
    """An array in a file that is open only while it is read, so thousands of shards can be held, and pickled."""

    bytes_per_second = 1e9
    n_rows: int
    has_labels = False
    # What its library raises for a bad file.
    damage: tuple[type[Exception], ...] = (OSError, ValueError, EOFError, RuntimeError)

    def __init__(self, path: Path, notes: tuple[str, ...] = ()) -> None:
        self.origin = Origin(paths=(path,), notes=notes)
        with naming(path, *self.damage), self.opened() as array:
            self.shape = shape = tuple(array.shape)
            self.dtype = np.dtype(array.dtype)
            self.chunks = getattr(array, "chunks", None)
            decoded_integers = integer_columns(array)
        self._chunk_rows = (self.chunks or (1,))[0]
        if len(shape) > 2:  # `sources.cubes` reads it
            shape = shape[0], math.prod(shape[1:])
        try:
            check_matrix(shape, self.dtype)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        self.n_rows, self.n_features = shape
        self.integer_columns = decoded_integers or wide_columns(self)

    @abstractmethod
    def opened(self) -> AbstractContextManager[Any]:
        """The array, which has a shape and a dtype and can be sliced."""

    def whole_grid(self) -> Grid:
        """Its axes, with their names and coordinates if it `has_labels`."""
        return Grid.of_shape(self.shape)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        row_bytes = self.n_features * self.dtype.itemsize
        step = whole_chunks(rows_at_once(BLOCK_BYTES / row_bytes, max_rows), self._chunk_rows, row_bytes)
        for start in range(0, self.n_rows, step):
            yield from Block(self._rows(start, start + step), start).pieces(max_rows)

    def sample(self, n_rows: int) -> Array:
        each = map_for([self.path])
        return np.concatenate(
            list(each(lambda run: self._rows(run.start, run.stop), sampled_runs(self.n_rows, n_rows)))
        )

    def locate(self, row: int, column: int) -> str:
        return f"{self.path}, {super().locate(row, column)}"

    def _rows(self, start: int, stop: int) -> Array:
        with naming(f"{self.path}, from row {start},", *self.damage), self.opened() as array:
            return array[start:stop]
