"""The linear maps that a back end applies to rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pca_gpu.core.arrays import Array, namespace
from pca_gpu.core.moments import Moments
from pca_gpu.core.options import Options


@dataclass(frozen=True)
class Centring:
    """The map ``((x - origin) - offset) * gain``, column by column, in float64."""

    origin: Array
    offset: Array
    gain: Array

    def apply(self, row: Array) -> Array:
        return ((row - self.origin) - self.offset) * self.gain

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


def column_scales(moments: Moments, options: Options) -> Array:
    """What each column is divided by."""
    xp = namespace(moments.origin)
    if not options.standardize:
        return xp.ones(len(moments.origin))
    deviation = xp.sqrt(moments.variance(options.scale_ddof))
    return xp.where(deviation > 0, deviation, 1.0)


def centring_for(moments: Moments, options: Options) -> Centring:
    """The map to the rows whose scatter matrix is decomposed. A centred column that counts as constant becomes 0."""
    if not options.center:
        return Centring(0 * moments.origin, 0 * moments.offset, 1 / column_scales(moments, options))
    return Centring(moments.origin, moments.offset, (moments.squares > 0) / column_scales(moments, options))
