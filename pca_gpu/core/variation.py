"""How T² and SPE vary among real rows. The control limits come from this.

Box's approximation needs only a distance's mean and variance (Box, 1954; Nomikos and MacGregor, 1995). The variance is
kept as its excess over that of Gaussian rows, which changes little as the fit grows or its components move.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, issparse, vstack

from pca_gpu.core.arrays import TINY, Block, Floats, Matrix, to_host

if TYPE_CHECKING:
    from pca_gpu.core.model import Model

T2, SPE = 0, 1  # the rows of a `Variation`'s arrays
LEAST_FREEDOM = 10  # that the components must leave to the fitted rows, or those say nothing of new ones
FENCE = 4  # times the step from the median to the 90th percentile, in logarithms; a fitted row beyond is an outlier
LEAST_ERRORS = 3  # an excess of fewer standard errors may be chance
SAMPLE_PARTS = 64  # with more, a sample is thinned into one
SAMPLE_SLACK = 3  # and likewise with more than so many times its size


@dataclass(frozen=True, eq=False)
class RowSample:
    """Some of a fit's rows, as the steps left them, for its control limits.

    Measuring them would slow every fit, so they wait in memory until limits are wanted. A file or a pickle gets only
    their `Variation`, which takes their place when it is opened.
    """

    parts: tuple[Block, ...] = ()  # each row's weight is that of all the rows that it stands for
    size: int = 0  # the number of rows to thin them to
    measured: tuple["Variation | ScoredRows", ...] = ()  # other rows of the fit, which are gone

    def merge(self, other: "RowSample") -> "RowSample":
        if self is NO_SAMPLE or other is NO_SAMPLE:
            return other if self is NO_SAMPLE else self
        merged = RowSample(self.parts + other.parts, max(self.size, other.size), self.measured + other.measured)
        if len(merged.parts) <= SAMPLE_PARTS and sum(map(len, merged.parts)) <= SAMPLE_SLACK * merged.size:
            return merged
        values, weights = merged.joined()
        # Systematic resampling: evenly spaced points along the rows' weights.
        step = weights.sum() / merged.size
        n_points = np.diff(np.floor(np.cumsum(weights) / step + 0.5), prepend=0)
        chosen = np.flatnonzero(n_points)
        return replace(merged, parts=(Block(values[chosen], weights=step * n_points[chosen]),))

    def variations(self, model: "Model") -> list["Variation"]:
        """The variations of the `measured` rows, for each count of the model's components."""
        return [variation for part in self.measured if (variation := part.fitted_to(model))]

    def joined(self) -> tuple[Matrix, Floats]:
        """All the rows as one host matrix, and their weights."""
        matrices = [to_host(part.values) for part in self.parts]
        weights = np.concatenate([part.weights for part in self.parts if part.weights is not None])
        if any(map(issparse, matrices)):
            return vstack([csr_array(matrix) for matrix in matrices], format="csr"), weights
        # A column that is empty in one block may have values in others, and then its zeros are gaps.
        pairs = zip(self.parts, matrices, strict=True)
        return np.vstack(
            [rows if part.empty is None else np.where(part.empty, np.nan, rows) for part, rows in pairs]
        ), weights


NO_SAMPLE = RowSample()


@dataclass(frozen=True, eq=False)
class Variation:
    """The means and spreads of T² and SPE. Each array has a row for each, and column j is for j components."""

    means: Floats
    excess: Floats  # the mean square over the squared mean, as a ratio to that of Gaussian rows, less 1
    errors: Floats  # the standard errors of `excess`, if the rows are Gaussian
    weight: float  # of the rows that it stands for
    is_calibrated: bool  # whether they were new rows, whose means the limits can take as they are

    @classmethod
    @np.errstate(all="ignore")
    def of_new_rows(cls, model: "Model", distances: Floats, weights: Floats) -> "Variation":
        """The variation of rows that the model has not seen, from their distances as `by_count` gives them."""
        means, squared_cv = _moments(distances, weights)
        excess = (1 + squared_cv) / (1 + 2 * _concentrations(model)) - 1
        return cls(means, np.nan_to_num(excess), np.zeros_like(means), float(weights.sum()), is_calibrated=True)

    @classmethod
    @np.errstate(all="ignore")
    def of_fitted_rows(cls, model: "Model", distances: Floats, weights: Floats) -> "Variation | None":
        """The variation of some rows of the fit, whose outliers are left out. None if the fit had too few rows."""
        total_freedom = model.count - model.centered
        if total_freedom < LEAST_FREEDOM or len(weights) < LEAST_FREEDOM:
            return None
        distances = distances[:, : int(min(total_freedom - LEAST_FREEDOM, distances.shape[1])) + 1].copy()
        counts = np.arange(distances.shape[1])
        freedom = total_freedom - counts
        # The components lean towards a far row. Its residual would be this had it been left out (Allen's PRESS, 1974).
        leverages = distances[T2] / (model.count - 1)
        distances[SPE] /= np.maximum(1 - leverages, (freedom / total_freedom / 2)[:, None]) ** 2
        median, high = np.quantile(distances, [0.5, 0.9], axis=-1, keepdims=True)
        is_outlier = distances > median * (high / median) ** FENCE
        means, squared_cv = _moments(np.where(is_outlier, 0, distances), weights * ~is_outlier)

        # Gaussian rows have these squared coefficients of variation, since any rotation of the rows is as likely.
        sizes = np.stack([np.full(len(counts), total_freedom), freedom])
        own = np.maximum(2 * (sizes * _concentrations(model)[:, counts] - 1) / (sizes + 2), 0)
        from_leverage = np.stack([0 * counts, 2 * counts / (freedom - 4) / (total_freedom - 2)])
        excess = (1 + squared_cv) / (1 + own) / (1 + from_leverage) - 1
        noise = 2 * (own + from_leverage) ** 2 + 6 * own**3 + 12 * from_leverage**2 / np.maximum(counts, 1)
        shares = weights / weights.sum()
        errors = np.sqrt(noise * (shares @ shares)) / (1 + own)
        return cls(means, np.nan_to_num(excess), np.nan_to_num(errors), float(weights.sum()), is_calibrated=False)

    @classmethod
    @np.errstate(all="ignore")
    def pooled(cls, parts: Sequence["Variation"]) -> "Variation":
        """The variation of all their rows. They must be for the same number of components."""
        if len(parts) == 1:
            return parts[0]
        weight = sum(part.weight for part in parts)
        shares = np.array([part.weight / weight for part in parts])
        each_mean, each_excess, each_error = np.array([(p.means, p.excess, p.errors) for p in parts]).swapaxes(0, 1)
        means = np.tensordot(shares, each_mean, 1)
        excess = np.tensordot(shares, (each_mean / means) ** 2 * (1 + each_excess), 1) - 1
        errors = np.sqrt(np.tensordot(shares**2, each_error**2, 1))
        return cls(means, np.nan_to_num(excess), errors, weight, all(part.is_calibrated for part in parts))

    def clear_excess(self, distance: int) -> float:
        """The excess with all the components, shrunk to 0 where it may be chance (Breiman's garrote, 1995)."""
        excess = float(self.excess[distance, -1])
        chance = LEAST_ERRORS * float(self.errors[distance, -1])
        return excess - chance**2 / excess if abs(excess) > chance else 0.0

    def fitted_to(self, model: "Model") -> "Variation":
        """The variation for each count up to the model's. Counts that were not measured vary as the last that was."""
        expected = _fitted_means(model)
        places = np.minimum(np.arange(expected.shape[1]), self.means.shape[1] - 1)
        means = self.means[:, places]
        means[T2] += expected[T2] - expected[T2, places]
        last = places[-1]
        means[SPE, last + 1 :] *= expected[SPE, last + 1 :] / max(expected[SPE, last], TINY)
        is_calibrated = self.is_calibrated and len(places) <= self.means.shape[1]
        return Variation(means, self.excess[:, places], self.errors[:, places], self.weight, is_calibrated)

    def rearranged(self, places: NDArray[np.intp]) -> "Variation":
        """The variation under a model of the components at these places."""
        places = places[places < self.means.shape[1] - 1]  # the others are null
        counts = np.append(0, places + 1)
        ends = np.maximum.accumulate(counts)  # the fewest leading components that include the chosen ones
        t2, change_in_spe = np.cumsum(np.diff(self.means, prepend=self.means[:, :1])[:, counts], axis=1)
        tail = self.means[SPE, ends]
        skipped = np.maximum(self.means[SPE, 0] + change_in_spe - tail, 0) * (ends > np.arange(len(ends)))
        means = np.stack([t2, tail + skipped])
        # What a skipped component holds joins the residual, which then varies more like the whole row.
        share = np.stack([0 * skipped, skipped / np.maximum(means[SPE], TINY)])
        excess, errors = ((1 - share) * array[:, ends] + share * array[:, :1] for array in (self.excess, self.errors))
        return replace(self, means=means, excess=excess, errors=errors)


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """The scores and lengths of all fitted rows, which the Gram matrix of wide data gives in place of a sample."""

    scores: Floats
    squared_lengths: Floats
    weights: Floats

    def fitted_to(self, model: "Model") -> Variation | None:
        """The variation of these rows, under the model that they were scored by."""
        spe = np.maximum(self.squared_lengths - np.vecdot(self.scores, self.scores), 0)
        variation = Variation.of_fitted_rows(model, by_count(model, self.scores, spe), self.weights)
        return variation and variation.fitted_to(model)


def by_count(model: "Model", scores: Floats, spe: Floats) -> Floats:
    """T² and SPE, for each count of components and each row, from the rows' scores and their SPE with all."""
    variances = model.explained_variance[: model.rank, None]
    squares = np.square(scores.T[: model.rank], dtype=np.float64)
    t2 = np.cumsum(np.vstack([np.zeros(len(spe)), squares / variances]), axis=0)
    return np.stack([t2, _sums_from_the_end(np.vstack([squares, spe]))])


def _moments(distances: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The mean over the rows, and the variance over its square."""
    shares = weights / weights.sum(axis=-1, keepdims=True)
    means = np.vecdot(distances, shares)
    return means, np.vecdot((distances / means[..., None] - 1) ** 2, shares)


def _fitted_means(model: "Model") -> Floats:
    """The mean T² and SPE of the fitted rows, for each count of components."""
    variances = np.append(model.explained_variance[: model.rank], model.residual_variance)
    return np.stack([np.arange(len(variances)), _sums_from_the_end(variances)])


def _concentrations(model: "Model") -> Floats:
    """The sums of the squared shares of the weights, with a Gaussian row's distance as a sum of chi-squares."""
    counts, residuals = _fitted_means(model)
    shares = np.append(model.explained_variance[: model.rank], model.residual_variance) / residuals[0]
    of_residual = min(model.residual_shape[0], 1) if model.residual_variance else 0
    squares = shares**2 * np.append(np.ones(model.rank), of_residual)
    of_spe = _sums_from_the_end(squares) / (residuals / residuals[0]) ** 2
    return np.nan_to_num([(counts - model.t2_of_mean**2) / counts**2, of_spe])


def _sums_from_the_end(terms: Floats) -> Floats:
    return np.cumsum(terms[::-1], axis=0)[::-1]
