"""NumPy's .npy files."""

import math
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from pca_gpu.arrays import Array
from pca_gpu.sources.array import MemmapSource
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.stored import StoredArray, naming

OPTIONS = ("na_values",)


def open_file(path: Path, options: ReadOptions) -> "NpyFile":
    _check_header(path)
    return NpyFile(path)


def _check_header(path: Path) -> None:
    with naming(path, ValueError, EOFError), path.open("rb") as file:
        is_first_version = npy_format.read_magic(file) == (1, 0)
        read_header = npy_format.read_array_header_1_0 if is_first_version else npy_format.read_array_header_2_0
        shape, _, dtype = read_header(file)
        held = path.stat().st_size - file.tell()
    if dtype.hasobject:
        raise ValueError(f"{path} holds pickled objects, which are never loaded. Save a 2-D array of numbers.")
    needed = math.prod(shape) * dtype.itemsize
    if held < needed:
        n_rows = shape[0] if shape else 1
        raise ValueError(f"{path} is truncated: it ends at row {n_rows * held // needed} of {n_rows}.")
    if held > needed:
        raise ValueError(f"{path} has more data after its array, as if saved to twice. Save one array a file.")


class NpyFile(StoredArray):
    """A shard among others. Each block has a map of its own, which goes when the block does."""

    bytes_per_second = 3e9

    def opened(self) -> AbstractContextManager[Any]:
        return nullcontext(npy_format.open_memmap(self.paths[0], mode="r"))

    def rows(self, start: int, stop: int) -> Array:
        return np.asarray(super().rows(start, stop))

    def mapped(self) -> "MappedNpy":
        return MappedNpy(self.paths[0])


class MappedNpy(MemmapSource):
    """A file on its own, from which the solvers can slice columns too."""

    def __init__(self, path: Path) -> None:
        super().__init__(npy_format.open_memmap(path, mode="r"))
        self.paths = (path,)

    def locate(self, row: int, column: int) -> str:
        return f"{self.paths[0]}, {super().locate(row, column)}"

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return MappedNpy, (self.paths[0],)
