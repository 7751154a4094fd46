"""Column sums of shifted rows and of their squares, in float64."""

import numpy as np

from .deviations import store_deviations
from .launch import aligned_empty, lanes, padded, rows_kernel
from .tiles import add_sums, weigh

ROWS_ACROSS, ROWS_DOWN = 12, 256  # read together, from row-major and from column-major data


def column_sums(values: np.ndarray, shift: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    n_features = values.shape[1]
    across = abs(values.strides[1]) <= abs(values.strides[0])
    rows = max(ROWS_ACROSS, 4096 // n_features) if across else ROWS_DOWN
    strip, shift = aligned_empty((rows, lanes(np.float64)), np.float64), padded(shift)
    sums, squares = np.zeros((2, len(shift)))
    roots = np.ones(rows) if weights is None else np.sqrt(weights)
    _column_sums(values, shift, roots, weights is not None, strip, sums, squares)
    return sums[:n_features], squares[:n_features]


@rows_kernel
def _column_sums(
    x: np.ndarray,
    shift: np.ndarray,
    roots: np.ndarray,
    weighted: bool,
    strip: np.ndarray,
    sums: np.ndarray,
    squares: np.ndarray,
) -> None:
    height, width = strip.shape
    for first in range(0, len(x), height):
        rows = min(height, len(x) - first)
        for column in range(0, x.shape[1], width):
            store_deviations(x, first, rows, column, shift, strip, 0, width)
            if weighted:
                weigh(strip, rows, roots[first:])
            add_sums(strip, 0, rows, roots, first if weighted else 0, sums, squares, column)
