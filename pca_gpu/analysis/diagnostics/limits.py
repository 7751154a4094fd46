"""Control limits: the T² and SPE that a new Gaussian row exceeds with probability alpha. They need no data."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
import scipy
from scipy.special import betaincinv, chdtri, fdtrc, fdtri, ndtr

from pca_gpu.analysis.diagnostics.residual import MOST_DEGREES, Residual, n_skipped, new_residual, residual_with_skipped
from pca_gpu.analysis.diagnostics.subspace import is_complete, per_model, rank
from pca_gpu.core.model import Model

ARITHMETIC_STEPS = 64  # how many roundings a residual may be off by
MOST_FROM_MEAN = 1 - 1e-9  # of a unit of variance, so that some of it is always left to vary
LOOSEST_ROUNDING_ALPHA = 0.01  # rounding should not raise alarms, however many the user allows
NORMAL_GRID = np.linspace(-8, 8, 65)  # standard normal values, on which a smooth function is averaged
LOG_LIMIT_RANGE = -5, 100  # where the SPE limit is sought, as the logarithm of its ratio to the mean


@dataclass(frozen=True)
class Limits:
    """Rows above these raise an alarm. A limit is infinite where the fit had too few rows to set one."""

    t2: float
    spe: float


def check_alpha(alpha: float) -> None:
    if not isinstance(alpha, Real) or not 1e-12 <= alpha <= 0.5:
        raise ValueError(f"alpha is the false-alarm rate, such as 0.01, from 1e-12 to 0.5, but got {alpha!r}.")


@per_model
def t2_limit(model: Model, alpha: float) -> float:
    """Hotelling's limit, ``k (n² - 1) / (n (n - k))`` times a quantile of ``F(k, n - k)``."""
    n = model.count
    k = rank(model)
    freedom = n - model.centered - k - n_skipped(model) + 1
    if not k or freedom < 1:
        return np.inf
    # Without centring, this much of one unit of variance is really the mean, which makes the tail lighter.
    from_mean = 0.0
    if not model.centered:
        scores_of_mean = model.components[:k] @ (model.mean * model.centring.gain)
        from_mean = min(float(scores_of_mean**2 @ (1 / model.explained_variance[:k])) * n / (n - 1), MOST_FROM_MEAN)
    start, size, degrees = _three_moments(k, k - from_mean**2, k - 1 + (1 - from_mean) ** 2 * (1 + 2 * from_mean))
    quantile = start + size * fdtri(min(degrees, MOST_DEGREES), min(freedom, MOST_DEGREES), 1 - alpha)
    return float(quantile * (n - 1) / freedom * (1 + model.centered / n))


@per_model
def spe_limit(model: Model, alpha: float) -> float:
    """A quantile of the sum of chi-squares that the discarded eigenvalues weight, corrected for a small sample."""
    if is_complete(model):
        return 0.0
    if residual := residual_of(model):
        return _residual_quantile(residual, alpha)
    return 0.0 if _has_freedom(model) else np.inf


@per_model
def residual_of(model: Model) -> Residual | None:
    """The distribution of a new row's SPE. None if it is 0, or if the fit cannot tell."""
    if is_complete(model) or not _has_freedom(model):
        return None
    if n_skipped(model):
        return residual_with_skipped(model)
    return new_residual(model) if model.residual_variance else None


def _has_freedom(model: Model) -> bool:
    """If not, the components pass through every row, and tell nothing of the next."""
    return model.count - model.centered - rank(model) - n_skipped(model) >= 1


@per_model
def rounding_limit(model: Model, alpha: float, null_ratio: float, storage_step: float, precision: str) -> float:
    """The SPE that rounding can explain in a row of ordinary size.

    A fit takes `null_ratio` of a column's variance for none. `storage_step` is the relative spacing of values that are
    stored more coarsely than those were. A column counts only as far as it lies outside the components.
    """
    if is_complete(model):
        return 0.0
    gain = model.centring.gain
    components = model.components[: rank(model)]
    variances = model.variance * gain**2
    outside = np.maximum(1 - np.einsum("ij,ij->j", components, components), 0)

    # The variance that a fit takes for none grows with how far its first component stands above that one's columns.
    of_first_columns = components[0] ** 2 @ variances if len(components) and model.centered else 0
    prominence = max(1, model.explained_variance[0] / of_first_columns) if of_first_columns else 1
    taken_for_none = null_ratio * prominence * variances
    # Rounding to a step leaves a uniform error, whose variance is a twelfth of the step's square.
    storage = ((storage_step * model.mean * gain) ** 2 + storage_step**2 * variances) / 12 * (variances > 0)
    arithmetic = (ARITHMETIC_STEPS * float(np.finfo(precision).eps)) ** 2 * model.total_variance
    mean_spe = outside @ (taken_for_none + storage) + arithmetic
    return float(mean_spe * chdtri(1, min(alpha, LOOSEST_ROUNDING_ALPHA)))


def _three_moments(first: float, second: float, third: float) -> tuple[float, float, float]:
    """For weights with these sums of powers, Pearson's match ``start + size * chi²(degrees) / degrees``.

    Unlike Jackson and Mudholkar's formula, it holds when one weight stands above many small ones.
    """
    size = second * second / third
    return first - size, size, size * second / third


def _residual_quantile(residual: Residual, alpha: float) -> float:
    """The SPE whose chance of being exceeded, averaged over the leverage that a new row may have, is `alpha`."""
    start, size, degrees = _three_moments(1, residual.second, residual.third)
    weights = np.exp(-(NORMAL_GRID**2) / 2)
    weights /= weights.sum()
    # One over one plus the leverage has a beta distribution. These are its quantiles at the grid's probabilities.
    shrinkage = np.ones(len(NORMAL_GRID))
    if residual.n_regressors:
        shrinkage = betaincinv((residual.freedom + 1) / 2, residual.n_regressors / 2, ndtr(NORMAL_GRID))

    def excess(log_limit: float) -> float:
        ratios = np.maximum(np.exp(log_limit) * shrinkage - start, 0) / size
        return float(weights @ fdtrc(degrees, min(degrees * residual.freedom, MOST_DEGREES), ratios) - alpha)

    return residual.mean * float(np.exp(scipy.optimize.brentq(excess, *LOG_LIMIT_RANGE, xtol=1e-9)))
