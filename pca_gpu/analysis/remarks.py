"""A fit in words: its steps, and remarks on whether PCA suits the data. A remark is None if there is nothing to say."""

from typing import TYPE_CHECKING

import numpy as np

from pca_gpu.core.arrays import to_host
from pca_gpu.core.model import Model
from pca_gpu.core.options import Options, PerFeature
from pca_gpu.core.preprocessing import Preprocessing

if TYPE_CHECKING:
    from pca_gpu.estimator.fitted import FittedState

DOMINANT_SHARE = 0.5  # of the variance, in one column
DOMINANT_RATIO = 25  # to the median column's variance: a standard deviation five times as large
ROWS_PER_FEATURE = 5  # the usual rule of thumb
WEAK_CORRELATION = 0.3  # likewise
BEYOND_CHANCE = 6  # times a squared correlation's mean in independent columns
MOST_NAMES = 5
VISIBLE_FILLING = 0.025  # of the cells, which lowers an eigenvalue by 5%
# A few rows are worth a remark if at most one row in 20 holds a quarter of the variation, each 20 times its part.
OUTLYING_SHARE = 0.25
OUTLYING_RATIO = 20
SCALINGS = {"pareto": "Pareto scaling", "binomial": "binomial scaling"}


def dominant_column(pca: "FittedState") -> str | None:
    """When one column's units give it most of the variance."""
    model = pca._model
    varying = np.sort(model.variance[model.variance > 0])
    if model.scale is not None or model.feature_weight is not None or len(varying) < 2:
        return None
    share = varying[-1] / varying.sum()
    if share <= DOMINANT_SHARE or varying[-1] < DOMINANT_RATIO * np.median(varying[:-1]):
        return None
    name = pca._schema.labels[int(np.argmax(model.variance))]
    return (
        f"Column {name!r} holds {'over 99%' if share > 0.99 else format(share, '.0%')} of the variance, so the first "
        "component mostly repeats it. If the columns have different units, pass standardize=True (--standardize)."
    )


def lowered_variances(pca: "FittedState") -> str | None:
    """When filling with means has shrunk the eigenvalues. A covariance loses its share of gaps twice over."""
    model = pca._model
    share = model.n_filled / (model.n_rows * model.n_used)
    if share < VISIBLE_FILLING or model.plan.solver == "em":
        return None
    return (
        f"{share:.0%} of the cells were filled with their column's mean. That lowers the variances by about "
        f"{share:.0%}, and the leading eigenvalues by up to {1 - (1 - share) ** 2:.0%}. To avoid it, pass "
        "missing='pairwise' or 'em' (--missing)."
    )


def few_rows(pca: "FittedState") -> str | None:
    n_rows = pca._model.count
    n_features = pca.n_features_in_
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
    scatter = to_host(moments.scatter)
    chance = 1 / (model.count - 1)  # the mean squared correlation of independent columns
    weights = np.divide(1, scatter.diagonal(), out=np.zeros(len(scatter)), where=model.variance > 0)
    all_squares = np.einsum("ij,j,ij->i", scatter, weights, scatter) @ weights
    with_others = max(all_squares / n_varying - 1, 0)  # a feature's squared correlations, less that with itself
    typical = np.sqrt(with_others / (n_varying - 1))
    beyond_chance = with_others - (n_varying - 1) * chance
    if not typical < WEAK_CORRELATION or beyond_chance > max(WEAK_CORRELATION**2, BEYOND_CHANCE * chance):
        return None
    return (
        f"The features are nearly uncorrelated: the typical correlation is {typical:.2f}, and chance alone gives "
        f"{chance**0.5:.2f}. PCA has little to combine, so dropping components loses about as much as dropping columns."
    )


def constant_columns(pca: "FittedState") -> str | None:
    columns = np.flatnonzero((pca._model.variance == 0) & pca._model.used & (pca._model.centring.gain > 0))
    if not len(columns):
        return None
    labels = pca._schema.labels
    names = ", ".join(repr(labels[column]) for column in columns[:MOST_NAMES])
    if len(columns) > MOST_NAMES:
        names += ", ..."
    subject = "One column is" if len(columns) == 1 else f"{len(columns):,} columns are"
    return f"{subject} constant ({names}). A row in which such a column moves raises an SPE alarm."


def nothing_discarded(pca: "FittedState") -> str | None:
    if not pca._model.is_complete or not pca._model.total_variance:
        return None
    return "All components were kept, so SPE has nothing to measure. Keep fewer to find rows that break the pattern."


def dominant_rows(largest: np.ndarray, total: float, n_rows: int) -> str | None:
    """When a few rows hold much of the variation, given the largest squared distances from the centre and their sum."""
    few = np.sort(largest)[::-1][: n_rows // OUTLYING_RATIO]
    enough = np.cumsum(few) > OUTLYING_SHARE * total
    if not 0 < total < np.inf or not enough.any():
        return None
    count = int(np.argmax(enough)) + 1
    if few[count - 1] < OUTLYING_RATIO * total / n_rows:
        return None
    count = int(np.count_nonzero(few >= few[count - 1] / 2))  # with the rows that are nearly as far out
    subject = "One row holds" if count == 1 else f"Just {count} rows hold"
    return (
        f"{subject} {few[:count].sum() / total:.0%} of the variation in these {n_rows:,}. Outliers like that turn "
        "the components towards themselves: check them, and consider a fit without them."
    )


def about_model(pca: "FittedState") -> list[str]:
    """All that can be said without reading data."""
    checks = dominant_column, lowered_variances, few_rows, weak_correlations, constant_columns, nothing_discarded
    return [remark for check in checks if (remark := check(pca))]


def steps_in_words(model: Model, options: Options) -> list[str]:
    """In their order. `options` are those of the fit."""
    asked = model.preprocessing or Preprocessing()
    steps = [
        _normalisation(asked),
        asked.log1p and "log(1 + x)",
        model.centered and "centred",
        model.scale is not None and _scaling(options.standardize),
        asked.clip and f"clipped at {asked.clip:g}",
        model.feature_weight is not None and "features weighted",
    ]
    return [step for step in steps if step]


def _normalisation(asked: Preprocessing) -> str | None:
    match asked.normalize:
        case None:
            return None
        case "l2":
            return "rows of unit length"
        case "pearson":
            return "Pearson residuals"
        case "total":
            return f"rows of the median total, {asked.learned.total:,g}"
    return f"rows of total {asked.normalize:,g}"


def _scaling(kind: bool | str | PerFeature) -> str:
    return "divided by given scales" if isinstance(kind, PerFeature) else SCALINGS.get(str(kind), "standardised")
