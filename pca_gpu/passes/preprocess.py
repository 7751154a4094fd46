"""The step that normalises each row, takes logarithms and clips, in that order, on the device that does the arithmetic.

A missing cell stays missing, and counts as zero in its row's length or total.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array, issparse

from pca_gpu.backends.base import Backend
from pca_gpu.core.accuracy import in_float32_range
from pca_gpu.core.arrays import Array, Floats, Matrix, beside, float_dtype, is_sparse, namespace, on_device, to_host
from pca_gpu.core.blocks import Block
from pca_gpu.core.preprocessing import Preprocessing
from pca_gpu.passes.missing import zeroed
from pca_gpu.passes.steps import Step
from pca_gpu.passes.stored_cells import StoredCells, densified, stored_cells, with_columns_stored
from pca_gpu.sources.base import INDEX_BYTES, Source
from pca_gpu.sources.wrappers import first_row

PEARSON_THETA = 100  # counts with the mean m have the variance m + m² / theta (Lause, Berens and Kobak, 2021)

FLOAT64 = np.dtype(np.float64)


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
        asked = self.preprocessing
        rows = self._with_room(block)
        matrix = self._in_one_kernel(rows, block, source) if on_device(rows) else None
        if matrix is None:
            matrix = self._step_by_step(stored_cells(rows), block, source)
        if block.empty is not None and asked.n_learning_passes:  # those are the steps that can move a zero
            matrix = zeroed(matrix, block.empty)
        return replace(block, values=matrix)

    def _in_one_kernel(self, rows: Matrix, block: Block, source: Source) -> Matrix:
        """The rows after all the steps, in one pass over a GPU's memory. None if a value needs a closer look."""
        from pca_gpu.backends.cuda.launches import preprocessed

        learned = self.preprocessing.learned
        by_feature = {"shares": learned.shares, "low": learned.low, "high": learned.high}
        parts = {name: whole[block.columns or slice(None)] for name, whole in by_feature.items() if whole is not None}
        if learned.row_sizes is not None:
            parts["row_sizes"] = learned.row_sizes[first_row(source) + block.start :][: len(block)]
        return preprocessed(rows, self.preprocessing.knowing(**parts), self._real(rows.dtype), PEARSON_THETA)

    def _step_by_step(self, cells: StoredCells, block: Block, source: Source) -> Matrix:
        asked = self.preprocessing
        real = self._real(cells.values.dtype)
        if asked.normalize is None:
            check_cells(cells, block, source, asked)
            values = cells.values.astype(real)
        else:
            values = self._normalized(cells, real, block, source)

        xp = namespace(values)
        if asked.log1p:
            xp.log1p(values, out=values)
        if asked.learned.low is not None and asked.learned.high is not None:
            xp.maximum(values, cells.by_column(_like(values, asked.learned.low, block)), out=values)
            xp.minimum(values, cells.by_column(_like(values, asked.learned.high, block)), out=values)
        return cells.matrix(values)

    def _real(self, stored: np.dtype) -> np.dtype:
        return float_dtype(stored) if self.may_round else FLOAT64

    def _with_room(self, block: Block) -> Matrix:
        """The rows, with a cell for each zero that will not stay zero."""
        if not is_sparse(block.values):
            return block.values
        if self.preprocessing.normalize == "pearson":
            return densified(block.values)
        moved = np.flatnonzero(self._clips_zero[block.columns or slice(None)])
        if not len(moved):
            return block.values
        return with_columns_stored(block.values, moved) if issparse(block.values) else densified(block.values)

    @cached_property
    def _clips_zero(self) -> Array:
        """For each column. Zeros that lie over `clip` deviations from its mean must be few, so it is nearly full."""
        low = self.preprocessing.learned.low
        high = self.preprocessing.learned.high
        return np.empty(0, bool) if low is None or high is None else (low > 0) | (high < 0)

    def _normalized(self, cells: StoredCells, real: np.dtype, block: Block, source: Source) -> Array:
        asked = self.preprocessing
        if asked.learned.row_sizes is None:
            sizes, is_ordinary = row_sizes(cells, real, block, source, asked)
        else:  # the pass that measured them has checked the cells too
            known = asked.learned.row_sizes[first_row(source) + block.start :][: len(block)]
            sizes = beside(cells.values, known)
            is_ordinary = in_float32_range(known)
        real = real if is_ordinary else FLOAT64
        if asked.normalize == "pearson":
            return self._residuals(cells.values, sizes.astype(real), block)
        xp = namespace(sizes)
        target = {"l2": 1.0, "total": asked.learned.total}.get(asked.normalize, asked.normalize)  # type: ignore[arg-type]
        factors = xp.where(sizes > 0, target / sizes, 0.0).astype(real)
        return xp.multiply(cells.values, cells.by_row(factors), dtype=real)

    def _residuals(self, counts: Array, totals: Array, block: Block) -> Array:
        xp = namespace(counts)
        learned = self.preprocessing.learned
        assert learned.shares is not None
        assert learned.limit is not None
        expected = totals[:, None] * _like(totals, learned.shares, block)
        residuals = xp.subtract(counts, expected, dtype=expected.dtype)
        variances = expected / PEARSON_THETA
        variances += 1
        variances *= expected
        variances += np.finfo(expected.dtype).tiny  # so that a zero where none is expected gives 0
        residuals /= xp.sqrt(variances, out=variances)
        xp.maximum(residuals, -learned.limit, out=residuals)
        return xp.minimum(residuals, learned.limit, out=residuals)


class _OnSample(Preprocess):
    """A sample cannot say where a bad cell is, so it leaves that to the pass."""

    def __call__(self, block: Block, source: Source) -> Block:
        is_bad = np.isinf(block.values) | ((block.values < 0) & self.preprocessing.takes_counts)
        return super().__call__(replace(block, values=block.values[~is_bad.any(axis=1)]), source)


def _like(values: Array, by_feature: Floats, block: Block) -> Array:
    """The part of a vector that is for the block's columns, on the device and in the dtype of `values`."""
    return beside(values, by_feature[block.columns or slice(None)].astype(values.dtype))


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
    # A gap or an infinity shows in the sizes. A length of zero may be that of squares which underflowed.
    if in_float32_range(sizes, allows_zero=not is_length) and not (asked.takes_counts and _has_negatives(cells)):
        return sizes, True
    check_cells(cells, block, source, asked)
    sizes = sizes_of(xp.where(xp.isnan(cells.values), 0, cells.values).astype(FLOAT64, copy=False))
    if not bool(xp.isfinite(sizes).all()):
        raise ValueError("The values are too large to normalise in float64. Divide the data by a constant.")
    return sizes, in_float32_range(sizes)


def check_cells(cells: StoredCells, block: Block, source: Source, asked: Preprocessing) -> None:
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
        raise ValueError(f"Input contains infinity at {where}. Replace it with a number, or with NaN if it is missing.")
    step = "log1p=True" if asked.normalize in (None, "l2") else f"normalize={asked.normalize!r}"
    raise ValueError(
        f"Input contains a negative count, {entries.data[place]:g}, at {where}. {step} is for raw counts: "
        "pass those, or leave it out if the data has been scaled already."
    )


def _has_negatives(cells: StoredCells) -> bool:
    return bool(cells.values.size) and bool(cells.values.min() < 0)


def _are_refused(xp: Array, values: Array, asked: Preprocessing) -> Array:
    return xp.isinf(values) | (values < 0) if asked.takes_counts else xp.isinf(values)
