"""The residual that a new row will have, which a small fit's own residuals understate.

Components lean towards the noise in the fitted rows, the more so the less they stand out from those discarded. For
Gaussian rows, the eigenvalues alone tell by how much: leaving out a typical row moves each to a root of
``sum(root / (eigenvalue - root)) = N - p``, for p eigenvalues with N degrees of freedom, and the row's variance along
that root's axis is ``N² / sum(eigenvalue / (eigenvalue - root)²)``.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from pca_gpu.core.arrays import Floats
from pca_gpu.core.model import Model

MOST_DEGREES = 1e8  # of freedom, past which no limit changes
MOST_SECOND = 20  # a chi-square of under 1 / this degrees of freedom is so skewed that its upper quantiles fall again
OFF_POLE = 1e-13  # how near, relatively, a root is sought to an eigenvalue, where the equation has a pole
EQUAL_WITHIN = 1e-8  # eigenvalues whose variance is under this share of their squared mean count as equal
LEAST_LEVEL = 1e-9  # of that mean, so that no level is zero
POWERS = np.array([2, 3])
THIN_TAIL = 1e-4  # of the residual; subtraction leaves no digits of a thinner tail's cubes, nor does its shape matter


@dataclass(frozen=True)
class NewDistance:
    """A new row's T² or SPE, as `mean` times a weighted sum of chi-squares times one plus the row's leverage."""

    mean: float
    second: float  # the sum of the squares of the weights, which add up to 1
    third: float  # and of their cubes
    n_regressors: float  # the components, each counted by how much of its variance a new row shows
    freedom: float  # of the estimate

    def widened(self, excess: float) -> "NewDistance":
        """The distribution for rows that vary by this much more than Gaussian ones. See `Variation.excess`."""
        if not excess:
            return self
        second = float(np.clip(self.second + excess * (self.second + 0.5), 1 / MOST_DEGREES, MOST_SECOND))
        # What is added is one chi-square, as in Box's approximation. The Gaussian part keeps its own skew.
        skew = (self.third - self.second**2) * (second / max(second, self.second)) ** 2
        return replace(self, second=second, third=second**2 + skew)


def new_residual(model: Model) -> NewDistance:
    """The SPE of a new Gaussian row. The model must discard some variance, and leave a degree of freedom."""
    n = model.count
    k = model.rank
    n_live = int(model.live.sum())
    total_freedom = min(n - model.centered, MOST_DEGREES)
    freedom = total_freedom - k
    kept = model.explained_variance[:k] / model.residual_variance  # all eigenvalues are in units of the residual's
    n_regressors = float(((kept / (kept + 1 / freedom)) ** 2).sum())

    levels, counts = _two_levels(min(total_freedom, n_live) - k, *model.residual_shape)
    variances = _left_out_variances(kept, np.minimum(levels, kept.min(initial=np.inf)), counts, total_freedom)
    mean = model.residual_variance * variances.sum() / (1 + n_regressors / freedom)
    mean *= (n - 1) / (n - model.centered) * (1 + model.centered / n)
    if model.scale is not None:  # a fitted row's residual is part of the deviation that it is divided by
        mean *= 1 + 2 * model.residual_variance / model.total_variance / max(total_freedom - 2, 1)
    if model.plan.solver == "em":  # a column with gaps has its mean and loadings from fewer rows
        n_cells = model.n_rows * int(model.used.sum())
        mean *= 1 + (k + 1) / freedom * model.n_filled / (n_cells - model.n_filled)

    second, third = _unbiased_shape(freedom, *model.residual_shape)
    if len(levels) == 2:  # the upper level takes in what the last components lose
        share = variances[0] / variances.sum()
        count = max(counts[0], 1)
        second = max(second, share**2 / count)
        third = max(third, share**3 / count**2)
    # Keep to the sums of powers that weights adding up to 1 can have.
    second = min(max(second, 1 / (n_live - k)), 1)
    third = min(max(third, second**2), second**1.5)
    return NewDistance(float(mean), second, third, n_regressors, freedom)


def _two_levels(count: float, second: float, third: float) -> tuple[Floats, Floats]:
    """Two values, falling, and how often each occurs, that have the count and the sums of powers of the discarded."""
    variance = second * count - 1  # in units of their mean
    if variance < EQUAL_WITHIN:
        return np.array([1 / count]), np.array([count])
    skew = (third * count**2 - 1) / variance - 3
    steps = skew / 2 + np.array([1, -1]) * np.sqrt(skew**2 / 4 + variance)
    return np.maximum(1 + steps, LEAST_LEVEL) / count, count * np.abs(steps[::-1]) / (steps[0] - steps[1])


def _left_out_variances(kept: Floats, levels: Floats, counts: Floats, freedom: float) -> Floats:
    """The variance of a row that is left out, along the axes of each level."""
    values = np.append(kept, levels)
    counts = np.append(np.ones(len(kept)), counts)
    slack = max(freedom - counts.sum(), 0)

    def excess(root: float) -> float:
        return float(counts @ (root / (values - root)) - slack)

    variances = np.zeros(len(levels))
    for place, (level, next_level) in enumerate(zip(levels, [*levels[1:], 0], strict=True)):
        low = next_level * (1 + OFF_POLE)
        high = level * (1 - OFF_POLE)
        if low < high and excess(low) <= 0 < excess(high):  # otherwise the level is tied with the next, or is nothing
            root = scipy.optimize.brentq(excess, low, high, xtol=1e-300, maxiter=500)
            variances[place] = freedom**2 / (counts @ (values / (values - root) / (values - root)))
    return variances


def _unbiased_shape(freedom: float, second: float, third: float) -> tuple[float, float]:
    """The sums of the eigenvalues' squares and cubes, less what sampling adds to them."""
    f = max(freedom, 3)
    return (
        (second - 1 / f) * f**2 / ((f - 1) * (f + 2)),
        (third - 3 * second / f + 2 / f**2) * f**4 / ((f - 1) * (f - 2) * (f + 2) * (f + 4)),
    )


def n_skipped(model: Model) -> int:
    return 0 if model.skipped_variance is None else len(model.skipped_variance)


def residual_with_skipped(model: Model) -> NewDistance:
    """A new row's SPE is its squared scores on the skipped components, plus its SPE had they been kept."""
    assert model.skipped_variance is not None
    n = model.count
    freedom = n - model.centered
    tail = max(model.residual_variance - float(model.skipped_variance.sum()), 0)
    variances = _new_variances(model.skipped_variance, model.explained_variance, tail, freedom)
    variances *= 1 + model.centered / n

    tail_mean = tail
    tail_shape = np.zeros(2)
    if tail > THIN_TAIL * model.residual_variance and not (whole := _with_skipped_kept(model, tail)).is_complete:
        rest = new_residual(whole)
        tail_mean = rest.mean * (1 + rest.n_regressors / rest.freedom)
        tail_shape = np.array([rest.second, rest.third])

    mean = float(variances.sum()) + tail_mean
    second, third = ((variances[:, None] / mean) ** POWERS).sum(axis=0) + tail_shape * (tail_mean / mean) ** POWERS
    return NewDistance(mean, second, third, n_regressors=0, freedom=freedom - model.rank)


def _new_variances(skipped: Floats, kept: Floats, tail: float, freedom: float) -> Floats:
    """The variances of new rows along the skipped components, which lean towards the later ones in the fitted rows.

    This is Ledoit and Péché's correction (2011), with each gap between eigenvalues blurred by its own sampling error.
    """
    ratios = kept / skipped[:, None]
    gaps = 1 - ratios
    leaning = (ratios * gaps / (gaps**2 + 2 * ratios / freedom)).sum(axis=1) + tail / skipped
    return skipped / (1 + leaning / freedom) ** 2


def _with_skipped_kept(model: Model, tail: float) -> Model:
    """The eigenvalues of the model that this one was selected from. Its components are not restored."""
    assert model.skipped_variance is not None
    skipped_shape = ((model.skipped_variance[:, None] / model.residual_variance) ** POWERS).sum(axis=0)
    return replace(
        model,
        explained_variance=np.concatenate([model.skipped_variance, model.explained_variance]),
        residual_variance=tail,
        residual_shape=(model.residual_shape - skipped_shape) * (model.residual_variance / tail) ** POWERS,
        skipped_variance=None,
    )
