"""Streaming rows through a model: to scores, from scores to data, or to distances.

Distances take the scores first, and then one more read for the residuals.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cupy
import numpy as np

from pca_gpu.backends.base import Backend
from pca_gpu.backends.cuda import blas, launches, sparse
from pca_gpu.backends.cuda.card import Card
from pca_gpu.backends.cuda.feeding import Feeder, Piece, empty_panel
from pca_gpu.core.arrays import Array, Block, Matrix, on_device
from pca_gpu.core.maps import Affine, Subspace

NARROW_PROJECT_COLUMNS = 1024  # of longer rows, a piece holds too few to fill the GPU with a thread for every two

PieceWriter = Callable[
    [Matrix, Array, Array], None
]  # takes rows, room for their results, and a flag for one not finite


def upload(backend: Backend, affine: Affine, real: np.dtype) -> Affine:
    parts = (affine.shift, np.float64), (affine.matrix, real), (affine.bias, real)
    return Affine(*(backend.put(np.ascontiguousarray(*part)) for part in parts))


def project(feeder: Feeder, values: Matrix, affine: Affine, out: Array) -> bool:
    """As `Backend.project`, with `affine` from `upload`."""

    def write(rows: Array, result: Array, not_finite: Array) -> None:
        _project_piece(feeder.card, rows, affine, result, not_finite)

    scratch_per_row = 0 if is_narrow(affine.matrix) else sum(affine.matrix.shape) * affine.matrix.itemsize
    return _map_pieces(feeder, values, write, scratch_per_row, out)


def project_sparse(feeder: Feeder, values: Matrix, affine: Affine, out: Array) -> bool:
    """The same for sparse rows that stay sparse, with `affine` in float64."""
    zeros = cupy.zeros(out.shape[1])

    def write(rows: Matrix, result: Array, not_finite: Array) -> None:
        launches.add_bias(feeder.card, sparse.project(rows, affine), zeros, result, not_finite)

    return _map_pieces(feeder, values, write, 8 * out.shape[1], out, stays_sparse=True)


def _map_pieces(
    feeder: Feeder, values: Matrix, write: PieceWriter, scratch_per_row: int, out: Array, stays_sparse: bool = False
) -> bool:
    """Have `write` fill each piece's rows of `out`, and say whether every result is finite."""
    not_finite = cupy.zeros(1, np.int32)
    download_per_row = 0 if on_device(out) else out.shape[1] * out.itemsize

    def map_rows(piece: Piece) -> None:
        target = out[piece.rows]
        result = target if on_device(out) else cupy.empty(target.shape, out.dtype, launches.order_of(out))
        write(piece.values, result, not_finite)
        if not on_device(out):
            feeder.transfers.download(result, target)

    feeder.feed(Block(values), map_rows, scratch_per_row + download_per_row, download_per_row, stays_sparse)
    feeder.transfers.finish_downloads()
    return not not_finite.get()[0]


def is_narrow(matrix: Array) -> bool:
    """Whether memory, not arithmetic, sets the pace, so that one fused read beats cuBLAS and two more passes."""
    n_columns, n_results = matrix.shape
    side = launches.PROJECT_SIDE_BYTES // matrix.itemsize
    return n_columns <= side or (n_results <= 2 * side and n_columns <= NARROW_PROJECT_COLUMNS)


def _project_piece(card: Card, values: Array, affine: Affine, result: Array, not_finite: Array) -> None:
    if is_narrow(affine.matrix):
        launches.narrow_project(values, affine.shift, affine.matrix, affine.bias, result, not_finite)
        return
    real = affine.matrix.dtype
    panel = empty_panel(values, len(values), real)
    products = result if real == result.dtype else cupy.empty(result.shape, real)
    launches.centre(card, values, affine.shift, panel=panel)
    blas.multiply(panel, affine.matrix, products)
    launches.add_bias(card, products, affine.bias, result, not_finite)


@dataclass(frozen=True)
class DeviceSubspace:
    """A `Subspace` on the device, with zero components added to fill the last 16 bytes of each row's scores."""

    scoring: Affine
    table: Array  # what distances.cu knows of each column
    packed_axes: Array  # for the kernel's own product, or a null pointer
    axes: Array | None  # for cuBLAS instead


def upload_subspace(backend: Backend, subspace: Subspace, real: np.dtype) -> DeviceSubspace:
    def put(values: Array) -> Array:
        return backend.put(np.ascontiguousarray(values, real))

    centring = subspace.centring
    pack = 16 // real.itemsize  # values in one load
    n_columns, n_scores = subspace.whitening.shape
    whitening = np.pad(subspace.whitening, [(0, 0), (0, -n_scores % pack)])
    shift = subspace.mean.astype(real).astype(np.float64)
    offset = centring.apply(shift)
    scoring = Affine(backend.put(shift), put(whitening * centring.gain[:, None]), put(offset @ whitening))

    tolerance = subspace.column_tolerance
    level = np.where(np.isfinite(tolerance), subspace.mean - centring.origin, 0)
    table = put([shift, centring.gain, offset, subspace.counted, level, tolerance])

    if not len(subspace.axes):
        return DeviceSubspace(scoring, table, launches.NULL, None)
    axes = np.pad(subspace.axes, [(0, -n_scores % pack), (0, 0)])
    if is_narrow(scoring.matrix):
        return DeviceSubspace(scoring, table, put(axes.reshape(-1, pack, n_columns).transpose(0, 2, 1)), None)
    return DeviceSubspace(scoring, table, launches.NULL, put(axes))


def measure(feeder: Feeder, values: Matrix, subspace: DeviceSubspace, out: Array) -> bool:
    """As `Backend.distances`."""
    matrix = subspace.scoring.matrix
    n_columns, n_scores = matrix.shape

    def write(rows: Array, result: Array, not_finite: Array) -> None:
        scores = cupy.empty((len(rows), n_scores), matrix.dtype)
        _project_piece(feeder.card, rows, subspace.scoring, scores, not_finite)
        fitted = launches.NULL if subspace.axes is None else blas.product(scores, subspace.axes)
        launches.distances(rows, subspace.table, scores, subspace.packed_axes, fitted, result.T, not_finite)

    scratch_per_row = (n_scores + (0 if is_narrow(matrix) else n_columns)) * matrix.itemsize
    return _map_pieces(feeder, values, write, scratch_per_row, out.T)
