"""Arrays that are read or converted a slice at a time: open HDF5 and Zarr arrays, and backed AnnData matrices."""

import pickle
import tempfile
import weakref
from collections.abc import Callable, Generator, Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from scipy.sparse import hstack

from pca_gpu.core.arrays import Array, Matrix, row_range, to_dense, to_host
from pca_gpu.core.blocks import Block
from pca_gpu.sources.array import check_matrix
from pca_gpu.sources.base import Source
from pca_gpu.sources.prefetch import prefetched
from pca_gpu.sources.sparse import canonical
from pca_gpu.sources.stored import BLOCK_BYTES, LARGEST_BLOCK_BYTES, sampled_runs


class SlicedSource(Source):
    """`convert` turns each slice of `array` into a new block of `dtype`."""

    bytes_per_second = 1e10
    n_rows: int

    def __init__(self, array: Any, dtype: np.dtype, convert: Callable[[Any], Matrix]) -> None:
        check_matrix(tuple(array.shape), dtype)
        self.array, self.matrix, self.dtype, self.convert = array, array, dtype, convert
        self.n_rows, self.n_features = array.shape

    def blocks(self, max_rows: int) -> Iterator[Block]:
        step = self._step(self.row_bytes, axis=0)
        for start in range(0, self.n_rows, step):
            yield from Block(self.convert(self.array[start : start + step, :]), start).pieces(max_rows)

    def column_blocks(self, max_columns: int) -> Iterator[Block]:
        step = self._step(self.n_rows * self.dtype.itemsize, axis=1)
        for start in range(0, self.n_features, step):
            yield from Block(self.convert(self.array[:, start : start + step]).T, start).pieces(max_columns)

    def sample(self, n_rows: int) -> Array:
        runs = sampled_runs(self.n_rows, n_rows)
        return np.concatenate([to_dense(to_host(self.convert(self.array[run, :]))) for run in runs])

    def _step(self, line_bytes: float, axis: int) -> int:
        """How many rows or columns to take at once: whole chunks, where the array has them and they are not huge."""
        chunk = (getattr(self.array, "chunks", None) or (1, 1))[axis]
        chunk = chunk if isinstance(chunk, int) else 1
        wanted = BLOCK_BYTES if self.device == "cpu" else LARGEST_BLOCK_BYTES
        line_bytes = max(line_bytes, 8)
        return int(max(1, min(max(1, wanted // line_bytes // chunk) * chunk, LARGEST_BLOCK_BYTES // line_bytes)))


class OpenArray(SlicedSource):
    """An array in a file or store that the caller has opened, read ahead on a thread."""

    bytes_per_second = 1e9

    def __init__(self, array: Any) -> None:
        super().__init__(array, array.dtype, np.asarray)
        self.paths = _paths(array)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return prefetched(self._read(max_rows))

    def _read(self, max_rows: int) -> Generator[Block, None, None]:
        yield from super().blocks(max_rows)


class BackedRows(OpenArray):
    """AnnData's CSR matrix in a file."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self.matrix, self.convert, self.paths = None, _checked, _paths(dataset.group)
        self.density = dataset.group["data"].shape[0] / max(1, self.n_rows * self.n_features)


class BackedColumns(BackedRows):
    """AnnData's CSC matrix in a file. Any run of rows touches all of it, so it is first sorted into runs on disk."""

    @cached_property
    def _tiles(self) -> tuple[IO[bytes], list[list[int]]]:
        """A temporary file that has no name, and where in it the tiles of each run of rows start."""
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        height = self._step(self.row_bytes, axis=0)
        width = self._step(self.row_bytes * self.n_rows / self.n_features, axis=1)
        places: list[list[int]] = [[] for _ in range(0, self.n_rows, height)]
        for left in range(0, self.n_features, width):
            slab = _checked(self.array[:, left : left + width])
            for index, run in enumerate(places):
                run.append(file.tell())
                pickle.dump(row_range(slab, index * height, (index + 1) * height), file)
        return file, places

    def sorted(self) -> "BackedColumns":
        """Sort now, after which the caller's file may be closed."""
        _ = self._tiles
        return self

    def _read(self, max_rows: int) -> Generator[Block, None, None]:
        (file, places), start = self._tiles, 0
        for run in places:
            tiles = []
            for place in run:
                file.seek(place)
                tiles.append(pickle.load(file))
            rows = canonical(hstack(tiles, format="csr"))
            yield from Block(rows, start).pieces(max_rows)
            start += rows.shape[0]

    def sample(self, n_rows: int) -> Array:
        return Source.sample(self, n_rows)


def backed_sparse(dataset: Any) -> Source:
    return BackedRows(dataset) if dataset.format == "csr" else BackedColumns(dataset)


def _checked(part: Any) -> Matrix:
    part.check_format(full_check=True)  # the kernels trust the indices, and a damaged file could hold any
    return canonical(part)


def _paths(node: Any) -> tuple[Path, ...]:
    """The HDF5 file or local Zarr store that holds an array or group."""
    name = getattr(getattr(node, "file", None), "filename", None) or getattr(getattr(node, "store", None), "root", None)
    return (Path(name),) if name else ()
