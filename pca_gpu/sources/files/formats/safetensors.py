"""A tensor in a .safetensors file, as activations and embeddings are stored."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from pca_gpu._util.extras import require
from pca_gpu.core.arrays import Array
from pca_gpu.sources.files.stored import StoredArray
from pca_gpu.sources.part import naming
from pca_gpu.sources.read_options import NoDatasetError, ReadOptions, listing, option

OPTIONS = ("dataset", "na_values", "sample_dims")


def open_file(path: Path, options: ReadOptions) -> "SafetensorsFile":
    with _opened(path) as file:
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    matrices = [name for name, shape in shapes.items() if len(shape) >= 2]
    if options.dataset is not None and options.dataset not in shapes:
        raise NoDatasetError(f"{path} has no dataset {options.dataset!r}. It has {listing(shapes) or 'none'}.")
    if options.dataset is None and not matrices:
        raise ValueError(f"{path} has no 2-D array of numbers. Its arrays: {listing(shapes) or 'none'}.")
    if options.dataset is None and len(matrices) > 1:
        raise ValueError(f"{path} has several matrices: {listing(matrices)}. Choose one with {option('dataset')}.")
    return SafetensorsFile(path, options.dataset or matrices[0])


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    safetensors = require("safetensors", "safetensors")
    require("ml_dtypes", "safetensors")  # which teaches NumPy bfloat16
    with naming(path, safetensors.SafetensorError), safetensors.safe_open(path, framework="numpy") as file:
        yield file


class SafetensorsFile(StoredArray):
    """One tensor of a file, which is mapped only while a slice is copied out of it."""

    bytes_per_second = 3e9

    def __init__(self, path: Path, name: str) -> None:
        self._file_path = path
        self._name = name
        with _opened(path) as file:
            self.shape = tuple(file.get_slice(name).get_shape())
            kind = file.get_slice(name).get_dtype()
        if kind.startswith(("F4", "F6_", "F8_")):
            raise ValueError(f"{path} holds {kind} numbers, which need their scales. Save them as bfloat16 or wider.")
        self.dtype = self[(slice(0),) * len(self.shape)].dtype
        super().__init__(path, notes=(f"dataset {name!r}",))

    def opened(self) -> AbstractContextManager[Any]:
        return nullcontext(self)

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Array:
        parts = index if isinstance(index, tuple) else (index,)
        # The library refuses a slice that reaches past the end.
        box = tuple(slice(*part.indices(length)) for part, length in zip(parts, self.shape, strict=False))
        with _opened(self._file_path) as file:
            values = file.get_slice(self._name)[box] if all(self.shape) else file.get_tensor(self._name)[box]
        return values.astype(np.float32) if values.dtype.name == "bfloat16" else values
