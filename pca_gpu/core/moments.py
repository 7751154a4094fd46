"""The count, mean and scatter of some rows: all that PCA needs, and exact under merging."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import sqrt
from typing import Literal, TypeAlias

import numpy as np

from pca_gpu.core.arrays import Array, Floats, beside, namespace, to_host
from pca_gpu.core.linalg import cholesky_factor
from pca_gpu.core.options import Options, PerFeature
from pca_gpu.core.precision import Precision

Form: TypeAlias = Literal["scatter", "factor", "diagonal"]

FLOAT64_NOISE = 1e-15  # what rounding leaves in a float64 scatter matrix, relative to its diagonal
LONG_SUM_ROWS = 64  # from here that noise grows as the root of the number of rows
MOST_NOISE_GROWTH = 8  # longer sums are taken in parts
ALL = slice(None)


def float64_noise(n_rows: int) -> float:
    """`FLOAT64_NOISE` for a long sum. Each term after a wild one rounds at that one's size, and such errors add up."""
    return FLOAT64_NOISE * min(MOST_NOISE_GROWTH, max(1, sqrt(n_rows / LONG_SUM_ROWS)))


@dataclass(frozen=True, eq=False)
class Moments:
    """The moments of some rows, in float64. During a fit on a GPU, `spread` or all of the arrays are on it.

    Attributes
    ----------
    n_rows : int
        How many rows were counted.
    count : float
        Their total weight.
    origin, offset : arrays of shape (n_features,)
        The mean is their sum. In two parts it keeps the digits that a large mean would round away.
    spread : array
        The scatter matrix ``S``, a factor ``R`` with ``R.T @ R == S``, or the diagonal of ``S``, as `form` says.
    form : {"scatter", "factor", "diagonal"}
    noise : array of shape (n_features,)
        The estimated rounding error of ``S``, at the scale of its diagonal.
    rounding : array of shape (3, n_features), or None
        If the values were rounded to integers: each column's sums of its rounding errors, of their products with its
        centred values, and of their squares.
    shared_errors : array of shape (n, n_features), or None
        If leading directions were taken out before the rounding: each of them, scaled by the error of its scores.
    precision : str
        Of the least accurate products that went into ``S``.

    Examples
    --------
    >>> from pca_gpu import PCA
    >>> moments = PCA().fit([[0, 0], [3, 4], [6, 8]]).moments_
    >>> moments.n_rows, moments.mean
    (3, array([3., 4.]))
    """

    n_rows: int
    count: float
    origin: Array
    offset: Array
    spread: Array
    noise: Array
    form: Form = "scatter"
    rounding: Floats | None = None
    shared_errors: Floats | None = None
    precision: Precision = Precision.FLOAT64
    is_pairwise = False  # whether each entry comes from its own rows

    @property
    def mean(self) -> Array:
        return self.origin + self.offset

    @property
    def scatter(self) -> Array:
        """The sum of the outer products of the centred rows."""
        if self.form == "diagonal":
            raise ValueError("These moments hold no cross products. Fit with svd_solver='covariance_eigh'.")
        return self.spread.T @ self.spread if self.form == "factor" else self.spread

    @cached_property
    def squares(self) -> Array:
        """Each column's sum of squares about its mean."""
        if self.form == "factor":
            return beside(self.origin, (self.spread * self.spread).sum(axis=0))
        diagonal = beside(self.origin, self.spread.diagonal() if self.form == "scatter" else self.spread)
        return namespace(diagonal).maximum(diagonal, 0.0)

    def variance(self, ddof: float = 1) -> Array:
        """The variance of each column.

        Parameters
        ----------
        ddof : float
            The divisor is `count` minus this.

        Returns
        -------
        array of shape (n_features,)

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> moments = PCA().fit([[0, 0], [3, 4], [6, 8]]).moments_
        >>> moments.variance()
        array([ 9., 16.])
        """
        return self.squares / (self.count - ddof)

    def covariance(self, ddof: float = 1) -> Array:
        """The covariance matrix.

        Parameters
        ----------
        ddof : float
            The divisor is `count` minus this.

        Returns
        -------
        array of shape (n_features, n_features)

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> moments = PCA().fit([[0, 0], [3, 4], [6, 8]]).moments_
        >>> moments.covariance()
        array([[ 9., 12.],
               [12., 16.]])
        """
        return self.scatter / (self.count - ddof)

    def correlation(self) -> Array:
        """The correlation matrix. A constant column has 0 throughout.

        Returns
        -------
        array of shape (n_features, n_features)

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> moments = PCA().fit([[0, 0], [3, 4], [6, 8]]).moments_
        >>> moments.correlation()
        array([[1., 1.],
               [1., 1.]])
        """
        norms = np.sqrt(self.squares)
        norms[norms == 0] = np.inf
        return np.clip(self.scatter / norms / norms[:, None], -1, 1)

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows together (Chan's update). Neither is changed.

        Parameters
        ----------
        other : Moments
            Of other rows, with the same columns.

        Returns
        -------
        Moments

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> first = PCA().fit([[0, 0], [3, 4]]).moments_
        >>> second = PCA().fit([[6, 8], [9, 12]]).moments_
        >>> first.merge(second).mean
        array([4.5, 6. ])
        """
        if self.is_pairwise or other.is_pairwise:
            raise ValueError("Pairwise moments do not hold enough to merge. Merge the models, with PCA.merge.")
        if len(other.origin) != len(self.origin):
            raise ValueError(f"Cannot merge moments of {len(self.origin)} and of {len(other.origin)} columns.")
        if (self.form == "diagonal") != (other.form == "diagonal"):
            raise ValueError("Cannot merge moments that hold cross products with moments that do not.")
        # Moving the heavier mean toward the lighter is the smaller change, and so rounds the least.
        heavy, light = (self, other) if self.count >= other.count else (other, self)
        count = heavy.count + light.count
        step = (light.origin - heavy.origin) + (light.offset - heavy.offset)
        between = step * sqrt(heavy.count * light.count / count)  # its outer product is the scatter of the means
        noise = heavy.noise + light.noise
        form = "factor" if "factor" in (heavy.form, light.form) else heavy.form  # squaring a factor would lose digits
        if form == "diagonal":
            spread = heavy.spread + light.spread + between * between
        elif form == "factor":
            xp = namespace(heavy.spread)
            rows = [heavy.as_factor().spread, light.as_factor().spread, between[None]]
            spread = xp.linalg.qr(xp.concatenate([beside(heavy.spread, part) for part in rows]), mode="r")
        else:
            noise = np.maximum(noise, FLOAT64_NOISE * (heavy.squares + light.squares + between * between))
            between = beside(heavy.spread, between)
            spread = between[:, None] * between
            spread += heavy.scatter
            spread += light.scatter
        origin, offset = split_sum(heavy.origin, heavy.offset + step * (light.count / count))
        roundings = [part.rounding for part in (heavy, light) if part.rounding is not None]
        shared = [part.shared_errors for part in (heavy, light) if part.shared_errors is not None]
        return Moments(
            n_rows=heavy.n_rows + light.n_rows,
            count=count,
            origin=origin,
            offset=offset,
            spread=spread,
            noise=noise,
            form=form,
            rounding=np.sum(roundings, axis=0) if roundings else None,
            shared_errors=_joined_errors(shared) if shared else None,
            precision=min(heavy.precision, light.precision),
        )

    def as_factor(self) -> "Moments":
        """The same moments as a factor, on the host unless they were one already."""
        if self.form == "factor":
            return self
        return replace(self, spread=cholesky_factor(to_host(self.scatter), 2 * FLOAT64_NOISE), form="factor")

    @np.errstate(all="ignore")
    def without_rounding_columns(self, resolution: float) -> "Moments":
        """The same moments, but with each column constant whose spread is under `resolution` times its mean."""
        if not resolution:
            return self
        deviation = (self.squares / self.count) ** 0.5
        is_rounding = (deviation > 0) & (deviation <= resolution * abs(self.origin))
        if not is_rounding.any():
            return self
        varies = beside(self.spread, ~is_rounding)
        spread = self.spread * varies
        if self.form == "scatter":
            spread *= varies[:, None]
        return replace(self, spread=spread, noise=self.noise * ~is_rounding)

    def moved(self, move: Callable[[Array], Array]) -> "Moments":
        """The same moments, with each array passed through `move`."""
        names = ["origin", "offset", "spread", "noise", "rounding", "shared_errors"]
        arrays = {name: getattr(self, name) for name in names}
        return replace(self, **{name: move(array) for name, array in arrays.items() if array is not None})

    def with_spread(self, move: Callable[[Array], Array]) -> "Moments":
        """The same moments with their vectors on the host, and their matrix where `move` puts it."""
        vectors = {name: to_host(getattr(self, name)) for name in ("origin", "offset", "noise")}
        return replace(self, spread=move(self.spread), **vectors)


def _joined_errors(parts: list[Floats]) -> Array:
    """Rows with the same Gram matrix as all of these, and never more of them than there are columns."""
    rows = np.concatenate(parts)
    return rows if len(rows) <= rows.shape[1] else np.linalg.qr(rows, mode="r")


def split_sum(first: Array, second: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what the rounding lost (Knuth's two-sum)."""
    total = first + second
    from_second = total - first
    return total, (first - (total - from_second)) + (second - from_second)


def column_divisors(moments: Moments, options: Options, columns: slice = ALL) -> Array:
    """What `standardize` divides each column by. The moments may be those of only some `columns`."""
    xp = namespace(moments.origin)
    kind = options.standardize
    if not kind:
        return xp.ones(len(moments.origin))
    if options.preprocessing and options.preprocessing.learned.divisors is not None:  # those before clipping
        return xp.asarray(options.preprocessing.learned.divisors[columns])
    if isinstance(kind, PerFeature):
        return xp.asarray(kind.values[columns])
    mean = moments.mean  # of genotypes it is 2p, and their binomial variance is 2p(1 - p)
    variance = mean * (1 - mean / 2) if kind == "binomial" else moments.variance(options.scale_ddof)
    deviation = xp.sqrt(xp.where(variance > 0, variance, 1.0))
    return xp.sqrt(deviation) if kind == "pareto" else deviation


def column_scales(moments: Moments, options: Options, columns: slice = ALL) -> Array:
    """What each column is divided by, its weight included: infinity for a weight of 0."""
    divisors = column_divisors(moments, options, columns)
    if options.feature_weight is None:
        return divisors
    with np.errstate(divide="ignore"):
        return divisors * beside(divisors, 1 / np.sqrt(options.feature_weight.values[columns]))
