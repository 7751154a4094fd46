"""The arrays of other libraries, read in place through DLPack or the CUDA array interface."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from pca_gpu.core.arrays import Array, on_device
from pca_gpu.core.blocks import Block
from pca_gpu.sources.array import ArraySource, check_matrix
from pca_gpu.sources.base import Source
from pca_gpu.sources.sliced import SlicedSource
from pca_gpu.sources.wrapped import Wrapped

DLPACK_HOST, DLPACK_CUDA = (1, 3), (2, 13)  # plain and pinned host memory; device and managed memory


class Borrowed(Source):
    """Memory that another library owns. `hand_back` turns a result into one of its arrays."""

    hand_back: Callable[[Array], Any]

    def map_rows(self, task: Callable[[Source], Array], n_columns: int, dtype: np.dtype) -> Any:
        with self.active():
            return self.hand_back(task(self))


class Foreign(Borrowed, Wrapped):
    """Borrowed memory that `inner` reads."""

    def __init__(self, inner: Source, hand_back: Callable[[Array], Any]) -> None:
        super().__init__(inner)
        self.hand_back = hand_back

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return _each_finished(self.inner.blocks(max_rows))

    def column_blocks(self, max_columns: int) -> Iterator[Block]:
        return _each_finished(self.inner.column_blocks(max_columns))


def _each_finished(blocks: Iterator[Block]) -> Iterator[Block]:
    """The owner may reuse a block's memory, on any stream, as soon as the next is asked for."""
    for block in blocks:
        yield block
        if on_device(block.values):
            cuda_interop().finish_reading(block.values)


def foreign_source(array: Any) -> Source:
    """Results are of the array's own kind if it follows the array API standard, and otherwise NumPy's or CuPy's."""
    inner = _bfloat16_source(array) if is_bfloat16(array) else ArraySource(shared(array))
    owner = array.__array_namespace__() if hasattr(array, "__array_namespace__") else None
    return Foreign(inner, owner.from_dlpack if owner else lambda result: result)


def cupy_sparse_source(matrix: Any) -> Source:
    return Foreign(_CupySparse(matrix), lambda result: result)


class _CupySparse(SlicedSource):
    """Its rows stay sparse on its GPU. Only its columns and samples are made dense."""

    bytes_per_second = float("inf")

    def __init__(self, matrix: Any) -> None:
        check_matrix(matrix.shape, matrix.dtype)
        self._gpu = matrix.data.device.id
        self._view = cuda_interop().view_sparse
        with self.active():
            rows = matrix.tocsr()
            if not rows.has_canonical_format:
                rows = rows.copy()
                rows.sum_duplicates()
            self._rows = Block(self._view(rows))
        super().__init__(rows, rows.dtype, lambda part: self._view(part).dense())
        self.device = f"cuda:{self._gpu}"
        self.density = rows.nnz / max(1, self.n_rows * self.n_features)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return self._rows.pieces(max_rows)

    def active(self) -> AbstractContextManager[object]:
        return sys.modules["cupy"].cuda.Device(self._gpu)


def is_bfloat16(array: Any) -> bool:
    """Whether it has the dtype that ml_dtypes adds to NumPy, JAX and CuPy."""
    dtype = getattr(array, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind == "V" and dtype.name == "bfloat16"


def _bfloat16_source(array: Any) -> Source:
    """bfloat16 values, which only the GPU's kernels read as they are. Others are converted a block at a time."""
    if on_device(array):
        return ArraySource(cuda_interop().view_bfloat16(array.view(np.uint16)))
    source = SlicedSource(array, np.dtype(np.float32), lambda part: shared(part.astype(np.float32)))
    source.device = ArraySource(source.convert(array[:1, :])).device
    return source


def shared(array: Any) -> Array:
    """A NumPy or CuPy array on the same memory."""
    if isinstance(array, np.ndarray) or on_device(array):
        return array
    if not hasattr(array, "__dlpack_device__"):
        return cuda_interop().view(array)
    kind = array.__dlpack_device__()[0]
    if kind not in DLPACK_HOST + DLPACK_CUDA:
        raise ValueError(f"This array is on neither the host nor an NVIDIA GPU (DLPack device {kind}). Move it to one.")
    return np.from_dlpack(array) if kind in DLPACK_HOST else cuda_interop().view(array)


def cuda_interop() -> Any:
    from pca_gpu.backends.cuda import count_gpus

    count_gpus()  # says what is missing, if CuPy cannot be used
    from pca_gpu.backends.cuda import interop

    return interop
