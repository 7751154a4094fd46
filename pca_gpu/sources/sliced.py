"""Arrays that are read or converted a slice at a time: open HDF5 and Zarr arrays, and backed AnnData matrices."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from scipy.sparse import hstack

from pca_gpu.core.arrays import Array, Matrix, row_range, to_dense, to_host
from pca_gpu.core.blocks import Block
from pca_gpu.sources.array import check_matrix
from pca_gpu.sources.base import Source
from pca_gpu.sources.changes import Stamps, changed
from pca_gpu.sources.conventions import decoded, integer_columns
from pca_gpu.sources.hdf5_checks import check_virtual_sources, load_filters
from pca_gpu.sources.prefetch import prefetched
from pca_gpu.sources.sparse import canonical
from pca_gpu.sources.stored import BLOCK_BYTES, LARGEST_BLOCK_BYTES, sampled_runs, whole_chunks
from pca_gpu.sources.wide_integers import unrounded

UNDECODED = ("h5py", "h5netcdf", "zarr")  # the libraries that give values as stored, whatever the attributes say
LEAST_SORTED_BYTES = 8 * 2**20


class SlicedSource(Source):
    """`convert` turns each slice of `array` into a new block of `dtype`."""

    bytes_per_second = 1e10
    n_rows: int

    def __init__(self, array: Any, dtype: np.dtype, convert: Callable[[Any], Matrix]) -> None:
        check_matrix(tuple(array.shape), dtype)
        self.array, self.matrix, self.dtype, self.convert = array, array, dtype, convert
        self.n_rows, self.n_features = array.shape

    def blocks(self, max_rows: int) -> Iterator[Block]:
        step = self._step(self.row_bytes, max_rows, axis=0)
        for start in range(0, self.n_rows, step):
            yield from Block(self.convert(self.array[start : start + step, :]), start).pieces(max_rows)

    def column_blocks(self, max_columns: int) -> Iterator[Block]:
        step = self._step(self.n_rows * self.dtype.itemsize, max_columns, axis=1)
        for start in range(0, self.n_features, step):
            yield from Block(self.convert(self.array[:, start : start + step]).T, start).pieces(max_columns)

    def sample(self, n_rows: int) -> Array:
        runs = sampled_runs(self.n_rows, n_rows)
        return np.concatenate([to_dense(to_host(self.convert(self.array[run, :]))) for run in runs])

    def _step(self, line_bytes: float, most: int, axis: int) -> int:
        """How many rows or columns to take at once: whole chunks, where the array has them and they are not huge."""
        chunk = (getattr(self.array, "chunks", None) or (1, 1))[axis]
        chunk = chunk if isinstance(chunk, int) else 1
        wanted = BLOCK_BYTES if self.device == "cpu" else LARGEST_BLOCK_BYTES
        line_bytes = max(line_bytes, 8)
        return whole_chunks(max(1, min(int(wanted // line_bytes), most)), chunk, line_bytes)


class OpenArray(SlicedSource):
    """An array in a file or store that the caller has opened, read ahead on a thread."""

    bytes_per_second = 1e9

    def __init__(self, array: Any) -> None:
        self._watch(array)
        library = _library(array)
        if library == "netCDF4":  # it unpacks and masks, so its slices are not of the dtype that it states
            empty = array[:0]
            dtype = empty.dtype if empty.dtype.kind == "f" else np.dtype(np.float64)
            super().__init__(array, dtype, lambda part: np.ma.filled(part.astype(dtype, copy=False), np.nan))
        else:
            array = decoded(array) if library in UNDECODED else array
            super().__init__(array, array.dtype, np.asarray)

    def _watch(self, node: Any) -> None:
        if _library(node) == "h5py":
            load_filters(node)
            check_virtual_sources(node)
        self.paths = _paths(node)
        self.is_lazy = not self.paths
        self._stamps = _stamps(node, self.paths)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return prefetched(unrounded(self._checked(self._read(max_rows)), self, integer_columns(self.array)))

    def column_blocks(self, max_columns: int) -> Iterator[Block]:
        return self._checked(super().column_blocks(max_columns))

    def _read(self, max_rows: int) -> Iterator[Block]:
        return super().blocks(max_rows)

    def _checked(self, blocks: Iterator[Block]) -> Generator[Block, None, None]:
        with self._stamps.unchanged():
            for block in blocks:
                self._check_shape()
                yield block
            self._check_shape()

    def _check_shape(self) -> None:
        if tuple(self.array.shape) != (self.n_rows, self.n_features):
            raise changed(f"The shape of the array in {self.paths[0]}" if self.paths else "The array's shape")


class BackedRows(OpenArray):
    """AnnData's CSR matrix in a file."""

    def __init__(self, dataset: Any) -> None:
        self._watch(dataset.group)
        SlicedSource.__init__(self, dataset, dataset.dtype, _checked)
        self.matrix = None
        self.density = dataset.group["data"].shape[0] / max(1, self.n_rows * self.n_features)


class BackedColumns(BackedRows):
    """AnnData's CSC matrix in a file. Any run of rows touches all of it, so it is first sorted into runs on disk."""

    _tiles: tuple[IO[bytes], list[list[int]]] | None = None  # a file with no name, and where each run's tiles start

    def _sorted(self, max_rows: int) -> tuple[IO[bytes], list[list[int]]]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        # The number of tiles grows as the square of how small they are, so there is a least size.
        most_bytes = max(max_rows * self.row_bytes, LEAST_SORTED_BYTES)
        row_bytes = max(self.row_bytes, 8)
        column_bytes = max(self.row_bytes * self.n_rows / self.n_features, 8)
        height = self._step(row_bytes, int(most_bytes // row_bytes), axis=0)
        width = self._step(column_bytes, int(most_bytes // column_bytes), axis=1)
        places: list[list[int]] = [[] for _ in range(0, self.n_rows, height)]
        for left in range(0, self.n_features, width):
            slab = _checked(self.array[:, left : left + width])
            for index, run in enumerate(places):
                run.append(file.tell())
                pickle.dump(row_range(slab, index * height, (index + 1) * height), file)
        return file, places

    def _check_shape(self) -> None:
        """The rows come from the sorted copy, and the caller's file may since have been closed."""

    def _read(self, max_rows: int) -> Iterator[Block]:
        self._tiles = self._tiles or self._sorted(max_rows)
        file, places = self._tiles
        start = 0
        for run in places:
            tiles = []
            for place in run:
                file.seek(place)
                tiles.append(pickle.load(file))
            rows = canonical(hstack(tiles, format="csr"))
            yield from Block(rows, start).pieces(max_rows)
            start += rows.shape[0]

    @property
    def is_sorted(self) -> bool:
        return self._tiles is not None

    def sample(self, n_rows: int) -> Array:
        self._tiles = self._tiles or self._sorted(self.n_rows)
        return Source.sample(self, n_rows)


def backed_sparse(dataset: Any) -> Source:
    return BackedRows(dataset) if dataset.format == "csr" else BackedColumns(dataset)


def _checked(part: Any) -> Matrix:
    part.check_format(full_check=True)  # the kernels trust the indices, and a damaged file could hold any
    return canonical(part)


def _library(node: Any) -> str:
    return type(node).__module__.partition(".")[0]


def _paths(node: Any) -> tuple[Path, ...]:
    """The HDF5 or netCDF file, or local Zarr store, that holds an array or group."""
    if _library(node) == "netCDF4":
        name = node.group().filepath()
    elif _library(node) == "h5py":
        name = node.file.filename
    else:
        name = getattr(getattr(node, "store", None), "root", None)
    return (Path(name).absolute(),) if name and os.path.exists(name) else ()


def _stamps(node: Any, paths: tuple[Path, ...]) -> Stamps:
    """HDF5 writes to a file that is open for writing whenever it likes, so only a read-only one can be watched."""
    if _library(node) == "zarr":
        return Stamps.of(folder for path in paths if (folder := path / node.path).is_dir())
    return Stamps.of(paths if _library(node) == "h5py" and node.file.mode == "r" else ())
