"""The kernels in plain NumPy, for inputs so small that loading a compiled one would take longer than the work."""

from math import isfinite

import numpy as np

from pca_gpu.backends.distances import Subspace
from pca_gpu.backends.shifts import ShiftedSums, choose_shift
from pca_gpu.core.arrays import Array, Matrix, to_dense
from pca_gpu.core.blocks import Block
from pca_gpu.core.errors import NotFiniteError
from pca_gpu.core.maps import Affine, Centring
from pca_gpu.core.moments import Moments, float64_noise

SMALL_CELLS = 1 << 19
RUN_CELLS = 1 << 16  # that stay in the cache through several steps
JOINED_ROWS = 40  # NumPy is slow on short rows, so treat this many as one


def is_small(values: Matrix) -> bool:
    return bool(values.shape[0] * values.shape[1] <= SMALL_CELLS)


def deviations(values: Matrix, shift: Array) -> Array:
    """``values - shift``, in the dtype of `shift`."""
    values = to_dense(values)
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        low = values & 2047  # what is left has 53 bits, and converts exactly
        return ((values - low) - shift + low).astype(shift.dtype, copy=False)
    if not _has_short_rows(values):
        return np.subtract(values, shift, dtype=shift.dtype)
    rows = values.astype(shift.dtype)
    _add_to_rows(rows, -shift)
    return rows


def _has_short_rows(values: Array) -> bool:
    return bool(values.flags.c_contiguous and values.shape[1] < 64 < len(values) // 4)


def _add_to_rows(rows: Array, vector: Array) -> None:
    whole = len(rows) // JOINED_ROWS * JOINED_ROWS * _has_short_rows(rows)
    if whole:
        joined = rows[:whole].reshape(-1, JOINED_ROWS * len(vector))
        joined += vector[None].repeat(JOINED_ROWS, axis=0).ravel()
    if whole < len(rows):
        rows[whole:] += vector


@np.errstate(all="ignore")
def moments(block: Block) -> Moments:
    values, weights, count = to_dense(block.values), block.weights, block.total_weight
    origin = values[0 if weights is None else weights.argmax()].astype(np.float64)
    if weights is None:  # a nearer shift keeps more digits; a constant column keeps its own value
        sample = values[:: 1 + len(values) // 32]
        origin += deviations(sample, origin).sum(axis=0) / len(sample)
    rows = deviations(values, origin)
    offset = (np.ones(len(rows)) if weights is None else weights) @ rows / count
    if not np.isfinite(offset).all():
        raise NotFiniteError
    centres_rows = weights is not None or len(rows) < 4 * len(origin)  # or else their scatter, which is smaller
    if centres_rows:
        rows -= offset
    if weights is not None:
        rows *= np.sqrt(weights)[:, None]
    scatter = rows.T @ rows
    noise = float64_noise(len(rows)) * scatter.diagonal()
    if not centres_rows:
        scatter -= offset[:, None] * offset * count
    return Moments(len(rows), count, origin, offset, scatter, noise)


@np.errstate(all="ignore")
def column_sums(piece: Block) -> ShiftedSums:
    shift, weights = choose_shift(piece), np.ones(len(piece)) if piece.weights is None else piece.weights
    rows = deviations(piece.values, shift)
    return ShiftedSums(len(piece), piece.total_weight, shift, weights @ rows, weights @ (rows * rows))


@np.errstate(all="ignore")
def project(values: Matrix, affine: Affine, out: Array) -> bool:
    if 2 * values.shape[1] < out.shape[1]:  # the bias is cheaper as one more row of the matrix
        rows = np.empty((len(out), values.shape[1] + 1), affine.matrix.dtype, "F" if values.shape[1] < 16 else "C")
        rows[:, :-1], rows[:, -1] = deviations(values, affine.shift) if affine.shifts else to_dense(values), 1
        np.matmul(rows, affine.bordered, out=out)
    else:
        np.matmul(deviations(values, affine.shift), affine.matrix, out=out)
        _add_to_rows(out, affine.bias)
    return isfinite(np.vdot(out, out)) or bool(np.isfinite(out).all())


@np.errstate(all="ignore")
def centre(values: Matrix, centring: Centring, precision: str) -> Array:
    rows = deviations(values, centring.origin)
    rows -= centring.offset
    rows *= centring.gain
    return rows.astype(precision, copy=False)


@np.errstate(all="ignore")
def distances(values: Matrix, subspace: Subspace, out: Array) -> bool:
    real, centring, n_features = np.dtype(subspace.precision), subspace.centring, values.shape[1]
    shift = subspace.mean.astype(real)
    parts = centring.gain, centring.apply(shift), subspace.whitening.T, subspace.axes, subspace.counted
    gain, offset, whitening, axes, counted = (part.astype(real, copy=False) for part in parts)
    for piece in Block(values).pieces(max(64, RUN_CELLS // n_features)):
        run, found = to_dense(piece.values), out[:, piece.rows]
        rows = deviations(np.asfortranarray(run) if n_features < 32 else run, shift)  # NumPy is slow on short rows
        rows *= gain
        rows += offset
        if len(subspace.constant):
            moves = rows[:, subspace.constant] - (subspace.mean - centring.origin)[subspace.constant]
            found[2] = (moves * moves * (np.abs(moves) > subspace.tolerance)).sum(axis=1)
        scores = whitening @ rows.T
        if len(axes):
            rows -= np.matmul(scores.T, axes, out=np.empty_like(rows))
        rows *= rows
        found[0], found[1] = np.einsum("ij,ij->j", scores, scores), rows @ counted
    return bool(np.isfinite(out).all())
