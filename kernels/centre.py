"""Rows, centred and scaled, as a dense panel."""

import numpy as np

from .deviations import store_deviations
from .launch import aligned_zeros, lanes, padded, rows_kernel

SWEEP_ROWS = 16
SWEEP_COLUMNS = 256


def centre(values: np.ndarray, origin: np.ndarray, offset: np.ndarray, gain: np.ndarray, precision: str) -> np.ndarray:
    """``((values - origin) - offset) * gain``, worked out in float64."""
    out = np.empty(values.shape, precision)
    sweep = aligned_zeros((SWEEP_ROWS, SWEEP_COLUMNS + lanes(np.float64)), np.float64)
    _centre(values, padded(origin), padded(offset), padded(gain), sweep, lanes(np.float64), out)
    return out


@rows_kernel
def _centre(
    x: np.ndarray,
    origin: np.ndarray,
    offset: np.ndarray,
    gain: np.ndarray,
    sweep: np.ndarray,
    width: int,
    out: np.ndarray,
) -> None:
    n_rows, n_features = x.shape
    for first in range(0, n_rows, SWEEP_ROWS):
        rows = min(SWEEP_ROWS, n_rows - first)
        for left in range(0, n_features, SWEEP_COLUMNS):
            columns = min(SWEEP_COLUMNS, n_features - left)
            for column in range(0, columns, width):
                store_deviations(x, first, rows, left + column, origin, sweep, column, sweep.shape[1])
            offsets, gains = offset[left:], gain[left:]
            for i in range(rows):
                deviations, results = sweep[i], out[first + i][left:]
                for j in range(columns):
                    results[j] = (deviations[j] - offsets[j]) * gains[j]
