"""Column sums of shifted rows and of their squares, in float64."""

import numpy as np

from .deviations import Cells, store_deviations
from .launch import aligned_empty, lanes, padded, rows_kernel
from .operands import Rows, at
from .tiles import add_sums, is_row_major, weigh

# How much is read together. Row-major rows are each a stream for the prefetcher, which follows only so many.
ROW_MAJOR_ROWS = 12
ROW_MAJOR_CELLS = 4096  # short rows lie in one run, so more of them are taken
COLUMN_MAJOR_ROWS = 256


def column_sums(values: np.ndarray, shift: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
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
            store_deviations(x, Cells(first, rows, column), shift, Rows(at(strip, 0), width))
            if weighted:
                weigh(strip, rows, roots[first:])
            add_sums(at(strip, 0), rows, own_roots, at(sums, column), at(squares, column))
