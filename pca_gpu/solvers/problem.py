"""What every solver is given: the matrix to decompose, as far as the moments tell, and how many components to keep."""

from functools import cached_property
from math import isfinite

import numpy as np
import scipy  # which loads scipy.special only when it is first used

from pca_gpu.core.accuracy import Accuracy
from pca_gpu.core.arrays import Array, Floats, Mask, namespace
from pca_gpu.core.errors import TOO_LARGE, TooFewRowsError, check_size
from pca_gpu.core.maps import column_scales
from pca_gpu.core.moments import Moments
from pca_gpu.core.options import Options
from pca_gpu.core.pairs import PairwiseMoments
from pca_gpu.core.totals import Totals

TINY_TOTAL = 1e-280  # a total variance under this may have lost some columns to underflow
LOST_SQUARES = 1e-290  # a sum of squares this small has lost its digits, or is that of a constant column
LOST_OFFSET = 1e-140  # a mean this near its origin, but not on it, shows that the column is not constant
MEAN_ROUNDING = 1e-16  # of the uncentred squares: what the rounding of the mean adds to a column's scale
GENOTYPE_SLACK = 1e-4  # for the rounding of float32 sums
HUGE = 1e300  # stands for an overflow in a sum that must stay finite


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
        moments = totals.moments
        if moments is None:
            check_size(0, 0, n_features, options, totals.n_dropped)
        elif moments.n_rows < 2:  # checked here too, so that the error can tell of the rows that were dropped
            check_size(moments.n_rows, moments.count, n_features, options, totals.n_dropped)
        assert moments is not None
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
