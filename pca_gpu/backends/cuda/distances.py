"""Streaming rows to their distances: the scores as `project` forms them, then one more read for the residuals."""

from dataclasses import dataclass

import cupy
import numpy as np

from pca_gpu.backends.base import Backend
from pca_gpu.backends.cuda import blas, launches
from pca_gpu.backends.cuda.feeding import Feeder, Piece
from pca_gpu.backends.cuda.projection import is_narrow, project_piece
from pca_gpu.core.arrays import Array, Matrix, on_device
from pca_gpu.core.blocks import Block
from pca_gpu.core.maps import Affine, Subspace


@dataclass(frozen=True)
class DeviceSubspace:
    """A `Subspace` on the device, with zero components added to fill the last 16 bytes of each row's scores."""

    scoring: Affine
    table: Array  # what distances.cu knows of each column
    packed_axes: Array  # for the kernel's own product, or a null pointer
    axes: Array | None  # for cuBLAS instead


def upload(backend: Backend, subspace: Subspace, real: np.dtype) -> DeviceSubspace:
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
    not_finite = cupy.zeros(1, np.int32)
    matrix = subspace.scoring.matrix
    n_columns, n_scores = matrix.shape
    download_per_row = 0 if on_device(out) else len(out) * out.itemsize
    scratch_per_row = download_per_row + (n_scores + (0 if is_narrow(matrix) else n_columns)) * matrix.itemsize

    def measure_rows(piece: Piece) -> None:
        n_rows = len(piece.values)
        result = out[:, piece.rows] if on_device(out) else cupy.empty((len(out), n_rows), out.dtype)
        scores = cupy.empty((n_rows, n_scores), matrix.dtype)
        project_piece(feeder.card, piece.values, subspace.scoring, scores, not_finite)
        fitted = launches.NULL
        if subspace.axes is not None:
            fitted = cupy.empty((n_rows, n_columns), matrix.dtype)
            blas.multiply(scores, subspace.axes, fitted)
        launches.distances(piece.values, subspace.table, scores, subspace.packed_axes, fitted, result, not_finite)
        if not on_device(out):
            feeder.transfers.download(result, out[:, piece.rows])

    feeder.feed(Block(values), measure_rows, scratch_per_row, download_per_row)
    feeder.transfers.finish_downloads()
    return not not_finite.get()[0]
