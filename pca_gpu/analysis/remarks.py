"""Remarks on whether PCA suits the data. Each is None if there is nothing to say."""

from typing import TYPE_CHECKING

import numpy as np

from pca_gpu.core.arrays import to_host
from pca_gpu.core.model import ImportedModel, Model
from pca_gpu.core.moments import Moments
from pca_gpu.sources.read_options import listing

if TYPE_CHECKING:
    from pca_gpu.estimator.fitted import FittedView

DOMINANT_SHARE = 0.5  # of the variance, in one column
DOMINANT_RATIO = 25  # to the median column's variance: a standard deviation five times as large
ROWS_PER_FEATURE = 5  # the usual rule of thumb
WEAK_CORRELATION = 0.3  # likewise
BEYOND_CHANCE = 6  # times a squared correlation's mean in independent columns
VISIBLE_FILLING = 0.025  # of the cells, which lowers an eigenvalue by 5%
VISIBLE_SHRINKAGE = 0.8  # of the spread of the scores
# A few rows are worth a remark if at most one row in 20 holds a quarter of the variation, each 20 times its part.
OUTLYING_SHARE = 0.25
OUTLYING_RATIO = 20


def dominant_column(view: "FittedView") -> str | None:
    """A remark if one column's units give it most of the variance."""
    model = view.model
    varying = np.sort(model.variance[model.variance > 0])
    if model.scale is not None or model.feature_weight is not None or len(varying) < 2:
        return None
    share = varying[-1] / varying.sum()
    if share <= DOMINANT_SHARE or varying[-1] < DOMINANT_RATIO * np.median(varying[:-1]):
        return None
    name = view.schema.labels[int(np.argmax(model.variance))]
    return (
        f"Column {name!r} holds {'over 99%' if share > 0.99 else format(share, '.0%')} of the variance, so the first "
        "component mostly repeats it. If the columns have different units, pass standardize=True (--standardize)."
    )


def lowered_variances(view: "FittedView") -> str | None:
    """A remark if filling with means has shrunk the eigenvalues. A covariance loses its share of gaps twice over."""
    model = view.model
    share = model.n_filled / (model.n_rows * model.n_used)
    if share < VISIBLE_FILLING or model.plan.solver == "em":
        return None
    return (
        f"{share:.0%} of the cells were filled with their column's mean. That lowers the variances by about "
        f"{share:.0%}, and the leading eigenvalues by up to {1 - (1 - share) ** 2:.0%}. To avoid it, pass "
        "missing='pairwise' or 'em' (--missing)."
    )


def few_rows(view: "FittedView") -> str | None:
    """A remark if there are too few rows for each feature."""
    n_rows = view.model.count
    n_features = len(view.model.mean)
    if n_rows >= ROWS_PER_FEATURE * n_features:
        return None
    return (
        f"There are {n_rows:,.0f} rows for {n_features:,} features. With fewer than {ROWS_PER_FEATURE} rows for each, "
        "the leading eigenvalues run high, and weak components may not return in a new sample."
    )


def shrunken_scores(view: "FittedView") -> str | None:
    """A remark if new rows will score well inside the fitted ones."""
    shrinkage = view.model.shrinkage
    if shrinkage.min(initial=1) > VISIBLE_SHRINKAGE:
        return None
    place = int(np.argmax(shrinkage <= VISIBLE_SHRINKAGE))
    return (
        f"With so many features for each row, the scores of new rows shrink towards 0: on PC{place + 1}, to about "
        f"{shrinkage[place]:.0%} of the fitted rows' spread. To undo that, transform them with unshrink=True "
        "(--unshrink)."
    )


def weak_correlations(model: Model, moments: Moments | None) -> str | None:
    """A remark if a feature's squared correlations with all the others add up to little more than chance gives."""
    n_varying = np.count_nonzero(model.variance)
    if n_varying < 2 or not model.centered or moments is None:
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


def constant_columns(view: "FittedView") -> str | None:
    """A remark that names the columns which did not vary."""
    columns = np.flatnonzero((view.model.variance == 0) & view.model.used & (view.model.centring.gain > 0))
    if not len(columns):
        return None
    names = listing(np.take(view.schema.labels, columns).tolist(), most=5)
    subject = "One column is" if len(columns) == 1 else f"{len(columns):,} columns are"
    return f"{subject} constant ({names}). A row in which such a column moves raises an SPE alarm."


def nothing_discarded(view: "FittedView") -> str | None:
    """A remark if the components leave no residual."""
    if not view.model.is_complete or not view.model.total_variance:
        return None
    return "All components were kept, so SPE has nothing to measure. Keep fewer to find rows that break the pattern."


def dominant_rows(largest: np.ndarray, total: float, n_rows: int) -> str | None:
    """A remark if a few rows hold much of the variation. `total` is the sum of all the rows' squared lengths."""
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


def cautions(view: "FittedView") -> list[str]:
    """The remarks that an option can answer, which a summary makes too."""
    checks = () if isinstance(view.model, ImportedModel) else (dominant_column, lowered_variances, shrunken_scores)
    return [remark for check in checks if (remark := check(view))]


def about_model(view: "FittedView", moments: Moments | None) -> list[str]:
    """All that can be said without reading data."""
    others = few_rows(view), weak_correlations(view.model, moments), constant_columns(view), nothing_discarded(view)
    return [*cautions(view), *filter(None, others)]
