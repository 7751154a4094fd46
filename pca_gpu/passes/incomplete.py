"""What a model makes of a row from the cells that it has.

Under probabilistic PCA, the likeliest values for the gaps of a centred and scaled row ``z`` are those that minimise
``|z|² - sum(share * score²)``, where a component's share is the part of its variance that is not noise. With shares of
1, that is the least-squares fit to the other cells. Each row has its own small system to solve: one equation for each
component, or one for each gap if those are fewer.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pca_gpu.backends.base import Backend
from pca_gpu.backends.systems import packing
from pca_gpu.core.arrays import Array, Block, Floats, Matrix
from pca_gpu.core.model import Model, NotKnownError

FEW_COMPONENTS = 16  # up to here, an equation for each is quick however few the gaps are
LEAST_NOISE = 1e-9  # of the smallest component's variance, so that a row with too few cells still has one answer
NOISE_SHARES = 1e-13, 1 - 1e-9  # of a component's variance; nearer to 0 or 1, rounding would hide the other part
RIDGE = 1e-9  # in least squares, a direction of which a row shows less than this share counts as not seen
LEAST_PIECE_ROWS = 32
SYSTEM_COPIES = 4  # of a row's matrix, for each array of its cells that the diagnostics hold
PIECE_PANELS = 2  # the size of the largest array in the work


def piece_rows(model: Model, backend: Backend) -> int:
    """How many incomplete rows to work on at once."""
    n_axes, n_features = model.components.shape
    row_bytes = 8 * max(n_features, SYSTEM_COPIES * n_axes**2)
    least = min(LEAST_PIECE_ROWS, backend.block_bytes // row_bytes)
    return max(1, least, PIECE_PANELS * backend.panel_bytes // row_bytes)


def cell_noise(model: Model) -> float:
    """The variance of a scaled cell about the components. It is the last one's if they span all the columns."""
    variances = model.explained_variance[model.explained_variance > 0]
    smallest = float(variances.min()) if len(variances) else 1.0
    try:
        n_others = int(model.live.sum()) - len(variances)
        noise = model.residual_variance / n_others if n_others > 0 else smallest
    except NotKnownError:  # of a model from arrays, which then fits by least squares
        noise = 0
    return max(noise, LEAST_NOISE * smallest)


@dataclass(frozen=True)
class Placing:
    """Where incomplete rows lie along the components. The matrices have a column for each row."""

    scores: Array  # of the rows once they are filled
    signal: Array  # the part of those that is not noise, which is what fills the gaps
    log_determinants: Array  # of the rows' systems


@dataclass(frozen=True)
class FewGaps:
    """The gaps of each row, padded to the same number with places that say nothing."""

    columns: Array
    axes: Array  # for each row and place, that column of the components, or zeros


class IncompleteRows:
    """Some rows on the back end's device, centred and scaled, in float64."""

    def __init__(self, model: Model, backend: Backend, values: Matrix) -> None:
        self.model = model
        self.backend = backend
        self._centring = model.centring.moved(backend.put)
        rows = backend.panel(Block(values), self._centring, np.dtype(np.float64))
        self.gaps = backend.xp.isnan(rows)
        self.variances = model.explained_variance[model.explained_variance > 0]
        self.axes = backend.put(model.components[: len(self.variances)])
        self.cells = backend.filled(rows, backend.xp.zeros(rows.shape[1]))  # with zeros in the gaps
        self._scores = self.axes @ self.cells.T

    def likeliest(self, noise: float | None = None) -> Placing:
        """The places that put each gap at its mean given the other cells."""
        return self._placed(self.noise_shares(noise))

    def least_squares(self) -> Placing:
        """The places of the components' closest fit to the cells that are there."""
        return self._placed(np.full(len(self.axes), RIDGE))

    def noise_shares(self, noise: float | None = None) -> Floats:
        """The part of each component's variance that is noise."""
        return np.clip((noise or cell_noise(self.model)) / self.variances, *NOISE_SHARES)

    @cached_property
    def few_gaps(self) -> FewGaps | None:
        """The rows' gaps, or None if an equation for each component is quicker than one for each gap."""
        xp = self.backend.xp
        if len(self.axes) <= FEW_COMPONENTS:
            return None
        n_gaps = self.gaps.sum(axis=1)
        n_places = max(1, int(n_gaps.max()))
        if n_places >= len(self.axes):
            return None
        columns = xp.argsort((~self.gaps).astype(np.int8))[:, :n_places]
        axes = xp.ascontiguousarray(self.axes.T)[columns]
        axes *= (xp.arange(n_places) < n_gaps[:, None])[:, :, None]
        return FewGaps(columns, axes)

    def packed_products(self, loadings: Array, weights: Array) -> Array:
        """The packed matrix ``loadings @ diag(row) @ loadings.T`` for each row of `weights`."""
        layout = packing(len(loadings))
        matrices = self.backend.xp.empty((len(layout.rows), len(weights)))
        step = max(1, self.backend.panel_bytes // (8 * loadings.shape[1]))
        for first in range(0, len(matrices), step):
            some = slice(first, first + step)
            matrices[some] = (loadings[layout.rows[some]] * loadings[layout.columns[some]]) @ weights.T
        return matrices

    def filled(self, placing: Placing) -> Array:
        """The centred and scaled rows, with the values in their gaps that give them these scores."""
        rows = placing.signal.T @ self.axes
        rows *= self.gaps
        rows += self.cells
        return rows

    def in_data_units(self, placing: Placing) -> Array:
        """The filled rows, with their centring and scaling undone."""
        rows = self.filled(placing)
        rows *= self.backend.put(self.model.centring.inverse_gain)
        rows += self._centring.offset
        rows += self._centring.origin
        return rows

    def _placed(self, noise_shares: Floats) -> Placing:
        """The rows' places, if so much of each component's variance is noise."""
        xp = self.backend.xp
        if not len(self.axes):
            return Placing(self._scores, self._scores, xp.zeros(len(self.cells)))
        roots = xp.asarray(np.sqrt(1 - noise_shares))[:, None]
        scores = roots * self._scores
        if self.few_gaps:  # by Woodbury's identity, from the loadings of each row's gaps
            of_gaps = self.few_gaps.axes * roots[:, 0]
            layout = packing(of_gaps.shape[1])
            matrices = -(of_gaps @ of_gaps.transpose(0, 2, 1))[:, layout.rows, layout.columns].T
            matrices[layout.diagonal] += 1
            solved = self.backend.solved(matrices, (of_gaps @ scores.T[:, :, None])[:, :, 0].T)
            scores += (solved.solutions.T[:, None] @ of_gaps)[:, 0].T
        else:
            matrices = self.packed_products(roots * self.axes, (~self.gaps).astype(np.float64))
            matrices[packing(len(self.axes)).diagonal] += xp.asarray(noise_shares)[:, None]
            solved = self.backend.solved(matrices, scores)
            scores = solved.solutions
        return Placing(scores / roots, scores * roots, solved.log_determinants)
