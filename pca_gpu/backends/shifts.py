"""Sums taken about a shift near the mean, and the moments that follow from them.

Products of raw values lose a digit of variance for each half digit of mean. Every back end therefore subtracts a
shift from each piece of data first, and `assemble` corrects for the shifts afterwards.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import issparse

from pca_gpu.core.arrays import Array, namespace, to_dense
from pca_gpu.core.blocks import Block
from pca_gpu.core.moments import FLOAT64_NOISE, Moments

SAMPLE_ROWS = 64
NOISE_PER_GAP = 4  # measured gaps on the diagonal, times this, have bounded the eigenvalue error
LEAST_NOISE = {"float32": 4e-8, "float64": FLOAT64_NOISE}  # a few columns' gaps can be small by luck


class NotFiniteError(ArithmeticError):
    """Some value was NaN or infinite. Whoever can read the input again says where."""


@dataclass(frozen=True)
class ShiftedSums:
    """The weighted column sums of one piece's ``rows - shift`` and of their squares, all in float64."""

    n_rows: int
    count: float
    shift: Array
    sums: Array
    squares: Array


def choose_shift(piece: Block, precision: str = "float64") -> Array:
    """A float64 vector near the piece's mean that `precision` holds exactly, on the device that holds the piece.

    A constant column gets its own value, so that its scatter is exactly zero. Any other gets a multiple of a power
    of two near its standard deviation, so that small integers stay small integers and multiply exactly.
    """
    xp = namespace(piece.values)
    size = min(SAMPLE_ROWS, 4 + len(piece) // 32)
    if piece.weights is None:
        sample = piece.values[:: -(-len(piece) // size)]
    else:
        quantiles = (np.arange(size) + 0.5) / size * piece.total_weight
        sample = piece.values[xp.asarray(np.searchsorted(np.cumsum(piece.weights), quantiles))]
    with np.errstate(all="ignore"):
        sample = to_dense(sample).astype(np.float64)
        deviations = sample - sample[0]
        offset = deviations.sum(axis=0) / len(sample)
        deviation = xp.sqrt(((deviations - offset) ** 2).sum(axis=0) / len(sample))
        grid = xp.exp2(xp.floor(xp.log2(deviation)))
        shift = xp.where(xp.isfinite(grid) & (grid > 0), xp.rint((sample[0] + offset) / grid) * grid, sample[0])
        if issparse(piece.values):  # a mostly empty column is near enough to zero, and stays sparse
            shift[np.abs(shift) <= 2 * deviation] = 0
        return shift.astype(precision).astype(np.float64)


def assemble(parts: Sequence[ShiftedSums], gram: Array | None, precision: str = "float64") -> Moments:
    """The moments of all the pieces, given the symmetric float64 sum of their shifted Gram matrices.

    `gram` is overwritten. Without it the moments are diagonal.
    """
    xp = namespace(parts[0].sums)
    sums = xp.stack([part.sums for part in parts])
    counts = xp.asarray(np.array([part.count for part in parts]))[:, None]
    count = sum(part.count for part in parts)
    origin = max(parts, key=lambda part: part.count).shift
    with np.errstate(all="ignore"):
        means = (xp.stack([part.shift for part in parts]) - origin) + sums / counts
        offset = (means * counts).sum(axis=0) / count
        within, between = sums / xp.sqrt(counts), (means - offset) * xp.sqrt(counts)
        squares = xp.stack([part.squares for part in parts]).sum(axis=0)
        n_rows = sum(part.n_rows for part in parts)
        if gram is None:
            spread = squares - (within * within).sum(axis=0) + (between * between).sum(axis=0)
            moments = Moments(n_rows, count, origin, offset, spread, FLOAT64_NOISE * squares, "diagonal")
        else:
            gap = (xp.abs(gram.diagonal() - squares) / xp.maximum(squares, 1e-300)).max()
            gram += xp.concatenate([between, within]).T @ xp.concatenate([between, -within])
            noise = xp.maximum(NOISE_PER_GAP * gap, LEAST_NOISE[precision]) * squares
            moments = Moments(n_rows, count, origin, offset, gram, xp.maximum(noise, FLOAT64_NOISE * gram.diagonal()))
    if not bool(xp.isfinite(sums).all()):  # last, so that the steps above are queued while a GPU is still multiplying
        raise NotFiniteError
    return moments
