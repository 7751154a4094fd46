"""The stored cells of a block as one array, so that arithmetic on them is written once for every kind of block."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from pca_gpu.core.arrays import Array, Matrix, is_sparse, namespace, on_device, unpacked

DOT_TERMS = 1024  # BLAS spreads them over its lanes, which keeps float32's digits; more are added up in float64


class StoredCells(ABC):
    """A block's cells, as `values`. `by_row` and `by_column` spread a vector so that it lines up with them."""

    values: Array

    @abstractmethod
    def by_row(self, vector: Array) -> Array: ...

    @abstractmethod
    def by_column(self, vector: Array) -> Array: ...

    @abstractmethod
    def row_sums(self, values: Array, squared: bool) -> Array:
        """The sum of each row of an array like `values`, or of its squares, in float64."""

    @abstractmethod
    def matrix(self, values: Array) -> Matrix:
        """The block, with these in its cells."""


def stored_cells(matrix: Matrix) -> StoredCells:
    if not is_sparse(matrix):
        return _Dense(unpacked(matrix))
    return _HostSparse(matrix) if issparse(matrix) else _DeviceSparse(matrix.trimmed())


def densified(matrix: Matrix) -> Array:
    """The matrix as a dense array, on the device that holds it."""
    if not is_sparse(matrix):
        return matrix
    return matrix.toarray() if issparse(matrix) else matrix.dense()


def with_columns_stored(rows: Any, columns: Array) -> Matrix:
    """Sparse host rows in which these columns have an entry in every row, even where that is zero."""
    n_rows, n_columns = rows.shape
    found = rows.tocoo()
    zeros = np.zeros(n_rows * len(columns), rows.dtype)
    row_numbers = np.concatenate([found.row, np.repeat(np.arange(n_rows, dtype=found.row.dtype), len(columns))])
    column_numbers = np.concatenate([found.col, np.tile(columns.astype(found.col.dtype), n_rows)])
    return csr_array((np.concatenate([found.data, zeros]), (row_numbers, column_numbers)), (n_rows, n_columns))


class _Dense(StoredCells):
    def __init__(self, values: Array) -> None:
        self.values = values

    def by_row(self, vector: Array) -> Array:
        return vector[:, None]

    def by_column(self, vector: Array) -> Array:
        return vector

    def row_sums(self, values: Array, squared: bool) -> Array:
        if not squared or on_device(values):
            return (values * values if squared else values).sum(axis=1, dtype=np.float64)
        if not values.flags.c_contiguous:
            return np.einsum("ij,ij->i", values, values, dtype=np.float64)
        parts = (values[:, first : first + DOT_TERMS] for first in range(0, values.shape[1], DOT_TERMS))
        return sum((np.vecdot(part, part) for part in parts), np.zeros(len(values)))

    def matrix(self, values: Array) -> Matrix:
        return values


class _HostSparse(StoredCells):
    def __init__(self, rows: Any) -> None:
        self._rows = rows
        self._lengths = np.diff(rows.indptr)
        self.values = rows.data[: rows.indptr[-1]]

    def by_row(self, vector: Array) -> Array:
        return np.repeat(vector, self._lengths)

    def by_column(self, vector: Array) -> Array:
        return vector.take(self._rows.indices[: len(self.values)])

    def row_sums(self, values: Array, squared: bool) -> Array:
        sums = np.zeros(len(self._lengths))
        filled = self._lengths > 0
        starts = self._rows.indptr[:-1][filled]
        sums[filled] = np.add.reduceat(values * values if squared else values, starts, dtype=np.float64)
        return sums

    def matrix(self, values: Array) -> Matrix:
        rows = csr_array(self._rows.shape, dtype=values.dtype)  # built from the parts, SciPy would copy small views
        rows.data = values
        rows.indices = self._rows.indices[: len(values)]
        rows.indptr = self._rows.indptr
        return rows


class _DeviceSparse(StoredCells):
    def __init__(self, rows: Any) -> None:
        self._rows = rows
        self.values = rows.entries

    def by_row(self, vector: Array) -> Array:
        xp = namespace(vector)
        return vector[xp.searchsorted(self._rows.row_starts[1:], xp.arange(len(self.values)), side="right")]

    def by_column(self, vector: Array) -> Array:
        return vector[self._rows.columns]

    def row_sums(self, values: Array, squared: bool) -> Array:
        return self.matrix(values).row_sums(squared)

    def matrix(self, values: Array) -> Matrix:
        rows = self._rows
        return type(rows)(values, rows.columns, rows.row_starts, rows.shape[1])
