"""The kernels that treat each column on its own, in float64: sums, centring, and the sums and filling of gaps."""

import numpy as np

from .deviations import Cells, store_deviations
from .launch import aligned_empty, aligned_zeros, jit, lanes, odd_pitch, padded, rows_kernel
from .operands import Strided, at
from .simd import VECTOR_BYTES
from .tiles import add_sums, is_row_major, weigh

# How much is read together. Row-major rows are each a stream for the prefetcher, which follows only so many.
ROW_MAJOR_ROWS = 12
ROW_MAJOR_CELLS = 4096  # short rows lie in one run, so more of them are taken
COLUMN_MAJOR_ROWS = 256
# This many float64 deviations, 32 KB, wait in the first cache to be scaled or summed.
BUFFER_ROWS = 16
BUFFER_COLUMNS = 256


def column_sums(values: np.ndarray, shift: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The weighted column sums of ``values - shift``, and of its squares."""
    n_features = values.shape[1]
    strip_rows = max(ROW_MAJOR_ROWS, ROW_MAJOR_CELLS // n_features) if is_row_major(values) else COLUMN_MAJOR_ROWS
    shift = padded(shift)
    sums, squares = np.zeros((2, len(shift)))
    _column_sums(
        values,
        shift=shift,
        roots=np.ones(strip_rows) if weights is None else np.sqrt(weights),
        weighted=weights is not None,
        strip=aligned_empty((strip_rows, lanes(np.float64)), np.float64),
        sums=sums,
        squares=squares,
    )
    return sums[:n_features], squares[:n_features]


@rows_kernel
def _column_sums(
    x: np.ndarray,
    shift: np.ndarray,
    roots: np.ndarray,  # of the weights, or if there are none, ones for one strip
    weighted: bool,
    strip: np.ndarray,
    sums: np.ndarray,
    squares: np.ndarray,
) -> None:
    strip_rows, width = strip.shape
    for first in range(0, len(x), strip_rows):
        rows = min(strip_rows, len(x) - first)
        own_roots = at(roots, first if weighted else 0)
        for column in range(0, x.shape[1], width):
            store_deviations(x, Cells(first, rows, column), shift, Strided(at(strip, 0), width))
            if weighted:
                weigh(strip, rows, roots[first:])
            add_sums(at(strip, 0), rows, own_roots, at(sums, column), at(squares, column))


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
                store_deviations(x, Cells(first, rows, left + column), origin, Strided(at(buffer, column), pitch))
            # Indices that count from 0 spare Numba's test for negative ones, which would keep it from vectorising.
            offsets = offset[left:]
            gains = gain[left:]
            for i in range(rows):
                deviations = buffer[i]
                results = out[first + i][left:]
                for j in range(columns):
                    results[j] = (deviations[j] - offsets[j]) * gains[j]


def observed_sums(values: np.ndarray, shift: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Four rows: the number of NaNs, and the other cells' weight, sum of ``values - shift`` and sum of its squares."""
    out = np.zeros((4, values.shape[1]))
    buffer = aligned_zeros((BUFFER_ROWS, odd_pitch(BUFFER_COLUMNS, np.float64)), np.float64)
    _observed_sums(values, shift=padded(shift), weights=np.array(weights), buffer=buffer, out=out)
    return out


@rows_kernel
def _observed_sums(x: np.ndarray, shift: np.ndarray, weights: np.ndarray, buffer: np.ndarray, out: np.ndarray) -> None:
    n_rows, n_features = x.shape
    width = VECTOR_BYTES // buffer.itemsize
    pitch = buffer.shape[1]
    for first in range(0, n_rows, BUFFER_ROWS):
        rows = min(BUFFER_ROWS, n_rows - first)
        for left in range(0, n_features, BUFFER_COLUMNS):
            columns = min(BUFFER_COLUMNS, n_features - left)
            for column in range(0, columns, width):
                store_deviations(x, Cells(first, rows, left + column), shift, Strided(at(buffer, column), pitch))
            n_gaps = out[0][left:]
            counts = out[1][left:]
            sums = out[2][left:]
            squares = out[3][left:]
            for i in range(rows):
                deviations = buffer[i]
                weight = weights[first + i]
                for j in range(columns):
                    is_gap = np.isnan(deviations[j])
                    deviation = 0.0 if is_gap else deviations[j]
                    n_gaps[j] += is_gap
                    counts[j] += 0.0 if is_gap else weight
                    sums[j] += weight * deviation
                    squares[j] += weight * deviation * deviation


@jit
def fill_gaps(panel: np.ndarray, fill: np.ndarray) -> None:
    """Overwrite each NaN with its column's `fill`."""
    for i in range(len(panel)):
        for j in range(len(fill)):
            # With both loaded first, the choice is vectorised, where a branch would be mispredicted.
            value = panel[i, j]
            filler = fill[j]
            panel[i, j] = filler if np.isnan(value) else value
