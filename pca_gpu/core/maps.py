"""The maps that a back end applies to rows: to centre them, to project them, and to measure their distances."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pca_gpu.core.arrays import Array, Floats, beside, namespace
from pca_gpu.core.moments import Moments
from pca_gpu.core.options import Options, PerFeature

ALL = slice(None)


@dataclass(frozen=True)
class Centring:
    """The map ``((x - origin) - offset) * gain``, column by column, in float64."""

    origin: Array
    offset: Array
    gain: Array

    def apply(self, row: Array) -> Array:
        return ((row - self.origin) - self.offset) * self.gain

    @property
    def inverse_gain(self) -> Array:
        """The reciprocal of a gain on the host, or 0 where the gain is 0, since nothing is left of such a column."""
        return np.divide(1, self.gain, out=np.zeros(len(self.gain)), where=self.gain != 0)

    def moved(self, move: Callable[[Array], Array]) -> "Centring":
        return Centring(move(self.origin), move(self.offset), move(self.gain))


@dataclass(frozen=True, eq=False)
class Affine:
    """The map ``(x - shift) @ matrix + bias``. All three are host arrays of the dtype to compute in."""

    shift: Array
    matrix: Array
    bias: Array

    @cached_property
    def shifts(self) -> bool:
        return bool(self.shift.any())

    @cached_property
    def bordered(self) -> Array:
        """The matrix, with the bias as its last row."""
        return np.vstack([self.matrix, self.bias])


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


def centring_for(moments: Moments, options: Options, columns: slice = ALL) -> Centring:
    """The map to the rows whose scatter matrix is decomposed. A centred column that counts as constant becomes 0."""
    scales = column_scales(moments, options, columns)
    if not options.center:
        return Centring(0 * moments.origin, 0 * moments.offset, 1 / scales)
    return Centring(moments.origin, moments.offset, (moments.squares > 0) / scales)


@dataclass(frozen=True, eq=False)
class Subspace:
    """Host arrays that give each centred and scaled row ``z`` two or three squared distances.

    - within: the sum of the squares of ``t = z @ whitening``;
    - outside: the sum of the squares of ``z - t @ axes``, over the `counted` columns;
    - drift, if there are `constant` columns: the sum of the squares of their moves from `mean` beyond `tolerance`.
    """

    mean: Floats
    variance: Floats
    centring: Centring
    whitening: Floats  # has at least one column
    axes: Floats  # has no rows if no counted column has a part in `whitening`
    counted: Floats  # 1 or 0
    constant: Array  # column numbers
    tolerance: Floats  # for each of those
    precision: str  # the name of the float to compute in
    thin: bool  # whether what lies outside is too little to find by Pythagoras

    @property
    def n_distances(self) -> int:
        return 2 + bool(len(self.constant))

    @property
    def column_tolerance(self) -> Floats:
        """`tolerance` for every column: infinite for those that are not constant."""
        tolerance = np.full(len(self.mean), np.inf)
        tolerance[self.constant] = self.tolerance
        return tolerance
