"""Sparse rows on the GPU, and their products while they stay sparse. `roots` are as in `Piece`.

The rows are centred implicitly: the mean's share of a product is subtracted afterwards. That would cancel too many
digits in a column whose mean is far beyond its spread. Only a full column can be like that, so the kernel shifts the
entries of those columns first.
"""

from functools import cached_property

import cupy
import numpy as np
from scipy.sparse import csr_array

from pca_gpu.backends.cuda import blas, launches
from pca_gpu.backends.cuda.card import Card
from pca_gpu.backends.shifts import ShiftedSums
from pca_gpu.core.arrays import Array, Matrix, Packed, to_host
from pca_gpu.core.maps import Affine, Centring


class SparseRows(Packed):
    """CSR rows with no repeated entry. A slice shares `entries` and `columns` whole, and has its own `row_starts`."""

    is_sparse = True

    def __init__(self, entries: Array, columns: Array, row_starts: Array, n_columns: int) -> None:
        self.entries = entries
        self.columns = columns  # int32
        self.row_starts = row_starts  # int64
        self.shape = (len(row_starts) - 1, n_columns)
        self.dtype = entries.dtype
        self.itemsize = entries.itemsize
        self.device = entries.device
        self.nnz = len(entries)  # for a slice an estimate, since counting would mean a wait
        self._is_slice = False

    def __getitem__(self, rows: slice) -> "SparseRows":
        start, stop, _ = rows.indices(len(self))
        if stop - start == len(self):
            return self
        part = SparseRows(self.entries, self.columns, self.row_starts[start : stop + 1], self.shape[1])
        part.nnz = self.nnz * len(part) // len(self)
        part._is_slice = True
        return part

    def trimmed(self) -> "SparseRows":
        """The same rows, without the entries of any others."""
        if not self._is_slice:
            return self
        first, end = map(int, to_host(self.row_starts[:: len(self)]))
        return SparseRows(self.entries[first:end], self.columns[first:end], self.row_starts - first, self.shape[1])

    def unpacked(self) -> Matrix:
        rows = self.trimmed()
        return csr_array(tuple(map(to_host, (rows.entries, rows.columns, rows.row_starts))), self.shape)

    def dense(self) -> Array:
        return launches.densify(self.entries, self.columns, self.row_starts, self.shape)

    def row_sums(self, squared: bool) -> Array:
        """Of the entries or of their squares, in float64."""
        return launches.sparse_product(self, cupy.ones((self.shape[1], 1)), squared=squared)[:, 0]

    @cached_property
    def transposed(self) -> "SparseRows":
        """The columns as rows. Each one's entries stay in order, since CuPy's sort is stable."""
        rows = self.trimmed()
        order = cupy.argsort(rows.columns)
        row_numbers = cupy.searchsorted(rows.row_starts[1:], order, side="right").astype(np.int32)
        starts = cupy.searchsorted(rows.columns[order], cupy.arange(self.shape[1] + 1, dtype=np.int32))
        return SparseRows(rows.entries[order], row_numbers, starts.astype(np.int64, copy=False), len(self))

    @cached_property
    def full_columns(self) -> Array:
        """Which columns have an entry in every row."""
        counts = cupy.zeros(self.shape[1], np.int32)
        cupy.add.at(counts, self.trimmed().columns, 1)
        return counts == len(self)


def column_sums(rows: SparseRows, roots: Array, total_weight: float) -> ShiftedSums:
    columns = rows.transposed
    first_row = rows[:1].dense()[0].astype(np.float64)
    shift = cupy.where(rows.full_columns, first_row, 0.0)
    weights = cupy.ones(len(rows)) if roots is launches.NULL else roots**2
    sums = launches.sparse_product(columns, weights[:, None], row_shifts=shift)
    squares = launches.sparse_product(columns, weights[:, None], row_shifts=shift, squared=True)
    return ShiftedSums(len(rows), total_weight, shift, sums[:, 0], squares[:, 0])


def normal_product(card: Card, rows: SparseRows, roots: Array, centring: Centring, vectors: Array) -> Array:
    """``Z.T @ (Z @ vectors)`` for the centred and weighted rows ``Z``, which are not scaled."""
    rounded_origin = centring.origin.astype(vectors.dtype, copy=False)  # the kernel subtracts in this type
    shift = rounded_origin.astype(np.float64, copy=False) * rows.full_columns
    mean = (centring.origin - shift) + centring.offset  # of the shifted rows
    bias = blas.product(-mean[None], vectors.astype(np.float64, copy=False))
    scores = launches.sparse_product(rows, vectors, column_shifts=shift, bias=bias)
    if roots is not launches.NULL:
        scores *= roots[:, None] ** 2
    scores = scores.astype(vectors.dtype, copy=False)
    product = launches.sparse_product(rows.transposed, scores, row_shifts=shift)
    # CuPy's `sum` would leave a matrix of so few columns to a single multiprocessor.
    sums = cupy.zeros((2, scores.shape[1]))  # and the squares
    launches.add_slabs(launches.centre(card, scores, origin=cupy.zeros(scores.shape[1]), n_sums=2), sums)
    product -= mean[:, None] * sums[0]
    return product


def project(rows: SparseRows, affine: Affine) -> Array:
    """The mapped rows, for an `affine` in float64."""
    shift = affine.shift * rows.full_columns
    bias = affine.bias + blas.product((shift - affine.shift)[None], affine.matrix)
    return launches.sparse_product(rows, affine.matrix, column_shifts=shift, bias=bias)
