"""What a model can make of each row."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pca_gpu.backends.base import Backend
from pca_gpu.core.arrays import Array, Floats, Matrix, beside, float_dtype, namespace
from pca_gpu.core.gap_rules import GapRule
from pca_gpu.core.maps import Affine
from pca_gpu.core.model import Model
from pca_gpu.core.options import Options
from pca_gpu.passes.incomplete import IncompleteRows
from pca_gpu.passes.preprocess import Preprocess
from pca_gpu.passes.steps import FillGaps, FindGaps, LeaveOutEmpty, Step, steps_for

ROUNDINGS = 16  # a row of scores that is within so many rounding errors of 0 has no direction


@dataclass(frozen=True)
class RowMap(ABC):
    """Gives a row of results for each row of input. It must pickle."""

    model: Model
    measures_distances = True  # rather than multiply by a matrix
    takes_empty_rows = False  # if not, a row with no cell at all gets NaN in place of `write_incomplete`

    @property
    @abstractmethod
    def n_columns(self) -> int: ...

    @abstractmethod
    def write(self, backend: Backend, values: Matrix, out: Array, careful: bool) -> bool:
        """Fill `out`, and say whether all of it is finite. If `careful`, compute in float64."""

    def takes_gaps(self, options: Options) -> bool:
        """Whether rows with gaps go to `write_incomplete`. Otherwise they get NaN, unless a step fills them."""
        return options.gaps.scores_from_other_cells

    def fills_with_means(self, options: Options) -> bool:
        return options.gaps.fills_with_means and not self.takes_gaps(options)

    @abstractmethod
    def write_incomplete(self, backend: Backend, values: Matrix, out: Array, rule: GapRule) -> None:
        """Fill `out` for rows with gaps, from the cells that they have."""

    def steps(self, options: Options, checks: bool) -> list[Step]:
        """The steps that the input goes through first."""
        fill: FillGaps | None = FillGaps(self.model.mean, fills_empty_rows=not self.measures_distances)
        empty = None if self.model.empty is None else LeaveOutEmpty(self.model.empty)
        preprocessing = self.model.preprocessing
        preprocess = Preprocess(preprocessing, self.model.bears_rounding) if preprocessing else None
        fill = fill if self.fills_with_means(options) else None
        return steps_for(options, fill=fill, checks=checks, empty=empty, preprocess=preprocess)

    def empty(self, n_rows: int, stored: np.dtype, xp: Any = np) -> Array:
        """Room for the results of rows stored in this dtype."""
        return xp.empty((n_rows, self.n_columns), float_dtype(stored))


@dataclass(frozen=True)
class Scores(RowMap):
    """Each row's coordinates along the components."""

    whiten: bool
    unshrink: bool = field(default=False, kw_only=True)
    unit_length: bool = field(default=False, kw_only=True)
    measures_distances = False

    @property
    def n_columns(self) -> int:
        return len(self.model.components)

    def affine(self, dtype: np.dtype) -> Affine:
        return self.model.projection(self.whiten, dtype)

    def write(self, backend: Backend, values: Matrix, out: Array, careful: bool) -> bool:
        affine = self.affine(np.dtype(np.float64) if careful else float_dtype(values.dtype))
        if not affine.matrix.size:
            out[...] = namespace(out).asarray(affine.bias)
            return False  # no product has looked at the input
        are_finite = backend.project(values, affine, out)
        self._rescale(out)
        return are_finite

    def write_incomplete(self, backend: Backend, values: Matrix, out: Array, rule: GapRule) -> None:
        rows = IncompleteRows(self.model, backend, values)
        placing = rows.least_squares() if rule.by_least_squares else rows.likeliest()
        if self.model.rank < self.n_columns:  # only the filled rows have scores on the null components
            self.write(backend, rows.in_data_units(placing), out, careful=True)
        else:
            out[...] = beside(out, placing.scores.T @ backend.put(self.from_plain_scores()))
            self._rescale(out)

    def from_plain_scores(self) -> Floats:
        """The matrix that gives these results from the scores on the components that have variance."""
        return np.diag(self.model.score_scale(self.whiten)[: self.model.rank])

    def _rescale(self, scores: Array) -> None:
        if self.unshrink:
            scores /= namespace(scores).asarray(self.model.shrinkage, scores.dtype)
        if self.unit_length:
            self._scale_to_unit_length(scores)

    @np.errstate(all="ignore")
    def _scale_to_unit_length(self, scores: Array) -> None:
        xp = namespace(scores)
        typical_length = 1.0 if self.whiten else float(self.model.explained_variance.sum()) ** 0.5
        scores /= typical_length or 1.0  # so that the squares of ordinary rows neither overflow nor underflow
        lengths = xp.sqrt((scores * scores).sum(axis=1))
        if (overflowed := xp.isinf(lengths)).any():
            scores[overflowed] /= xp.abs(scores[overflowed]).max(axis=1, keepdims=True)
            lengths = xp.sqrt((scores * scores).sum(axis=1))
        scores /= xp.where(lengths <= ROUNDINGS * np.finfo(scores.dtype).eps, np.inf, lengths)[:, None]


class Reconstruction(Scores):
    """The row, in the data's own units, that each row of scores stands for."""

    @property
    def n_columns(self) -> int:
        return len(self.model.mean)

    def affine(self, dtype: np.dtype) -> Affine:
        return self.model.reconstruction(self.whiten, dtype)

    def write(self, backend: Backend, values: Matrix, out: Array, careful: bool) -> bool:
        are_finite = super().write(backend, values, out, careful)
        undo_steps(self.model, out)
        return are_finite

    def takes_gaps(self, options: Options) -> bool:
        return False

    def steps(self, options: Options, checks: bool) -> list[Step]:
        """At most a search for gaps: the input is scores, which the data's steps do not apply to."""
        return [FindGaps(are_allowed=options.gaps.allows_gaps)] if checks else []


def undo_steps(model: Model, rows: Array) -> None:
    """Bring rows back to the input's terms, in place. Normalising and clipping cannot be undone."""
    if model.preprocessing and model.preprocessing.log1p:
        namespace(rows).expm1(rows, out=rows)
    if model.empty is not None:
        rows[:, np.flatnonzero(model.empty)] = np.nan
