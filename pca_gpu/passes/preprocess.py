"""The step that normalises each row, takes logarithms and clips, in that order, on the device that does the arithmetic.

A missing cell stays missing, and counts as zero in its row's length or total.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import coo_array, csr_array, issparse

from pca_gpu.backends.base import Backend
from pca_gpu.core.accuracy import in_float32_range
from pca_gpu.core.arrays import (
    Array,
    Block,
    Floats,
    Matrix,
    beside,
    float_dtype,
    is_sparse,
    namespace,
    on_device,
    to_host,
    unpacked,
)
from pca_gpu.core.preprocessing import Learned, Preprocessing
from pca_gpu.passes.missing import infinity_at, zeroed
from pca_gpu.passes.steps import Step
from pca_gpu.sources.base import INDEX_BYTES, Source
from pca_gpu.sources.wrappers import first_row

PEARSON_THETA = 100  # counts with the mean m have the variance m + m² / theta (Lause, Berens and Kobak, 2021)
DOT_TERMS = 1024  # BLAS spreads them over its lanes, which keeps float32's digits; more are added up in float64
FLOAT64 = np.dtype(np.float64)


class StoredCells:
    """The cells of a dense block, as `values`. Subclasses do the same for the entries of a sparse one."""

    def __init__(self, values: Array) -> None:
        self.values = values

    def by_row(self, vector: Array) -> Array:
        """A value for each row, spread so that it lines up with the cells."""
        return vector[:, None]

    def by_column(self, vector: Array) -> Array:
        return vector

    def row_sums(self, values: Array, squared: bool) -> Array:
        """The sum of each row of an array like `values`, or of its squares, in float64."""
        if not squared or on_device(values):
            return (values * values if squared else values).sum(axis=1, dtype=np.float64)
        if not values.flags.c_contiguous:
            return np.einsum("ij,ij->i", values, values, dtype=np.float64)
        parts = (values[:, first : first + DOT_TERMS] for first in range(0, values.shape[1], DOT_TERMS))
        return sum((np.vecdot(part, part) for part in parts), np.zeros(len(values)))

    def matrix(self, values: Array) -> Matrix:
        """The block, with these in its cells."""
        return values


class _HostSparse(StoredCells):
    def __init__(self, rows: Any) -> None:
        self._rows = rows
        self._lengths = np.diff(rows.indptr)
        self.values = rows.data[: rows.indptr[-1]]

    def by_row(self, vector: Array) -> Array:
        return np.repeat(vector, self._lengths)

    def by_column(self, vector: Array) -> Array:
        return vector.take(self._rows.indices[: len(self.values)])

    def row_sums(self, values: Array, squared: bool) -> Array:
        sums = np.zeros(len(self._lengths))
        filled = self._lengths > 0
        starts = self._rows.indptr[:-1][filled]
        sums[filled] = np.add.reduceat(values * values if squared else values, starts, dtype=np.float64)
        return sums

    def matrix(self, values: Array) -> Matrix:
        rows = csr_array(self._rows.shape, dtype=values.dtype)  # built from the parts, SciPy would copy small views
        rows.data = values
        rows.indices = self._rows.indices[: len(values)]
        rows.indptr = self._rows.indptr
        return rows


class _DeviceSparse(StoredCells):
    def __init__(self, rows: Any) -> None:
        self._rows = rows
        self.values = rows.entries

    def by_row(self, vector: Array) -> Array:
        xp = namespace(vector)
        return vector[xp.searchsorted(self._rows.row_starts[1:], xp.arange(len(self.values)), side="right")]

    def by_column(self, vector: Array) -> Array:
        return vector[self._rows.columns]

    def row_sums(self, values: Array, squared: bool) -> Array:
        return self.matrix(values).row_sums(squared)

    def matrix(self, values: Array) -> Matrix:
        rows = self._rows
        return type(rows)(values, rows.columns, rows.row_starts, rows.shape[1])


def stored_cells(matrix: Matrix) -> StoredCells:
    if not is_sparse(matrix):
        return StoredCells(unpacked(matrix))
    return _HostSparse(matrix) if issparse(matrix) else _DeviceSparse(matrix.trimmed())


def _with_columns_stored(rows: Any, columns: Array) -> Matrix:
    """Sparse host rows in which these columns have an entry in every row, even where that is zero."""
    n_rows, n_columns = rows.shape
    found = rows.tocoo()
    zeros = np.zeros(n_rows * len(columns), rows.dtype)
    row_numbers = np.concatenate([found.row, np.repeat(np.arange(n_rows, dtype=found.row.dtype), len(columns))])
    column_numbers = np.concatenate([found.col, np.tile(columns.astype(found.col.dtype), n_rows)])
    return csr_array((np.concatenate([found.data, zeros]), (row_numbers, column_numbers)), (n_rows, n_columns))


@dataclass(frozen=True)
class Preprocess(Step):
    """Carries out a model's `normalize`, `log1p` and `clip`."""

    preprocessing: Preprocessing
    may_round: bool  # whether float32 and narrower floats may give float32, or else all results are float64
    copies = True

    @property
    def counts_rows(self) -> bool:  # type: ignore[override]
        return self.preprocessing.learned.row_sizes is not None

    def for_samples(self) -> Step | None:
        learned = self.preprocessing.learned
        if self.preprocessing.normalize in ("total", "pearson") and learned.total is learned.shares is None:
            return None  # a plan is being made before any pass
        return _OnSample(self.preprocessing.knowing(row_sizes=None), self.may_round)

    def row_bytes(self, source: Source) -> float:
        cell_bytes = self._real(source.dtype).itemsize
        if source.density is None or self.preprocessing.normalize == "pearson":
            return source.n_features * cell_bytes
        return source.n_features * source.density * (cell_bytes + INDEX_BYTES)

    def placed(self, block: Block, backend: Backend) -> Block:
        if backend.name == "cpu" or not issparse(block.values) or 0 in block.values.shape:
            return replace(block, values=backend.put(block.values))
        (uploaded,) = backend.keep([block], len(block), block.values.dtype, dense=False)
        return replace(block, values=uploaded.values)

    @np.errstate(all="ignore")
    def __call__(self, block: Block, source: Source) -> Block:
        if 0 in block.values.shape:
            return block
        asked = self._for_block(block, source)
        rows = _with_room(block.values, asked)
        real = self._real(rows.dtype)
        matrix = None
        if on_device(rows):  # one kernel does all the steps, unless a value needs a closer look
            from pca_gpu.backends.cuda.launches import preprocessed

            matrix = preprocessed(rows, asked, real, PEARSON_THETA)
        if matrix is None:
            matrix = _step_by_step(stored_cells(rows), real, block, source, asked)
        if block.empty is not None and asked.n_learning_passes:  # those are the steps that can move a zero
            matrix = zeroed(matrix, block.empty)
        return replace(block, values=matrix)

    def _for_block(self, block: Block, source: Source) -> Preprocessing:
        """The preprocessing, with the statistics of only this block's columns and rows."""
        learned = self.preprocessing.learned
        by_feature = {"shares": learned.shares, "low": learned.low, "high": learned.high}
        parts = {name: whole[block.columns or slice(None)] for name, whole in by_feature.items() if whole is not None}
        if learned.row_sizes is not None:
            parts["row_sizes"] = learned.row_sizes[first_row(source) + block.start :][: len(block)]
        return self.preprocessing.knowing(**parts) if parts else self.preprocessing

    def _real(self, stored: np.dtype) -> np.dtype:
        return float_dtype(stored) if self.may_round else FLOAT64


class _OnSample(Preprocess):
    """A sample cannot say where a bad cell is, so it leaves that to the pass."""

    def __call__(self, block: Block, source: Source) -> Block:
        is_bad = np.isinf(block.values) | ((block.values < 0) & self.preprocessing.takes_counts)
        return super().__call__(replace(block, values=block.values[~is_bad.any(axis=1)]), source)


def _with_room(rows: Matrix, asked: Preprocessing) -> Matrix:
    """The rows, with a cell for each zero that will not stay zero."""
    if not is_sparse(rows):
        return rows
    if asked.normalize != "pearson":
        low = asked.learned.low
        high = asked.learned.high
        # Zeros that lie over `clip` deviations from a column's mean must be few, so such a column is nearly full.
        if low is None or high is None or not len(moved := np.flatnonzero((low > 0) | (high < 0))):
            return rows
        if issparse(rows):
            return _with_columns_stored(rows, moved)
    return rows.toarray() if issparse(rows) else rows.dense()


def _step_by_step(cells: StoredCells, real: np.dtype, block: Block, source: Source, asked: Preprocessing) -> Matrix:
    if asked.normalize is None:
        _check_cells(cells, block, source, asked)
        values = cells.values.astype(real)
    else:
        values = _normalized(cells, real, block, source, asked)

    xp = namespace(values)
    if asked.log1p:
        xp.log1p(values, out=values)
    if asked.learned.low is not None and asked.learned.high is not None:
        xp.maximum(values, cells.by_column(_like(values, asked.learned.low)), out=values)
        xp.minimum(values, cells.by_column(_like(values, asked.learned.high)), out=values)
    return cells.matrix(values)


def _normalized(cells: StoredCells, real: np.dtype, block: Block, source: Source, asked: Preprocessing) -> Array:
    known = asked.learned.row_sizes
    if known is None:
        sizes, is_ordinary = row_sizes(cells, real, block, source, asked)
    else:  # the pass that measured them has checked the cells too
        sizes = beside(cells.values, known)
        is_ordinary = in_float32_range(known)
    real = real if is_ordinary else FLOAT64
    if asked.normalize == "pearson":
        return _pearson_residuals(cells.values, sizes.astype(real), asked.learned)
    xp = namespace(sizes)
    target = {"l2": 1.0, "total": asked.learned.total}.get(asked.normalize, asked.normalize)  # type: ignore[arg-type]
    factors = xp.where(sizes > 0, target / sizes, 0.0).astype(real)
    return xp.multiply(cells.values, cells.by_row(factors), dtype=real)


def _pearson_residuals(counts: Array, totals: Array, learned: Learned) -> Array:
    xp = namespace(counts)
    assert learned.shares is not None
    assert learned.limit is not None
    expected = totals[:, None] * _like(totals, learned.shares)
    residuals = xp.subtract(counts, expected, dtype=expected.dtype)
    variances = expected / PEARSON_THETA
    variances += 1
    variances *= expected
    variances += np.finfo(expected.dtype).tiny  # so that a zero where none is expected gives 0
    residuals /= xp.sqrt(variances, out=variances)
    xp.maximum(residuals, -learned.limit, out=residuals)
    return xp.minimum(residuals, learned.limit, out=residuals)


def _like(values: Array, vector: Floats) -> Array:
    """The vector on the device and in the dtype of `values`."""
    return beside(values, vector.astype(values.dtype))


@np.errstate(all="ignore")
def row_sizes(
    cells: StoredCells, real: np.dtype, block: Block, source: Source, asked: Preprocessing
) -> tuple[Array, bool]:
    """The sizes in float64, on the cells' device, and whether float32 can normalise by them."""
    xp = namespace(cells.values)
    is_length = asked.normalize == "l2"

    def sizes_of(values: Array) -> Array:
        sums = cells.row_sums(values, squared=is_length)
        return xp.sqrt(sums) if is_length else sums

    sizes = sizes_of(cells.values.astype(real, copy=False) if is_length else cells.values)
    has_negatives = asked.takes_counts and cells.values.size and bool(cells.values.min() < 0)
    # A gap or an infinity shows in the sizes. A length of zero may be that of squares which underflowed.
    if in_float32_range(sizes, allows_zero=not is_length) and not has_negatives:
        return sizes, True
    _check_cells(cells, block, source, asked)
    sizes = sizes_of(xp.where(xp.isnan(cells.values), 0, cells.values).astype(FLOAT64, copy=False))
    if not bool(xp.isfinite(sizes).all()):
        raise ValueError("The values are too large to normalise in float64. Divide the data by a constant.")
    return sizes, in_float32_range(sizes)


def _check_cells(cells: StoredCells, block: Block, source: Source, asked: Preprocessing) -> None:
    """Refuse an infinity, which clipping would hide, and a negative count."""
    xp = namespace(cells.values)
    if not bool(_are_refused(xp, cells.values, asked).any()):
        return
    stored = to_host(block.values)
    entries = coo_array(stored.astype(FLOAT64))
    place = int(np.argmax(_are_refused(np, entries.data, asked)))
    row = first_row(source) + block.start + int(entries.row[place])
    where = source.locate(row, int(entries.col[place]) + (block.columns.start if block.columns else 0))
    if np.isinf(entries.data[place]):
        raise infinity_at(where)
    step = "log1p=True" if asked.normalize in (None, "l2") else f"normalize={asked.normalize!r}"
    raise ValueError(
        f"Input contains a negative count, {entries.data[place]:g}, at {where}. {step} is for raw counts: "
        "pass those, or leave it out if the data has been scaled already."
    )


def _are_refused(xp: Array, values: Array, asked: Preprocessing) -> Array:
    return xp.isinf(values) | (values < 0) if asked.takes_counts else xp.isinf(values)
