"""Exporting a model as a linear map, to scikit-learn or to PyTorch, so that a server needs none of our code."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pca_gpu._util.extras import require
from pca_gpu.core.arrays import Floats
from pca_gpu.core.model import ImportedModel, Model
from pca_gpu.core.preprocessing import Preprocessing
from pca_gpu.estimator.fitted import FittedState
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.wide_integers import EXACT_UP_TO

NULL_VARIANCE = 1e-30  # stands in for 0 where another library divides by its root, even in float32


class ExportMethods(FittedState):
    """The methods of `PCA` that give its `transform` in another library's terms."""

    def as_linear(self) -> tuple[Floats, Floats]:
        """The weight and bias for which ``X @ weight.T + bias`` is ``transform(X)``, as in `torch.nn.Linear`.

        Returns
        -------
        weight : array of shape (n_components_, n_features_in_)
        bias : array of shape (n_components_,)

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> pca = PCA(1).fit([[0, 0], [3, 4], [6, 8]])
        >>> pca.as_linear()
        (array([[0.6, 0.8]]), array([-5.]))
        """
        if self._model.preprocessing:
            raise ValueError(
                "This model has normalize, log1p or clip, which no linear map can do. Use to_sklearn or to_torch, or "
                "fit a model without them on rows that you preprocess yourself."
            )
        affine = self._model.projection(self.whiten, np.dtype(np.float64))
        return affine.matrix.T.copy(), affine.bias - affine.shift @ affine.matrix

    def to_sklearn(self) -> Any:
        """A fitted estimator of scikit-learn's own classes, with the same `transform`.

        It refuses rows with gaps, unless the model has ``missing="mean"``, no `normalize` and no genotypes.

        Returns
        -------
        sklearn.decomposition.PCA, or a Pipeline that ends in one if the model has steps

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> PCA(1).fit([[0, 0], [3, 4], [6, 8]]).to_sklearn().transform([[9, 12]])
        array([[10.]])
        """
        from sklearn.pipeline import make_pipeline

        model = self._exportable_model()
        pca = _sklearn_pca(model, self.whiten)
        for name in ("explained_variance_ratio_", "singular_values_", "noise_variance_", "n_samples_"):
            if hasattr(self, name):  # a model from `from_arrays` does not know them
                setattr(pca, name, getattr(self, name))
        steps = [*_sklearn_steps(model, self._options().gaps.scores_filled_rows), pca]
        steps[0].n_features_in_ = self.n_features_in_
        if hasattr(self, "feature_names_in_"):
            steps[0].feature_names_in_ = self.feature_names_in_
        return make_pipeline(*steps) if len(steps) > 1 else steps[0]

    def to_torch(self) -> Any:
        """A PyTorch module with the same `transform`, steps included, that passes gradients to its input.

        It fills gaps under ``missing="mean"``, except in genotypes. Other rows that have gaps get NaN.

        Returns
        -------
        torch.nn.Module
            It takes the features along the last axis. Its arrays are buffers, so an optimiser leaves them alone.

        Examples
        --------
        >>> import torch
        >>> from pca_gpu import PCA
        >>> PCA(1).fit([[0, 0], [3, 4], [6, 8]]).to_torch()(torch.tensor([[9.0, 12.0]]))
        tensor([[10.]])
        """
        require("torch", "torch", "to_torch")
        from pca_gpu.estimator.torch_module import TorchScores

        return TorchScores(self._exportable_model(), self.whiten, self._options().gaps.scores_filled_rows)

    def _exportable_model(self) -> Model:
        """The model, unless `transform` does something to its input that no export would repeat."""
        model = self._model
        if self._schema.mapped_from is not None:
            raise ValueError(
                "This model was fitted on read(...).map(function), and a function cannot be exported. "
                "Apply it to the rows yourself, and fit on the results."
            )
        if numbers := ReadOptions(na_values=self._schema.na_values).na_numbers:
            raise ValueError(
                f"This model takes {numbers[0]:g} for a missing value, which an export would take for a number. "
                "Replace it with NaN in the rows, and fit without na_values."
            )
        if (is_huge := np.abs(model.mean) >= EXACT_UP_TO).any() and not isinstance(model, ImportedModel):
            is_coarse = np.spacing(model.mean) ** 2 > self._state.accuracy.tolerance * model.variance
            if len(lost := np.flatnonzero(is_huge & is_coarse & (model.variance > 0))):
                raise ValueError(
                    f"The values of {self._schema.labels[lost[0]]!r} are beyond 2^53, and too close together for an "
                    "export, which rounds them to floats. Subtract the smallest from that column, and fit again."
                )
        return model


def _sklearn_steps(model: Model, fills_with_means: bool) -> Iterator[Any]:
    """The transformers that come before the projection. Empty columns are dropped first."""
    from sklearn.feature_selection import VarianceThreshold
    from sklearn.impute import SimpleImputer
    from sklearn.preprocessing import FunctionTransformer, Normalizer

    asked = model.preprocessing or Preprocessing()
    learned = asked.learned
    used = model.used
    ones = np.ones(used.sum())
    if asked.normalize == "pearson":
        raise ValueError("scikit-learn has no step for normalize='pearson'. Use to_torch, or save the model.")
    if not used.all():
        yield VarianceThreshold().fit([np.zeros(len(used)), used])
    if asked.normalize == "l2":
        yield Normalizer("l2").fit([ones])
    elif asked.normalize is not None:
        yield Normalizer("l1").fit([ones])
        yield _divided_by(ones / (learned.total or float(asked.normalize)))
    elif model.preprocessing:
        yield _divided_by(ones)  # which checks the columns' names, as a FunctionTransformer does not
    if asked.log1p:
        yield FunctionTransformer(np.log1p, np.expm1, feature_names_out="one-to-one")
    if learned.low is not None and learned.high is not None:
        limits = {"a_min": learned.low[used], "a_max": learned.high[used]}
        yield FunctionTransformer(
            np.clip, kw_args=limits, validate=not fills_with_means, feature_names_out="one-to-one"
        )
    if fills_with_means:
        yield SimpleImputer().fit([model.mean[used]])
    if ((divisors := _divisors(model)) != 1).any():
        yield _divided_by(divisors[used])


def _sklearn_pca(model: Model, whiten: bool) -> Any:
    """The last step, which takes the scaled columns that are not empty."""
    from sklearn.decomposition import PCA

    used = model.used
    has_score = model.score_scale(whiten) > 0
    pca = PCA(len(model.components), whiten=whiten)
    pca.components_ = (model.components * has_score[:, None] * (model.centring.gain > 0))[:, used]
    pca.mean_ = (model.centring.origin / _divisors(model))[used]
    pca.explained_variance_ = np.where(has_score, model.explained_variance, NULL_VARIANCE)
    pca.n_components_, pca.n_features_in_ = pca.components_.shape
    return pca


def _divisors(model: Model) -> Floats:
    """What each column is divided by. One of no weight is left as it is, and left out of the components."""
    return np.where(model.centring.gain > 0, model.centring.inverse_gain, 1)


def _divided_by(divisors: Floats) -> Any:
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler(with_mean=False).fit([divisors, -divisors])  # without centring, sparse rows stay sparse
    scaler.scale_ = divisors
    return scaler
