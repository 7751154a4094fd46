"""What EM holds between its passes: a model of the columns, and the spectrum that it stands for.

The model is wider than probabilistic PCA in two ways. It has a few more components than are kept, which hastens EM and
leaves less structure to the noise. And a column that is noisier than most has its own noise, as in factor analysis,
since otherwise the scores of rows with gaps would follow that noise. The result is the PCA of its covariance matrix.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pca_gpu.core.accuracy import in_float32_range
from pca_gpu.core.arrays import TINY, Floats
from pca_gpu.core.linalg import Eigenpairs, Factors
from pca_gpu.core.totals import Observed
from pca_gpu.solvers.problem import Problem, Spectrum, spectrum_of

IMMATERIAL = 1e-3  # of the last component's variance: so much more noise in a column cannot move the result
GRADED_IMMATERIAL = 1e-7  # the same, with enough extra components to serve the small columns too
MOST_GRADED_COLUMNS = 32  # beyond this, no affordable number of them is enough
MOST_USED_UP = 0.2  # of a column's rows; the correction for overfit does not hold beyond it
MOST_OVERFIT = 0.5  # of a component's variance, likewise
LEAST_OUTSIDE = 1e-12  # of a column, outside the known eigenvectors; less is rounding
STEEPEST_DECAY = 16  # as a power of an eigenvalue's number
HALVINGS = 16  # of the range of that power
FLOAT32_NOISE = 1e-3  # of a column's variance; float32 sums would lose less than that


def is_graded(problem: Problem, count: int) -> bool:
    """Whether this is a narrow table in which most columns are too small to have a part in the components.

    They can still tell what the large ones' gaps hold, as a radius tells an area, so it pays to model them too.
    """
    variances = np.sort(problem.diagonal[problem.live])
    return len(variances) <= MOST_GRADED_COLUMNS and bool(np.median(variances) < IMMATERIAL * variances[-count])


@dataclass(frozen=True)
class Estimate:
    """A model of the scaled columns. Its variances have the divisor n."""

    problem: Problem  # with the columns' means and variances
    count: int  # of the components that are wanted
    loadings: Floats  # orthogonal rows
    unexplained: Floats  # each column's variance beside them
    is_graded: bool  # see the function
    has_reached_noise: bool = False  # whether some extra component found nothing

    @classmethod
    def at_random(cls, problem: Problem, count: int, rank: int) -> "Estimate":
        variances = problem.diagonal / problem.moments.count
        loadings = problem.rng.standard_normal((rank, len(variances))) * np.sqrt(variances / problem.n_live)
        return cls(problem, count, loadings, variances, is_graded(problem, count))

    @cached_property
    def noise(self) -> Floats:
        """Each column's noise. The quieter half share one level, or fewer if that would lift the last component."""
        share = min(0.5, 1 - self.count / self.problem.n_live)
        shared = np.quantile(self.unexplained[self.problem.live], share)
        return np.maximum(self.unexplained, max(shared, self._immaterial_noise()))

    def _immaterial_noise(self) -> float:
        """The least noise for a column. Factor analysis is blind to units, so with less, tiny columns would lead."""
        parts = np.concatenate([(self.loadings**2).sum(axis=1), self.unexplained])
        last_variance = np.partition(parts, -self.count)[-self.count]
        share = GRADED_IMMATERIAL if self.is_graded else IMMATERIAL
        return float(min(share * last_variance, self.unexplained[self.problem.live].mean()))

    @cached_property
    def signal_ratios(self) -> Floats:
        """Each component's variance over that of the noise along it."""
        return np.maximum(self.loadings**2 @ (1 / self.noise), TINY)

    def without_idle(self, observed: Observed) -> "Estimate":
        """The estimate without the extra components that sampling alone could give (Marchenko and Pastur, 1967)."""
        problem = self.problem
        aspect = problem.n_live * observed.count / observed.weight[problem.live].mean() ** 2
        is_kept = self.signal_ratios > aspect + 2 * np.sqrt(aspect)
        is_kept[np.argsort(-self.signal_ratios)[: self.count]] = True
        if is_kept.all() or self.is_graded:  # there, a weak one can hold much of a large column's variance
            return self
        unexplained = self.unexplained + (self.loadings[~is_kept] ** 2).sum(axis=0)
        return replace(self, loadings=self.loadings[is_kept], unexplained=unexplained, has_reached_noise=True)

    def without_overfit(self, observed: Observed) -> "Estimate":
        """The estimate with the noise that the gaps let its components take up handed back to the columns.

        A component of true strength s has the signal ratio ``s + aspect + aspect / s`` in complete rows (Baik and
        Silverstein, 2006). Gaps act as more noise, which divides the second term by the share of cells that are seen,
        and the third by its square. The ridge of each step takes off most of the first excess. One that took off all
        of both would starve weak components, so the rest goes here, at the end.
        """
        problem = self.problem
        seen = observed.weight[problem.live].mean() / observed.count
        aspect = problem.n_live / observed.count
        # The strength and the third term are the two roots of a quadratic.
        middle = np.maximum(self.signal_ratios - aspect, 0) / 2
        third_term = middle - np.sqrt(np.maximum(middle**2 - aspect / seen**2, 0))
        # The regressions use up some rows. That makes the slopes noisier, and the noise look smaller, by one factor.
        used_up = min((len(self.loadings) + 1) / (seen * observed.count), MOST_USED_UP)
        by_ridge = aspect * (1 / seen - 1)
        excess = (by_ridge + third_term * (1 - seen**2)) / (1 - used_up) ** 2 - by_ridge
        lost = np.minimum(excess / self.signal_ratios, MOST_OVERFIT)
        loadings = self.loadings * np.sqrt(1 - lost)[:, None]
        return replace(self, loadings=loadings, unexplained=self.unexplained + lost @ self.loadings**2)

    @property
    def suits_float32(self) -> bool:
        variances = self.problem.diagonal / self.problem.moments.count
        is_in_range = in_float32_range(np.sqrt([self.noise.min(), variances.max()]), allows_zero=False)
        return bool(is_in_range and (self.noise > FLOAT32_NOISE * variances).all())

    @property
    def factors(self) -> Factors:
        live = self.problem.live
        return Factors(self.loadings[:, live], self.noise[live])

    def variances(self) -> Floats:
        """The rough variances of the components that are wanted, and then the sum of the others."""
        problem = self.problem
        values = problem.moments.count * self.factors.rough_eigenpairs(self.count)[0][: self.count]
        values[problem.n_needed(values) :] = 0
        return np.append(values, max(problem.total - values.sum(), 0) * (self.count < problem.n_live))

    def spectrum(self) -> Spectrum:
        problem = self.problem
        n = problem.moments.count
        values, vectors = self.factors.eigenpairs(self.count)
        problem.total = max(problem.total, n * values.sum())  # the shared noise can exceed a column's own
        spectrum = spectrum_of(problem, Eigenpairs(n * values, vectors, uncertainty=0.0))
        if not spectrum.tail:
            return spectrum
        later = n * values[len(spectrum.values) :] / spectrum.tail
        rest = max(1 - later.sum(), 0)
        second, third = self._rest_shape(vectors)
        if rest and len(values) > self.count and not self.has_reached_noise:
            shares = _power_law(later[-1] / rest, len(values), problem.most_rank)
            second = max(second, float(shares @ shares))
            third = max(third, float(shares**2 @ shares))
        shape = np.array([later @ later + rest**2 * second, later**2 @ later + rest**3 * third])
        return replace(spectrum, tail_shape=shape)

    def _rest_shape(self, known: Floats) -> tuple[float, float]:
        """The sums of the squares and of the cubes of the other eigenvalues, as shares of them all.

        They spread as the columns' noises do outside the `known` vectors, and as sampling spreads any eigenvalues.
        """
        n_known = len(known)
        outside = np.maximum(1 - (known * known).sum(axis=0), LEAST_OUTSIDE)
        own = self.unexplained[self.problem.live] * outside
        own = own / own.sum()
        crowding = len(own) / max(1, len(own) - n_known)
        second = own @ own * crowding
        third = own**2 @ own * crowding**2
        sampling = 1 / max(1, self.problem.moments.count - 1 - n_known)
        return min(second + sampling, 1), min(third + 3 * second * sampling + sampling**2, 1)


def _power_law(last: float, n_known: int, n_values: int) -> Floats:
    """The eigenvalues after the `last` known one, if they go on falling as a power. All are shares of those later ones.

    A residual that is so uneven varies more from row to row than noise does, which the SPE limit must allow for.
    """
    log_numbers = np.log(np.arange(n_known + 1, n_values + 1) / n_known)
    low, high = 0.0, float(STEEPEST_DECAY)
    for _ in range(HALVINGS):
        power = (low + high) / 2
        shares = last * np.exp(-power * log_numbers)
        low, high = (power, high) if shares.sum() > 1 else (low, power)
    return shares / max(shares.sum(), TINY)
