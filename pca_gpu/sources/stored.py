"""What the array formats share: a matrix in a file, read a run of rows at a time."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pca_gpu._util.threads import thread_count
from pca_gpu.core.arrays import Array
from pca_gpu.core.blocks import Block
from pca_gpu.sources.array import check_matrix
from pca_gpu.sources.base import Source
from pca_gpu.sources.conventions import integer_columns

BLOCK_BYTES = 32 * 2**20
LARGEST_BLOCK_BYTES = 128 * 2**20
SAMPLED_RUNS = 4


def sampled_runs(total: int, wanted: int, n_runs: int = SAMPLED_RUNS) -> list[slice]:
    """A few evenly spread runs that hold about `wanted` of `total` rows."""
    stride = max(1, -(-total // n_runs))
    length = min(stride, -(-wanted // n_runs))
    return [slice(start, start + length) for start in range(0, total or 1, stride)]


def rows_at_once(usual: float, max_rows: int) -> int:
    """The `usual` number for two threads and more for more threads, but no more than the caller takes."""
    return max(1, min(int(usual * max(1, thread_count() / 2)), max_rows))


def whole_chunks(wanted: int, chunk: int, line_bytes: float) -> int:
    """About `wanted` rows or columns in whole chunks, so that each is unpacked once, unless one is too tall to hold."""
    if chunk > wanted:
        return max(wanted, min(chunk, int(LARGEST_BLOCK_BYTES // line_bytes)))
    return wanted - wanted % chunk


def staggered(n_rows: int) -> int:
    """A length for columns that lie end to end. At a round one they would all compete for the same cache lines."""
    return n_rows + 16 * (n_rows % 256 == 0 < n_rows)


@contextmanager
def naming(place: object, *errors: type[Exception]) -> Iterator[None]:
    """Turn a library's complaint about a file into an error that says which file."""
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except errors as error:
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"{place} cannot be read; it may be truncated or damaged ({reason}).") from error


class StoredArray(Source):
    """The file is open only while it is read, so thousands of shards can be held, and pickled."""

    bytes_per_second = 1e9
    n_rows: int
    damage: tuple[type[Exception], ...] = (OSError, ValueError, EOFError, RuntimeError)

    def __init__(self, path: Path) -> None:
        self.paths = (path,)
        with naming(path, *self.damage), self.opened() as array:
            shape, self.dtype = array.shape, np.dtype(array.dtype)
            self._chunk_rows = (getattr(array, "chunks", None) or (1,))[0]
        try:
            check_matrix(shape, self.dtype)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        self.n_rows, self.n_features = shape
        if rounded := integer_columns(array):
            self.integer_columns = rounded

    @abstractmethod
    def opened(self) -> AbstractContextManager[Any]:
        """The array, which has a shape and a dtype and can be sliced."""

    def rows(self, start: int, stop: int) -> Array:
        with self.opened() as array:
            return array[start:stop]

    def blocks(self, max_rows: int) -> Iterator[Block]:
        row_bytes = self.n_features * self.dtype.itemsize
        step = whole_chunks(rows_at_once(BLOCK_BYTES / row_bytes, max_rows), self._chunk_rows, row_bytes)
        for start in range(0, self.n_rows, step):
            yield from Block(self._checked_rows(start, start + step), start).pieces(max_rows)

    def sample(self, n_rows: int) -> Array:
        return np.concatenate([self._checked_rows(run.start, run.stop) for run in sampled_runs(self.n_rows, n_rows)])

    def locate(self, row: int, column: int) -> str:
        return f"{self.paths[0]}, {super().locate(row, column)}"

    def _checked_rows(self, start: int, stop: int) -> Array:
        with naming(f"{self.paths[0]}, from row {start},", *self.damage):
            return self.rows(start, stop)
