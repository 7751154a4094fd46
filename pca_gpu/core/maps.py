"""The maps that a back end applies to rows: to centre them, to project them, and to measure their distances."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pca_gpu.core.arrays import Array, Floats
from pca_gpu.core.moments import ALL, Moments, column_scales
from pca_gpu.core.options import Options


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
