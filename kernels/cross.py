"""The transpose of shifted rows times a matrix, in one read."""

import numpy as np

from .deviations import store_deviations
from .launch import aligned_empty, aligned_zeros, lanes, padded, rows_kernel
from .tiles import add_square

PANEL_ROWS = 121
PANEL_BYTES = 1 << 18
SWEEP_ROWS = 16


def new_total(n_features: int, strips: np.ndarray) -> np.ndarray:
    """A float64 matrix for `add_cross` to add to, with room for whole tiles."""
    n_strips, _, width = strips.shape
    return aligned_zeros((n_features + width, n_strips * width), np.float64)


def add_cross(values: np.ndarray, shift: np.ndarray, strips: np.ndarray, total: np.ndarray) -> None:
    """Add ``(values - shift).T @ matrix`` to `total`, for a matrix given as `project.strips_of` it."""
    width = lanes(strips.dtype)
    n_strips = min(-(-values.shape[1] // width), PANEL_BYTES // (PANEL_ROWS * width * strips.itemsize))
    _add_cross(values, padded(shift), strips, aligned_empty((n_strips, PANEL_ROWS, width), strips.dtype), total)


@rows_kernel
def _add_cross(x: np.ndarray, shift: np.ndarray, right: np.ndarray, panel: np.ndarray, total: np.ndarray) -> None:
    n_rows, n_features = x.shape
    n_strips, _, width = panel.shape
    strip, pitch = PANEL_ROWS * width, total.shape[1]
    sweep = SWEEP_ROWS if abs(x.strides[1]) <= abs(x.strides[0]) else PANEL_ROWS
    for first in range(0, n_rows, PANEL_ROWS):
        rows = min(PANEL_ROWS, n_rows - first)
        for left in range(0, n_features, n_strips * width):
            columns = range(left, min(n_features, left + n_strips * width), width)
            for i in range(0, rows, sweep):
                for s, column in enumerate(columns):
                    at = s * strip + i * width
                    store_deviations(x, first + i, min(sweep, rows - i), column, shift, panel, at, width)
            for s, column in enumerate(columns):
                for t in range(len(right)):
                    at, corner = (t * n_rows + first) * width, column * pitch + t * width
                    add_square(panel, s * strip, 1, width, right, at, rows, total, corner, pitch, width, x, 0, 0)
