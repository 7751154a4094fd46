"""Rows, centred and scaled, as a dense panel."""

import numpy as np

from .deviations import Cells, store_deviations
from .launch import aligned_zeros, odd_pitch, padded, rows_kernel
from .operands import Rows, at
from .simd import VECTOR_BYTES

# This many float64 deviations, 32 KB, wait in the first cache to be scaled.
BUFFER_ROWS = 16
BUFFER_COLUMNS = 256


def centre(values: np.ndarray, origin: np.ndarray, offset: np.ndarray, gain: np.ndarray, precision: str) -> np.ndarray:
    """``((values - origin) - offset) * gain``, worked out in float64."""
    out = np.empty(values.shape, precision)
    buffer = aligned_zeros((BUFFER_ROWS, odd_pitch(BUFFER_COLUMNS, np.float64)), np.float64)
    _centre(values, origin=padded(origin), offset=padded(offset), gain=padded(gain), buffer=buffer, out=out)
    return out


@rows_kernel
def _centre(
    x: np.ndarray, origin: np.ndarray, offset: np.ndarray, gain: np.ndarray, buffer: np.ndarray, out: np.ndarray
) -> None:
    n_rows, n_features = x.shape
    width = VECTOR_BYTES // buffer.itemsize
    pitch = buffer.shape[1]
    for first in range(0, n_rows, BUFFER_ROWS):
        rows = min(BUFFER_ROWS, n_rows - first)
        for left in range(0, n_features, BUFFER_COLUMNS):
            columns = min(BUFFER_COLUMNS, n_features - left)
            for column in range(0, columns, width):
                store_deviations(x, Cells(first, rows, left + column), origin, Rows(at(buffer, column), pitch))
            # Indices that count from 0 spare Numba's test for negative ones, which would keep it from vectorising.
            offsets = offset[left:]
            gains = gain[left:]
            for i in range(rows):
                deviations = buffer[i]
                results = out[first + i][left:]
                for j in range(columns):
                    results[j] = (deviations[j] - offsets[j]) * gains[j]
