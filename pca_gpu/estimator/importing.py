"""Checking the arrays that `PCA.from_arrays` is given."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from pca_gpu.core.accuracy import DOUBLE
from pca_gpu.core.arrays import Floats, to_host
from pca_gpu.core.imported import ImportedModel
from pca_gpu.estimator.fitted import FittedState
from pca_gpu.estimator.schema import Schema
from pca_gpu.estimator.storage.model_file import check_axes, require
from pca_gpu.fitting.state import Fit

Estimator = TypeVar("Estimator", bound=FittedState)


def imported(
    kind: type[Estimator], components: Any, mean: Any, variances: Any, scale: Any, names: Sequence[str] | None
) -> Estimator:
    """An estimator that holds copies of the arrays."""
    components = _checked(components, "components")
    require(components.ndim == 2 and components.size > 0, "components", "be a matrix with one component in each row")
    n_components, n_features = components.shape
    model = ImportedModel(
        components,
        _vector(variances, "explained_variance", n_components, "row"),
        _vector(mean, "mean", n_features, "column"),
        None if scale is None else _vector(scale, "scale", n_features, "column"),
    )
    check_axes(model)
    schema = Schema(n_features, None, unused_columns=(), vector_column=None, na_values=())
    if names is not None:
        labels = tuple(map(str, names))
        require(len(set(labels)) == len(labels) == n_features, "feature_names", f"be {n_features} different names")
        schema = replace(schema, feature_names=labels)
    pca = kind(n_components=n_components, standardize=scale is not None)  # type: ignore[call-arg]
    return pca._adopt(Fit.solved(model, None, pca._options(), DOUBLE), schema)


def _checked(values: Any, name: str) -> Floats:
    array = np.array(to_host(values.cpu() if hasattr(values, "cpu") else values), np.float64, order="C")
    require(np.isfinite(array), name, "be finite")
    return array


def _vector(values: Any, name: str, length: int, part: str) -> Floats:
    vector = _checked(values, name)
    rule = f"have shape ({length},), a value for each {part} of 'components', but has {vector.shape}"
    require(vector.shape == (length,), name, rule)
    return vector
