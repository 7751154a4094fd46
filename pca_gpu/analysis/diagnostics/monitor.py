"""The row map that measures T² and SPE, and judges them against their limits."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pca_gpu.analysis.diagnostics.incomplete_distances import GapSpread, RowDistances, spe_of, t2_of
from pca_gpu.analysis.diagnostics.limits import Limits, check_alpha, rounding_limit, spe_limit, t2_limit
from pca_gpu.analysis.diagnostics.subspace import subspace_of
from pca_gpu.backends.base import Backend
from pca_gpu.core.accuracy import Accuracy, accuracy_for
from pca_gpu.core.arrays import Array, Floats, Matrix, beside, float_dtype
from pca_gpu.core.gap_rules import GapRule
from pca_gpu.core.maps import Subspace
from pca_gpu.core.options import Options
from pca_gpu.core.variation import Variation
from pca_gpu.passes.incomplete import IncompleteRows
from pca_gpu.passes.missing import filled
from pca_gpu.passes.row_maps import RowMap

ALARMS = ("t2_alarm", "spe_alarm")
COLUMNS = ("t2", "spe", *ALARMS)


@dataclass(frozen=True)
class Monitor(RowMap):
    """The row map of a model's distances, for rows stored as `dtype`, and the judge of what they mean."""

    accuracy: Accuracy  # of the fit
    dtype: np.dtype
    alpha: float
    gaps: GapRule
    variation: Variation | None
    watches_constants: bool = True  # whether a constant column's move is an alarm, or only a part of the residual

    def __post_init__(self) -> None:
        check_alpha(self.alpha)

    @property
    def n_columns(self) -> int:
        return self.subspace().n_distances

    def subspace(self, careful: bool = False) -> Subspace:
        # A constant column has moved only if that shows both in these rows' dtype and in the fit's.
        fitted_step = float(np.finfo(np.float32 if self.accuracy.is_single else np.float64).eps)
        dtype = np.dtype(np.float64) if careful else float_dtype(self.dtype)
        resolution = max(self._storage_step, fitted_step) if self.watches_constants else None
        return subspace_of(self.model, dtype, resolution)

    def empty(self, n_rows: int, stored: np.dtype, xp: Any = np) -> Floats:
        """What `write` fills: float64, since squares outgrow float32, and by columns, as a frame keeps them."""
        return xp.empty((self.n_columns, n_rows)).T

    def write(self, backend: Backend, values: Matrix, out: Array, careful: bool) -> bool:
        return backend.distances(values, self.subspace(careful), out.T)

    def takes_gaps(self, options: Options) -> bool:
        return self.gaps.counts_incomplete_rows

    def write_incomplete(self, backend: Backend, values: Matrix, out: Array, rule: GapRule) -> None:
        self.write(backend, filled(values, self.model.mean), out, careful=True)  # which finds any drift
        for column, measured in self.from_other_cells(backend, values).items():
            out[:, column] = beside(out, measured.distances)

    def from_other_cells(self, backend: Backend, values: Matrix) -> dict[int, RowDistances]:
        """T² as column 0 and SPE as column 1, where they are not those of the rows filled with means."""
        keeps_t2 = self.gaps.scores_filled_rows  # so that it agrees with the scores
        if keeps_t2 and self.model.is_complete:
            return {}
        rows = IncompleteRows(self.model, backend, values)
        spread = GapSpread(rows)
        found = {} if keeps_t2 else {0: t2_of(rows, spread, self.variation)}
        if not self.model.is_complete:
            found[1] = spe_of(rows, spread, self.variation, self.subspace(careful=True).counted)
        return found

    @cached_property
    def limits(self) -> Limits:
        spe = spe_limit(self.model, self.variation, self.alpha)
        return Limits(t2_limit(self.model, self.variation, self.alpha), max(spe, self._rounding))

    @np.errstate(all="ignore")
    def judge(self, distances: Floats) -> dict[str, np.ndarray]:
        """The `COLUMNS` of these rows. A row that could not be measured is over both limits."""
        t2, spe, *drift = distances.T  # drift is the squared moves of the constant columns, if there are any
        t2_alarm = ~(t2 <= self.limits.t2)
        spe_alarm = ~(spe <= self.limits.spe)
        # A row far out along the components has rounding errors to match. An ordinary row's T² is about the rank.
        over_both = np.flatnonzero(spe_alarm & t2_alarm)
        rounding = t2[over_both] * (self._rounding / max(1, self.model.rank))
        spe_alarm[over_both[spe[over_both] < rounding]] = False
        if drift:
            spe_alarm |= drift[0] > 0
            if self.model.centered:  # otherwise those columns are in the residual already
                spe = spe + drift[0]
        return dict(zip(COLUMNS, (t2, spe, t2_alarm, spe_alarm), strict=True))

    @property
    def _storage_step(self) -> float:
        """The relative spacing of the values that the rows can hold."""
        return float(np.finfo(self.dtype).eps) if self.dtype.kind == "f" else 0.0

    @cached_property
    def _rounding(self) -> float:
        coarser_than_fitted = accuracy_for(self.dtype).null_ratio > self.accuracy.null_ratio
        step = self._storage_step if coarser_than_fitted else 0.0
        return rounding_limit(self.model, self.alpha, self.accuracy.null_ratio, step, self.subspace().precision)
