"""NumPy's .npy files."""

import math
import mmap
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from pca_gpu.sources.array import MemmapSource
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.stored import StoredArray, naming

OPTIONS = ("na_values",)


def open_file(path: Path, options: ReadOptions) -> "NpyFile":
    with naming(path, ValueError, EOFError), path.open("rb") as file:
        is_first_version = npy_format.read_magic(file) == (1, 0)
        read_header = npy_format.read_array_header_1_0 if is_first_version else npy_format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
        offset = file.tell()
        file.seek(0)
        header, held = file.read(offset), path.stat().st_size - offset
    if dtype.hasobject:
        raise ValueError(f"{path} holds pickled objects, which are never loaded. Save a 2-D array of numbers.")
    needed = math.prod(shape) * dtype.itemsize
    if held < needed:
        n_rows = shape[0] if shape else 1
        raise ValueError(f"{path} is truncated: it ends at row {n_rows * held // needed} of {n_rows}.")
    if held > needed:
        raise ValueError(f"{path} has more data after its array, as if saved to twice. Save one array a file.")
    return NpyFile(path, header, {"shape": shape, "dtype": dtype, "order": "F" if is_fortran else "C"})


class NpyFile(StoredArray):
    """A shard among others. Each block has a map of its own, which goes when the block does."""

    bytes_per_second = 3e9
    damage = (*StoredArray.damage, TypeError)  # for a buffer that is too short

    def __init__(self, path: Path, header: bytes, form: dict[str, Any]) -> None:
        self.header, self.form = header, form  # parsing it again would take longer than reading a small shard
        super().__init__(path)

    def opened(self) -> AbstractContextManager[Any]:
        with self.paths[0].open("rb") as file:
            if file.read(len(self.header)) != self.header:
                raise ValueError("it has changed since it was opened")
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return nullcontext(np.ndarray(buffer=pages, offset=len(self.header), **self.form))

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
