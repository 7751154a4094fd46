"""Rows in which every cell is missing.

Filled with the column means, such a row would lie at the very centre, and seem the most ordinary of all.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import issparse

from pca_gpu.backends.base import Backend
from pca_gpu.core.arrays import Array, Matrix, namespace, to_dense, to_host, unpacked
from pca_gpu.core.blocks import Block
from pca_gpu.core.model import Model
from pca_gpu.core.options import Options
from pca_gpu.passes.apply import RowMap
from pca_gpu.passes.missing import filled

PIECE_CELLS = 1 << 20  # filled at a time, since that takes a float64 copy


def unless_empty(row_map: RowMap, options: Options) -> RowMap:
    """`row_map`, but with NaN for an empty row. Only ``missing="mean"`` would give one a result."""
    return _UnlessEmpty(row_map) if options.missing == "mean" else row_map


@dataclass(frozen=True)
class _UnlessEmpty:
    inner: RowMap

    @property
    def n_columns(self) -> int:
        return self.inner.n_columns

    @property
    def model(self) -> Model:
        return self.inner.model

    def write(self, backend: Backend, values: Matrix, out: Array, careful: bool) -> bool:
        """Return False to leave the block to the pass, which fills its gaps or names its infinite cell."""
        if self.inner.write(backend, values, out, careful):
            return True
        values = unpacked(values)
        empty = _empty_rows(values)
        if not len(empty):
            return False
        for piece in Block(values).pieces(max(1, PIECE_CELLS // values.shape[1])):
            cells = piece.values.data if issparse(values) else piece.values
            if namespace(cells).isinf(cells).any():
                return False
            self.inner.write(backend, filled(piece.values, self.model.mean), out[piece.rows], careful=True)
        out[namespace(out).asarray(empty)] = np.nan
        return True


def _empty_rows(values: Matrix) -> np.ndarray:
    """Their numbers. Only rows whose first cell is missing are read further."""
    suspects = np.flatnonzero(np.isnan(to_dense(to_host(values[:, :1]))))
    rows = to_host(values[namespace(values).asarray(suspects)])
    if issparse(rows):
        full = np.diff(rows.indptr) == rows.shape[1]  # a cell that is not stored is zero
        suspects = suspects[full]
        rows = rows[full].toarray()
    return suspects[np.isnan(rows).all(axis=1)]
