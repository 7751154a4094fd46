"""Control limits: the T² and SPE that a new Gaussian row exceeds with probability alpha. They need no data."""

from dataclasses import dataclass
from functools import lru_cache
from numbers import Real

import numpy as np
from scipy.special import betaincinv, chdtri, fdtrc, fdtri, ndtr

from pca_gpu.diagnostics.subspace import is_complete, rank
from pca_gpu.model import Model

MANY = 1e8  # degrees of freedom past which an F distribution no longer changes
ARITHMETIC_STEPS = 64  # how many roundings a residual may be off by


@dataclass(frozen=True)
class Limits:
    """Rows above these raise an alarm. A limit is infinite where the fit had too few rows to set one."""

    t2: float
    spe: float


def check_alpha(alpha: float) -> None:
    if not isinstance(alpha, Real) or not 1e-12 <= alpha <= 0.5:
        raise ValueError(f"alpha is the false-alarm rate, such as 0.01, from 1e-12 to 0.5, but got {alpha!r}.")


def t2_limit(model: Model, alpha: float) -> float:
    """Hotelling's limit, ``k (n² - 1) / (n (n - k))`` times a quantile of ``F(k, n - k)``."""
    n, k = model.count, rank(model)
    freedom = n - model.centered - k + 1
    if not k or freedom < 1:
        return np.inf
    # Without centring, this much of one unit of variance is really the mean, which makes the tail lighter.
    scores_of_mean = model.components[:k] @ (model.mean * model.centring.gain * (not model.centered))
    fixed = min(float(scores_of_mean**2 @ (1 / model.explained_variance[:k])) * n / (n - 1), 1 - 1e-9)
    start, size, degrees = _three_moments(k, k - fixed**2, k - 1 + (1 - fixed) ** 2 * (1 + 2 * fixed))
    quantile = start + size * fdtri(min(degrees, MANY), min(freedom, MANY), 1 - alpha)
    return float(quantile * (n - 1) / freedom * (1 + model.centered / n))


def spe_limit(model: Model, alpha: float) -> float:
    """A quantile of the sum of chi-squares that the discarded eigenvalues weight, widened for a small sample."""
    if is_complete(model):
        return 0.0
    n, k = model.count, rank(model)
    freedom = n - model.centered - k
    if freedom < 1:
        return np.inf  # the components pass through every row, and tell nothing of the next
    unbiased = model.residual_variance * (n - 1) / freedom * (1 + model.centered / n)
    return float(unbiased * _residual_quantile(*model.residual_shape, k, min(freedom, MANY), alpha))


def rounding_limit(model: Model, alpha: float, null_ratio: float, storage_step: float, precision: str) -> float:
    """The SPE that rounding can explain in a row of ordinary size.

    A fit takes `null_ratio` of a column's variance for none. `storage_step` is the relative spacing of values that are
    stored more coarsely than those were. A column counts only as far as it lies outside the components.
    """
    if is_complete(model):
        return 0.0
    gain, components = model.centring.gain, model.components[: rank(model)]
    variances, outside = model.variance * gain**2, np.maximum(1 - np.einsum("ij,ij->j", components, components), 0)
    typical = components[0] ** 2 @ variances if len(components) and model.centered else 0
    hidden = null_ratio * max(1, model.explained_variance[0] / typical if typical else 1) * variances
    stored = ((storage_step * model.mean * gain) ** 2 + storage_step**2 * variances) / 12 * (variances > 0)
    arithmetic = (ARITHMETIC_STEPS * float(np.finfo(precision).eps)) ** 2 * model.total_variance
    return float((outside @ (hidden + stored) + arithmetic) * chdtri(1, min(alpha, 0.01)))


def _three_moments(first: float, second: float, third: float) -> tuple[float, float, float]:
    """For weights with these sums of powers, Pearson's match ``start + size * chi²(degrees) / degrees``.

    Unlike Jackson and Mudholkar's formula, it holds when one weight stands above many small ones.
    """
    size = second * second / third
    return first - size, size, size * second / third


@lru_cache(maxsize=64)
def _residual_quantile(second: float, third: float, k: int, freedom: float, alpha: float) -> float:
    """For a residual of mean 1, estimated with `freedom` degrees, times a new row's ``1 + leverage``."""
    from scipy.optimize import brentq

    start, size, degrees = _three_moments(1, second, third) if second * third > 0 else (0, 1, 1)
    normal = np.linspace(-8, 8, 321)
    weights = np.exp(-(normal**2) / 2)
    shrinkage = betaincinv((freedom + 1) / 2, k / 2, ndtr(normal)) if k else np.ones(len(normal))

    def excess(log_limit: float) -> float:
        ratios = np.maximum(np.exp(log_limit) * shrinkage - start, 0) / size
        return float(np.average(fdtrc(degrees, min(degrees * freedom, MANY), ratios), weights=weights) - alpha)

    return float(np.exp(brentq(excess, -5, 100)))
