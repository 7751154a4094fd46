"""One thread's products with dense rows, centred as they are read."""

import numpy as np

from pca_gpu.arrays import Array, Floats
from pca_gpu.backends.base import Centring
from pca_gpu.blocks import Block
from pca_gpu.kernels.cross import add_cross, new_total
from pca_gpu.kernels.project import project, strips_of

RUN_BYTES = 4 << 20  # of rows that are read twice, the second time from cache
RUN_ROWS = 121


def _split_mean(centring: Centring, dtype: np.dtype) -> tuple[Floats, Floats]:
    """A shift that `dtype` holds exactly, and what it leaves of the mean."""
    shift = centring.origin.astype(dtype).astype(np.float64)
    return shift, (centring.origin - shift) + centring.offset


def _centred(total: Floats, column_sums: Floats, rest: Floats, centring: Centring) -> Floats:
    product = total[: len(rest), : len(column_sums)]
    product -= rest[:, None] * column_sums
    product *= centring.gain[:, None]
    return product


def transposed_product(piece: Block, centring: Centring, matrix: Array) -> Floats:
    shift, rest = _split_mean(centring, matrix.dtype)
    if piece.weights is not None:
        matrix = (matrix * np.sqrt(piece.weights)[:, None]).astype(matrix.dtype)
    strips = strips_of(matrix)
    total = new_total(len(shift), strips)
    add_cross(piece.values, shift, strips, total)
    return _centred(total, matrix.sum(axis=0, dtype=np.float64), rest, centring)


def normal_product(piece: Block, centring: Centring, vectors: Array) -> Floats:
    shift, rest = _split_mean(centring, vectors.dtype)
    matrix = (vectors * centring.gain[:, None]).astype(vectors.dtype, copy=False)
    strips, bias = strips_of(matrix), -rest @ matrix
    total, column_sums = new_total(len(shift), strips), np.zeros(len(bias))
    for run in piece.pieces(RUN_ROWS * max(1, RUN_BYTES // (RUN_ROWS * piece.values[0].nbytes))):
        scores = np.empty((len(run), len(bias)), vectors.dtype)
        project(run.values, shift, strips, bias, scores)
        if run.weights is not None:
            scores *= run.weights[:, None]
        add_cross(run.values, shift, strips_of(scores), total)
        column_sums += scores.sum(axis=0, dtype=np.float64)
    return _centred(total, column_sums, rest, centring)
