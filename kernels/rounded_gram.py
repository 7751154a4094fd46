"""`gram.add_gram` with the rows rounded to 16-bit integers, which multiply twice as fast as float32.

A run of rows is summed exactly in int32, the runs of a panel in float32, and the panels in float64.
"""

from typing import Any

import numpy as np
from numba.core import cgutils

from .deviations import Cells, store_deviations
from .launch import aligned_empty, aligned_zeros, ceil_div, lanes, padded, rows_kernel
from .operands import Factor, Pointer, Product, Strided, Upcoming, at, at_byte, operation
from .round_pairs import N_SUMS, Rounded, random_state, round_strip
from .simd import RUN_ROWS, TILE_STRIPS, Vectors
from .tiles import each_width, is_gapless, prefetch_tile, products_in_triangle, second_strip, tiles_of_square

PANEL_ROWS = 512  # so that the float64 total is seldom visited, and yet a strip stays in the first cache
WIDTH = lanes(np.float32)
TILE_WIDTH = TILE_STRIPS * WIDTH


def add_rounded_gram(values: np.ndarray, shift: np.ndarray, gram: np.ndarray, seed: int) -> np.ndarray:
    """Add to the lower triangle of a C-contiguous `gram`, and return the sums that round_pairs.py lists."""
    n_features = len(shift)
    n_strips = ceil_div(n_features, WIDTH)
    sums = np.zeros((N_SUMS, n_strips * WIDTH))
    _add_rounded_gram(
        values,
        shift=padded(shift),
        state=random_state(seed),
        strip=aligned_empty((PANEL_ROWS, WIDTH), np.float32),
        panel=aligned_empty((n_strips, PANEL_ROWS // 2 + 1, WIDTH), np.int32),  # odd, to spread over the cache's sets
        steps=aligned_empty((n_strips * WIDTH,), np.float64),
        squares=aligned_zeros((WIDTH, TILE_WIDTH), np.float32),
        sums=sums,
        gram=gram,
    )
    return sums[:, :n_features]


@rows_kernel
def _add_rounded_gram(
    x: np.ndarray,
    shift: np.ndarray,
    state: np.ndarray,
    strip: np.ndarray,  # of shifted rows, before they are rounded
    panel: np.ndarray,
    steps: np.ndarray,
    squares: np.ndarray,  # of the Gram matrix, for one panel
    sums: np.ndarray,
    gram: np.ndarray,
) -> None:
    n_rows, n_features = x.shape
    n_strips = len(panel)
    strip_size = panel.shape[1] * WIDTH
    pitch = gram.shape[1]
    bytes_per_term = ceil_div(2 * x.strides[0], products_in_triangle(n_strips)) if is_gapless(x) else 0
    for first in range(0, n_rows, len(strip)):
        rows = min(len(strip), n_rows - first)
        n_runs = ceil_div(rows, RUN_ROWS)
        depth = ceil_div(rows, 2)
        for i in range(rows, n_runs * RUN_ROWS):
            for lane in range(WIDTH):
                strip[i, lane] = 0

        # While this panel is multiplied, the rows of the next are fetched, a little with each term of each product.
        next_byte = (first + rows) * x.strides[0]
        for s in range(n_strips):
            top = s * WIDTH
            store_deviations(x, Cells(first, rows, top), shift, Strided(at(strip, 0), WIDTH))
            rounded = Rounded(at(panel, s * strip_size), at(steps, top), Strided(at(sums, top), sums.shape[1]))
            round_strip(at(strip, 0), n_runs, at(state, 0), rounded)
            transposed = Factor(at(panel, s * strip_size), pitch=1, step=WIDTH)
            height = min(WIDTH, n_features - top)
            for t in range(0, s + 1, TILE_STRIPS):
                left = t * WIDTH
                prefetch_tile(gram, top * pitch + left, WIDTH)
                product = Product(transposed, at(panel, t * strip_size), depth, second_strip(s + 1 - t, strip_size))
                _store_squares(product, at(squares, 0), Upcoming(at_byte(x, next_byte), bytes_per_term))
                next_byte += depth * bytes_per_term
                for column in range(left, min(left + TILE_WIDTH, top + WIDTH), WIDTH):
                    if column + WIDTH <= pitch:
                        totals = Strided(at(gram, top * pitch + column), pitch)
                        _add_scaled(at(squares, column - left), height, at(steps, top), at(steps, column), totals)
                    else:
                        for i in range(height):
                            for j in range(column, top + i + 1):
                                gram[top + i, j] += squares[i, j - left] * steps[top + i] * steps[j]


@operation()
def _store_squares(builder: Any, product: Product, out: Pointer, upcoming: Upcoming) -> None:
    """Write WIDTH rows of `product` as float32."""
    for simd in each_width(product):
        for rows in tiles_of_square(simd):
            totals = simd.tile_in_runs(product, rows, upcoming if rows.start == 0 else None)
            for row, total in zip(rows, totals, strict=True):
                out.moved(row, TILE_WIDTH).store(total)


@operation()
def _add_scaled(builder: Any, square: Pointer, n_rows: Any, row_steps: Pointer, steps: Pointer, out: Strided) -> None:
    """Add the first rows of `square` to `out`, with each entry times the steps of its row and of its column."""
    simd = Vectors(square)
    column_steps = steps.load(simd.float64)
    with cgutils.for_range(builder, n_rows) as loop:
        products = simd.to_float64(square.moved(loop.index, TILE_WIDTH).load(simd.own))
        units = builder.fmul(column_steps, simd.load_broadcast(row_steps.moved(loop.index)))
        simd.add_to(out.row(loop.index), builder.fmul(products, units))
