"""Products with CSR rows whose indices are sorted and distinct. Everything is summed in float64."""

from typing import Any

import numpy as np

from .launch import aligned_zeros, jit, lanes, round_up
from .tiles import add_multiple

RUN_ENTRIES = 1 << 18  # the rows of one run stay in cache while each row of the Gram matrix visits them
RUN_ENTRIES_PER_COLUMN = 128  # at least, so that a run repays its visit to every row of the Gram matrix


def add_gram(rows: Any, weights: np.ndarray | None, gram: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Add to the lower triangle of `gram`, if given, and return the weighted column sums and sums of squares."""
    weights = np.ones(rows.shape[0]) if weights is None else weights
    n_features = rows.shape[1]
    sums, squares = np.zeros((2, n_features))
    _add_sums(*csr_arrays(rows), weights=weights, sums=sums, squares=squares)
    if gram is not None:
        run_entries = max(RUN_ENTRIES, RUN_ENTRIES_PER_COLUMN * n_features)
        _add_gram(*csr_arrays(rows), weights=weights, gram=gram, run_entries=run_entries)
    return sums, squares


def product(rows: Any, matrix: np.ndarray) -> np.ndarray:
    """``rows @ matrix``."""
    out = aligned_zeros((rows.shape[0], _whole_vectors(matrix.shape[1])), np.float64)
    _product(*csr_arrays(rows), _in_vectors(matrix), out)
    return out[:, : matrix.shape[1]]


def transposed_product(rows: Any, matrix: np.ndarray) -> np.ndarray:
    """``rows.T @ matrix``."""
    out = aligned_zeros((rows.shape[1], _whole_vectors(matrix.shape[1])), np.float64)
    _transposed_product(*csr_arrays(rows), _in_vectors(matrix), out)
    return out[:, : matrix.shape[1]]


def csr_arrays(rows: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The entries, their columns, and where each row starts, in dtypes for which the kernels are compiled."""
    data = rows.data if rows.dtype in (np.float32, np.float64) else rows.data.astype(np.float64)
    # Unsigned indices spare Numba's test for negative ones.
    indices = np.ascontiguousarray(rows.indices).view(f"u{rows.indices.itemsize}")
    return np.ascontiguousarray(data), indices, rows.indptr.astype(np.intp)


def _whole_vectors(n_columns: int) -> int:
    return round_up(n_columns, lanes(np.float64))


def _in_vectors(matrix: np.ndarray) -> np.ndarray:
    result = aligned_zeros((len(matrix), _whole_vectors(matrix.shape[1])), np.float64)
    result[:, : matrix.shape[1]] = matrix
    return result


@jit
def _add_sums(
    data: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
    squares: np.ndarray,
) -> None:
    for row in range(len(weights)):
        for entry in range(np.uintp(starts[row]), np.uintp(starts[row + 1])):
            value = weights[row] * data[entry]
            sums[indices[entry]] += value
            squares[indices[entry]] += value * data[entry]


@jit
def _add_gram(
    data: np.ndarray, indices: np.ndarray, starts: np.ndarray, weights: np.ndarray, gram: np.ndarray, run_entries: int
) -> None:
    # Visiting a run's entries column by column keeps one row of the Gram matrix in the first cache.
    first = 0
    while first < len(weights):
        last = min(len(weights), max(first + 1, np.searchsorted(starts, starts[first] + run_entries)))
        # Sort the entries by column, by counting.
        next_place = np.zeros(len(gram) + 1, np.intp)
        for entry in range(starts[first], starts[last]):
            next_place[np.intp(indices[entry]) + 1] += 1
        next_place = np.cumsum(next_place)
        by_column = np.empty((starts[last] - starts[first], 2), np.intp)
        for row in range(first, last):
            for entry in range(starts[row], starts[row + 1]):
                place = next_place[indices[entry]]
                by_column[place, 0] = row
                by_column[place, 1] = entry
                next_place[indices[entry]] += 1
        for place in range(len(by_column)):
            row = by_column[place, 0]
            entry = by_column[place, 1]
            column = indices[entry]
            value = weights[row] * data[entry]
            for other in range(np.uintp(starts[row]), np.uintp(entry + 1)):
                gram[column, indices[other]] += value * data[other]
        first = last


@jit
def _product(data: np.ndarray, indices: np.ndarray, starts: np.ndarray, matrix: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        for entry in range(np.uintp(starts[row]), np.uintp(starts[row + 1])):
            add_multiple(data[entry], matrix, indices[entry], out, row)


@jit
def _transposed_product(
    data: np.ndarray, indices: np.ndarray, starts: np.ndarray, matrix: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(matrix)):
        for entry in range(np.uintp(starts[row]), np.uintp(starts[row + 1])):
            add_multiple(data[entry], matrix, row, out, indices[entry])
