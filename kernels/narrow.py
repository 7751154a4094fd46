"""`gram.add_gram` for few columns, with vectors that run down the columns, so that no lane is wasted on padding."""

import numpy as np

from .deviations import GROUP, Cells, store_deviations
from .launch import aligned_zeros, ceil_div, lanes, padded, round_up, rows_kernel
from .operands import Factor, Rows, at
from .simd import VECTOR_BYTES
from .tiles import DOT_COLUMNS, DOT_ROWS, add_dots, add_sums

PANEL_VECTORS = 31  # of each column; an odd count keeps columns off each other's cache lines


def add_narrow_gram(
    values: np.ndarray, shift: np.ndarray, precision: str, gram: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    n_features = len(shift)
    width = lanes(precision)
    sums, squares = by_lane = np.zeros((2, n_features, width))
    _add_narrow_gram(
        values.T,
        shift=padded(shift)[:, None],
        ones=np.ones(PANEL_VECTORS),
        panel=aligned_zeros((round_up(n_features, DOT_ROWS * DOT_COLUMNS), PANEL_VECTORS * width), precision),
        sums=sums,
        squares=squares,
        gram=gram,
    )
    return tuple(by_lane.sum(axis=2))


@rows_kernel
def _add_narrow_gram(
    columns: np.ndarray,  # the data, transposed
    shift: np.ndarray,
    ones: np.ndarray,  # in place of weights
    panel: np.ndarray,  # a row for each feature
    sums: np.ndarray,
    squares: np.ndarray,
    gram: np.ndarray,
) -> None:
    n_features, n_rows = columns.shape
    width = VECTOR_BYTES // panel.itemsize
    pitch = panel.shape[1]
    gram_pitch = gram.shape[1]
    # Row-major cells are read fastest in whole groups, so a read runs on into the next rows while there are some.
    row_major = columns.strides[0] == columns.itemsize and columns.strides[1] >= columns.itemsize
    in_whole_groups = round_up(n_features, GROUP) if row_major else n_features
    for first in range(0, n_rows, pitch):
        rows = min(pitch, n_rows - first)
        depth = ceil_div(rows, width)
        for row in range(0, rows, width):
            can_run_on = first + row + width + GROUP - 1 <= n_rows
            cells = Cells(0, in_whole_groups if can_run_on else n_features, first + row)
            store_deviations(columns, cells, shift, Rows(at(panel, row), pitch))
        for i in range(n_features):
            for row in range(rows, depth * width):
                panel[i, row] = 0
            add_sums(at(panel, i * pitch), depth, at(ones, 0), at(sums, i * width), at(squares, i * width))
        for i in range(0, n_features, DOT_ROWS):
            left = Factor(at(panel, i * pitch), pitch, step=width)
            for j in range(0, min(i + DOT_ROWS, n_features), DOT_COLUMNS):
                right = Factor(at(panel, j * pitch), pitch, step=width)
                add_dots(left, right, depth, Rows(at(gram, i * gram_pitch + j), gram_pitch))
