"""`gram.add_gram` for few columns, with vectors that run down the columns, so that no lane is wasted on padding."""

import numpy as np

from .deviations import store_deviations
from .launch import aligned_zeros, lanes, padded, rows_kernel, whole
from .simd import VECTOR_BYTES
from .tiles import DOT_ROWS, DOTS, add_dots, add_sums

PANEL_VECTORS = 31  # of each column; an odd count keeps columns off each other's cache lines


def add_narrow_gram(
    values: np.ndarray, shift: np.ndarray, precision: str, gram: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    n_features, width = len(shift), lanes(precision)
    panel = aligned_zeros((whole(n_features, DOT_ROWS * DOTS), PANEL_VECTORS * width), precision)
    sums = np.zeros((2, n_features * width))
    _add_narrow_gram(values.T, padded(shift)[:, None], np.ones(PANEL_VECTORS), panel, sums[0], sums[1], gram)
    return tuple(sums.reshape(2, n_features, width).sum(axis=2))


@rows_kernel
def _add_narrow_gram(
    columns: np.ndarray,
    shift: np.ndarray,
    ones: np.ndarray,
    panel: np.ndarray,
    sums: np.ndarray,
    squares: np.ndarray,
    gram: np.ndarray,
) -> None:
    n_features, n_rows = columns.shape
    width, pitch, gram_pitch = VECTOR_BYTES // panel.itemsize, panel.shape[1], gram.shape[1]
    by_rows = columns.strides[0] == columns.itemsize and columns.strides[1] >= columns.itemsize
    whole_features = -(-n_features // 4) * 4 if by_rows else n_features
    for first in range(0, n_rows, pitch):
        rows = min(pitch, n_rows - first)
        count = -(-rows // width)
        for row in range(0, rows, width):
            # Row-major cells are read in fours, so run on into the next row while there is one.
            height = whole_features if first + row + width + 3 <= n_rows else n_features
            store_deviations(columns, 0, height, first + row, shift, panel, row, pitch)
        for i in range(n_features):
            for row in range(rows, count * width):
                panel[i, row] = 0
            add_sums(panel, i * pitch, count, ones, 0, sums, squares, i * width)
        for i in range(0, n_features, DOT_ROWS):
            for j in range(0, min(i + DOT_ROWS, n_features), DOTS):
                corner = i * gram_pitch + j
                add_dots(
                    panel, i * pitch, pitch, width, panel, j * pitch, pitch, width, count, gram, corner, gram_pitch
                )
