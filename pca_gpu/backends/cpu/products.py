"""Products of thin matrices with dense or CSR rows, which are centred as they are read."""

from functools import cached_property
from math import ceil
from typing import Any

import numpy as np
from scipy.sparse import issparse

from pca_gpu.backends.cpu import plain
from pca_gpu.core.arrays import Array, Block, Floats, Matrix
from pca_gpu.core.maps import Affine, Centring

SAMPLE_ROWS = 32  # enough to tell which columns are mostly filled
MOSTLY_FILLED = 0.9  # of a column's cells; with fewer stored, its mean is within three standard deviations of zero


def _dense_products(compiled: bool) -> Any:
    """A module with `new_total`, `add_cross` and `normal_adder`."""
    if not compiled:
        return plain
    from pca_gpu.kernels import cross

    return cross


def _split_mean(centring: Centring, dtype: np.dtype) -> tuple[Floats, Floats]:
    """A shift that `dtype` holds exactly, and what it leaves of the mean."""
    shift = centring.origin.astype(dtype).astype(np.float64)
    return shift, (centring.origin - shift) + centring.offset


def _centred(total: Floats, rest: Floats, gain: Floats) -> Floats:
    """The product with centred and scaled rows, from that with shifted ones.

    The last column of `total` holds the product with a column of ones, by which the `rest` of the mean is taken out.
    """
    product = total[:, : len(rest)]
    product -= total[:, -1:] * rest
    product *= gain
    return product.T


def transposed_product(piece: Block, centring: Centring, matrix: Array, compiled: bool) -> Floats:
    """`Backend.transposed_product` for large, dense rows."""
    dense = _dense_products(compiled)
    shift, rest = _split_mean(centring, matrix.dtype)
    if piece.weights is not None:
        matrix = (matrix * np.sqrt(piece.weights)[:, None]).astype(matrix.dtype)
    total = dense.new_total(matrix.shape[1], len(shift))
    dense.add_cross(piece.values, shift, matrix, total)
    return _centred(total[: matrix.shape[1]], rest, centring.gain)


class NormalProduct:
    """One pass of `Backend.normal_product`. All but the kernel's own work is done once, not by each thread."""

    def __init__(self, centring: Centring, vectors: Array, compiled: bool) -> None:
        self.compiled = compiled
        self.centring = centring
        self.dtype = vectors.dtype
        self.n_features, self.n_vectors = vectors.shape
        self.shift, self.rest = _split_mean(centring, vectors.dtype)
        self.matrix = vectors * centring.gain[:, None]

    @cached_property
    def _add_dense(self) -> Any:
        matrix = self.matrix.astype(self.dtype, copy=False)
        return _dense_products(self.compiled).normal_adder(self.shift, matrix, -self.rest @ self.matrix)

    def start(self) -> Floats:
        return _dense_products(self.compiled).new_total(self.n_vectors, self.n_features)

    def add(self, total: Floats, piece: Block) -> Floats:
        if issparse(piece.values):
            product = _sparse_normal_product(piece, self.centring, self.matrix, self.compiled)
            total[: self.n_vectors, : self.n_features] += product.T
        else:
            self._add_dense(piece.values, piece.weights, total)
        return total

    def finished(self, total: Floats) -> Floats:
        return _centred(total[: self.n_vectors], self.rest, self.centring.gain)


def _split_shift(rows: Matrix, shift: Floats) -> tuple[Matrix, Floats]:
    """Subtract `shift` from the columns that are mostly filled, and return what is left of it.

    Only in those can the mean be much larger than the spread, so that it must go before any product.
    """
    if not shift.any():
        return rows, shift
    sample = rows[:: ceil(rows.shape[0] / SAMPLE_ROWS)]
    full = np.bincount(sample.indices, minlength=len(shift)) > MOSTLY_FILLED * sample.shape[0]
    return plain.shifted(rows, shift * full), shift * ~full


def sparse_product(rows: Matrix, matrix: Array, compiled: bool) -> Floats:
    """``rows @ matrix``, summed in float64."""
    if not compiled:
        return rows @ np.asarray(matrix, np.float64)
    from pca_gpu.kernels import sparse

    return sparse.product(rows, matrix)


def _sparse_normal_product(piece: Block, centring: Centring, vectors: Floats, compiled: bool) -> Floats:
    """``Z.T @ (Z @ vectors)`` for CSR rows that are centred implicitly, and not scaled."""
    rows, origin = _split_shift(piece.values, centring.origin)
    mean = origin + centring.offset
    if compiled:
        from pca_gpu.kernels import sparse

        total, score_sums = sparse.normal_product(rows, vectors, -mean @ vectors, piece.weights)
    else:
        scores = rows @ vectors - mean @ vectors
        if piece.weights is not None:
            scores *= piece.weights[:, None]
        total = rows.T @ scores
        score_sums = scores.sum(axis=0)
    total -= mean[:, None] * score_sums
    return total


@np.errstate(all="ignore")
def project_sparse(rows: Matrix, affine: Affine, out: Array, compiled: bool) -> bool:
    """`Backend.project` for one thread's CSR rows."""
    rows, shift = _split_shift(rows, affine.shift.astype(np.float64))
    np.add(sparse_product(rows, affine.matrix, compiled), affine.bias - shift @ affine.matrix, out=out)
    return bool(np.isfinite(out).all())
