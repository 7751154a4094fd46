"""SciPy sparse matrices and arrays."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from scipy.sparse import csr_array

from pca_gpu.core.arrays import Array, Matrix
from pca_gpu.core.blocks import Block
from pca_gpu.sources.array import check_matrix
from pca_gpu.sources.base import Source


def canonical(rows: Matrix) -> Matrix:
    """CSR with sorted, distinct indices. The input is shared if it has them, and never changed."""
    rows = csr_array(rows)
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


class SparseSource(Source):
    """Any format other than canonical CSR is converted once, when first read."""

    def __init__(self, matrix: Any) -> None:
        check_matrix(matrix.shape, matrix.dtype)
        self.matrix: Matrix = matrix
        self.n_rows, self.n_features = matrix.shape
        self.dtype = matrix.dtype
        self.density = matrix.nnz / max(1, matrix.shape[0] * matrix.shape[1])

    @cached_property
    def _rows(self) -> Matrix:
        return canonical(self.matrix)

    @cached_property
    def _columns(self) -> Matrix:
        return canonical(self.matrix.T)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return Block(self._rows).pieces(max_rows)

    def column_blocks(self, max_columns: int) -> Iterator[Block]:
        return Block(self._columns).pieces(max_columns)

    def sample(self, n_rows: int) -> Array:
        return self._rows[:: max(1, self.matrix.shape[0] // n_rows)][:n_rows].toarray()
