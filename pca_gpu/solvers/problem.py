"""The first and the last step of every solver.

A `Problem` is the matrix to decompose, as far as the moments tell, and how many components to keep. `spectrum_of`
orders the eigenpairs that were found, keeps those wanted, and estimates how far they can be trusted.
"""

from dataclasses import dataclass
from functools import cached_property
from math import isfinite

import numpy as np
import scipy  # which loads scipy.special only when it is first used

from pca_gpu._util.threads import serial_blas
from pca_gpu.core.accuracy import EIGH_ERROR, READ_ONCE_FLOOR, SVD_FLOOR, Accuracy
from pca_gpu.core.arrays import TINY, Array, Floats, Mask, namespace, to_host
from pca_gpu.core.errors import TOO_LARGE, TooFewRowsError
from pca_gpu.core.linalg import Eigenpairs
from pca_gpu.core.moments import Moments, column_scales
from pca_gpu.core.options import Options, check_size
from pca_gpu.core.pairs import PairwiseMoments
from pca_gpu.core.precision import Precision
from pca_gpu.core.rounding import correlated_squares
from pca_gpu.core.totals import Totals
from pca_gpu.core.variation import RowSample

TINY_TOTAL = 1e-280  # a total variance under this may have lost some columns to underflow
LOST_SQUARES = 1e-290  # a sum of squares this small has lost its digits, or is that of a constant column
LOST_OFFSET = 1e-140  # a mean this near its origin, but not on it, shows that the column is not constant
MEAN_ROUNDING = 1e-16  # of the uncentred squares: what the rounding of the mean adds to a column's scale
GENOTYPE_SLACK = 1e-4  # for the rounding of float32 sums
HUGE = 1e300  # stands for an overflow in a sum that must stay finite
TIE = 1e-6  # entries this close to a component's largest compete with it to set the sign
TAIL_SLACK = 100  # the variance left over is held to a looser bound than the eigenvalues kept
FLOAT64_TAIL_NOISE = 1e-12  # of the total; with less noise than this, no finer products could improve the tail
NULL_MARGIN = 4  # a value is called null this far under the level at which the promise allows that
LEAST_SERIAL_ENTRIES = 1 << 18  # of the eigenvectors; with fewer, BLAS starts no threads for them


class Problem:
    """The scatter matrix of the scaled, and usually centred, columns.

    Attributes
    ----------
    scale : what each column is divided by; infinity if it has no weight.
    squares : each scaled column's sum of squares about its mean.
    mean_row : without centring, the row whose outer product the matrix gains; otherwise None.
    diagonal, total : the matrix's diagonal, and its sum.
    live : which columns have any variance. The others have no part in a component that does.
    used : which columns are not empty. The others have no part in any component.
    most_components : the most components that there can be, null ones included.
    most_rank : the most that can have variance.
    """

    def __init__(self, moments: Moments, options: Options, accuracy: Accuracy, empty: Mask | None = None) -> None:
        self.used = np.ones(len(moments.origin), bool) if empty is None else ~empty
        self.n_used = int(np.count_nonzero(self.used))
        if self.n_used < max(1, options.fixed_count or 0) and not self.used.all():
            raise TooFewRowsError(
                f"Only {self.n_used} of the {len(self.used):,} columns have any value, which is too few for "
                f"n_components={options.n_components}. Check the input, or ask for fewer components."
            )
        check_size(moments.n_rows, moments.count, self.n_used, options)
        self.moments = moments = moments.without_rounding_columns(accuracy.resolution)
        self.options = options
        self.accuracy = accuracy.strict() if moments.form == "factor" and not accuracy.is_single else accuracy
        if options.standardize == "binomial":
            _check_genotypes(moments)
        self.scale = column_scales(moments, options)
        with np.errstate(over="ignore", invalid="ignore"):
            self.squares = moments.squares / self.scale**2
            self.mean_row = None if options.center else np.sqrt(moments.count) * moments.mean / self.scale
            self.diagonal = self.squares if self.mean_row is None else self.squares + self.mean_row**2
            self.total = float(self.diagonal.sum())
        if not isfinite(self.total):
            raise ValueError(TOO_LARGE)
        if (options.standardize or self.total < TINY_TOTAL) and _underflowed(moments):
            raise ValueError("The variances are too small for float64. Multiply the data by a constant.")
        self.live = self.diagonal > 0
        self.n_live = int(np.count_nonzero(self.live))
        self.most_components = min(moments.n_rows, self.n_used)
        self.most_rank = min(moments.n_rows - options.center, self.n_live)

    @classmethod
    def of(cls, totals: Totals, n_features: int, options: Options, accuracy: Accuracy) -> "Problem":
        moments = checked_moments(totals, n_features, options)
        if isinstance(moments, PairwiseMoments) and options.standardize is True:
            moments = moments.correlated()
        return cls(moments, options, accuracy, totals.empty)

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.options.seed)

    @property
    def threshold(self) -> float:
        """A little under `min_eigenvalue`, so that rounding does not decide a tie."""
        return (self.options.min_eigenvalue or 0) * (self.moments.count - 1) * (1 - self.accuracy.tolerance)

    def n_kept(self, leading: Floats) -> int:
        """How many components to keep, given the leading eigenvalues. More than those is only a lower bound."""
        count = self._count_asked_for(leading)
        if self.options.min_eigenvalue is None:
            return count
        n_above = int(np.count_nonzero(leading >= self.threshold))
        return min(count, n_above + 1 if n_above == len(leading) else n_above)

    def _count_asked_for(self, leading: Floats) -> int:
        wanted = self.options.n_components
        if isinstance(wanted, int):
            return min(wanted, self.most_components)
        if isinstance(wanted, float):
            return min(max(self._count_for_share(leading, wanted), 1), self.most_components)
        if wanted == "mle" and len(leading) == self.n_used:
            return min(_likeliest_rank(leading, self.moments.count), self.most_components)
        return self.most_components

    def _count_for_share(self, leading: Floats, share: float) -> int:
        reaches = np.cumsum(leading) > share * self.total
        if reaches.any():
            return 1 + int(np.argmax(reaches))
        # More are needed, unless the null ones have begun.
        return len(leading) + 1 if leading.all() else int(np.count_nonzero(leading))

    def n_needed(self, leading: Floats) -> int:
        """How many eigenvalues must be accurate: with a threshold, the first one under it too."""
        count = self.n_kept(leading) + (self.options.min_eigenvalue is not None)
        return max(1, min(count, self.options.fixed_count or self.most_components))

    @cached_property
    def null_scales(self) -> Floats:
        """For each column, the variance that `Accuracy.null_ratio` is a share of."""
        accuracy = self.accuracy
        moments = self.moments
        scales = self.squares if self.options.center else self.squares + MEAN_ROUNDING * self.diagonal
        if not accuracy.resolution:
            return scales
        with np.errstate(over="ignore"):  # variance that is only the rounding of the stored values is null too
            stored = moments.count * (accuracy.resolution * moments.mean / self.scale) ** 2
            return scales + np.where(self.live, np.minimum(stored / accuracy.null_ratio, HUGE), 0)

    def null_floor(self, largest: float) -> float:
        """A level under which any eigenvalue may count as zero."""
        scales = self.null_scales[self.live]
        if not len(scales):
            return np.inf
        boost = max(1, largest / scales.max()) if self.options.center else 1
        return float(self.accuracy.null_ratio * scales.min() * boost)

    def on_all_columns(self, vectors: Array) -> Array:
        """Rows over the live columns, with zeros for the others."""
        if vectors.shape[1] == len(self.live):
            return vectors
        full = namespace(vectors).zeros((len(vectors), len(self.live)))
        full[:, np.flatnonzero(self.live)] = vectors
        return full


def checked_moments(totals: Totals, n_features: int, options: Options) -> Moments:
    """The moments, or an error if their rows are too few for a variance, which tells of any that were dropped."""
    moments = totals.moments
    n_rows, count = (moments.n_rows, moments.count) if moments else (0, 0)
    if min(n_rows, count) < 2:
        check_size(n_rows, count, n_features, options, totals.n_dropped)
    assert moments is not None
    return moments


def _check_genotypes(moments: Moments) -> None:
    """Values from 0 to 2 with the mean m have a variance of at most m (2 - m)."""
    most = moments.mean * (2 - moments.mean)
    if len(refused := np.flatnonzero(moments.variance(0) > most + GENOTYPE_SLACK)):
        raise ValueError(
            f"standardize='binomial' is for genotypes from 0 to 2, but feature {refused[0]} (counted from 0) has other "
            "values. Write a missing call as NaN, and pass missing='mean'."
        )


def _underflowed(moments: Moments) -> bool:
    """Whether some column varies, but by so little that its squares were lost."""
    offsets = np.abs(moments.offset[moments.squares < LOST_SQUARES])
    return bool(((offsets > 0) & (offsets < LOST_OFFSET)).any())


@np.errstate(divide="ignore", invalid="ignore")
def _likeliest_rank(values: Floats, n_samples: float) -> int:
    """The rank with the most evidence under Laplace's approximation, given the whole spectrum, descending.

    This is Minka's rule ("Automatic choice of dimensionality for PCA", NIPS 2000).
    """
    d = len(values)
    nonzero = int(np.count_nonzero(values))
    if nonzero < d or d == 1:
        return max(nonzero, 1)  # with no noise at all, the evidence is unbounded
    ranks = np.arange(1, d)
    noise = np.cumsum(values[::-1])[::-1][1:] / (d - ranks)  # for each rank, the mean of the values left out
    halves = (d - ranks + 1) / 2
    log_product = np.cumsum(np.log(values))[:-1]
    pairs = d * ranks - ranks * (ranks + 1) / 2

    # The log determinant of the Hessian: a term for each pair of a kept component and any later one.
    spacings = np.cumsum([np.log(values[i] - values[i + 1 :]).sum() for i in range(d - 1)])
    among_kept = np.cumsum([np.log(1 / values[j] - 1 / values[:j]).sum() for j in range(d - 1)])
    with_noise = (d - ranks) * np.array(
        [np.log(1 / v - 1 / values[:k]).sum() for k, v in zip(ranks, noise, strict=True)]
    )
    hessian = spacings + among_kept + with_noise + pairs * np.log(n_samples)

    prior = np.cumsum(scipy.special.gammaln(halves) - halves * np.log(np.pi)) - ranks * np.log(2)
    fit = -n_samples / 2 * (log_product + (d - ranks) * np.log(noise))
    evidence = prior + fit + (pairs + ranks) / 2 * np.log(2 * np.pi) - hessian / 2 - ranks / 2 * np.log(n_samples)
    return int(ranks[np.argmax(np.where(np.isfinite(evidence), evidence, -np.inf))])


@dataclass(frozen=True)
class Spectrum:
    """The kept eigenpairs of a problem's scatter matrix, in order."""

    problem: Problem
    values: Floats
    vectors: Floats  # in rows
    tail: float  # the sum of the other eigenvalues
    tail_shape: Floats  # the sums of their squares and of their cubes, as shares of `tail`
    error: float  # the estimated relative error of the worst
    accurate: bool  # whether that keeps the promise
    accurate_if_read_once: bool  # whether it keeps the wider one for rows that cannot be read again
    excess: float = 0.0  # what each of the other eigenvalues lost on joining the tail; see covariance.py
    sample: RowSample | None = None  # for the control limits, from a solver that takes no totals


@dataclass(frozen=True)
class Attempt:
    """The result of running one plan."""

    spectrum: Spectrum | None  # None if the values were out of its precision's range
    precision: Precision  # that ran
    totals: Totals  # with no moments, unless more rows could be added to them
    is_final: bool = False  # whether no other plan could improve on it


@dataclass(frozen=True)
class _Estimates:
    """The eigenvalues in descending order, with what is known of their errors."""

    values: Floats
    errors: Floats  # absolute
    largest: Floats  # what the largest eigenvalue would be if all columns had the scale of this one's


def spectrum_of(problem: Problem, pairs: Eigenpairs, noisy: bool = False) -> Spectrum:
    """The spectrum that these eigenpairs give. If `noisy`, the rounding in the moments counts as error too."""
    vectors = problem.on_all_columns(to_host(pairs.vectors))
    with serial_blas(vectors.size >= LEAST_SERIAL_ENTRIES):  # NumPy's threads would fight with the eigensolver's
        found, order = _estimates(problem, pairs, vectors, noisy)
    count = min(problem.n_kept(found.values), len(found.values))
    is_complete = len(found.values) >= problem.most_components
    tail = float(found.values[count:].sum() if is_complete else max(problem.total - found.values[:count].sum(), 0))
    tail_error = _tail_error(problem, found, count, tail) if noisy else 0.0

    tolerance = problem.accuracy.tolerance
    error = _worst_error(problem, found, count)
    accurate = error <= tolerance
    if not accurate:  # the promise also allows any error that an SVD would make
        svd_floor = 2 * SVD_FLOOR * np.sqrt(found.values) * np.sqrt(found.largest)
        accurate = _worst_error(problem, found, count, svd_floor) <= tolerance
    accurate_if_read_once = accurate
    if not accurate:
        accurate_if_read_once = _worst_error(problem, found, count, READ_ONCE_FLOOR * found.values[0]) <= tolerance
    return Spectrum(
        problem=problem,
        values=found.values[:count],
        vectors=_components(problem, vectors, order[:count], count),
        tail=tail,
        tail_shape=tail_shape(np.concatenate([found.values[count:], pairs.later]), pairs.rest_norm, tail),
        error=min(max(error, tail_error), 1.0),
        accurate=accurate and tail_error <= tolerance,
        accurate_if_read_once=accurate_if_read_once,
    )


def _tail_error(problem: Problem, found: _Estimates, count: int, tail: float) -> float:
    """The relative error that the moments' rounding leaves in the variance not kept, over its slack."""
    noise = float((problem.moments.noise / problem.scale**2).sum())
    if count >= problem.most_components or not noise > FLOAT64_TAIL_NOISE * problem.total:
        return 0.0
    is_complete = len(found.values) >= problem.most_components
    absolute = (float(found.errors[count:].sum()) if is_complete else noise) / TAIL_SLACK
    return 1.0 if absolute > tail else absolute / max(tail, TINY)


def _estimates(problem: Problem, pairs: Eigenpairs, vectors: Floats, noisy: bool) -> tuple[_Estimates, Array]:
    """The values with the null ones made 0, and the order that sorts them."""
    moments = problem.moments
    values = pairs.values
    # Each of these is averaged over the columns, weighted by the squares of a vector's entries.
    per_column = [problem.null_scales]
    if noisy:
        per_column.append(moments.noise / problem.scale**2)
    if noisy and moments.rounding is not None:
        per_column.append(correlated_squares(moments.rounding, moments.squares, moments.n_rows) / problem.scale**2)
    typical, *sources_of_error = np.array(per_column) @ (vectors * vectors).T

    boost = max(1, values[0] / typical[0]) if problem.options.center and len(values) and typical[0] else 1
    largest = boost * typical
    noise = sources_of_error[0] if noisy else 0.0
    # No solver knows a singular value better than float64 knows the largest.
    errors = pairs.uncertainty + noise + EIGH_ERROR * np.sqrt(np.maximum(values, 0)) * np.sqrt(largest)
    if noisy and moments.rounding is not None:  # the values were rounded to integers; see core/rounding.py
        correlated = sources_of_error[1] + _shared_squares(problem, vectors)
        errors += 2 * np.sqrt(np.maximum(values, 0)) * np.sqrt(correlated * (1 + _cluster_sizes(problem, pairs)) / 2)

    level = problem.accuracy.null_ratio * largest
    if moments.form == "factor":  # a part of it may have come from a scatter matrix
        level = np.maximum(level, NULL_MARGIN * noise)
    is_beyond_rank = np.arange(len(values)) >= problem.most_rank
    is_null = (values <= level / NULL_MARGIN) | is_beyond_rank
    values = np.where(is_null, 0, values)
    errors = np.where(is_beyond_rank | (is_null & (errors <= level)), 0, errors)

    order = (-values).argsort(kind="stable")
    arrays = [array[order] for array in (values, errors, largest)]
    most = problem.most_components
    if min(most, problem.n_live) <= len(values) < most:  # each constant column is a null component
        arrays = [np.pad(array, (0, most - len(values))) for array in arrays]
    return _Estimates(*arrays), order


def _shared_squares(problem: Problem, vectors: Floats) -> Floats | float:
    """What the errors of deflated scores add to those of the columns, for each vector."""
    shared = problem.moments.shared_errors
    if shared is None:
        return 0.0
    return (((shared / problem.scale) @ vectors.T) ** 2).sum(axis=0)


def _cluster_sizes(problem: Problem, pairs: Eigenpairs) -> Array:
    """How many eigenvalues nearly equal each.

    Random errors that move one eigenvalue by t deviations move m equal ones by up to about t + sqrt(2m) - sqrt(2), as
    the norm of a random symmetric matrix grows. With the margin in core/rounding.py, sqrt((m + 1) / 2) * t covers that.
    """
    ordered = np.sort(np.concatenate([pairs.values, pairs.later]))
    reach = problem.accuracy.tolerance * np.abs(pairs.values)
    return np.searchsorted(ordered, pairs.values + reach, "right") - np.searchsorted(ordered, pairs.values - reach)


@np.errstate(over="ignore")
def _worst_error(problem: Problem, found: _Estimates, count: int, allowed: Floats | float = 0.0) -> float:
    """The relative error of the values kept, and of any other that might belong among them, where over `allowed`."""
    options = problem.options
    if options.fixed_count == 0:
        return 0.0
    least_kept = found.values[count - 1] if count and not options.keeps_all else 0.0
    if options.min_eigenvalue is not None and count != options.fixed_count:
        least_kept = problem.threshold
    relative = found.errors / np.maximum(found.values, max(least_kept, TINY))
    matters = (found.values + found.errors >= least_kept) & (found.errors > allowed)
    return float(relative.max(where=matters, initial=0))


def _components(problem: Problem, vectors: Floats, order: Array, count: int) -> Floats:
    """The kept vectors, followed if need be by those of the constant columns."""
    kept = np.ascontiguousarray(vectors[order])
    _fix_signs(kept)
    if count == len(kept):
        return kept
    units = np.zeros((count - len(kept), len(problem.live)))
    units[np.arange(len(units)), np.flatnonzero(problem.used & ~problem.live)[: len(units)]] = 1
    return np.concatenate([kept, units])


def _fix_signs(vectors: Floats) -> None:
    """Make each row's first entry of the largest magnitude, to within a tie, positive."""
    highest = vectors.max(axis=1, initial=0)
    deepest = -vectors.min(axis=1, initial=0)
    signs = np.where(highest >= deepest, 1.0, -1.0)
    least_leading = (1 - TIE) * np.maximum(highest, deepest)
    for row in np.flatnonzero(np.minimum(highest, deepest) >= least_leading):
        leader = (np.abs(vectors[row]) >= least_leading[row]).argmax()
        signs[row] = np.sign(vectors[row, leader])
    vectors *= signs[:, None]


def tail_shape(known: Floats, rest_norm: float, tail: float) -> Floats:
    """The eigenvalues that are not `known` are taken as equal ones with the right sum and sum of squares."""
    if not tail:
        return np.ones(2)
    shares = known / tail
    rest = max(1 - float(shares.sum()), TINY)
    rest_squares = min(rest_norm / tail, rest) ** 2
    return np.array([shares @ shares + rest_squares, shares**2 @ shares + rest_squares**2 / rest])
