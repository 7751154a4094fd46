"""The methods of `PCA` that explain a fit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pca_gpu.analysis import diagnostics, tables
from pca_gpu.analysis.diagnostics.contributions import chosen_rows, contributions
from pca_gpu.analysis.diagnostics.limits import Limits
from pca_gpu.estimator.fitted import FittedState

if TYPE_CHECKING:
    import polars as pl


class AnalysisMethods(FittedState):
    def summary(self) -> "pl.DataFrame":
        """Each component's eigenvalue, share of the variance and cumulative share."""
        return tables.summary(self._model)

    def loadings(self, kind: str = "weights") -> "pl.DataFrame":
        """A row for each feature and a column for each component.

        Parameters
        ----------
        kind : {"weights", "correlations", "contributions"}
            The entries of `components_`, the correlations of features with scores, or the squared weights, which add
            up to 1 in each component.
        """
        matrix = tables.loadings(self._model, kind)
        return tables.by_feature(matrix, self._schema.labels, tables.component_names(self.n_components_))

    def covariance(self) -> "pl.DataFrame":
        """The data's covariance matrix, in its own units, by feature name. `get_covariance` is the model's."""
        matrix = tables.association(self.moments_, "covariance")
        return tables.by_feature(matrix, self._schema.labels, self._schema.labels)

    def correlation(self) -> "pl.DataFrame":
        """The data's correlation matrix, by feature name. A constant column has 0 throughout."""
        matrix = tables.association(self.moments_, "correlation")
        return tables.by_feature(matrix, self._schema.labels, self._schema.labels)

    def diagnose(self, X: Any, alpha: float = 0.01) -> "pl.DataFrame":
        """How unusual each row is.

        Parameters
        ----------
        X : anything that `transform` takes
        alpha : float
            The share of new, Gaussian rows that should raise each kind of alarm.

        Returns
        -------
        polars.DataFrame
            `t2`, Hotelling's squared distance from the centre along the components; `spe`, the squared distance from
            the components; and `t2_alarm` and `spe_alarm`, for values over `control_limits`. A column that was
            constant in the fit raises `spe_alarm` whenever it moves.
        """
        return diagnostics.diagnose(self, self._rows(X), alpha)

    def control_limits(self, alpha: float = 0.01) -> Limits:
        """The `t2` and `spe` above which `diagnose` raises an alarm."""
        return diagnostics.monitor_for(self, np.dtype(np.float64), alpha).limits

    def contributions(self, X: Any, rows: int | Sequence[int] | None = None) -> "pl.DataFrame":
        """Which features make rows unusual: the columns `row`, `feature`, `t2` and `spe`.

        `rows` holds row numbers of `X`, or a mask; by default all. A row's lines add up to its values in `diagnose`.
        """
        source = self._rows(X)
        monitor = diagnostics.monitor_for(self, source.dtype, alpha=0.01)  # which has no bearing on contributions
        numbers, values = chosen_rows(source, rows, monitor.steps(self._options(), checks=True))
        t2, spe = contributions(monitor, values)
        return tables.by_row_and_feature(numbers, self._schema.labels, t2, spe)
