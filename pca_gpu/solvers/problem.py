"""The step that all solvers share: scaling, how many components to keep, and whether they can be trusted."""

from dataclasses import dataclass, field
from functools import cached_property
from math import isfinite

import numpy as np

from pca_gpu.backends.base import Centring
from pca_gpu.core.arrays import Array, Floats, beside, namespace, to_host
from pca_gpu.core.moments import Moments
from pca_gpu.core.options import READ_ONCE_FLOOR, Accuracy, Options
from pca_gpu.core.rounding import correlated_squares

EIGH_ERROR = 1e-15  # of a float64 eigenvalue or singular value, relative to the largest
TIE = 1e-6
TOO_LARGE = "The variances are too large for float64. Divide the data by a constant."
TAIL_SLACK = 100  # the variance left over is held to a looser bound than the eigenvalues kept


class TooFewRowsError(ValueError):
    """The rows so far cannot give the model that was asked for."""


@dataclass(frozen=True)
class Eigenpairs:
    """What a solver found, in descending order."""

    values: Floats
    vectors: Array  # in rows, on the host or on a GPU
    uncertainty: Floats | float  # of the values, from the solver alone
    later: Floats = field(default_factory=lambda: np.empty(0))  # rough values that come next
    rest_norm: float = 0.0  # the root sum of squares of all those after that


@dataclass(frozen=True)
class Spectrum:
    """The kept eigenpairs of a problem's scatter matrix, in order."""

    problem: "Problem"
    values: Floats
    vectors: Floats  # in rows
    tail: float  # the sum of the other eigenvalues
    tail_shape: Floats  # the sums of their squares and of their cubes, as shares of `tail`
    error: float  # the estimated relative error of the worst
    accurate_if_read_once: bool = True  # by the wider bound for rows that cannot be read again

    @property
    def accurate(self) -> bool:
        return self.error <= self.problem.accuracy.tolerance


def column_scales(moments: Moments, options: Options) -> Array:
    """What each column is divided by."""
    xp = namespace(moments.origin)
    if not options.standardize:
        return xp.ones(len(moments.origin))
    deviation = xp.sqrt(moments.variance(options.scale_ddof))
    return xp.where(deviation > 0, deviation, 1.0)


def centring_for(moments: Moments, options: Options) -> Centring:
    keep = float(options.center)
    return Centring(moments.origin * keep, moments.offset * keep, 1 / column_scales(moments, options))


def check_width(n_features: int, options: Options) -> None:
    if (options.fixed_count or 0) > n_features:
        raise ValueError(
            f"n_components={options.fixed_count} must be between 0 and min(n_samples, n_features), but "
            f"n_features={n_features}. Ask for fewer components."
        )


def check_size(n_rows: int, count: float, n_features: int, options: Options) -> None:
    """Refuse rows that are too few for a variance, or for the components asked for."""
    if count < 2 - 1e-9:
        if count == n_rows > 0 or (count, n_rows) == (0, 0):
            raise TooFewRowsError(
                f"PCA needs at least 2 rows that are complete and of non-zero weight, but got {n_rows} sample(s)."
            )
        raise TooFewRowsError(
            f"sample_weight sums to {count:.3g}, and must sum to at least 2. Weights are frequencies: rescale them, "
            "as in w * len(w) / w.sum()."
        )
    check_width(n_features, options)
    if (options.fixed_count or 0) > n_rows:
        raise TooFewRowsError(
            f"n_components={options.fixed_count} must be between 0 and min(n_samples, n_features), but "
            f"n_samples={n_rows}. Ask for fewer components."
        )
    if options.n_components == "mle" and count < n_features:
        raise TooFewRowsError(
            "n_components='mle' is only supported if n_samples >= n_features. Pass a count or a share."
        )


class Problem:
    """The scatter matrix of the scaled, and usually centred, columns: what its host moments say about it."""

    def __init__(self, moments: Moments, options: Options, accuracy: Accuracy) -> None:
        check_size(moments.n_rows, moments.count, len(moments.origin), options)
        self.moments, self.options, self.accuracy = moments, options, accuracy
        self.scale = column_scales(moments, options)
        with np.errstate(over="ignore", invalid="ignore"):
            self.squares = moments.squares / self.scale**2
            # Without centring, the matrix gains the outer product of this row.
            self.mean_row = None if options.center else np.sqrt(moments.count) * moments.mean / self.scale
            self.diagonal = self.squares if self.mean_row is None else self.squares + self.mean_row**2
            self.total = float(self.diagonal.sum())
        if not isfinite(self.total):
            raise ValueError(TOO_LARGE)
        if (options.standardize or self.total < 1e-280) and _underflowed(moments):
            raise ValueError("The variances are too small for float64. Multiply the data by a constant.")
        self.live = self.diagonal > 0  # any other column has no part in a component with variance
        self.n_live = int(np.count_nonzero(self.live))
        self.most = min(moments.n_rows, len(self.scale))

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.options.seed)

    @property
    def _threshold(self) -> float:
        """A little under `min_eigenvalue`, so that rounding does not decide a tie."""
        return (self.options.min_eigenvalue or 0) * (self.moments.count - 1) * (1 - self.accuracy.tolerance)

    def n_kept(self, leading: Floats) -> int:
        """How many components to keep. If that is more than `leading` holds, it is only a lower bound."""
        options, wanted = self.options, self.options.n_components
        if isinstance(wanted, float):
            reach = np.cumsum(leading) > wanted * self.total
            wanted = 1 + int(np.argmax(reach) if reach.any() else np.count_nonzero(leading) - 1 + bool(leading.all()))
        elif wanted == "mle" and len(leading) == len(self.scale):
            from pca_gpu.solvers.mle import likeliest_rank

            wanted = likeliest_rank(leading, self.moments.count)
        count = min(max(wanted, options.fixed_count is None), self.most) if isinstance(wanted, int) else self.most
        if options.min_eigenvalue is not None:
            above = int(np.count_nonzero(leading >= self._threshold))
            count = min(count, above + (above == len(leading)))
        return count

    def n_needed(self, leading: Floats) -> int:
        """How many eigenvalues must be accurate: with a threshold, the first one under it too."""
        threshold = self.options.min_eigenvalue is not None
        return max(1, min(self.n_kept(leading) + threshold, self.options.fixed_count or self.most))

    def null_floor(self, largest: float) -> float:
        """A level under which any eigenvalue may count as zero."""
        squares = self._null_scales[self.live]
        if not len(squares):
            return np.inf
        boost = max(1, largest / squares.max()) if self.options.center else 1
        return float(self.accuracy.null_ratio * squares.min() * boost)

    @property
    def _null_scales(self) -> Floats:
        return self.squares if self.options.center else self.squares + 1e-16 * self.diagonal

    def spectrum(self, pairs: Eigenpairs, noisy: bool = False) -> Spectrum:
        """Order, count and judge what a solver found. If `noisy`, the moments' own rounding counts as error."""
        vectors = self.on_all_columns(pairs.vectors)
        typical, noise, correlated = self._weighted_by(vectors, noisy)
        doubt = pairs.uncertainty + noise
        if correlated is not None:
            doubt += 2 * np.sqrt(np.maximum(pairs.values, 0) * correlated * self._cluster_sizes(pairs))
        values, doubt = self._with_nulls(pairs.values, typical, doubt)
        order = (-values).argsort(kind="stable")
        values, doubt = values[order], doubt[order]

        whole = len(values) >= min(self.most, self.n_live)
        if whole and len(values) < self.most:  # each constant column is a component of its own
            values, doubt = (np.pad(array, (0, self.most - len(array))) for array in (values, doubt))
        count = min(self.n_kept(values), len(values))
        tail = float(values[count:].sum() if whole else max(self.total - values[:count].sum(), 0))
        error = self._worst_error(values, doubt, count)
        beyond_floor = np.where(doubt > READ_ONCE_FLOOR * values.max(initial=0), doubt, 0)
        accurate_if_read_once = self._worst_error(values, beyond_floor, count) <= self.accuracy.tolerance
        if noisy and count < self.most and (tail_noise := self._noise.sum()) > 1e-12 * self.total:
            tail_doubt = float(doubt[count:].sum() if whole else tail_noise)
            error = max(error, min(tail_doubt / TAIL_SLACK, max(tail, 1e-300)) / max(tail, 1e-300))

        shape = _tail_shape(np.concatenate([values[count:], pairs.later]), pairs.rest_norm, tail)
        in_order = (order[:count] == np.arange(len(order[:count]))).all()
        vectors = to_host(_with_fixed_signs(vectors[:count] if in_order else vectors[order[:count]]))
        if count > len(vectors):
            units = np.zeros((count - len(vectors), len(self.live)))
            units[np.arange(len(units)), np.flatnonzero(~self.live)[: len(units)]] = 1
            vectors = np.concatenate([vectors, units])
        return Spectrum(self, values[:count], vectors, tail, shape, min(float(error), 1.0), accurate_if_read_once)

    @cached_property
    def _noise(self) -> Floats:
        return self.moments.noise / self.scale**2

    def _weighted_by(self, vectors: Array, noisy: bool) -> tuple[Floats, Floats, Floats | None]:
        """For each vector, the mean of three things over the columns, weighted by its squared entries.

        They are the columns' own variance, their noise, and what correlates with the data of their rounding errors.
        """
        moments = self.moments
        columns = [self._null_scales]
        if noisy:
            columns.append(self._noise)
        if noisy and moments.rounding is not None:
            columns.append(correlated_squares(moments.rounding, moments.squares, moments.n_rows) / self.scale**2)
        means = to_host(beside(vectors, np.array(columns)) @ (vectors * vectors).T)
        return means[0], means[1] if noisy else np.zeros(len(vectors)), means[2] if len(means) > 2 else None

    def _cluster_sizes(self, pairs: Eigenpairs) -> Array:
        """How many eigenvalues nearly equal each. Random errors move m equal ones sqrt(m) times as far as one."""
        ordered = np.sort(np.concatenate([pairs.values, pairs.later]))
        reach = self.accuracy.tolerance * np.abs(pairs.values)
        return np.searchsorted(ordered, pairs.values + reach, "right") - np.searchsorted(ordered, pairs.values - reach)

    def _with_nulls(self, values: Floats, typical: Floats, doubt: Floats) -> tuple[Floats, Floats]:
        """Zero the values that are too small beside the `typical` one of their columns, and doubts that are too."""
        boost = max(1, values[0] / typical[0]) if self.options.center and len(values) and typical[0] else 1
        level = self.accuracy.null_ratio * boost * typical
        null = values <= level / 4
        if not np.count_nonzero(null):
            return values, doubt
        return np.where(null, 0, values), np.where(null & (doubt <= level), 0, doubt)

    @np.errstate(over="ignore")
    def _worst_error(self, values: Floats, doubt: Floats, count: int) -> float:
        """Of the values kept, and of any other that might belong among them."""
        bar = values[count - 1] if count and not self.options.keeps_all else 0.0
        if self.options.min_eigenvalue is not None and count != self.options.fixed_count:
            bar = self._threshold
        errors = doubt / np.maximum(values, max(bar, 1e-300))
        return float(errors.max(where=values + doubt >= bar, initial=0)) if self.options.fixed_count != 0 else 0.0

    def on_all_columns(self, vectors: Array) -> Array:
        """Rows over the live columns, with zeros for the others."""
        if vectors.shape[1] == len(self.live):
            return vectors
        full = namespace(vectors).zeros((len(vectors), len(self.live)))
        full[:, np.flatnonzero(self.live)] = vectors
        return full


def _underflowed(moments: Moments) -> bool:
    """Whether some column varies, but by so little that its squares were lost."""
    offsets = np.abs(moments.offset[moments.squares < 1e-290])
    return len(offsets) > 0 and bool(((offsets > 0) & (offsets < 1e-140)).any())


def _tail_shape(known: Floats, rest_norm: float, tail: float) -> Floats:
    """The eigenvalues that are not `known` are taken as equal ones with the right sum and sum of squares."""
    if not tail:
        return np.ones(2)
    shares = known / tail
    rest = max(1 - float(shares.sum()), 1e-300)
    rest_squares = min(rest_norm / tail, rest) ** 2
    return np.array([shares @ shares + rest_squares, shares**2 @ shares + rest_squares**2 / rest])


def _with_fixed_signs(vectors: Array) -> Array:
    """A contiguous copy in which each row's first entry of the largest magnitude, to within a tie, is positive."""
    xp = namespace(vectors)
    signed = xp.empty(vectors.shape)
    step = 64 if xp is np else max(1, len(vectors))  # so many rows stay in a CPU's cache
    for first in range(0, len(vectors), step):
        rows = signed[first : first + step]
        rows[...] = vectors[first : first + step]
        sizes = xp.abs(rows)
        leaders = (sizes >= (1 - TIE) * sizes.max(axis=1, keepdims=True)).argmax(axis=1)
        rows *= xp.sign(rows[xp.arange(len(rows)), leaders])[:, None]
    return signed
