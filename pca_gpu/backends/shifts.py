"""Sums taken about a shift near the mean, and the moments that follow from them.

Products of raw values lose a digit of variance for each half digit of mean. Every back end therefore subtracts a
shift from each piece of data first, and `assemble` corrects for the shifts afterwards.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import issparse

from pca_gpu.core.arrays import TINY, Array, Block, Floats, beside, namespace, to_dense
from pca_gpu.core.errors import NotFiniteError
from pca_gpu.core.moments import FLOAT64_NOISE, Moments, float64_noise
from pca_gpu.core.precision import Precision
from pca_gpu.core.rounding import error_noise, scale_to_diagonal

SAMPLE_ROWS = 64  # the most that a shift is taken from; their mean is well within a standard deviation of the piece's
NOISE_PER_MISMATCH = 4  # the mismatch measured on the diagonal, times this, has bounded the eigenvalue error
ROUNDED_MISMATCH = 1e-4  # the squares that check integer products are summed in float32, so only more is a fault


@dataclass(frozen=True)
class ShiftedSums:
    """The weighted column sums of one piece's ``rows - shift`` and of their squares, all in float64."""

    n_rows: int
    count: float
    shift: Array
    sums: Array
    squares: Array
    # If the values were rounded to integers, the above are the rounded values' sums. These four rows are then the sums
    # of the errors, of their products with the rounded values, of their squares, and of the squares of coarse ones.
    errors: Floats | None = None

    @np.errstate(all="ignore")
    def moments(self) -> Moments:
        """The diagonal moments."""
        _check_finite(self.sums)
        offset = self.sums / self.count
        spread = self.squares - self.sums * offset
        noise = FLOAT64_NOISE * self.squares
        return Moments(self.n_rows, self.count, self.shift, offset, spread=spread, noise=noise, form="diagonal")


def _check_finite(sums: Array) -> None:
    if not bool(namespace(sums).isfinite(sums).all()):
        raise NotFiniteError


@np.errstate(all="ignore")
def choose_shift(piece: Block, real: DTypeLike = np.float64) -> Array:
    """A float64 vector near the piece's mean that `real` holds exactly, on the device that holds the piece.

    A constant column gets its own value, so that its scatter is exactly zero. Any other gets a multiple of a power
    of two near its standard deviation, so that small integers stay small integers and multiply exactly.
    """
    sample = _sample(piece)
    if not issparse(sample):
        shift, _ = _near_mean(sample)
    else:  # a mostly empty column is near enough to zero, and stays sparse
        shift = np.zeros(sample.shape[1])
        filled = np.flatnonzero(2 * np.bincount(sample.indices, minlength=len(shift)) > sample.shape[0])
        found, deviation = _near_mean(sample[:, filled])
        shift[filled] = np.where(np.abs(found) <= 2 * deviation, 0, found)
    return shift.astype(real).astype(np.float64)


def _near_mean(sample: Array) -> tuple[Array, Array]:
    """The shift, and each column's standard deviation."""
    sample = to_dense(sample).astype(np.float64)
    xp = namespace(sample)
    deviations = sample - sample[0]
    offset = deviations.sum(axis=0) / len(sample)
    deviation = xp.sqrt(((deviations - offset) ** 2).sum(axis=0) / len(sample))
    grid = xp.exp2(xp.floor(xp.log2(deviation)))
    varies = xp.isfinite(grid) & (grid > 0)
    return xp.where(varies, xp.rint((sample[0] + offset) / grid) * grid, sample[0]), deviation


def _sample(piece: Block) -> Array:
    """Rows that are evenly spread over the piece's weight. A short piece gives few, so that they stay cheap."""
    size = min(SAMPLE_ROWS, 4 + len(piece) // 32)
    if piece.weights is None:
        return piece.values[:: ceil(len(piece) / size)]
    quantiles = (np.arange(size) + 0.5) / size * piece.total_weight
    numbers = np.searchsorted(np.cumsum(piece.weights), quantiles)
    return piece.values[namespace(piece.values).asarray(numbers)]


def _add_product(left: Floats, right: Floats, total: Floats) -> None:
    total += left @ right


@np.errstate(all="ignore")
def assemble(
    parts: Sequence[ShiftedSums],
    gram: Array,
    diagonal: Floats,
    precision: Precision,
    add_product: Callable[[Array, Array, Array], None] = _add_product,
) -> Moments:
    """The moments of all the pieces, from the symmetric sum of their shifted Gram matrices, which is overwritten.

    `gram` may be on a GPU, which has its own `add_product`. The parts and a copy of its `diagonal` are on the host.
    """
    sums = np.stack([part.sums for part in parts])
    _check_finite(sums)
    counts = np.array([part.count for part in parts])[:, None]
    n_rows = sum(part.n_rows for part in parts)
    count = sum(part.count for part in parts)
    origin = max(parts, key=lambda part: part.count).shift
    shifts = np.stack([part.shift for part in parts]) - origin
    means = shifts + sums / counts
    offset = (means * counts).sum(axis=0) / count
    noise = _product_noise(parts, diagonal, precision)

    # Centre each piece on its own mean, and add the scatter between those means.
    within = sums / np.sqrt(counts)
    between = (means - offset) * np.sqrt(counts)
    factors = np.stack([np.concatenate([between, within]), np.concatenate([between, -within])])
    left, right = beside(gram, factors)
    add_product(left.T, right, gram)
    diagonal = diagonal + (factors[0] * factors[1]).sum(axis=0)

    noise = np.maximum(noise, FLOAT64_NOISE * diagonal)
    moments = Moments(n_rows, count, origin, offset, spread=gram, noise=noise, precision=precision)
    rounded = [place for place, part in enumerate(parts) if part.errors is not None]
    if not rounded:
        return moments
    errors = np.array([parts[place].errors for place in rounded])
    return _unrounded(moments, diagonal, errors, shifts[rounded] - offset)


def _product_noise(parts: Sequence[ShiftedSums], diagonal: Floats, precision: Precision) -> Floats:
    """The sums of squares were taken apart from the products, so their mismatch measures the products' error."""
    squares = np.sum([part.squares for part in parts], axis=0)
    mismatch = (np.abs(diagonal - squares) / np.maximum(squares, TINY)).max()
    if precision.digits and any(part.errors is not None for part in parts):  # exact, unless something is at fault
        return (FLOAT64_NOISE if mismatch <= ROUNDED_MISMATCH else mismatch) * squares
    n_rows = sum(part.n_rows for part in parts)
    summed_in = Precision.FLOAT32 if precision == Precision.INT16 else precision  # its rounding is counted apart
    least = max(summed_in.typical_error, float64_noise(n_rows))  # a few columns' mismatch can be small by luck
    return np.maximum(NOISE_PER_MISMATCH * mismatch, least) * squares


def _unrounded(moments: Moments, diagonal: Floats, errors: Floats, shifts: Floats) -> Moments:
    """The moments of rounded values, given the data's own mean and scaled to its own diagonal.

    Scaling removes the part of the errors that is proportional to the values, which discrete data has much of.
    `shifts` are the pieces' shifts, less the mean.
    """
    error_sum, cross, error_squares, coarse_squares = errors.sum(axis=0)
    _check_finite(error_sum)
    if not error_squares.any():
        return moments
    cross = cross + (shifts * errors[:, 0]).sum(axis=0)
    exact = np.maximum(diagonal + 2 * cross + (error_squares - error_sum**2 / moments.count), 0)
    scale_to_diagonal(moments.spread, diagonal, exact)
    return replace(
        moments,
        offset=moments.offset + error_sum / moments.count,
        noise=moments.noise + error_noise(error_squares, coarse_squares),
        rounding=np.stack([error_sum, cross, error_squares]),
    )
