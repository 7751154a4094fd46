"""What `PCA.varimax` returns."""

from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from pca_gpu.analysis import tables
from pca_gpu.analysis.rotation import varimax
from pca_gpu.core.arrays import Floats
from pca_gpu.core.maps import Affine
from pca_gpu.estimator.frames import as_output
from pca_gpu.estimator.shapes import ShapeMethods
from pca_gpu.passes.apply import Application
from pca_gpu.passes.row_maps import Scores
from pca_gpu.sources.engines import UnnamedColumns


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

    def __init__(self, pca: ShapeMethods, kaiser: bool) -> None:
        self._pca = copy(pca)  # which a later fit leaves as it is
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
        return self._pca._as_maps(values, kind)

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
