"""NumPy's .npy files. They are read and never mapped, as a map kills the process if its file is cut short."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from pca_gpu._util.paths import is_remote
from pca_gpu._util.stores import REQUESTS_AT_ONCE
from pca_gpu._util.threads import thread_count
from pca_gpu.core.arrays import Array, Block
from pca_gpu.sources.base import ColumnReadable, Reopenable, Source
from pca_gpu.sources.changes import Stamps
from pca_gpu.sources.cubes.boxes import Box, box_shape, contiguous_runs
from pca_gpu.sources.files.stored import StoredArray
from pca_gpu.sources.part import naming
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.runs import SMALL_BYTES, Workers, prefetched, sampled_runs
from pca_gpu.sources.wrappers import Wrapper

OPTIONS = ("na_values", "sample_dims")
THREAD_BYTES = 8 * 2**20  # what each thread reads at a time: little enough to be used while it is in the cache
FEWEST_ROWS = 4096  # for each thread, as a block of wide rows costs a d x d sum however short it is
SAMPLED_RUNS = 16  # more than in other formats, as a run costs only a seek


def open_file(path: Path, options: ReadOptions) -> "NpyFile":
    with naming(path, ValueError, EOFError), path.open("rb") as file:
        is_first_version = npy_format.read_magic(file) == (1, 0)
        read_header = npy_format.read_array_header_1_0 if is_first_version else npy_format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        offset = file.tell()
        held = path.stat().st_size - offset
    if dtype.hasobject:
        raise ValueError(f"{path} holds pickled objects, which are never loaded. Save an array of numbers.")
    needed = math.prod(shape) * dtype.itemsize
    if held < needed:
        n_rows = shape[0] if shape else 1
        raise ValueError(f"{path} is truncated: it ends at row {n_rows * held // needed} of {n_rows}.")
    if held > needed:
        raise ValueError(f"{path} has more data after its array, as if saved to twice. Save one array a file.")
    return NpyFile(NpyArray(path, offset, shape, dtype, is_fortran))


@dataclass(frozen=True)
class NpyArray:
    """The array in a file, from which runs of rows can be read."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    is_fortran: bool

    def transposed(self) -> "NpyArray":
        return replace(self, shape=self.shape[::-1], is_fortran=not self.is_fortran)

    def __getitem__(self, index: slice | Box) -> Array:
        """Some rows of a matrix, or a box of an array of any shape."""
        box = (slice(*index.indices(self.shape[0])), slice(0, self.shape[1])) if isinstance(index, slice) else index
        return self.read(box, np.empty(math.prod(box_shape(box)), self.dtype))

    def read(self, box: Box, buffer: Array, each: Callable[..., Iterator[None]] = map) -> Array:
        """A box, in the file's own layout, at the start of a flat buffer. `each` may share the work among threads."""
        if self.is_fortran:
            return self.transposed().read(box[::-1], buffer, each).T
        values = buffer[: math.prod(box_shape(box))].reshape(box_shape(box))
        step = THREAD_BYTES // self.dtype.itemsize
        runs = [
            (place + first, run[first : first + step])
            for place, run in (contiguous_runs(self.shape, box, values) if values.size else ())
            for first in range(0, len(run), step)
        ]
        n_tasks = min(len(runs), math.ceil(values.nbytes / THREAD_BYTES))
        list(each(self._fill, [runs[task::n_tasks] for task in range(n_tasks)]))
        return values

    def _fill(self, runs: Iterable[tuple[int, Array]]) -> None:
        """Fill each array, from the place in the file's array that is given with it."""
        with self.path.open("rb", buffering=0) as file:
            for place, run in runs:
                file.seek(self.offset + place * self.dtype.itemsize)
                unfilled = run.view(np.uint8)
                while len(unfilled):
                    count = file.readinto(unfilled.data)
                    if not count:
                        raise EOFError("it ends early")
                    unfilled = unfilled[count:]


class NpyFile(StoredArray):
    """A shard among others. Each block has memory of its own."""

    bytes_per_second = 3e9

    def __init__(self, array: NpyArray) -> None:
        self.array = array
        super().__init__(array.path)

    def opened(self) -> AbstractContextManager[Any]:
        return nullcontext(self.array)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return _blocks(self.array, _rows_at_once(self, max_rows), reuses_memory=False)


class LoneNpy(Wrapper, ColumnReadable, Reopenable):
    """A file on its own, from which the solvers can take columns too."""

    def __init__(self, file: NpyFile, stamps: Stamps) -> None:
        super().__init__(file)
        self.array = file.array
        self.bytes_per_second = 1e10
        self._stamps = stamps

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return self._ahead(self.array, _rows_at_once(self, max_rows))

    def column_blocks(self, max_columns: int) -> Iterator[Block]:
        return self._ahead(self.array.transposed(), max_columns)

    def sample(self, n_rows: int) -> Array:
        # In a column-major file each run takes a read for every column.
        runs = sampled_runs(self.array.shape[0], n_rows, 1 if self.array.is_fortran else SAMPLED_RUNS)
        with self._stamps.unchanged():
            return np.concatenate([self.array[run] for run in runs])

    def _ahead(self, array: NpyArray, step: int) -> Iterator[Block]:
        blocks = self._watched(array, step)
        return blocks if math.prod(array.shape) * array.dtype.itemsize < SMALL_BYTES else prefetched(blocks)

    def _watched(self, array: NpyArray, step: int) -> Generator[Block, None, None]:
        with self._stamps.unchanged():
            yield from _blocks(array, step, reuses_memory=True)


def _rows_at_once(source: Source, max_rows: int) -> int:
    n_threads = REQUESTS_AT_ONCE if is_remote(source.origin.paths[0]) else thread_count()
    return min(max_rows, n_threads * max(FEWEST_ROWS, int(THREAD_BYTES // source.row_bytes)))


def _blocks(array: NpyArray, step: int, reuses_memory: bool) -> Iterator[Block]:
    """The rows, `step` at a time. If it reuses memory, one buffer is in use while a second is filled."""
    n_rows, n_columns = array.shape
    starts = range(0, n_rows, step)
    fresh = (np.empty(min(step, n_rows - start) * n_columns, array.dtype) for start in starts)
    buffers = cycle(islice(fresh, 2)) if reuses_memory else fresh
    with naming(array.path, *NpyFile.damage), Workers(REQUESTS_AT_ONCE if is_remote(array.path) else None) as workers:
        for start in starts:
            box = slice(start, min(start + step, n_rows)), slice(0, n_columns)
            yield Block(array.read(box, next(buffers), workers.each), start)
