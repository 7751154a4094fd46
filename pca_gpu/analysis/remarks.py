"""Plain sentences on whether PCA suits the data. Each function gives None when it has nothing to say."""

from typing import TYPE_CHECKING

import numpy as np

from pca_gpu.analysis.diagnostics.subspace import is_complete
from pca_gpu.core.arrays import to_host

if TYPE_CHECKING:
    from pca_gpu.estimator.fitted import FittedState

DOMINANT_SHARE = 0.5
DOMINANT_RATIO = 25  # to the median column's variance: a standard deviation five times as large
ROWS_PER_FEATURE = 5
WEAK_CORRELATION = 0.3
OUTLYING_SHARE = 0.25


def dominant_column(pca: "FittedState") -> str | None:
    """When one column's units give it most of the variance."""
    model = pca._model
    varying = np.sort(model.variance[model.variance > 0])
    if model.scale is not None or len(varying) < 2:
        return None
    share = varying[-1] / varying.sum()
    if share <= DOMINANT_SHARE or varying[-1] < DOMINANT_RATIO * np.median(varying[:-1]):
        return None
    name = pca._schema.labels[int(np.argmax(model.variance))]
    return (
        f"Column {name!r} holds {'over 99%' if share > 0.99 else format(share, '.0%')} of the variance, so the first "
        "component mostly repeats it. If the columns have different units, pass standardize=True (--standardize)."
    )


def few_rows(pca: "FittedState") -> str | None:
    n_rows, n_features = pca._model.count, pca.n_features_in_
    if n_rows >= ROWS_PER_FEATURE * n_features:
        return None
    return (
        f"There are {n_rows:,.0f} rows for {n_features:,} features. With fewer than {ROWS_PER_FEATURE} rows for each, "
        "the leading eigenvalues run high, and weak components may not return in a new sample."
    )


def weak_correlations(pca: "FittedState") -> str | None:
    """When a feature's squared correlations with all the others add up to little more than chance gives."""
    model = pca._model
    n_varying = np.count_nonzero(model.variance)
    if n_varying < 2 or not model.centered or (moments := pca.moments_) is None:
        return None
    scatter, chance = to_host(moments.scatter), 1 / (model.count - 1)
    weights = np.divide(1, scatter.diagonal(), out=np.zeros(len(scatter)), where=model.variance > 0)
    shared = max(np.einsum("ij,j,ij->i", scatter, weights, scatter) @ weights / n_varying - 1, 0)
    typical = np.sqrt(shared / (n_varying - 1))
    if not typical < WEAK_CORRELATION or shared - (n_varying - 1) * chance > max(WEAK_CORRELATION**2, 6 * chance):
        return None
    return (
        f"The features are nearly uncorrelated: the typical correlation is {typical:.2f}, and chance alone gives "
        f"{chance**0.5:.2f}. PCA has little to combine, so dropping components loses about as much as dropping columns."
    )


def constant_columns(pca: "FittedState") -> str | None:
    columns = np.flatnonzero(pca._model.variance == 0)
    if not len(columns):
        return None
    labels = pca._schema.labels
    names = ", ".join(repr(labels[column]) for column in columns[:5]) + (", ..." if len(columns) > 5 else "")
    subject = "One column is" if len(columns) == 1 else f"{len(columns):,} columns are"
    return f"{subject} constant ({names}). A row in which such a column moves raises an SPE alarm."


def nothing_discarded(pca: "FittedState") -> str | None:
    if not is_complete(pca._model) or not pca._model.total_variance:
        return None
    return "All components were kept, so SPE has nothing to measure. Keep fewer to find rows that break the pattern."


def dominant_rows(largest: np.ndarray, total: float, n_rows: int) -> str | None:
    """When a few rows hold much of the variation, given the largest squared distances from the centre and their sum."""
    few = np.sort(largest)[::-1][: n_rows // 20]
    if not 0 < total < np.inf or not (enough := np.cumsum(few) > OUTLYING_SHARE * total).any():
        return None
    count = int(np.argmax(enough)) + 1
    if few[count - 1] < 20 * total / n_rows:
        return None
    count = int(np.count_nonzero(few >= few[count - 1] / 2))
    subject = "One row holds" if count == 1 else f"Just {count} rows hold"
    return (
        f"{subject} {few[:count].sum() / total:.0%} of the variation in these {n_rows:,}. Outliers like that turn "
        "the components towards themselves: check them, and consider a fit without them."
    )


def about_model(pca: "FittedState") -> list[str]:
    """All that can be said without reading data."""
    checks = dominant_column, few_rows, weak_correlations, constant_columns, nothing_discarded
    return [remark for check in checks if (remark := check(pca))]
