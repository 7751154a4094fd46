"""Products with CSR rows whose indices are sorted and distinct. Everything is summed in float64."""

from typing import Any, NamedTuple

import numpy as np
from numba.core import cgutils

from .launch import aligned_zeros, jit, lanes, padded, round_up
from .operands import Pointer, Strided, at, operation
from .simd import VECTOR_BYTES, Vectors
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


def normal_product(
    rows: Any, matrix: np.ndarray, bias: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """``rows.T @ scores`` and the sums of the scores, which are ``(rows @ matrix + bias) * weights[:, None]``."""
    n_scores = len(bias)
    weights = np.ones(rows.shape[0]) if weights is None else weights
    out = aligned_zeros((rows.shape[1] + 1, _whole_vectors(n_scores)), np.float64)
    _normal_product(*csr_arrays(rows), weights=weights, matrix=_in_vectors(matrix), bias=padded(bias), out=out)
    return out[:-1, :n_scores], out[-1, :n_scores]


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
def _normal_product(
    data: np.ndarray,
    indices: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    matrix: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,  # with a last row for the sums of the scores
) -> None:
    pitch = out.shape[1]
    for row in range(len(weights)):
        entries = Entries(at(data, starts[row]), at(indices, starts[row]), starts[row + 1] - starts[row])
        for left in range(0, pitch, VECTOR_BYTES // out.itemsize):
            vectors = Strided(at(matrix, left), pitch)
            totals = Strided(at(out, left), pitch)
            _add_normal(entries, weights[row], vectors, at(bias, left), totals, at(out, out.size - pitch + left))


class Entries(NamedTuple):
    """The stored entries of one row."""

    values: Any
    columns: Any
    length: Any


@operation()
def _add_normal(
    builder: Any, row: Entries, weight: Any, matrix: Strided, bias: Pointer, out: Strided, score_sums: Pointer
) -> None:
    """`normal_product` for one row and one vector of its scores, which never leave their register."""
    simd = Vectors(bias)

    def entry(number: Any) -> tuple[Any, Any]:
        value = builder.fpext(builder.load(row.values.moved(number).address), bias.element)
        return simd.broadcast(value), builder.zext(builder.load(row.columns.moved(number).address), number.type)

    total = cgutils.alloca_once_value(builder, bias.load(simd.own))
    with cgutils.for_range(builder, row.length) as loop:
        value, column = entry(loop.index)
        simd.multiply_add(total, value, matrix.row(column).load(simd.own))
    scores = builder.fmul(builder.load(total), simd.broadcast(weight))
    simd.add_to(score_sums, scores)
    with cgutils.for_range(builder, row.length) as loop:
        value, column = entry(loop.index)
        simd.add_to(out.row(column), builder.fmul(value, scores))
