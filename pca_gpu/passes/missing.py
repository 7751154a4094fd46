"""Finding, dropping and filling the missing cells (NaN) of a block, on whichever device holds it.

A column with no value at all, such as land in a field of the sea, is *empty*. It becomes zeros, which hold no gap.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse

from pca_gpu.backends.base import Backend
from pca_gpu.core.arrays import (
    TINY,
    Array,
    Block,
    Floats,
    Mask,
    Matrix,
    float_dtype,
    is_sparse,
    namespace,
    rows_at,
    to_dense,
    to_host,
    unpacked,
)
from pca_gpu.core.errors import NotFiniteError
from pca_gpu.core.moments import FLOAT64_NOISE, Moments
from pca_gpu.core.totals import Observed
from pca_gpu.sources.base import Source
from pca_gpu.sources.wrappers import first_row

CHOICES = (
    "Pass missing='drop' to leave out incomplete rows, 'mean' to fill gaps with the column's mean, 'pairwise' to use "
    "each pair of cells that is there, or 'em' to estimate gaps from the other columns (--missing on the command line)."
)
ADVICE_CELLS = 1 << 22  # about so many are looked at to say which choice suits
FEW_ROWS = 0.05  # dropping so small a share of the rows loses little
PAIRWISE_FEATURES = 200  # with more, the pairwise matrix is costly, and noisier than an estimate of low rank
FIRST_ROWS = 8  # nearly every column that has values has one in these
SHIFT_ROWS = 64  # the first rows, whose mean is the first shift
MOST_CANCELLATION = 16  # the squares about the shift over those about the mean; more would cost a digit


def incomplete_rows(block: Block, source: Source, allow_nan: bool) -> Mask | None:
    """Which rows have a missing cell; None if none has. Infinity, or a NaN that is not allowed, is an error."""
    if block.values.dtype.kind != "f":
        return None
    block = replace(block, values=unpacked(block.values))
    suspects = rows_with_no_finite_sum(block.values)
    if not suspects.any():
        return None
    numbers = np.flatnonzero(suspects)
    rows = only_rows(block, suspects).values

    if refused := _first_refused_cell(rows, allow_nan):
        row, column = refused
        where = source.locate(first_row(source) + block.start + int(numbers[row]), column)
        if np.isnan(float(rows[row, column])):
            raise ValueError(f"Input contains NaN, a missing value, at {where}. {CHOICES} {_advice(block.values)}")
        raise infinity_at(where)

    # A sum of finite values can overflow too, so not every suspect has a gap.
    if issparse(rows):
        suspects[numbers] = _gap_counts(rows) > 0
    else:
        suspects[numbers] = to_host(namespace(rows).isnan(rows).any(axis=1))
    return suspects if suspects.any() else None


def infinity_at(where: str) -> ValueError:
    return ValueError(f"Input contains infinity at {where}. Replace it with a number, or with NaN if it is missing.")


def _advice(values: Matrix) -> str:
    """A sentence on the value of `missing` that suits rows like these."""
    n_features = values.shape[1]
    stride = 1 + values.shape[0] * n_features // ADVICE_CELLS
    gaps = np.isnan(to_dense(to_host(values[::stride])))
    is_empty = gaps.all(axis=0) & (len(gaps) > 1)
    incomplete = gaps[:, ~is_empty].any(axis=1).mean()
    if is_empty.any() and not incomplete:
        return "In these rows only whole columns are empty, which every choice leaves out, so 'drop' suits."
    if incomplete <= FEW_ROWS:
        return "Few of these rows have a gap, so 'drop' suits."
    suited = "pairwise" if n_features <= min(len(gaps), PAIRWISE_FEATURES) else "em"
    return f"{incomplete:.0%} of these rows have a gap, so {suited!r} suits."


def rows_with_no_finite_sum(values: Matrix) -> Mask:
    """Which rows may have a cell that is not finite. Their sums are the quickest sign of one."""
    xp = namespace(values)
    suits_blas = xp is np and values.dtype.itemsize >= 4
    with np.errstate(all="ignore"):
        sums = values @ np.ones(values.shape[1], values.dtype) if suits_blas else values.sum(axis=1)
    return ~to_host(xp.isfinite(sums))


def _first_refused_cell(rows: Matrix, allow_nan: bool) -> tuple[int, int] | None:
    """The row and the column of the first cell that is not allowed, if there is one."""
    xp = namespace(rows)
    cells = rows.data if issparse(rows) else rows
    refused = xp.isinf(cells) if allow_nan else ~xp.isfinite(cells)
    if not bool(refused.any()):
        return None
    place = int(xp.argmax(refused))
    if issparse(rows):
        return int(_row_of_entries(rows)[place]), int(rows.indices[place])
    return divmod(place, rows.shape[1])


def only_rows(block: Block, keep: Mask) -> Block:
    """A copy of the rows to `keep`."""
    values = rows_at(block.values, np.flatnonzero(keep))
    weights = None if block.weights is None else block.weights[keep]
    gaps = None if block.gaps is None else block.gaps[keep]
    return Block(values, block.start, weights, gaps=gaps, columns=block.columns, empty=block.empty)


def empty_rows(block: Block) -> Mask | None:
    """Which rows have every cell missing; None if none has."""
    n_cells = block.values.shape[1] - (0 if block.empty is None else block.empty.sum())
    empty = _gap_counts(unpacked(block.values)) == n_cells
    return empty if empty.any() else None


def filled(values: Matrix, fill: Floats) -> Matrix:
    """A float64 copy with each missing cell set to its column's `fill`."""
    values = unpacked(values)
    if issparse(values):
        data = np.where(np.isnan(values.data), fill[values.indices], values.data)
        return type(values)((data, values.indices, values.indptr), values.shape)
    xp = namespace(values)
    return xp.where(xp.isnan(values), xp.asarray(fill), values)


def _gap_counts(rows: Matrix) -> NDArray[np.intp]:
    if issparse(rows):
        return np.bincount(_row_of_entries(rows)[np.isnan(rows.data)], minlength=rows.shape[0])
    return to_host(namespace(rows).isnan(rows).sum(axis=1))


def _row_of_entries(rows: Matrix) -> NDArray[np.intp]:
    return np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))


def empty_columns(block: Block) -> Mask | None:
    """Which columns are missing in every row that counts; None if none is, or if no row counts."""
    if block.values.dtype.kind != "f" or not len(block) or (block.keep is not None and not block.keep.any()):
        return None
    counted = block if block.keep is None else only_rows(block, block.keep)
    if not _all_missing(next(counted.pieces(FIRST_ROWS)).values).any():
        return None
    empty = _all_missing(counted.values)
    return empty if empty.any() else None


def _all_missing(values: Matrix) -> Mask:
    values = unpacked(values)
    if issparse(values):  # a cell that is not stored is zero
        return np.bincount(values.indices[np.isnan(values.data)], minlength=values.shape[1]) == values.shape[0]
    return to_host(namespace(values).isnan(values).all(axis=0))


def zeroed(values: Matrix, columns: Mask) -> Matrix:
    """A copy of the same dtype with zeros in these columns."""
    values = unpacked(values)
    zero = values.dtype.type(0)
    if issparse(values):
        data = np.where(columns[values.indices], zero, values.data)
        return type(values)((data, values.indices, values.indptr), values.shape)
    xp = namespace(values)
    return xp.where(xp.asarray(columns), zero, values)


@dataclass(frozen=True)
class GappyColumns:
    """What is known of some columns, on the device. A column with no values at all is the constant 0."""

    moments: Moments  # with each gap filled by its column's mean
    weight: Array  # of each column's cells that are not missing
    n_gaps: Array


def observed(piece: Block, backend: Backend) -> Observed:
    """What the cells that are not missing show of each column, on the host."""
    found = measured_with_gaps(piece, backend)
    mean, squares, weight = map(to_host, (found.moments.mean, found.moments.squares, found.weight))
    return Observed(mean, weight, int(found.n_gaps.sum()), len(piece), piece.total_weight, squares)


def measured_with_gaps(piece: Block, backend: Backend) -> GappyColumns:
    """The columns' moments. They take one read, and another if the first rows turn out to be far from the rest."""
    shift = backend.xp.zeros(piece.values.shape[1])
    for rows in next(piece.pieces(SHIFT_ROWS)), piece, piece:
        found = _about(shift, rows, backend)
        moments = found.moments
        if rows is piece and bool((moments.offset**2 * found.weight <= MOST_CANCELLATION * moments.spread).all()):
            break
        # Rounded like the values, the mean of a constant column is that constant.
        shift = moments.mean.astype(float_dtype(piece.values.dtype)).astype(np.float64)
    return found


def _about(shift: Array, piece: Block, backend: Backend) -> GappyColumns:
    xp = backend.xp
    if is_sparse(piece.values):
        n_gaps, weight, sums, squares = backend.put(_sparse_sums(piece, to_host(shift)))
    else:
        n_gaps, weight, sums, squares = backend.observed_sums(piece, shift)
    if not bool(xp.isfinite(sums).all()):
        raise NotFiniteError
    offset = sums / xp.maximum(weight, TINY)
    # A filled cell lies on the mean, and so adds nothing to the squares about it.
    spread = squares - sums * offset
    noise = FLOAT64_NOISE * squares
    moments = Moments(len(piece), piece.total_weight, shift, offset, spread=spread, noise=noise, form="diagonal")
    return GappyColumns(moments, weight, n_gaps)


def _sparse_sums(piece: Block, shift: Floats) -> Floats:
    """`Backend.observed_sums` with no dense copy. A cell that is not stored is a zero that was observed."""
    rows = unpacked(piece.values)
    gaps = np.isnan(rows.data)
    weights = np.ones(len(gaps)) if piece.weights is None else piece.weights[_row_of_entries(rows)]
    deviations = np.where(gaps, 0, rows.data - shift[rows.indices])

    def by_column(terms: Array) -> Array:
        return np.bincount(rows.indices, terms, len(shift))

    is_full = by_column(None) == len(piece)  # the weight of its zeros must be 0, and not a rounding error
    zeros = np.where(is_full, 0, piece.total_weight - by_column(weights))
    sums = [by_column(weights * ~gaps * deviations**power) + zeros * (-shift) ** power for power in range(3)]
    return np.stack([by_column(gaps), *sums])
