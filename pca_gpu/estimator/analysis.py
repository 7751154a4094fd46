"""The methods of `PCA` that explain a fit. Tables are polars frames, or pandas ones after `set_output`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pca_gpu.analysis import diagnostics, tables
from pca_gpu.analysis.diagnostics.contributions import chosen_rows, contributions
from pca_gpu.analysis.diagnostics.limits import Limits
from pca_gpu.estimator.fitted import view_of
from pca_gpu.estimator.frames import RowLabels, as_output
from pca_gpu.estimator.rotated import Varimax
from pca_gpu.estimator.shapes import ShapeMethods


class AnalysisMethods(ShapeMethods):
    def summary(self) -> Any:
        """How much of the variance each component explains.

        Returns
        -------
        data frame
            The columns `component`, `eigenvalue`, `share`, `cumulative` and `standard_error`. The last is the
            eigenvalue times ``sqrt(2 / (n - 1))``, which holds for independent Gaussian rows.

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> PCA(1).fit([[0, 0], [3, 4], [6, 8]]).summary()["share"].round(3).to_list()
        [1.0]
        """
        return as_output(self, tables.summary(self._model))

    def loadings(self, kind: str = "weights") -> Any:
        """What each component is made of.

        Parameters
        ----------
        kind : {"weights", "correlations", "covariances", "contributions"}
            The entries of `components_`; the correlations of features with scores; their covariances, in their own
            units, with scores of unit variance; or the squared weights, which add up to 1 in each component.

        Returns
        -------
        data frame
            A row for each feature and a column for each component.

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> PCA(1).fit([[0, 0], [3, 4], [6, 8]]).loadings()["PC1"].round(3).to_list()
        [0.6, 0.8]
        """
        return self._by_feature(tables.loadings(self._model, kind), tables.component_names(self.n_components_))

    def varimax(self, kaiser: bool = True) -> Varimax:
        """Rotate the components so that each has a few large loadings and many small ones, which is easier to read.

        Parameters
        ----------
        kaiser : bool
            Give every feature the same say in the rotation, as R and SPSS do by default. Stata does not.

        Returns
        -------
        Varimax
            With the `loadings`, the `variance` of each rotated component, the `rotation`, `maps` and `transform`.

        Examples
        --------
        >>> from sklearn.datasets import load_wine
        >>> from pca_gpu import PCA
        >>> PCA(3, standardize=True).fit(load_wine().data).varimax().variance.round(2)
        array([4.34, 2.67, 1.63])
        """
        return Varimax(self, kaiser)

    def covariance(self) -> Any:
        """The data's covariance matrix, in its own units, by feature name. `get_covariance` is the model's.

        Returns
        -------
        data frame

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> PCA().fit([[0, 0], [3, 4], [6, 8]]).covariance()["x0"].round(3).to_list()
        [9.0, 12.0]
        """
        return self._by_feature(tables.association(self.moments_, "covariance"), self._schema.labels)

    def correlation(self) -> Any:
        """The data's correlation matrix, by feature name. A constant column has 0 throughout.

        Returns
        -------
        data frame

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> PCA().fit([[0, 0], [1, 2], [2, 1]]).correlation()["x0"].round(3).to_list()
        [1.0, 0.5]
        """
        return self._by_feature(tables.association(self.moments_, "correlation"), self._schema.labels)

    def diagnose(self, X: Any, alpha: float = 0.01) -> Any:
        """How unusual each row is.

        Parameters
        ----------
        X : anything that `transform` takes
        alpha : float
            The share of new, normal rows that should raise each kind of alarm.

        Returns
        -------
        data frame
            `t2`, Hotelling's squared distance from the centre along the components; `spe`, the squared distance from
            the components; and `t2_alarm` and `spe_alarm`, for values over `control_limits`. A column that was
            constant in the fit raises `spe_alarm` whenever it moves. A pandas index or a file's ids follow as further
            columns, or after ``set_output(transform="pandas")`` are the index.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from pca_gpu import PCA
        >>> pca = PCA(2).fit(load_iris().data)
        >>> pca.diagnose([[5.0, 3.4, 1.5, 0.2], [5.0, 3.4, 1.5, 2.5]])["spe_alarm"].to_list()
        [False, True]
        """
        labels = RowLabels(X, self._rows(X))
        return labels.beside(self, diagnostics.diagnose(view_of(self), labels.source, alpha))

    def control_limits(self, alpha: float = 0.01) -> Limits:
        """The values above which `diagnose` raises an alarm.

        Parameters
        ----------
        alpha : float
            The share of new, normal rows that should exceed each limit.

        Returns
        -------
        Limits
            With the numbers `t2` and `spe`.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from pca_gpu import PCA
        >>> round(PCA(2).fit(load_iris().data).control_limits().t2, 1)
        9.6
        """
        return diagnostics.monitor_for(view_of(self), np.dtype(np.float64), alpha).limits

    def contributions(self, X: Any, rows: int | Sequence[int] | None = None) -> Any:
        """Which features make rows unusual.

        Parameters
        ----------
        X : anything that `transform` takes
        rows : int, sequence of int or mask, optional
            Row numbers of `X`, counted from 0. By default, all.

        Returns
        -------
        data frame
            The columns `row`, `feature`, `t2` and `spe`, with the rows' labels as in `diagnose`. A row's lines add up
            to its values there.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from pca_gpu import PCA
        >>> pca = PCA(2).fit(load_iris().data)
        >>> pca.contributions([[5.0, 3.4, 1.5, 2.5]]).sort("spe")["feature"][-1]
        'x3'
        """
        labels = RowLabels(X, self._rows(X))
        source = labels.source
        monitor = diagnostics.monitor_for(
            view_of(self), source.dtype, alpha=0.01
        )  # which has no bearing on contributions
        numbers, values = chosen_rows(source, rows, monitor.steps(self._options(), checks=True))
        t2, spe = contributions(monitor, values)
        table = tables.by_row_and_feature(numbers, self._schema.labels, t2, spe)
        return labels.beside(self, table, table["row"].to_numpy())

    def _by_feature(self, matrix: np.ndarray, columns: Sequence[str]) -> Any:
        return as_output(self, tables.by_feature(matrix, self._schema.labels, columns))
