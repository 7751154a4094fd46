"""A fit as polars frames, by component and by feature name."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from pca_gpu.core.arrays import Floats, to_host
from pca_gpu.core.model import Model
from pca_gpu.core.moments import Moments
from pca_gpu.core.pairs import PairwiseMoments

if TYPE_CHECKING:
    import polars as pl


def component_names(count: int) -> list[str]:
    return [f"PC{number + 1}" for number in range(count)]


def shares(model: Model) -> Floats:
    return model.explained_variance / (model.total_variance or 1)


def summary(model: Model) -> "pl.DataFrame":
    import polars as pl

    return pl.DataFrame(
        {
            "component": pl.Series(component_names(len(model.components)), dtype=pl.String),
            "eigenvalue": model.explained_variance,
            "share": shares(model),
            "cumulative": np.minimum(np.cumsum(shares(model)), 1),
            "standard_error": model.explained_variance * np.sqrt(2 / (model.count - 1)),  # for Gaussian rows
        }
    )


def loadings(model: Model, kind: str, components: slice = slice(None)) -> Floats:
    """A row for each feature and a column for each of these components."""
    weights = model.components[components].T
    if kind == "weights":
        return weights
    if kind == "contributions":
        return weights**2
    if kind not in ("correlations", "covariances"):
        raise ValueError(f"kind must be 'weights', 'correlations', 'covariances' or 'contributions', not {kind!r}.")
    return with_features(model, weights * np.sqrt(model.explained_variance[components]), kind)


def with_features(model: Model, scaled: Floats, kind: str) -> Floats:
    """The "covariances" or "correlations" of the features, in their own units, with scores of unit variance.

    `scaled` has their covariances after scaling and weighting, with a row for each feature.
    """
    covariances = scaled * model.centring.inverse_gain[:, None]
    if kind == "covariances":
        return covariances
    squares = model.variance if model.centered else model.variance + model.mean**2 * model.count / (model.count - 1)
    return np.clip(covariances / np.sqrt(np.where(squares > 0, squares, np.inf))[:, None], -1, 1)


def association(moments: Moments | None, kind: str, columns: np.ndarray | None = None) -> Floats:
    """The data's own "covariance" or "correlation" matrix, or the part for some columns."""
    if moments is None:
        raise ValueError(
            f"This fit formed no d x d matrix, so it does not know the data's {kind}. "
            'Fit with svd_solver="covariance_eigh".'
        )
    moments = moments.moved(to_host)
    if columns is not None and isinstance(moments, PairwiseMoments):
        return association(moments, kind)[np.ix_(columns, columns)]
    if columns is not None:
        spread = moments.spread[:, columns]
        moments = replace(moments, spread=spread if moments.form == "factor" else spread[columns])
    return moments.covariance() if kind == "covariance" else moments.correlation()


def by_feature(matrix: Floats, features: Sequence[str], columns: Sequence[str]) -> "pl.DataFrame":
    """The matrix beside a first column of feature names. A name that is already taken gains underscores."""
    import polars as pl

    names: dict[str, None] = {}
    for name in [*columns, "feature"]:
        while name in names:
            name += "_"
        names[name] = None
    *columns, first = names
    return pl.DataFrame({first: list(features), **dict(zip(columns, np.array(matrix.T, order="C"), strict=True))})


def by_row_and_feature(rows: np.ndarray, features: Sequence[str], t2: Floats, spe: Floats) -> "pl.DataFrame":
    import polars as pl

    names = pl.Series(features).gather(np.tile(np.arange(len(features)), len(rows)))
    return pl.DataFrame({"row": np.repeat(rows, len(features)), "feature": names, "t2": t2.ravel(), "spe": spe.ravel()})
