"""The promise in docs/accuracy.md as numbers, and the range within which float32 can keep it."""

from dataclasses import dataclass, replace

import numpy as np

from pca_gpu.core.arrays import Array

EIGH_ERROR = 1e-15  # of a float64 eigenvalue or singular value, relative to the largest
SVD_FLOOR = 1e-14  # of the largest singular value: the error allowed in any other
READ_ONCE_FLOOR = 1e-14  # of the largest eigenvalue: the error allowed in any other, for input that is read once
STRICT_NULL_RATIO = 1e-26  # of the largest eigenvalue: under this, not even an SVD tells one from rounding
STEEP = 1e-6  # of the largest eigenvalue: under this, whether another is null depends on all of the eigenvectors
RESIDUAL_SHARE = 0.3  # of the tolerance, which is left to an iteration
# float32 holds sizes from 1e-38 to 1e38. So sizes from the reciprocal of this limit to the limit can be multiplied in
# pairs, and still leave 14 digits of range for long sums, and for values that lie far from the typical size.
FLOAT32_LIMIT = 1e12


@dataclass(frozen=True)
class Accuracy:
    """The promise for one kind of input."""

    tolerance: float  # relative, for each kept eigenvalue
    null_ratio: float  # an eigenvalue this far under the largest, with columns scaled alike, may count as zero
    resolution: float = 0.0  # a spread that is this small beside the mean is only the values' own rounding

    @property
    def is_single(self) -> bool:
        """Whether float32 holds the values exactly."""
        return self.tolerance >= SINGLE.tolerance

    @property
    def residual(self) -> float:
        """The residual, relative to its eigenvalue, at which an iteration may stop."""
        return RESIDUAL_SHARE * self.tolerance

    @property
    def wild_from(self) -> float:
        """How many times the ordinary spread a value may lie out before a float64 scatter matrix loses the others."""
        return float(np.sqrt(self.tolerance / READ_ONCE_FLOOR))

    def joined(self, other: "Accuracy") -> "Accuracy":
        """The promise for two sets of rows together: the looser one, but a strict one if either has it."""
        looser = self if self.tolerance >= other.tolerance else other
        return looser.strict() if self.is_strict or other.is_strict else looser

    @property
    def is_strict(self) -> bool:
        return self.null_ratio <= STRICT_NULL_RATIO

    def strict(self) -> "Accuracy":
        """The promise of a solver that never squares the data's whole range."""
        return replace(self, null_ratio=STRICT_NULL_RATIO)


SINGLE = Accuracy(tolerance=1e-5, null_ratio=1e-12)  # for values that float32 holds exactly
DOUBLE = Accuracy(tolerance=1e-8, null_ratio=1e-14, resolution=2 * float(np.finfo(np.float64).eps))
WHOLE = replace(DOUBLE, resolution=0.0)  # integers of 32 and 64 bits


def accuracy_for(dtype: np.dtype) -> Accuracy:
    """The promise for values that are stored as `dtype`."""
    if dtype.kind == "f":
        return SINGLE if dtype.itemsize <= 4 else DOUBLE
    return SINGLE if dtype.itemsize <= 2 else WHOLE


def in_float32_range(sizes: Array, allows_zero: bool = True) -> bool:
    """Whether float32 products of values of these sizes, such as deviations, neither overflow nor underflow."""
    in_range = (sizes > 1 / FLOAT32_LIMIT) & (sizes < FLOAT32_LIMIT)
    return bool((in_range | (sizes == 0) if allows_zero else in_range).all())
