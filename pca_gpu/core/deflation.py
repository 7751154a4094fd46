"""Taking a few leading directions out of the rows, so that coarse products can resolve the small components too.

The error of products grows with the columns' variances, and most of that is often along a few directions. So each row
is split into its scores along those and a residual,

    row = origin + scores @ backward + residual

and the products are taken of residuals and scores side by side. The split is exact whatever the directions are, so a
rough guess from a sample serves, and a poor one only makes the estimated error larger.
"""

from dataclasses import dataclass, replace

import numpy as np

from pca_gpu.core import linalg
from pca_gpu.core.arrays import TINY, Array, Floats
from pca_gpu.core.maps import Centring
from pca_gpu.core.moments import Moments
from pca_gpu.core.rounding import correlated_squares, scale_to_diagonal, with_larger_squares

SAMPLE_ROWS_PER_DIRECTION = 4
LEFTOVER_GROWTH = 4 / 3  # directions from so few rows leave this much more variance than the best ones would
# Of a column's variance: noise that covers the residuals being formed in float32. Their errors are up to 1.4e-7 of the
# column's deviation, so by core/rounding.py they move an eigenvalue by under this noise plus 1e-6 of its own size.
RESIDUAL_NOISE = 5e-11
MOST_LEFT = 0.5  # of a column's variance in the sample; a column with more is left as it is


@dataclass(frozen=True, eq=False)
class Deflation:
    """The float32 arrays that split rows. The scores are about ``(row - origin) @ forward``."""

    origin: Array
    forward: Array
    backward: Array

    @classmethod
    def of(cls, rows: Floats, centring: Centring, count: int) -> "Deflation":
        """The deflation along the `count` leading directions of some rows that have been through `centring`."""
        mixes = linalg.eigh(rows @ rows.T)[1][:, ::-1][:, :count]
        mixes = np.pad(mixes, ((0, 0), (0, count - mixes.shape[1])))  # if the rows are too few, any others will do
        # The smallest come first, so that a sum over them rounds the least.
        directions = np.linalg.qr(rows.T @ mixes)[0][:, ::-1]
        # A column that the directions explain only by chance would get a larger residual than it has variance.
        left = rows - rows @ directions @ directions.T
        is_explained = (left**2).sum(axis=0) < MOST_LEFT * (rows**2).sum(axis=0)
        backward = directions.T * centring.inverse_gain * is_explained
        peaks = np.maximum(np.abs(backward).max(axis=1), TINY)
        forward = directions * centring.gain[:, None] * peaks
        parts = centring.origin + centring.offset, forward, backward / peaks[:, None]
        return cls(*(part.astype(np.float32) for part in parts))

    @property
    def width(self) -> int:
        """The length of a split row."""
        return sum(self.backward.shape)

    def undone(self, split: Moments, columns: Moments) -> Moments:
        """The moments of the rows, from those of their residuals and scores, and the diagonal ones of the `columns`."""
        backward = self.backward.astype(np.float64)
        residuals = slice(len(self.origin))
        scores = slice(len(self.origin), None)
        half = backward.T @ (split.scatter[scores, residuals] + split.scatter[scores, scores] @ backward / 2)
        scatter = half + half.T
        scatter += split.scatter[residuals, residuals]
        # A wild cell spreads along the directions, and could spoil the variance of a column that no component shows.
        scale_to_diagonal(scatter, scatter.diagonal().copy(), columns.squares)

        rounding = np.zeros((3, self.width)) if split.rounding is None else split.rounding
        # A score's errors reach every column at once, so they cannot be counted as each column's own.
        score_errors = np.sqrt(correlated_squares(rounding, split.squares, split.n_rows)[scores])
        score_errors += split.noise[scores] / np.maximum(np.sqrt(split.squares[scores]), TINY)
        subtracted = np.maximum(columns.squares, split.squares[scores] @ backward**2)
        return replace(
            split,
            origin=columns.origin,
            offset=columns.offset,
            spread=scatter,
            noise=split.noise[residuals] + RESIDUAL_NOISE * subtracted,
            rounding=with_larger_squares(rounding[:, residuals], split.squares[residuals], columns.squares),
            shared_errors=score_errors[:, None] * backward,
        )
