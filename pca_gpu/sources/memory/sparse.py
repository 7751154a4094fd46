"""SciPy sparse matrices and arrays."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from scipy.sparse import csr_array

from pca_gpu.core.arrays import Array, Matrix
from pca_gpu.core.blocks import Block
from pca_gpu.sources.abilities import ColumnReadable
from pca_gpu.sources.base import Owner, Source
from pca_gpu.sources.memory.array import check_matrix, spread_rows


def canonical(rows: Matrix) -> Matrix:
    """CSR with sorted, distinct indices. The input is shared if it has them, and never changed."""
    rows = csr_array(rows)
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


def density_of(n_stored: int, shape: tuple[int, int]) -> float:
    return n_stored / max(1, shape[0] * shape[1])


class SparseSource(ColumnReadable):
    """Any format other than canonical CSR is converted once, when first read."""

    def __init__(self, matrix: Any, owner: Owner = Source.owner) -> None:
        check_matrix(matrix.shape, matrix.dtype)
        self._matrix = matrix
        self.n_rows, self.n_features = matrix.shape
        self.dtype = matrix.dtype
        self.density = density_of(matrix.nnz, matrix.shape)
        self.owner = owner

    @cached_property
    def _rows(self) -> Matrix:
        return canonical(self._matrix)

    @cached_property
    def _columns(self) -> Matrix:
        return canonical(self._matrix.T)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return Block(self._rows).pieces(max_rows)

    def column_blocks(self, max_columns: int) -> Iterator[Block]:
        return Block(self._columns).pieces(max_columns)

    def sample(self, n_rows: int) -> Array:
        return spread_rows(self._rows, n_rows)
