"""Each row's squared distances from a model, as one thread of the CPU computes them for `Backend.distances`.

``out[0]`` is Hotelling's T², and ``out[1]`` is the squared residual. If some columns were constant in the fit,
``out[2]`` is the squared change in those.
"""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np

from pca_gpu.backends.cpu.plain import deviations, shifted
from pca_gpu.backends.cpu.products import sparse_product
from pca_gpu.core.arrays import Array, Block, Floats, Matrix, to_dense
from pca_gpu.core.maps import Subspace

CACHED_CELLS = 1 << 16  # so many stay in the cache through several operations
LEAST_PIECE_ROWS = 64  # so that a piece's products are worth a call
BY_COLUMN_UNDER = 32  # columns; NumPy is slow on shorter rows, so they are held column by column

Writer = Callable[[Matrix, Floats], bool]  # writes the rows' distances, and says whether all are finite

_dense_writers: WeakKeyDictionary[Subspace, Writer] = WeakKeyDictionary()


def writer(subspace: Subspace, sparse: bool, compiled: bool) -> Writer:
    """The function that writes the distances of a thread's rows, in the quickest way that suits them."""
    if sparse and not subspace.thin:
        return _sparse_writer(subspace, compiled)
    if sparse or not compiled:
        return lambda rows, out: plain_distances(rows, subspace, out)
    return _dense_writer(subspace)


@np.errstate(all="ignore")
def plain_distances(values: Matrix, subspace: Subspace, out: Array) -> bool:
    """`Backend.distances` in NumPy."""
    real = np.dtype(subspace.precision)
    centring = subspace.centring
    n_features = values.shape[1]
    shift = subspace.mean.astype(real)
    gain = centring.gain.astype(real, copy=False)
    offset = centring.apply(shift).astype(real, copy=False)
    whitening = subspace.whitening.T.astype(real, copy=False)
    axes = subspace.axes.astype(real, copy=False)
    counted = subspace.counted.astype(real, copy=False)
    for piece in Block(values).pieces(max(LEAST_PIECE_ROWS, CACHED_CELLS // n_features)):
        dense = to_dense(piece.values)
        rows = deviations(np.asfortranarray(dense) if n_features < BY_COLUMN_UNDER else dense, shift)
        rows *= gain
        rows += offset
        if len(subspace.constant):
            moves = rows[:, subspace.constant] - (subspace.mean - centring.origin)[subspace.constant]
            out[2, piece.rows] = (moves * moves * (np.abs(moves) > subspace.tolerance)).sum(axis=1)
        scores = whitening @ rows.T
        if len(axes):
            rows -= np.matmul(scores.T, axes, out=np.empty_like(rows))
        rows *= rows
        out[0, piece.rows] = np.einsum("ij,ij->j", scores, scores)
        out[1, piece.rows] = rows @ counted
    return bool(np.isfinite(out).all())


def _maps_after_shift(subspace: Subspace, shift: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """A matrix, bias, gain and offset for ``y = x - shift``.

    The whitened scores are ``y @ matrix + bias``. The centred and scaled row is ``y * gain + offset``, with zeros in
    the columns that the residual ignores.
    """
    centring = subspace.centring
    counted = subspace.counted
    offset = centring.apply(shift)
    matrix = subspace.whitening * centring.gain[:, None]
    return matrix, offset @ subspace.whitening, centring.gain * counted, offset * counted


def _dense_writer(subspace: Subspace) -> Writer:
    from pca_gpu.kernels.distances import dense_writer

    if subspace not in _dense_writers:
        shift = subspace.mean.astype(subspace.precision)
        forward, bias, gain, offset = _maps_after_shift(subspace, shift)
        _dense_writers[subspace] = dense_writer(
            shift=shift,
            forward=forward,
            bias=bias,
            backward=-subspace.axes * subspace.centring.inverse_gain,
            gain=gain,
            offset=offset,
            constant=subspace.constant,
            tolerance=subspace.tolerance,
        )
    return _dense_writers[subspace]


def _sparse_writer(subspace: Subspace, compiled: bool) -> Writer:
    """A writer that visits only stored entries: the squared residual is a row's squared norm less its projection's.

    That difference loses its digits if the residual is tiny, which `Subspace.thin` tells.
    """
    # Only a mostly filled column can have a mean beyond two standard deviations, so the rows stay sparse.
    shift = subspace.mean * (subspace.mean**2 > 4 * subspace.variance)
    matrix, bias, gain, offset = _maps_after_shift(subspace, shift)
    variances = (subspace.axes**2).sum(axis=1)
    tolerance = subspace.column_tolerance

    @np.errstate(all="ignore")
    def write(rows: Matrix, out: Floats) -> bool:
        rows = shifted(rows, shift)
        squares = sparse_product(rows, matrix, compiled)
        squares += bias
        squares *= squares
        squared_norms, out[2:] = _sparse_squares(rows, gain, offset, tolerance, compiled)
        out[0] = squares @ np.ones(len(bias))
        out[1] = np.maximum(squared_norms - squares[:, : len(variances)] @ variances, 0)
        return bool(np.isfinite(out).all())

    return write


def _sparse_squares(rows: Matrix, gain: Floats, offset: Floats, tolerance: Floats, compiled: bool) -> Floats:
    """The squared norms of ``x * gain + offset``, and the squares of the entries beyond `tolerance`."""
    if compiled:
        from pca_gpu.kernels.distances import sparse_squares

        return sparse_squares(rows, gain, offset, tolerance)

    def row_sums(entries: Floats) -> Floats:
        return type(rows)((entries, rows.indices, rows.indptr), rows.shape) @ np.ones(len(gain))

    values = rows.data.astype(np.float64)
    scaled = values * gain[rows.indices]
    squared_norms = offset @ offset + row_sums(scaled * (scaled + 2 * offset[rows.indices]))
    return np.stack([squared_norms, row_sums(values * values * (np.abs(values) > tolerance[rows.indices]))])
