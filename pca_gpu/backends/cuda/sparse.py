"""Products with sparse rows that stay sparse.

The rows are centred implicitly: the mean's share of a product is subtracted afterwards. That would cancel too many
digits in a column whose mean is far beyond its spread. Only a full column can be like that, so the kernel shifts the
entries of those columns first.
"""

import cupy
import numpy as np

from pca_gpu.backends.cuda import blas, launches
from pca_gpu.backends.cuda.card import Card
from pca_gpu.backends.cuda.feeding import Piece
from pca_gpu.backends.shifts import ShiftedSums
from pca_gpu.core.arrays import Array
from pca_gpu.core.maps import Affine, Centring


def column_sums(piece: Piece, total_weight: float) -> ShiftedSums:
    rows = piece.values
    columns = rows.transposed
    first_row = rows[:1].dense()[0].astype(np.float64)
    shift = cupy.where(rows.full_columns, first_row, 0.0)
    weights = cupy.ones(len(rows)) if piece.roots is launches.NULL else piece.roots**2
    sums = launches.sparse_product(columns, weights[:, None], row_shifts=shift)
    squares = launches.sparse_product(columns, weights[:, None], row_shifts=shift, squared=True)
    return ShiftedSums(len(rows), total_weight, shift, sums[:, 0], squares[:, 0])


def normal_product(card: Card, piece: Piece, centring: Centring, vectors: Array) -> Array:
    """``Z.T @ (Z @ vectors)`` for the centred and weighted rows ``Z``, which are not scaled."""
    rows = piece.values
    rounded_origin = centring.origin.astype(vectors.dtype, copy=False)  # the kernel subtracts in this type
    shift = rounded_origin.astype(np.float64, copy=False) * rows.full_columns
    mean = (centring.origin - shift) + centring.offset  # of the shifted rows
    bias = blas.product(-mean[None], vectors.astype(np.float64, copy=False))
    scores = launches.sparse_product(rows, vectors, column_shifts=shift, bias=bias)
    if piece.roots is not launches.NULL:
        scores *= piece.roots[:, None] ** 2
    scores = scores.astype(vectors.dtype, copy=False)
    product = launches.sparse_product(rows.transposed, scores, row_shifts=shift)
    product -= mean[:, None] * _totals(card, scores)
    return product


def _totals(card: Card, scores: Array) -> Array:
    """The column sums, in float64. CuPy's `sum` would leave a matrix of so few columns to a single multiprocessor."""
    sums_and_squares = cupy.zeros((2, scores.shape[1]))
    zeros = sums_and_squares[0]  # until the sums are added to it
    partial_sums = launches.centre(card, scores, origin=zeros, summed=True)
    launches.add_slabs(partial_sums, sums_and_squares)
    return sums_and_squares[0]


def project(piece: Piece, affine: Affine) -> Array:
    """The mapped rows, for an `affine` in float64."""
    shift = affine.shift * piece.values.full_columns
    bias = affine.bias + blas.product((shift - affine.shift)[None], affine.matrix)
    return launches.sparse_product(piece.values, affine.matrix, column_shifts=shift, bias=bias)
