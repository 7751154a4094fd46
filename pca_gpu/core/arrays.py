"""What NumPy, SciPy and CuPy arrays have in common, without importing CuPy."""

import sys
from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse

Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]
Array: TypeAlias = Any  # dense, NumPy or CuPy
Matrix: TypeAlias = Any  # an Array of any real dtype and layout, a SciPy CSR array in canonical form, or `Packed`

TINY = 1e-300  # the least divisor, so that 0 / 0 gives 0


class Packed(ABC):
    """Rows on a GPU in a form that only our kernels read: bfloat16, or compressed sparse rows."""

    shape: tuple[int, int]
    dtype: np.dtype  # one that holds every value
    itemsize: int  # of a stored value
    device: Any
    is_sparse = False

    @abstractmethod
    def __getitem__(self, rows: slice) -> "Packed":
        """Some of the rows, sharing memory."""

    @abstractmethod
    def unpacked(self) -> Matrix:
        """A copy that array operations take: a CuPy array, or a SciPy one if sparse."""

    def __len__(self) -> int:
        return self.shape[0]


def on_device(array: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray | Packed)


def device_of(array: Matrix) -> str:
    return f"cuda:{array.device.id}" if on_device(array) else "cpu"


def is_sparse(matrix: Matrix) -> bool:
    """Whether a matrix is sparse, on the host or on a GPU."""
    return matrix.is_sparse if isinstance(matrix, Packed) else bool(issparse(matrix))


def namespace(array: Matrix) -> Any:
    """The module whose functions take this array."""
    return sys.modules["cupy"] if on_device(array) else np


def unpacked(matrix: Matrix) -> Matrix:
    return matrix.unpacked() if isinstance(matrix, Packed) else matrix


def to_host(array: Matrix) -> Matrix:
    if not on_device(array):
        return array
    with array.device:
        array = unpacked(array)
        if not on_device(array):
            return array
        # Left to make a contiguous copy itself, CuPy would forget a stream that the caller chose with `use`.
        return (array if array.flags.c_contiguous else array.copy()).get()


def beside(other: Array, array: Array) -> Array:
    """`array` on the device that holds `other`."""
    return sys.modules["cupy"].asarray(array) if on_device(other) else to_host(array)


def to_dense(matrix: Matrix) -> Array:
    if isinstance(matrix, np.ndarray):  # the tests below take longer than the arithmetic on a row
        return matrix
    matrix = unpacked(matrix)
    return matrix.toarray() if issparse(matrix) else matrix


def float_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of scores for data stored as `dtype`."""
    return np.dtype(np.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else np.float64)


def rows_at(values: Matrix, numbers: NDArray[np.intp]) -> Matrix:
    """A copy of the rows with these numbers."""
    values = unpacked(values)
    if isinstance(values, np.ndarray) and values.flags.c_contiguous:
        return values.take(numbers, axis=0)  # several times as fast as indexing, on short rows
    if isinstance(values, np.ndarray) and values.flags.f_contiguous:
        return values.T.take(numbers, axis=1).T
    return values[namespace(values).asarray(numbers)]


def row_range(matrix: Matrix, start: int, stop: int) -> Matrix:
    """Consecutive rows, sharing memory with `matrix`."""
    if not issparse(matrix):
        return matrix[start:stop]
    # SciPy copies the entries both when slicing and when built from a small view.
    pointers = matrix.indptr[start : stop + 1]
    entries = slice(pointers[0], pointers[-1])
    rows = type(matrix)((len(pointers) - 1, matrix.shape[1]), dtype=matrix.dtype)
    rows.data = matrix.data[entries]
    rows.indices = matrix.indices[entries]
    rows.indptr = pointers - pointers[0]
    return rows
