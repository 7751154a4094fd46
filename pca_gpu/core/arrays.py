"""Rows as NumPy, SciPy or CuPy holds them, without importing CuPy; and `Block`, the unit in which they stream."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse

Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]
Array: TypeAlias = Any  # dense, NumPy or CuPy
Matrix: TypeAlias = Any  # an Array of any real dtype and layout, a SciPy CSR array in canonical form, or `Packed`

TINY = 1e-300  # the least divisor, so that 0 / 0 gives 0
MOST_CELLS = 2**31 - 1  # in a dense block, even one that is read in place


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


@dataclass(frozen=True)
class Block:
    """Consecutive rows as they are stored. They are never written to, and are valid until the next block is read."""

    values: Matrix
    start: int = 0  # where the first row stands in the whole input
    weights: Floats | None = None  # always on the host
    carried: Any = None  # a polars frame of the columns that are not features, for the output
    # What the steps have found. They are host vectors with an entry for each row.
    gaps: Mask | None = None  # the rows that have a missing cell; None if none has, or nobody looked
    keep: Mask | None = None  # the rows that count; None if all do
    columns: slice | None = None  # for a block of the wide solver, which features it holds
    empty: Mask | None = None  # the columns that had no values, and now hold zeros; None if none

    def __len__(self) -> int:
        return int(self.values.shape[0])

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + len(self))

    @property
    def total_weight(self) -> float:
        return float(len(self) if self.weights is None else self.weights.sum())

    @property
    def n_dropped(self) -> int:
        """How many rows are left out only because they have a gap."""
        if self.gaps is None or self.keep is None:
            return 0
        dropped = self.gaps & ~self.keep
        return int(np.count_nonzero(dropped if self.weights is None else dropped & (self.weights > 0)))

    def keeping(self, keep: Mask) -> "Block":
        """The same rows, of which only these can still count."""
        if keep.all():
            return self
        return replace(self, keep=keep if self.keep is None else self.keep & keep)

    def on_host(self) -> "Block":
        return replace(self, values=to_host(self.values)) if on_device(self.values) else self

    def pieces(self, max_rows: int) -> Iterator["Block"]:
        """The same rows, at most `max_rows` at a time."""
        if 0 < len(self) <= max_rows:
            yield self
            return
        for first in range(0, len(self), max_rows):
            rows = slice(first, first + max_rows)
            yield Block(
                row_range(self.values, rows.start, rows.stop),
                self.start + first,
                None if self.weights is None else self.weights[rows],
                None if self.carried is None else self.carried[rows],
            )
