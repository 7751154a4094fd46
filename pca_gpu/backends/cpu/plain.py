"""The kernels in NumPy and SciPy, for a large piece of a job that would not earn back compiling them.

Rows are shifted a panel at a time, so that BLAS finds the copy in the cache and no piece is copied whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse import issparse

from pca_gpu.backends.cpu import small
from pca_gpu.backends.cpu.sparse import shifted
from pca_gpu.backends.shifts import ShiftedSums, choose_shift
from pca_gpu.core.accuracy import in_float32_range
from pca_gpu.core.arrays import Array, Floats, Matrix
from pca_gpu.core.blocks import Block
from pca_gpu.core.errors import NotFiniteError
from pca_gpu.core.maps import Affine

PANEL_CELLS = 1 << 18  # so that a narrow panel stays in the cache
LEAST_PANEL_ROWS = 128  # so that packing the other factor is cheap beside a product with a wide one
SPARSE_UP_TO = 0.04  # of the cells; with more stored, BLAS on dense panels is quicker than SciPy's sparse product
# BLAS sums the products of a run of rows, and the runs are added in float64. A wider matrix needs a longer run to repay
# that addition.
LEAST_RUN_ROWS = 512
MOST_RUN_ROWS = 8192
RUN_ROWS_PER_FEATURE = 16
SQUARES_PER_SUM = 32  # so few are added in float32 that their sums can check the products


class PlainTally:
    """The shifted sums, and the Gram matrix, of the pieces added so far."""

    def __init__(self, real: np.dtype, n_features: int) -> None:
        self.real = real
        self.parts: list[ShiftedSums] = []
        self.gram = np.zeros((n_features, n_features))
        self.run_rows = run_rows(n_features)

    @np.errstate(all="ignore")
    def add(self, piece: Block) -> "PlainTally":
        shift = choose_shift(piece, self.real)
        if issparse(piece.values) and piece.values.nnz < SPARSE_UP_TO * len(piece) * len(shift):
            sums, squares = self._add_sparse(piece, shift)
        else:
            n_runs = max(1, PANEL_CELLS // (self.run_rows * len(shift)))
            measured = [self._add_panel(part, shift) for part in piece.pieces(n_runs * self.run_rows)]
            sums, squares = np.sum(measured, axis=0)
        if not np.isfinite(sums).all():
            raise NotFiniteError
        self.parts.append(ShiftedSums(len(piece), piece.total_weight, shift, sums, squares))
        return self

    def _add_sparse(self, piece: Block, shift: Floats) -> tuple[Floats, Floats]:
        rows = shifted(piece.values, shift).astype(np.float64)
        weighted = rows if piece.weights is None else rows.multiply(piece.weights[:, None]).tocsr()
        self.gram += (rows.T.tocsr() @ weighted).toarray()
        return _sparse_sums(rows, piece.weights)

    def _add_panel(self, part: Block, shift: Floats) -> tuple[Floats, Floats]:
        """Return the panel's column sums and sums of squares."""
        roots = np.ones(len(part)) if part.weights is None else np.sqrt(part.weights)
        for real in dict.fromkeys([self.real, np.dtype(np.float64)]):
            panel = small.deviations(part.values, shift.astype(real))
            if part.weights is not None:
                panel *= roots[:, None]
            squares = _column_squares(panel)
            if real == np.float64 or _suits_float32(panel, squares):
                break
        sums = np.zeros(len(shift))
        for runs, run_roots in zip(
            _in_runs(panel, self.run_rows), _in_runs(roots[:, None], self.run_rows), strict=True
        ):
            self.gram += _added(runs.mT @ runs)
            sums += _added(run_roots.astype(real).mT @ runs)[0]
        return sums, squares


def run_rows(n_features: int) -> int:
    rows = RUN_ROWS_PER_FEATURE * n_features // LEAST_RUN_ROWS * LEAST_RUN_ROWS
    return min(max(rows, LEAST_RUN_ROWS), MOST_RUN_ROWS)


def tally_bytes(n_features: int) -> int:
    """The Gram matrix, one product and a panel."""
    return 8 * n_features * (2 * n_features + run_rows(n_features))


def _in_runs(panel: Array, n_rows: int) -> list[Array]:
    """Stacks of runs of `n_rows` rows: the whole ones, and a shorter one if any rows are left."""
    n_whole = len(panel) - len(panel) % n_rows
    stacks = [panel[:n_whole].reshape(-1, n_rows, panel.shape[1]), panel[None, n_whole:]]
    return [stack for stack in stacks if stack.size]


def _added(stack: Array) -> Array:
    return stack[0] if len(stack) == 1 else stack.sum(axis=0, dtype=np.float64)


def _column_squares(panel: Array) -> Floats:
    n_features = panel.shape[1]
    if not panel.flags.c_contiguous or len(panel) % SQUARES_PER_SUM:
        return np.einsum("ij,ij->j", panel, panel, dtype=np.float64)
    joined = panel.reshape(SQUARES_PER_SUM, -1)
    return np.einsum("ij,ij->j", joined, joined).reshape(-1, n_features).sum(axis=0, dtype=np.float64)


def _suits_float32(panel: Array, squares: Floats) -> bool:
    """Whether the columns' squares are in range. A sum of 0 may have underflowed, unless its column is all zeros."""
    return in_float32_range(np.sqrt(squares)) and not panel[:, squares == 0].any()


def _sparse_sums(rows: Matrix, weights: Floats | None) -> tuple[Floats, Floats]:
    weights = np.ones(rows.shape[0]) if weights is None else weights
    squares = type(rows)((np.square(rows.data, dtype=np.float64), rows.indices, rows.indptr), rows.shape)
    return weights @ rows, weights @ squares


def _panels(values: Array) -> Iterator[Block]:
    return Block(values).pieces(max(LEAST_PANEL_ROWS, PANEL_CELLS // values.shape[1]))


@np.errstate(all="ignore")
def column_sums(piece: Block) -> ShiftedSums:
    shift = choose_shift(piece)
    if issparse(piece.values):
        sums, squares = _sparse_sums(shifted(piece.values, shift), piece.weights)
    else:
        sums, squares = np.zeros((2, len(shift)))
        for part in piece.pieces(max(1, PANEL_CELLS // len(shift))):
            panel = small.deviations(part.values, shift)
            weights = np.ones(len(part)) if part.weights is None else part.weights
            sums += weights @ panel
            squares += weights @ np.square(panel, out=panel)
    return ShiftedSums(len(piece), piece.total_weight, shift, sums, squares)


def project(values: Array, affine: Affine, out: Array) -> bool:
    are_finite = [small.project(part.values, affine, out[part.rows]) for part in _panels(values)]
    return all(are_finite)


def new_total(count: int, n_features: int) -> Floats:
    """A matrix for `count` scores to add to. Its last column gets their sums."""
    return np.zeros((count, n_features + 1))


@np.errstate(all="ignore")
def add_cross(values: Array, shift: Floats, scores: Array, total: Floats) -> None:
    """Add ``scores.T @ (values - shift)`` to `total`."""
    for part in _panels(values):
        _add_cross(small.deviations(part.values, shift.astype(scores.dtype)), scores[part.rows], total)


def _add_cross(panel: Array, scores: Array, total: Floats) -> None:
    total[:, :-1] += scores.T @ panel
    total[:, -1] += scores.sum(axis=0, dtype=np.float64)


@dataclass(frozen=True)
class Normal:
    """`add_cross` for the scores ``((values - shift) @ vectors + bias) * weights[:, None]``."""

    shift: Floats
    vectors: Array
    bias: Floats

    @np.errstate(all="ignore")
    def add(self, values: Array, weights: Floats | None, total: Floats) -> None:
        shift = self.shift.astype(self.vectors.dtype)
        for part in _panels(values):
            panel = small.deviations(part.values, shift)
            scores = panel @ self.vectors
            scores += self.bias
            if weights is not None:
                scores *= weights[part.rows, None]
            _add_cross(panel, scores, total)
