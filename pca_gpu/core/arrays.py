"""What NumPy, SciPy and CuPy arrays have in common, without importing CuPy."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse

Floats: TypeAlias = NDArray[np.float64]
Array: TypeAlias = Any  # dense, NumPy or CuPy
Matrix: TypeAlias = Any  # an Array of any real dtype and layout, or a SciPy CSR array in canonical form


def on_device(array: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def namespace(array: Matrix) -> Any:
    """The module whose functions take this array."""
    return sys.modules["cupy"] if on_device(array) else np


def to_host(array: Matrix) -> Matrix:
    return array.get() if on_device(array) else array


def to_dense(matrix: Matrix) -> Array:
    return matrix.toarray() if issparse(matrix) else matrix


def float_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of scores for data stored as `dtype`."""
    return np.dtype(np.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else np.float64)


def row_range(matrix: Matrix, start: int, stop: int) -> Matrix:
    """Consecutive rows, sharing memory with `matrix`."""
    if not issparse(matrix):
        return matrix[start:stop]
    # SciPy copies the entries both when slicing and when built from a small view.
    pointers = matrix.indptr[start : stop + 1]
    entries = slice(pointers[0], pointers[-1])
    rows = type(matrix)((len(pointers) - 1, matrix.shape[1]), dtype=matrix.dtype)
    rows.data, rows.indices, rows.indptr = matrix.data[entries], matrix.indices[entries], pointers - pointers[0]
    return rows
