"""The transpose of some scores times shifted rows, in one read. The scores may be worked out from those rows."""

import numpy as np

from .deviations import store_deviations
from .launch import aligned_empty, aligned_zeros, lanes, padded, rows_kernel, whole
from .simd import TILE_ROWS, VECTOR_BYTES
from .tiles import DOT_ROWS, DOTS, add_dots, add_tile, is_gapless

NORMAL_ROWS, CROSS_ROWS = 63, 252  # in a panel, and multiples of DOT_ROWS; many scores repay a taller one
PANEL_BYTES = 1 << 22
SWEEP_ROWS, SWEEP_STRIPS = 6, 32


def new_total(count: int, n_features: int) -> np.ndarray:
    """A float64 matrix for `count` scores to add to, with room for whole tiles. Its last column gets their sums."""
    pitch = whole(n_features, 2 * lanes(np.float32)) + lanes(np.float64)
    return aligned_zeros((whole(count, TILE_ROWS), pitch), np.float64)


def add_cross(values: np.ndarray, shift: np.ndarray, scores: np.ndarray, total: np.ndarray) -> None:
    """Add ``scores.T @ (values - shift)`` to `total`."""
    wide = np.zeros((len(scores), len(total)), scores.dtype)
    wide[:, : scores.shape[1]] = scores
    vectors, bias = np.empty((0, 0, 0), scores.dtype), np.empty(0)
    _add_cross(
        values, padded(shift), vectors, bias, np.empty(0), wide, _panel(CROSS_ROWS, len(shift), scores.dtype), total
    )


class Normal:
    """`add_cross` for the scores ``((values - shift) @ vectors + bias) * weights[:, None]``."""

    def __init__(self, shift: np.ndarray, vectors: np.ndarray, bias: np.ndarray) -> None:
        width, (n_features, count) = lanes(vectors.dtype), vectors.shape
        columns = np.zeros((whole(n_features, width), whole(count, TILE_ROWS)), vectors.dtype)
        columns[:n_features, :count] = vectors
        self.strips = aligned_empty((len(columns) // width, columns.shape[1], width), vectors.dtype)
        self.strips[...] = columns.reshape(len(self.strips), width, -1).swapaxes(1, 2)
        self.shift, self.bias = padded(shift), padded(bias)

    def add(self, values: np.ndarray, weights: np.ndarray | None, total: np.ndarray) -> None:
        scores = np.empty((len(values) + DOT_ROWS, len(total)), self.strips.dtype)  # the last tile runs over
        weights = np.array([] if weights is None else weights)
        panel = _panel(NORMAL_ROWS, values.shape[1], scores.dtype)
        _add_cross(values, self.shift, self.strips, self.bias, weights, scores, panel, total)


def _panel(most_rows: int, n_features: int, dtype: np.dtype) -> np.ndarray:
    rows = min(most_rows, whole(1 + PANEL_BYTES // (n_features * dtype.itemsize), DOT_ROWS))
    return aligned_empty((-(-n_features // lanes(dtype)), rows, lanes(dtype)), dtype)


@rows_kernel
def _add_cross(
    x: np.ndarray,
    shift: np.ndarray,
    vectors: np.ndarray,
    bias: np.ndarray,
    weights: np.ndarray,
    scores: np.ndarray,
    panel: np.ndarray,
    total: np.ndarray,
) -> None:
    # Empty `vectors` and `bias` mean that the scores are given, and empty `weights` that there are none.
    n_rows, n_features = x.shape
    (n_strips, panel_rows, _), (count, pitch), width = panel.shape, total.shape, VECTOR_BYTES // panel.itemsize
    strip = panel_rows * width
    sweep = SWEEP_ROWS if abs(x.strides[1]) <= abs(x.strides[0]) else panel_rows
    stride = -(-x.strides[0] * TILE_ROWS // (n_strips * count)) if is_gapless(x) else 0
    for first in range(0, n_rows, panel_rows):
        rows = min(panel_rows, n_rows - first)
        for i in range(first, first + rows if len(bias) else 0):
            for j in range(count):
                scores[i, j] = bias[j]
        for left in range(0, n_strips, SWEEP_STRIPS):
            right = min(left + SWEEP_STRIPS, n_strips)
            for top in range(0, rows, sweep):
                height = min(sweep, rows - top)
                for s in range(left, right):
                    store_deviations(x, first + top, height, s * width, shift, panel, s * strip + top * width, width)
                for lane in range(n_features - (right - 1) * width, width):  # junk that may not be finite
                    for i in range(top, top + height):
                        panel[right - 1, i, lane] = 0
                for j in range(0, vectors.shape[1], DOTS):
                    for i in range(top, top + height, DOT_ROWS):
                        a, b, c = left * strip + i * width, (left * count + j) * width, (first + i) * count + j
                        add_dots(
                            panel, a, width, strip, vectors, b, width, count * width, right - left, scores, c, count
                        )
        for j in range(count):
            score_sum = 0.0
            for i in range(first, first + rows):
                if len(weights):
                    scores[i, j] *= weights[i]
                score_sum += scores[i, j]
            total[j, -1] += score_sum
        ahead = (first + rows) * x.strides[0]
        for s in range(n_strips):
            for j in range(0, count, TILE_ROWS):
                a, c = first * count + j, j * pitch + s * width
                add_tile(scores, a, 1, count, panel, s * strip, rows, total, c, pitch, 1, x, ahead, stride)
                ahead += rows * stride
