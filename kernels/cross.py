"""The transpose of some scores times shifted rows, in one read. The scores may be worked out from those rows."""

from collections.abc import Callable

import numpy as np

from .deviations import Cells, store_deviations
from .launch import aligned_empty, aligned_zeros, ceil_div, lanes, padded, round_up, rows_kernel
from .operands import Factor, Product, Strided, Upcoming, at, at_byte
from .simd import TILE_ROWS, TILE_STRIPS, VECTOR_BYTES
from .tiles import DOT_COLUMNS, DOT_ROWS, add_dots, add_tile, is_gapless, is_row_major, second_strip

# The most rows in a panel, in multiples of DOT_ROWS. Given scores tend to be many, which repays a taller one.
NORMAL_PANEL_ROWS = 63
CROSS_PANEL_ROWS = 252
PANEL_BYTES = 1 << 22  # which keeps a panel of very wide rows in the last cache
# So much is read, and then multiplied into the scores while it is in the first cache.
ROWS_READ_TOGETHER = 6
STRIPS_READ_TOGETHER = 32


def new_total(count: int, n_features: int) -> np.ndarray:
    """A float64 matrix for `count` scores to add to, with room for whole tiles. Its last column gets their sums."""
    pitch = round_up(n_features, 2 * lanes(np.float32)) + lanes(np.float64)
    return aligned_zeros((round_up(count, TILE_ROWS), pitch), np.float64)


def add_cross(values: np.ndarray, shift: np.ndarray, scores: np.ndarray, total: np.ndarray) -> None:
    """Add ``scores.T @ (values - shift)`` to `total`."""
    in_whole_tiles = np.zeros((len(scores), len(total)), scores.dtype)
    in_whole_tiles[:, : scores.shape[1]] = scores
    _add_cross(
        values,
        shift=padded(shift),
        vectors=np.empty((0, 0, 0), scores.dtype),
        bias=np.empty(0),
        weights=np.empty(0),
        scores=in_whole_tiles,
        panel=_new_panel(CROSS_PANEL_ROWS, len(shift), scores.dtype),
        total=total,
    )


def normal_adder(shift: np.ndarray, vectors: np.ndarray, bias: np.ndarray) -> Callable[..., None]:
    """A function that does `add_cross` for the scores ``((values - shift) @ vectors + bias) * weights[:, None]``.

    That is the product with the matrix of the normal equations, which a Krylov step needs.
    """
    dtype = vectors.dtype
    width = lanes(dtype)
    n_features, n_scores = vectors.shape
    columns = np.zeros((round_up(n_features, width), round_up(n_scores, TILE_ROWS)), dtype)
    columns[:n_features, :n_scores] = vectors
    strips = aligned_empty((len(columns) // width, columns.shape[1], width), dtype)
    strips[...] = columns.reshape(len(strips), width, -1).swapaxes(1, 2)
    shift = padded(shift)
    bias = padded(bias)

    def add(values: np.ndarray, weights: np.ndarray | None, total: np.ndarray) -> None:
        _add_cross(
            values,
            shift=shift,
            vectors=strips,
            bias=bias,
            weights=np.array([] if weights is None else weights),
            scores=np.empty((len(values) + DOT_ROWS, len(total)), dtype),  # the last tile runs over
            panel=_new_panel(NORMAL_PANEL_ROWS, n_features, dtype),
            total=total,
        )

    return add


def _new_panel(most_rows: int, n_features: int, dtype: np.dtype) -> np.ndarray:
    n_rows = min(most_rows, round_up(1 + PANEL_BYTES // (n_features * dtype.itemsize), DOT_ROWS))
    return aligned_empty((ceil_div(n_features, lanes(dtype)), n_rows, lanes(dtype)), dtype)


@rows_kernel
def _add_cross(
    x: np.ndarray,
    shift: np.ndarray,
    vectors: np.ndarray,  # empty, like `bias`, if the scores are given
    bias: np.ndarray,
    weights: np.ndarray,  # empty if there are none
    scores: np.ndarray,
    panel: np.ndarray,
    total: np.ndarray,
) -> None:
    n_rows, n_features = x.shape
    n_strips, panel_rows, _ = panel.shape
    n_scores, total_pitch = total.shape
    width = VECTOR_BYTES // panel.itemsize  # in this form, a constant to the compiler
    strip_size = panel_rows * width
    together = ROWS_READ_TOGETHER if is_row_major(x) else panel_rows
    bytes_per_term = (
        ceil_div(x.strides[0] * TILE_ROWS, ceil_div(n_strips, TILE_STRIPS) * n_scores) if is_gapless(x) else 0
    )
    for first in range(0, n_rows, panel_rows):
        rows = min(panel_rows, n_rows - first)
        if len(bias):
            for i in range(first, first + rows):
                for j in range(n_scores):
                    scores[i, j] = bias[j]

        # Fill the panel, and add each part's products with the vectors to the scores.
        for left in range(0, n_strips, STRIPS_READ_TOGETHER):
            right = min(left + STRIPS_READ_TOGETHER, n_strips)
            for top in range(0, rows, together):
                height = min(together, rows - top)
                for s in range(left, right):
                    strip_rows = Strided(at(panel, s * strip_size + top * width), width)
                    store_deviations(x, Cells(first + top, height, s * width), shift, strip_rows)
                for lane in range(n_features - (right - 1) * width, width):  # junk that may not be finite
                    for i in range(top, top + height):
                        panel[right - 1, i, lane] = 0
                for j in range(0, vectors.shape[1], DOT_COLUMNS):
                    columns = Factor(at(vectors, (left * n_scores + j) * width), pitch=width, step=n_scores * width)
                    for i in range(top, top + height, DOT_ROWS):
                        deviations = Factor(at(panel, left * strip_size + i * width), pitch=width, step=strip_size)
                        tile = Strided(at(scores, (first + i) * n_scores + j), n_scores)
                        add_dots(deviations, columns, right - left, tile)

        for j in range(n_scores):
            score_sum = 0.0
            for i in range(first, first + rows):
                if len(weights):
                    scores[i, j] *= weights[i]
                score_sum += scores[i, j]
            total[j, -1] += score_sum

        # Add the scores' transpose times the panel to the total, while the rows of the next panel are fetched.
        next_byte = (first + rows) * x.strides[0]
        for s in range(0, n_strips, TILE_STRIPS):
            for j in range(0, n_scores, TILE_ROWS):
                transposed = Factor(at(scores, first * n_scores + j), pitch=1, step=n_scores)
                product = Product(transposed, at(panel, s * strip_size), rows, second_strip(n_strips - s, strip_size))
                upcoming = Upcoming(at_byte(x, next_byte), bytes_per_term)
                add_tile(product, Strided(at(total, j * total_pitch + s * width), total_pitch), upcoming)
                next_byte += rows * bytes_per_term
