"""The kernels in NumPy and SciPy, for small inputs and for jobs that would not earn back compiling them.

Large rows are shifted a panel at a time, so that BLAS finds the copy in the cache and no piece is copied whole.
"""

from collections.abc import Callable, Iterator
from math import isfinite
from typing import Literal

import numpy as np
from scipy.sparse import csr_array, issparse

from pca_gpu.backends.shifts import ShiftedSums, choose_shift
from pca_gpu.core.accuracy import in_float32_range
from pca_gpu.core.arrays import Array, Block, Floats, Matrix, to_dense
from pca_gpu.core.errors import NotFiniteError
from pca_gpu.core.maps import Affine, Centring
from pca_gpu.core.moments import ALL, Moments, float64_noise

SMALL_CELLS = 1 << 19  # NumPy takes a few milliseconds over so many
SAMPLE_ROWS = 32  # whose mean is the shift
LOW_BITS = 2**11 - 1  # without these a 64-bit integer has 53, and converts to float64 exactly

# NumPy is slow on short rows. With fewer columns than these, it is quicker to:
JOINED_COLUMNS = 64  # treat several rows as one, when adding a vector to each
PRODUCT_BY_COLUMN = 16  # hold the rows column by column, for a product
JOINED_ROWS = 40  # that are treated as one
LEAST_ROWS_TO_JOIN = 260  # with fewer, repeating the vector costs more than it saves

PANEL_CELLS = 1 << 18  # so that a narrow panel stays in the cache
TILE_CELLS = 1 << 16  # that go through several steps in turn
LEAST_PANEL_ROWS = 128  # so that packing the other factor is cheap beside a product with a wide one
SPARSE_UP_TO = 0.04  # of the cells; with more stored, BLAS on dense panels is quicker than SciPy's sparse product
# BLAS sums the products of a run of rows, and the runs are added in float64. A wider matrix needs a longer run to repay
# that addition.
LEAST_RUN_ROWS = 512
MOST_RUN_ROWS = 8192
RUN_ROWS_PER_FEATURE = 16
SQUARES_PER_SUM = 32  # so few are added in float32 that their sums can check the products


def is_small(values: Matrix) -> bool:
    """Whether NumPy on one thread is done with these values before a kernel or a team could be started."""
    return bool(values.shape[0] * values.shape[1] <= SMALL_CELLS)


def deviations(values: Matrix, shift: Array) -> Array:
    """``values - shift``, in the dtype of `shift`."""
    values = to_dense(values)
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        low = values & LOW_BITS
        return ((values - low) - shift + low).astype(shift.dtype, copy=False)
    if not _has_short_rows(values):
        return np.subtract(values, shift, dtype=shift.dtype)
    rows = values.astype(shift.dtype)
    _add_to_rows(rows, -shift)
    return rows


def shifted(rows: Matrix, shift: Floats) -> Matrix:
    """``rows - shift``, still sparse, for a shift that is zero in most columns."""
    columns = np.flatnonzero(shift)
    if not len(columns):
        return rows
    n_rows = rows.shape[0]
    rest = csr_array((np.where(shift[rows.indices] == 0, rows.data, 0), rows.indices, rows.indptr), rows.shape)
    full = deviations(rows[:, columns], shift[columns]).ravel()
    return rest + csr_array((full, np.tile(columns, n_rows), np.arange(n_rows + 1) * len(columns)), rows.shape)


def _has_short_rows(values: Array) -> bool:
    return bool(values.flags.c_contiguous and values.shape[1] < JOINED_COLUMNS and len(values) >= LEAST_ROWS_TO_JOIN)


def _add_to_rows(rows: Array, vector: Array) -> None:
    """``rows += vector``."""
    n_joined = len(rows) - len(rows) % JOINED_ROWS if _has_short_rows(rows) else 0
    if n_joined:
        joined = rows[:n_joined].reshape(-1, JOINED_ROWS * len(vector))
        joined += vector[None].repeat(JOINED_ROWS, axis=0).ravel()
    if n_joined < len(rows):
        rows[n_joined:] += vector


@np.errstate(all="ignore")
def small_moments(block: Block) -> Moments:
    """The moments of a small block, in float64 and in one product."""
    values = to_dense(block.values)
    weights = block.weights
    count = block.total_weight
    origin = values[0 if weights is None else weights.argmax()].astype(np.float64)
    if weights is None:  # a nearer shift keeps more digits; a constant column keeps its own value
        sample = values[:: 1 + len(values) // SAMPLE_ROWS]
        origin += deviations(sample, origin).sum(axis=0) / len(sample)
    rows = deviations(values, origin)
    offset = (np.ones(len(rows)) if weights is None else weights) @ rows / count
    if not np.isfinite(offset).all():
        raise NotFiniteError
    # The offset is taken from the rows, or else from their scatter matrix, where that is much smaller than they are.
    centres_rows = weights is not None or len(rows) < 4 * len(origin)
    if centres_rows:
        rows -= offset
    if weights is not None:
        rows *= np.sqrt(weights)[:, None]
    scatter = rows.T @ rows
    noise = float64_noise(len(rows)) * scatter.diagonal()
    if not centres_rows:
        scatter -= offset[:, None] * offset * count
    return Moments(len(rows), count, origin, offset, spread=scatter, noise=noise)


@np.errstate(all="ignore")
def project_panel(values: Matrix, affine: Affine, out: Array) -> bool:
    """`Backend.project` for rows that are few enough to copy."""
    if 2 * values.shape[1] < out.shape[1]:  # the bias is cheaper as one more row of the matrix
        order: Literal["C", "F"] = "F" if values.shape[1] < PRODUCT_BY_COLUMN else "C"
        rows = np.empty((len(out), values.shape[1] + 1), affine.matrix.dtype, order)
        rows[:, :-1] = deviations(values, affine.shift) if affine.shifts else to_dense(values)
        rows[:, -1] = 1
        np.matmul(rows, affine.bordered, out=out)
    else:
        np.matmul(deviations(values, affine.shift), affine.matrix, out=out)
        _add_to_rows(out, affine.bias)
    # The sum of squares is the quicker test, but finite results can overflow it.
    return isfinite(np.vdot(out, out)) or bool(np.isfinite(out).all())


def _tiles(values: Array) -> list[tuple[slice, slice]]:
    """Runs of rows, or of columns if those lie together, whose float64 copies stay in the cache."""
    by_columns = values.strides[0] < values.strides[1]
    n_lines, length = values.shape[::-1] if by_columns else values.shape
    step = 1 + TILE_CELLS // max(1, length)
    runs = [slice(start, start + step) for start in range(0, n_lines, step)]
    return [(ALL, run) if by_columns else (run, ALL) for run in runs]


@np.errstate(all="ignore")
def centre(values: Matrix, centring: Centring, precision: str) -> Array:
    """A new array of the centred and scaled rows, worked out in float64."""
    values = to_dense(values)
    panel = np.empty_like(values, precision)
    for rows, columns in _tiles(values):
        tile = deviations(values[rows, columns], centring.origin[columns])
        tile -= centring.offset[columns]
        tile *= centring.gain[columns]
        panel[rows, columns] = tile
    return panel


@np.errstate(all="ignore")
def observed_sums(values: Array, shift: Floats, weights: Floats) -> Floats:
    """`Backend.observed_sums`."""
    sums = np.zeros((4, len(shift)))
    for rows, columns in _tiles(values):
        tile = deviations(values[rows, columns], shift[columns])
        gaps = np.isnan(tile)
        np.copyto(tile, 0, where=gaps)
        own = weights[rows]
        sums[:, columns] += [gaps.sum(axis=0, dtype=np.int32), own @ ~gaps, own @ tile, own @ np.square(tile, out=tile)]
    return sums


def fill_gaps(panel: Array, fill: Array) -> None:
    """Overwrite each NaN with its column's `fill`."""
    for rows, columns in _tiles(panel):
        tile = panel[rows, columns]
        np.copyto(tile, fill[columns], where=np.isnan(tile))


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
            panel = deviations(part.values, shift.astype(real))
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
    """How many rows BLAS sums the products of at a time."""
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
    """The weighted sums of the piece's columns and of their squares, about a shift near the mean."""
    shift = choose_shift(piece)
    if issparse(piece.values):
        sums, squares = _sparse_sums(shifted(piece.values, shift), piece.weights)
    else:
        sums, squares = np.zeros((2, len(shift)))
        for part in piece.pieces(max(1, PANEL_CELLS // len(shift))):
            panel = deviations(part.values, shift)
            weights = np.ones(len(part)) if part.weights is None else part.weights
            sums += weights @ panel
            squares += weights @ np.square(panel, out=panel)
    return ShiftedSums(len(piece), piece.total_weight, shift, sums, squares)


def project(values: Array, affine: Affine, out: Array) -> bool:
    """`Backend.project` for one thread's dense rows."""
    are_finite = [project_panel(part.values, affine, out[part.rows]) for part in _panels(values)]
    return all(are_finite)


def new_total(count: int, n_features: int) -> Floats:
    """A matrix for `count` scores to add to. Its last column gets their sums."""
    return np.zeros((count, n_features + 1))


@np.errstate(all="ignore")
def add_cross(values: Array, shift: Floats, scores: Array, total: Floats) -> None:
    """Add ``scores.T @ (values - shift)`` to `total`."""
    for part in _panels(values):
        _add_cross(deviations(part.values, shift.astype(scores.dtype)), scores[part.rows], total)


def _add_cross(panel: Array, scores: Array, total: Floats) -> None:
    total[:, :-1] += scores.T @ panel
    total[:, -1] += scores.sum(axis=0, dtype=np.float64)


def normal_adder(shift: Floats, vectors: Array, bias: Floats) -> Callable[..., None]:
    """A function that does `add_cross` for the scores ``((values - shift) @ vectors + bias) * weights[:, None]``."""

    @np.errstate(all="ignore")
    def add(values: Array, weights: Floats | None, total: Floats) -> None:
        for part in _panels(values):
            panel = deviations(part.values, shift.astype(vectors.dtype))
            scores = panel @ vectors
            scores += bias
            if weights is not None:
                scores *= weights[part.rows, None]
            _add_cross(panel, scores, total)

    return add
