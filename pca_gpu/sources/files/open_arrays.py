"""Arrays in files that the caller has opened: HDF5, netCDF and Zarr arrays, and backed AnnData matrices."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from scipy.sparse import hstack

from pca_gpu.core.arrays import Array, Block, Matrix, row_range
from pca_gpu.sources.base import Origin, Rereadable
from pca_gpu.sources.changes import Stamps, changed
from pca_gpu.sources.files.conventions import decoded, integer_columns
from pca_gpu.sources.files.hierarchy import check_classic_length, check_virtual_sources, load_filters
from pca_gpu.sources.memory.array import canonical, check_matrix, density_of
from pca_gpu.sources.memory.sliced import LEAST_LINE_BYTES, SlicedSource, Slices
from pca_gpu.sources.runs import prefetched
from pca_gpu.sources.wide_integers import unrounded

LEAST_SORTED_BYTES = 8 * 2**20  # the number of tiles grows as the square of how small they are


class OpenFile:
    """The file or store behind an array or group, which must stay as it was."""

    def __init__(self, node: Any) -> None:
        if _library(node) == "h5py":
            load_filters(node)
            check_virtual_sources(node)
        paths = _paths(node)
        if paths and _library(node) == "netCDF4":
            check_classic_length(paths[0])
        self.origin = Origin(paths, hides_files=not paths)
        self.stamps = _stamps(node, paths)

    def checked(self, blocks: Iterator[Block], array: Any, shape: tuple[int, int]) -> Generator[Block, None, None]:
        """The blocks, so long as the file is unchanged and `array` has the `shape` that it was opened with."""
        with self.stamps.unchanged():
            self._check_shape(array, shape)
            for block in blocks:
                self._check_shape(array, shape)
                yield block
            self._check_shape(array, shape)

    def _check_shape(self, array: Any, shape: tuple[int, int]) -> None:
        if tuple(array.shape) != shape:
            paths = self.origin.paths
            raise changed(f"The shape of the array in {paths[0]}" if paths else "The array's shape")


class OpenArray(SlicedSource):
    """A dense array, read ahead on a thread."""

    bytes_per_second = 1e9

    def __init__(self, array: Any) -> None:
        self._file = OpenFile(array)
        self.origin = self._file.origin
        values = decoded(array)
        super().__init__(Slices(values, np.asarray), values.dtype)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        blocks = self._checked(super().blocks(max_rows))
        return prefetched(unrounded(blocks, self, integer_columns(self._slices.array)))

    def column_blocks(self, max_columns: int) -> Iterator[Block]:
        return self._checked(super().column_blocks(max_columns))

    def _checked(self, blocks: Iterator[Block]) -> Iterator[Block]:
        return self._file.checked(blocks, self._slices.array, (self.n_rows, self.n_features))


class BackedRows(Rereadable):
    """AnnData's CSR matrix in a file, read ahead on a thread."""

    bytes_per_second = 1e9
    n_rows: int

    def __init__(self, dataset: Any) -> None:
        self._file = OpenFile(dataset.group)
        check_matrix(tuple(dataset.shape), dataset.dtype)
        self._slices = Slices(dataset, _checked)
        self.origin = self._file.origin
        self.n_rows, self.n_features = dataset.shape
        self.dtype = dataset.dtype
        self.density = density_of(dataset.group["data"].shape[0], dataset.shape)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        blocks = self._slices.rows(self.row_bytes, max_rows)
        return prefetched(self._file.checked(blocks, self._slices.array, (self.n_rows, self.n_features)))

    def sample(self, n_rows: int) -> Array:
        return self._slices.sample(n_rows)


class BackedColumns(BackedRows):
    """AnnData's CSC matrix in a file. Any run of rows touches all of it, so it is first sorted into runs on disk."""

    _tiles: tuple[IO[bytes], list[list[int]]] | None = None  # a file with no name, and where each run's tiles start

    @property
    def is_sorted(self) -> bool:
        return self._tiles is not None

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return prefetched(self._from_tiles(max_rows))

    def sample(self, n_rows: int) -> Array:
        self._tiles = self._tiles or self._sorted(self.n_rows)
        return Rereadable.sample(self, n_rows)

    def _from_tiles(self, max_rows: int) -> Generator[Block, None, None]:
        with self._file.stamps.unchanged():
            self._tiles = self._tiles or self._sorted(max_rows)
            file, runs = self._tiles
            start = 0
            for offsets in runs:
                tiles = []
                for offset in offsets:
                    file.seek(offset)
                    tiles.append(pickle.load(file))
                rows = canonical(hstack(tiles, format="csr"))
                yield from Block(rows, start).pieces(max_rows)
                start += rows.shape[0]

    def _sorted(self, max_rows: int) -> tuple[IO[bytes], list[list[int]]]:
        """Read some columns at a time, and cut them into a tile for each run of rows."""
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        most_bytes = max(max_rows * self.row_bytes, LEAST_SORTED_BYTES)
        row_bytes = max(self.row_bytes, LEAST_LINE_BYTES)
        column_bytes = max(self.row_bytes * self.n_rows / self.n_features, LEAST_LINE_BYTES)
        height = self._slices.step(row_bytes, int(most_bytes // row_bytes), axis=0)
        width = self._slices.step(column_bytes, int(most_bytes // column_bytes), axis=1)
        runs: list[list[int]] = [[] for _ in range(0, self.n_rows, height)]
        for left in range(0, self.n_features, width):
            columns = _checked(self._slices.array[:, left : left + width])
            for index, offsets in enumerate(runs):
                offsets.append(file.tell())
                pickle.dump(row_range(columns, index * height, (index + 1) * height), file)
        return file, runs


def backed_sparse(dataset: Any) -> BackedRows:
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
