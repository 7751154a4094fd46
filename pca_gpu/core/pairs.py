"""The moments of each pair of columns, over the rows that have both. Like `Moments`, they merge exactly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pca_gpu.core.arrays import TINY, Array, Floats, Mask, namespace, to_host
from pca_gpu.core.errors import TooFewRowsError
from pca_gpu.core.moments import Moments, float64_noise
from pca_gpu.core.options import LEAST_COUNT

MATRICES = ("counts", "means", "squares", "products")


class UnpairedError(TooFewRowsError):
    """Two columns, or one, have too few rows for a covariance."""

    def __init__(self, first: int | str, second: int | str) -> None:
        super().__init__(first, second)

    def __str__(self) -> str:
        first, second = self.args
        if first == second:
            return f"Column {first!r} has fewer than 2 values, so it has no variance. Leave it out."
        return (
            f"Columns {first!r} and {second!r} are seen together in fewer than 2 rows, so missing='pairwise' has no "
            "covariance for them. Leave one of them out, or pass missing='em'."
        )

    def named(self, names: Sequence[str] | None) -> "UnpairedError":
        return UnpairedError(*(names[column] for column in self.args)) if names else self


@dataclass(frozen=True, eq=False)
class PairwiseMoments(Moments):
    """Moments whose every entry comes from its own rows. Their scatter matrix may have negative eigenvalues."""

    pair_correlation: Floats = field(kw_only=True)  # the two deviations are also over the pair's own rows
    is_pairwise = True

    def correlation(self) -> Array:
        return self.pair_correlation.copy()

    def correlated(self) -> "PairwiseMoments":
        """These moments, with the scatter matrix that gives these correlations when it is standardised."""
        norms = np.sqrt(self.squares)
        return replace(self, spread=self.pair_correlation * norms * norms[:, None])


@dataclass(frozen=True, eq=False)
class Pairs:
    """The moments of each pair of columns. Entry ``[i, j]`` of a matrix is over the rows that have both i and j.

    Attributes
    ----------
    n_rows, count : how many rows there were in all, and their total weight.
    origin : a value near each column's mean.
    counts : the weight of those rows.
    means : the mean of column i in them, less its `origin`.
    squares : the sum of squares of column i about that mean.
    products : the sum of the products of both columns about their means.
    """

    n_rows: int
    count: float
    origin: Array
    counts: Array
    means: Array
    squares: Array
    products: Array

    @classmethod
    def of_rows(cls, deviations: Array, origin: Array, weights: Floats | None) -> "Pairs":
        """The moments of float64 rows less `origin`, with NaN in their gaps, on either device."""
        xp = namespace(deviations)
        gaps = xp.isnan(deviations)
        deviations = xp.where(gaps, 0.0, deviations)
        squared = deviations * deviations
        present = (~gaps).astype(np.float64)
        if weights is not None:
            roots = xp.asarray(np.sqrt(weights))[:, None]
            for factor in (deviations, squared, present):
                factor *= roots
        counts = present.T @ present
        sums = deviations.T @ present
        means = sums / xp.maximum(counts, TINY)
        return cls(
            n_rows=len(gaps),
            count=float(len(gaps) if weights is None else weights.sum()),
            origin=origin,
            counts=counts,
            means=means,
            squares=squared.T @ present - sums * means,
            products=deviations.T @ deviations - sums * means.T,
        )

    @classmethod
    def of_complete(cls, moments: Moments) -> "Pairs":
        """The pairs' moments of rows that have no gaps."""
        moments = moments.moved(to_host)
        ones = np.ones((len(moments.origin),) * 2)
        return cls(
            n_rows=moments.n_rows,
            count=moments.count,
            origin=moments.origin,
            counts=moments.count * ones,
            means=moments.offset[:, None] * ones,
            squares=moments.squares[:, None] * ones,
            products=moments.scatter,
        )

    def merge(self, other: "Pairs") -> "Pairs":
        """The moments of both sets of rows, by the update of Chan, Golub and LeVeque (1979) for each pair."""
        xp = namespace(self.origin)
        # The new origin is near the mean of both, since either's own may be a row of the data.
        mine, theirs = self.counts.diagonal(), other.counts.diagonal()
        step = (other.origin - self.origin) * (theirs / xp.maximum(mine + theirs, TINY))
        origin = xp.where(mine > 0, self.origin + step, other.origin)
        my_means = self.means + (self.origin - origin)[:, None]
        their_means = other.means + (other.origin - origin)[:, None]
        counts = self.counts + other.counts
        my_share = self.counts / xp.maximum(counts, TINY)
        their_share = other.counts / xp.maximum(counts, TINY)
        between = (their_means - my_means) * xp.sqrt(my_share * other.counts)
        return Pairs(
            n_rows=self.n_rows + other.n_rows,
            count=self.count + other.count,
            origin=origin,
            counts=counts,
            means=my_share * my_means + their_share * their_means,
            squares=self.squares + other.squares + between * between,
            products=self.products + other.products + between * between.T,
        )

    def with_gaps(self, columns: Mask) -> "Pairs":
        """The moments of the same rows, if the constant zeros in these columns were gaps."""
        paired = ~columns & ~columns[:, None]
        return replace(self, **{name: getattr(self, name) * paired for name in MATRICES})

    def moved(self, move: Callable[[Array], Array]) -> "Pairs":
        return replace(self, **{name: move(getattr(self, name)) for name in ("origin", *MATRICES)})

    def moments(self) -> PairwiseMoments:
        """The moments that pandas gives, except that a constant column's correlation is 0."""
        for counts in (np.diag(self.counts.diagonal() < LEAST_COUNT), self.counts < LEAST_COUNT):
            if counts.any():
                raise UnpairedError(*divmod(int(counts.argmax()), len(counts)))
        scatter = self.products * ((self.count - 1) / (self.counts - 1))
        scatter = (scatter + scatter.T) / 2
        # A column can be constant in the rows of one pair. What is left of its squares there is rounding.
        varies = self.squares > float64_noise(self.n_rows) * self.counts * self.means**2
        norms = np.sqrt(np.where(varies, self.squares, np.inf))
        correlation = self.products / norms / norms.T
        return PairwiseMoments(
            n_rows=self.n_rows,
            count=self.count,
            origin=self.origin,
            offset=self.means.diagonal().copy(),
            spread=scatter,
            noise=float64_noise(self.n_rows) * scatter.diagonal(),
            pair_correlation=np.clip((correlation + correlation.T) / 2, -1, 1),
        )
