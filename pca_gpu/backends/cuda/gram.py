"""Adding one piece's Gram matrix and column sums to float64 totals. Only the lower triangle is sure to be filled."""

import cupy
import numpy as np

from pca_gpu.backends.base import Precision
from pca_gpu.backends.cuda import blas, launches
from pca_gpu.backends.cuda.card import Card
from pca_gpu.backends.cuda.feeding import Feeder, Piece, empty_panel
from pca_gpu.backends.cuda.launches import FLOAT32_TERMS, FLOAT64, ceil_div
from pca_gpu.backends.cuda.variants import real_for
from pca_gpu.core.arrays import Array
from pca_gpu.core.blocks import Block

STRIP_ROWS = 128  # of the Gram matrix, in one product: a multiple of cuBLAS's own tiles
MOST_STRIPS = 16


def product_dtype(card: Card, block: Block, precision: Precision) -> np.dtype:
    """`precision`, or float64 where the values need it or where it is no slower."""
    real = real_for(block.values.dtype, precision)
    return FLOAT64 if card.float64_slowdown == 1 and not _is_narrow(block, real) else real


def add_block(feeder: Feeder, block: Block, shift: Array, real: np.dtype, gram: Array, sums: Array) -> None:
    """Add the products of ``block - shift`` to `gram`, and its sums and squares to the two rows of `sums`."""
    n_columns = len(gram)
    if _is_narrow(block, real):
        add, scratch_per_row = _add_narrow, ceil_div(8 * (n_columns + 2) * n_columns, FLOAT32_TERMS)
    else:
        add, scratch_per_row = _add_wide, n_columns * real.itemsize
    feeder.feed(block, lambda piece: add(feeder.card, piece, shift, real, gram, sums), scratch_per_row)


def _is_narrow(block: Block, real: np.dtype) -> bool:
    # Weights come from the host, and that copy takes longer than the wide route's second read.
    return block.weights is None and block.values.shape[1] <= launches.narrow_limit(real)


def _add_narrow(card: Card, piece: Piece, shift: Array, real: np.dtype, gram: Array, sums: Array) -> None:
    slabs = launches.narrow_gram(card, piece.values, shift, real)
    launches.add_slabs(slabs[:, :-2], gram)
    launches.add_slabs(slabs[:, -2:], sums)


def _add_wide(card: Card, piece: Piece, shift: Array, real: np.dtype, gram: Array, sums: Array) -> None:
    """Multiply slabs of rows as a batch, which fills the GPU where one tall product cannot, a strip at a time."""
    n_rows, n_columns = piece.values.shape
    n_slabs = ceil_div(n_rows, max(FLOAT32_TERMS, 4 * n_columns) if real == FLOAT64 else FLOAT32_TERMS)
    slab_rows = ceil_div(n_rows, 4 * n_slabs) * 4
    strip_rows = min(n_columns, ceil_div(n_columns, MOST_STRIPS * STRIP_ROWS) * STRIP_ROWS)
    panel = empty_panel(piece.values, n_slabs * slab_rows, real)
    room = cupy.empty(n_slabs * strip_rows * n_columns, real)

    sum_slabs = launches.centre(card, piece.values, shift, roots=piece.roots, panel=panel, summed=True)
    launches.add_slabs(sum_slabs, sums)
    if len(panel) > n_rows:
        panel[n_rows:] = 0
    slabs = panel.reshape(n_slabs, slab_rows, n_columns)
    for top in range(0, n_columns, strip_rows):
        bottom = min(top + strip_rows, n_columns)
        products = room[: n_slabs * (bottom - top) * bottom].reshape(n_slabs, bottom - top, bottom)
        blas.multiply(slabs[:, :, top:bottom].transpose(0, 2, 1), slabs[:, :, :bottom], products)
        launches.add_slabs(products, gram[top:bottom, :bottom])
