"""The methods of `PCA` that explain a fit. Tables are polars frames, or pandas ones after `set_output`."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from pca_gpu.analysis import diagnostics, tables
from pca_gpu.analysis.diagnostics.contributions import chosen_rows, contributions
from pca_gpu.analysis.diagnostics.limits import Limits
from pca_gpu.analysis.likelihood import log_likelihoods, mean_log_likelihood
from pca_gpu.analysis.rotation import varimax
from pca_gpu.core.arrays import Floats
from pca_gpu.core.maps import Affine
from pca_gpu.estimator.fitted import FittedState, view_of
from pca_gpu.estimator.outputs import RowLabels, as_maps, as_output
from pca_gpu.passes.apply import Application
from pca_gpu.passes.row_maps import Scores
from pca_gpu.sources.engines import UnnamedColumns


class AnalysisMethods(FittedState):
    """The methods of `PCA` that explain a fit, and find the rows that it does not explain."""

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

    def maps(self, kind: str = "weights") -> Any:
        """The loadings in the shape of the features.

        Parameters
        ----------
        kind : {"weights", "covariances", "correlations", "contributions"}
            As in `loadings`. The weights are unit vectors in the scaled and weighted space, as in `components_`. The
            covariances are in the data's own units, for one standard deviation of each component's scores.

        Returns
        -------
        xarray.DataArray or array of shape (n_components_, *feature axes)
            A DataArray with the input's coordinates, if its axes had names. A cell that was empty throughout is NaN,
            and so is the covariance or correlation of one whose weight is 0.

        Examples
        --------
        >>> import numpy as np
        >>> from pca_gpu import PCA, read
        >>> frames = np.random.default_rng(0).random((50, 4, 6))
        >>> PCA(2).fit(read(frames, sample_dims=0)).maps().shape
        (2, 4, 6)
        """
        return as_maps(view_of(self), tables.loadings(self._model, kind), kind)

    def varimax(self, kaiser: bool = True) -> "Varimax":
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
        monitor = diagnostics.monitor_for(view_of(self), source.dtype, alpha=0.01)  # any alpha would do
        numbers, values = chosen_rows(source, rows, monitor.steps(self._options(), checks=True))
        t2, spe = contributions(monitor, values)
        table = tables.by_row_and_feature(numbers, self._schema.labels, t2, spe)
        return labels.beside(self, table, table["row"].to_numpy())

    def score_samples(self, X: Any) -> Any:
        """The log-likelihood of each row under probabilistic PCA.

        Parameters
        ----------
        X : anything that `transform` takes

        Returns
        -------
        array of shape (n_samples,)
            NaN for a row that `missing` drops, or that has no values.

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> pca = PCA(1).fit([[-2, 0], [2, 0], [0, -1], [0, 1], [0, 0]])
        >>> pca.score_samples([[0, 0], [0, 3]]).round(2)
        array([ -1.84, -10.84])
        """
        return log_likelihoods(self._rows(X), self._model, self._options())

    def score(self, X: Any, y: object = None) -> float:
        """The mean log-likelihood of the rows, leaving out those for which `score_samples` is NaN.

        Parameters
        ----------
        X : anything that `transform` takes
        y : ignored

        Returns
        -------
        float

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> pca = PCA(1).fit([[-2, 0], [2, 0], [0, -1], [0, 1], [0, 0]])
        >>> round(pca.score([[0, 0], [0, 3]]), 2)
        -6.34
        """
        return mean_log_likelihood(self._rows(X), self._model, self._options())

    def get_covariance(self) -> Floats:
        """The covariance of the probabilistic PCA model. The data's own is ``moments_.covariance()``.

        Returns
        -------
        array of shape (n_features_in_, n_features_in_)

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> pca = PCA(1).fit([[-2, 0], [2, 0], [0, -1], [0, 1], [0, 0]])
        >>> pca.get_covariance().diagonal()
        array([2. , 0.5])
        """
        return self._model.covariance()

    def get_precision(self) -> Floats:
        """The inverse of `get_covariance`, or its pseudo-inverse if it has none.

        Returns
        -------
        array of shape (n_features_in_, n_features_in_)

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> pca = PCA(1).fit([[-2, 0], [2, 0], [0, -1], [0, 1], [0, 0]])
        >>> pca.get_precision().diagonal()
        array([0.5, 2. ])
        """
        return self._model.covariance(power=-1)

    def _by_feature(self, matrix: np.ndarray, columns: Sequence[str]) -> Any:
        return as_output(self, tables.by_feature(matrix, self._schema.labels, columns))


class Varimax:
    """Rotated components, RC1, RC2, ..., by falling variance. Components with no variance are left out.

    Attributes
    ----------
    loadings : data frame
        A row for each feature and a column for each rotated component. Before the rotation, each component is scaled by
        the root of its eigenvalue, so that for standardised data these are the correlations of features with scores.
    variance : array of shape (n_components,)
        The sum of each column's squared loadings. Together they explain what the components did.
    rotation : array of shape (n_components, n_components)
        The orthogonal matrix that the loadings and the whitened scores are multiplied by.
    """

    def __init__(self, pca: Any, kaiser: bool) -> None:
        self._pca = copy(pca).drop_moments()  # a later fit leaves this as it is
        model = self._pca._model
        n_axes = model.rank
        if not n_axes:
            raise ValueError("There is nothing to rotate, as this PCA has no component with any variance.")
        unrotated = model.components[:n_axes].T * np.sqrt(model.explained_variance[:n_axes])
        self.rotation = varimax(unrotated, kaiser)
        self._matrix = unrotated @ self.rotation
        self.variance = (self._matrix**2).sum(axis=0)
        self._names = [f"RC{number + 1}" for number in range(n_axes)]

    @property
    def loadings(self) -> Any:
        return as_output(self._pca, tables.by_feature(self._matrix, self._pca._schema.labels, self._names))

    def maps(self, kind: str = "loadings") -> Any:
        """The rotated loadings in the shape of the features, as from `PCA.maps`.

        Parameters
        ----------
        kind : {"loadings", "covariances", "correlations"}
            The `loadings`, or how each feature in its own units varies with the rotated scores.

        Returns
        -------
        xarray.DataArray or array of shape (n_components, *feature axes)

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> PCA(1).fit([[0, 0], [3, 4], [6, 8]]).varimax().maps("covariances")
        array([[3., 4.]])
        """
        if kind not in ("loadings", "covariances", "correlations"):
            raise ValueError(f"kind must be 'loadings', 'covariances' or 'correlations', not {kind!r}.")
        values = self._matrix if kind == "loadings" else tables.with_features(self._pca._model, self._matrix, kind)
        return as_maps(view_of(self._pca), values, kind)

    def transform(self, X: Any) -> Any:
        """The rotated scores, which over the fitted rows are uncorrelated and have unit variance.

        Parameters
        ----------
        X : anything that `PCA.transform` takes

        Returns
        -------
        array of shape (n_samples, n_components)

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> PCA(1).fit([[0, 0], [3, 4], [6, 8]]).varimax().transform([[9, 12]])
        array([[2.]])
        """
        scores = _RotatedScores(self._pca._model, whiten=True, rotation=self.rotation)
        results = Application(scores, self._pca._options()).to_array(self._pca._rows(X))
        return results.named(self._names) if isinstance(results, UnnamedColumns) else results


@dataclass(frozen=True)
class _RotatedScores(Scores):
    rotation: Floats

    @property
    def n_columns(self) -> int:
        return len(self.rotation)

    def affine(self, dtype: np.dtype) -> Affine:
        whitened = super().affine(dtype)
        n_axes = len(self.rotation)
        rotation = self.rotation.astype(whitened.matrix.dtype)
        return Affine(whitened.shift, whitened.matrix[:, :n_axes] @ rotation, whitened.bias[:n_axes] @ rotation)

    def from_plain_scores(self) -> Floats:
        return super().from_plain_scores() @ self.rotation
