"""Control limits: the T² and SPE that a new, normal row exceeds with probability alpha.

The model's eigenvalues give each distance's distribution for Gaussian rows. A `Variation`, which is measured on real
rows, then widens or narrows that. Models that were saved by earlier releases have none.
"""

from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
import scipy
from scipy.special import betaincinv, chdtri, fdtrc, fdtri, ndtr

from pca_gpu.analysis.diagnostics.residual import (
    MOST_DEGREES,
    NewDistance,
    n_skipped,
    new_residual,
    residual_with_skipped,
)
from pca_gpu.analysis.diagnostics.subspace import per_model
from pca_gpu.core.model import Model
from pca_gpu.core.variation import SPE, T2, Variation

ARITHMETIC_STEPS = 64  # how many roundings a residual may be off by
LOOSEST_ROUNDING_ALPHA = 0.01  # rounding should not raise alarms, however many the user allows
NORMAL_GRID = np.linspace(-8, 8, 65)  # standard normal values, on which a smooth function is averaged
LOG_LIMIT_RANGE = -100, 100  # where a limit is sought, as the logarithm of its ratio to the mean


@dataclass(frozen=True)
class Limits:
    """Rows above these raise an alarm. A limit is infinite where the fit had too few rows to set one."""

    t2: float
    spe: float


def check_alpha(alpha: float) -> None:
    if not isinstance(alpha, Real) or not 1e-12 <= alpha <= 0.5:
        raise ValueError(f"alpha is the false-alarm rate, such as 0.01, from 1e-12 to 0.5, but got {alpha!r}.")


@per_model
def t2_limit(model: Model, variation: Variation | None, alpha: float) -> float:
    """Hotelling's limit, ``k (n² - 1) / (n (n - k))`` times a quantile of ``F(k, n - k)``, for Gaussian rows."""
    t2 = new_t2(model, variation)
    if t2 is None:
        return np.inf
    if variation and variation.is_calibrated:
        return _quantile(t2, alpha)
    n = model.count
    start, size, degrees = _three_moments(t2)
    quantile = start + size * fdtri(min(degrees, MOST_DEGREES), min(t2.freedom, MOST_DEGREES), 1 - alpha)
    return float(t2.mean * quantile * (n - 1) / t2.freedom * (1 + model.centered / n))


@per_model
def spe_limit(model: Model, variation: Variation | None, alpha: float) -> float:
    """A quantile of the sum of chi-squares that the discarded eigenvalues weight, for Gaussian rows."""
    if spe := new_spe(model, variation):
        return _quantile(spe, alpha)
    return 0.0 if model.is_complete or _freedom(model) >= 1 else np.inf


@per_model
def new_t2(model: Model, variation: Variation | None) -> NewDistance | None:
    """The distribution of a new row's T². None if the fit cannot tell."""
    k = model.rank
    if not k:
        return None
    from_mean = float(model.t2_of_mean[-1])  # which makes the tail lighter
    second = (k - from_mean**2) / k**2
    if variation and variation.is_calibrated:
        return _calibrated(variation, T2, second)
    third = (k - 1 + (1 - from_mean) ** 2 * (1 + 2 * from_mean)) / k**3
    gaussian = NewDistance(k, second, third, n_regressors=0, freedom=_freedom(model) + 1)
    return gaussian.widened(variation.clear_excess(T2) if variation else 0) if gaussian.freedom >= 1 else None


@per_model
def new_spe(model: Model, variation: Variation | None) -> NewDistance | None:
    """The distribution of a new row's SPE. None if it is 0, or if the fit cannot tell."""
    if model.is_complete:
        return None
    if variation and variation.is_calibrated:
        second = min(float(model.residual_shape[0]), 1) if model.residual_variance else 1 / MOST_DEGREES
        return _calibrated(variation, SPE, second)
    if _freedom(model) < 1 or not model.residual_variance:
        return None
    gaussian = residual_with_skipped(model) if n_skipped(model) else new_residual(model)
    if variation is None:
        return gaussian
    if model.n_filled and model.plan.solver != "em":  # filling with means has added to the fit's own residual
        mean = float(variation.means[SPE, -1]) / (1 + gaussian.n_regressors / gaussian.freedom)
        gaussian = replace(gaussian, mean=mean or gaussian.mean)
    return gaussian.widened(variation.clear_excess(SPE))


def _calibrated(variation: Variation, distance: int, gaussian_second: float) -> NewDistance | None:
    """Box's approximation from rows that the fit has not seen."""
    mean = float(variation.means[distance, -1])
    gaussian = NewDistance(mean, gaussian_second, gaussian_second**2, n_regressors=0, freedom=variation.weight - 1)
    return gaussian.widened(variation.clear_excess(distance)) if mean else None


def _freedom(model: Model) -> float:
    """The degrees of freedom that the components leave. With none, they pass through every row."""
    return model.count - model.centered - model.rank - n_skipped(model)


@per_model
def rounding_limit(model: Model, alpha: float, null_ratio: float, storage_step: float, precision: str) -> float:
    """The SPE that rounding can explain in a row of ordinary size.

    A fit takes `null_ratio` of a column's variance for none. `storage_step` is the relative spacing of values that are
    stored more coarsely than those were. A column counts only as far as it lies outside the components.
    """
    if model.is_complete:
        return 0.0
    gain = model.centring.gain
    components = model.components[: model.rank]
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


def _three_moments(distance: NewDistance) -> tuple[float, float, float]:
    """Pearson's match (1959) to a distance over its mean: ``start + size * chi²(degrees) / degrees``.

    Unlike Jackson and Mudholkar's formula (1979), it holds when one weight stands above many small ones.
    """
    size = distance.second**2 / distance.third
    return 1 - size, size, size * distance.second / distance.third


def _quantile(distance: NewDistance, alpha: float) -> float:
    """The distance whose chance of being exceeded, averaged over the leverage that a new row may have, is `alpha`."""
    start, size, degrees = _three_moments(distance)
    weights = np.exp(-(NORMAL_GRID**2) / 2)
    weights /= weights.sum()
    # One over one plus the leverage has a beta distribution. These are its quantiles at the grid's probabilities.
    shrinkage = np.ones(len(NORMAL_GRID))
    if distance.n_regressors:
        shrinkage = betaincinv((distance.freedom + 1) / 2, distance.n_regressors / 2, ndtr(NORMAL_GRID))

    def excess(log_limit: float) -> float:
        ratios = np.maximum(np.exp(log_limit) * shrinkage - start, 0) / size
        return float(weights @ fdtrc(degrees, min(degrees * distance.freedom, MOST_DEGREES), ratios) - alpha)

    return distance.mean * float(np.exp(scipy.optimize.brentq(excess, *LOG_LIMIT_RANGE, xtol=1e-9)))
