"""Streaming rows through an affine map: scores from data, or data from scores."""

import cupy
import numpy as np

from pca_gpu.backends.base import Affine, Backend
from pca_gpu.backends.cuda import blas, launches
from pca_gpu.backends.cuda.card import Card
from pca_gpu.backends.cuda.feeding import Feeder, Piece, empty_panel
from pca_gpu.core.arrays import Array, Matrix, on_device
from pca_gpu.core.blocks import Block

NARROW_COLUMNS = 1024  # of longer rows, a piece holds too few to fill the GPU with a thread for every two


def upload(backend: Backend, affine: Affine, real: np.dtype) -> Affine:
    parts = (affine.shift, np.float64), (affine.matrix, real), (affine.bias, real)
    return Affine(*(backend.put(np.ascontiguousarray(*part)) for part in parts))


def project(feeder: Feeder, values: Matrix, affine: Affine, out: Array) -> bool:
    """As `Backend.project`, with `affine` from `upload`."""
    not_finite = cupy.zeros(1, np.int32)
    narrow = is_narrow(affine.matrix)
    download_per_row = 0 if on_device(out) else out.shape[1] * out.itemsize
    scratch_per_row = download_per_row + (0 if narrow else sum(affine.matrix.shape) * affine.matrix.itemsize)

    def map_rows(piece: Piece) -> None:
        result = out[piece.rows] if on_device(out) else cupy.empty((len(piece.values), out.shape[1]), out.dtype)
        project_piece(feeder.card, piece.values, affine, result, not_finite)
        if not on_device(out):
            feeder.transfers.download(result, out[piece.rows])

    feeder.feed(Block(values), map_rows, scratch_per_row, download_per_row)
    feeder.transfers.finish_downloads()
    return not not_finite.get()[0]


def is_narrow(matrix: Array) -> bool:
    """Whether memory, not arithmetic, sets the pace, so that one fused read beats cuBLAS and two more passes."""
    n_columns, n_results = matrix.shape
    side = launches.project_side(matrix.dtype)
    return n_columns <= side or (n_results <= 2 * side and n_columns <= NARROW_COLUMNS)


def project_piece(card: Card, values: Array, affine: Affine, result: Array, not_finite: Array) -> None:
    if is_narrow(affine.matrix):
        launches.narrow_project(values, affine.shift, affine.matrix, affine.bias, result, not_finite)
        return
    real = affine.matrix.dtype
    panel = empty_panel(values, len(values), real)
    products = result if real == result.dtype else cupy.empty(result.shape, real)
    launches.centre(card, values, affine.shift, panel=panel)
    blas.multiply(panel, affine.matrix, products)
    launches.add_bias(card, products, affine.bias, result, not_finite)
