"""T² and SPE of rows with gaps, on the scale of complete rows, so that the same limits give the same false alarms.

T² starts from the row's likeliest scores, and SPE from what a least-squares fit leaves of its cells. Both are about
chi-square, but smaller and with fewer degrees of freedom than a complete row's. Each is moved to the same quantile of
a complete row's distribution. `GapSpread` gives the distributions.

For those, a normal row is taken to be its scores along the axes ``V``, plus independent noise less its part along them.
Each column's noise has its own level, since the estimate of a gap can lean on columns that are far noisier than the
mean. Both distances are then weighted sums of chi-squares. The sums of the weights and of their squares are traces of
products of small matrices, in which ``V @ diag(gaps * weights) @ V.T`` alternates with matrices that all rows share.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pca_gpu.analysis.diagnostics.limits import new_spe, new_t2
from pca_gpu.analysis.diagnostics.subspace import per_model
from pca_gpu.backends.systems import packing
from pca_gpu.core.arrays import TINY, Array, Floats, namespace
from pca_gpu.core.model import Model
from pca_gpu.core.variation import SPE, Variation
from pca_gpu.passes.incomplete import RIDGE, IncompleteRows, cell_noise

LEAST_FREEDOM = 0.5  # with less, the components pass through all of a row's cells
LEAST_SEEN = 1e-9  # so that a row that shows nothing divides by something
LEAST_OUTSIDE = 1e-6  # of a column, outside the components; with less, its own noise cannot be told
REFINEMENTS = 10  # of the levels
LEAST_LEVEL = 1e-3  # of the mean noise, for a column's own


@dataclass(frozen=True)
class RowDistances:
    """One distance for each row, and the way to split it among the cells."""

    distances: Array
    proportions: Callable[[], Array]  # for host rows, of each cell's part in its row's distance

    def parts(self) -> Floats:
        proportions = self.proportions()
        return proportions * (self.distances / np.maximum(proportions.sum(axis=1), TINY))[:, None]


@dataclass(frozen=True)
class ChiSquares:
    """A weighted sum of chi-squares: one, or one for each row."""

    mean: Array  # the sum of the weights
    second: Array  # the sum of their squares, as shares of that

    @classmethod
    def of(cls, total: Array, squares: Array) -> "ChiSquares":
        mean = namespace(total).maximum(total, LEAST_SEEN)
        return cls(mean, squares / mean**2)


@dataclass(frozen=True)
class ColumnNoise:
    """The noise of each column, in units of the mean noise."""

    levels: Floats  # each column's variance; 0 unless it is live
    along: Floats  # the covariance of the scores of that noise
    of_squares: Floats  # the same, if the levels were squared


@per_model
def noise_of(model: Model) -> ColumnNoise:
    axes = model.components[: model.rank]
    levels = _levels(model) * model.live
    return ColumnNoise(levels, (axes * levels) @ axes.T, (axes * levels**2) @ axes.T)


def _levels(model: Model) -> Floats:
    """The noise levels of which the components would leave as much as they do of each column's variance."""
    levels = np.ones(len(model.mean))
    if model.is_complete or not model.residual_variance:
        return levels
    axes = model.components[: model.rank]
    squares = axes**2
    inside = squares.sum(axis=0)
    outside = np.maximum(1 - inside, 0) * model.live
    residuals = np.maximum(model.diagonal - model.explained_variance[: len(axes)] @ squares, 0)
    # A pairwise model allows for its own errors, which belong to no one column.
    residuals += max(model.residual_variance - residuals.sum(), 0) * outside / outside.sum()
    residuals /= cell_noise(model)
    can_tell = outside > LEAST_OUTSIDE
    for _ in range(REFINEMENTS):
        # The fit keeps part of a column's own noise, and brings in some of the others'.
        left = levels * (1 - 2 * inside) + (((axes * levels) @ axes.T @ axes) * axes).sum(axis=0)
        levels[can_tell] = np.maximum(levels[can_tell] * residuals[can_tell] / left[can_tell], LEAST_LEVEL)
    return levels


@per_model
def of_complete_spe(model: Model) -> ChiSquares:
    """The distribution of the SPE of a row with no gaps, under the same noise."""
    noise = noise_of(model)
    total = noise.levels.sum() - noise.along.trace()
    squares = noise.levels @ noise.levels - 2 * noise.of_squares.trace() + (noise.along**2).sum()
    return ChiSquares.of(total, squares)


class GapSpread:
    """The distributions of T² and SPE among normal rows that have the same gaps as each of these rows.

    They come from traces of products of matrices with a line for each component. A trace is the same wherever its
    product starts, so where a row has fewer gaps than components, its matrices have a line for each gap instead.
    """

    def __init__(self, rows: IncompleteRows) -> None:
        self._rows = rows
        self._xp = rows.backend.xp
        self._noise = noise_of(rows.model)
        self._n_axes = len(rows.axes)
        self._gaps = rows.gaps.astype(np.float64)
        self._hidden = self._over_gaps(np.ones(len(self._noise.levels)))
        self._hidden_noise = self._over_gaps(self._noise.levels)
        self._overlap = self._shared(np.ones(self._n_axes))
        self._along = self._shared(self._noise.along)

    def of_t2(self) -> ChiSquares:
        """The distribution of T². Its weights are the eigenvalues of the whitened likeliest scores' covariance."""
        noise_shares = self._rows.noise_shares()
        hidden = self._hidden
        signal = self._shared(1 - noise_shares)
        whitening = self._shared(noise_shares)
        # Where each column has the mean noise, the gaps only take variance from the scores, and `uneven` is 0.
        taken = hidden - hidden @ signal @ hidden
        excess = self._hidden_noise - hidden
        crossed = hidden @ self._overlap @ excess
        uneven = excess - crossed - _transposed(crossed) + hidden @ (self._along - self._overlap) @ hidden
        gain = self._gain(signal)
        change = gain @ (uneven - taken) @ _transposed(gain) @ whitening
        total = self._n_axes + _trace(change)
        return ChiSquares.of(total, 2 * total - self._n_axes + _trace_of(change, change))

    def of_spe(self) -> tuple[ChiSquares, Array]:
        """The distribution of what a least-squares fit leaves of the row's cells, and its degrees of freedom."""
        noise = self._noise
        complete = of_complete_spe(self._rows.model)
        gain = self._gain(self._overlap * (1 - RIDGE))
        of_hidden = gain @ self._hidden * (1 - RIDGE)
        of_noise = gain @ self._hidden_noise
        of_squares = gain @ self._over_gaps(noise.levels**2)
        # The gaps take their own noise away, and change how much of the rest the fit absorbs.
        absorbed = of_hidden @ self._along - of_noise @ self._overlap
        total = complete.mean - self._gaps @ self._xp.asarray(noise.levels) - _trace(absorbed)

        squares = complete.second * complete.mean**2 - self._gaps @ self._xp.asarray(noise.levels**2)
        squares += 2 * _trace_of(of_hidden, self._shared(noise.along @ noise.along - noise.of_squares))
        squares += 2 * (_trace_of(of_squares, self._overlap) - _trace_of(of_noise, self._along))
        squares += _trace_of(absorbed, absorbed)

        live = self._rows.model.live.astype(np.float64)
        n_cells = live.sum() - self._gaps @ self._xp.asarray(live)
        n_unseen = RIDGE * _trace_of(of_hidden, self._overlap)
        return ChiSquares.of(total, squares), n_cells - (self._n_axes - n_unseen)

    def _gain(self, signal: Array) -> Array:
        """What scaling up a fit does, to make up for the part of the signal that is hidden."""
        identity = self._xp.asarray(np.eye(self._hidden.shape[1]))
        return self._xp.linalg.inv(identity - self._hidden @ signal)

    def _over_gaps(self, weights: Floats) -> Array:
        """The matrix ``V @ diag(gaps * weights) @ V.T`` of each row. With few gaps, `_shared` has the ``V``."""
        rows = self._rows
        on_device = self._xp.asarray(weights)
        if few := rows.few_gaps:
            return on_device[few.columns][:, :, None] * self._xp.asarray(np.eye(few.columns.shape[1]))
        packed = rows.packed_products(rows.axes * self._xp.sqrt(on_device), self._gaps)
        return self._xp.ascontiguousarray(packed.T[:, packing(self._n_axes).places])

    def _shared(self, matrix: Floats) -> Array:
        """A symmetric matrix over the components, or its diagonal, as it stands between two of `_over_gaps`."""
        few = self._rows.few_gaps
        if not few:
            return self._xp.asarray(np.diag(matrix) if matrix.ndim == 1 else matrix)[None]
        on_device = self._xp.asarray(matrix)
        return (few.axes * on_device if matrix.ndim == 1 else few.axes @ on_device) @ _transposed(few.axes)


def _transposed(matrices: Array) -> Array:
    return matrices.transpose(0, 2, 1)


def _trace(matrices: Array) -> Array:
    places = np.arange(matrices.shape[1])
    return matrices[:, places, places].sum(axis=1)


def _trace_of(first: Array, second: Array) -> Array:
    """The traces of their products."""
    return (first * _transposed(second)).sum(axis=(1, 2))


def t2_of(rows: IncompleteRows, spread: GapSpread, variation: Variation | None) -> RowDistances:
    """The T² of the rows' likeliest scores."""
    xp = rows.backend.xp
    n_axes = len(rows.axes)
    whitened = rows.likeliest().scores.T / xp.asarray(np.sqrt(rows.variances))
    least_second = 1 / max(1, n_axes)
    expected = spread.of_t2()
    ratios = (whitened * whitened).sum(axis=1) / expected.mean
    complete = new_t2(rows.model, variation) if variation and rows.model.centered else None
    level, wanted = (complete.mean / n_axes, complete.second) if complete else (1, least_second)
    second = xp.clip(expected.second, least_second, 1.0) + (wanted - least_second)
    t2 = n_axes * level * _at_same_quantile(ratios / level, second, wanted)
    return RowDistances(t2, lambda: (whitened @ rows.axes) ** 2 * ~rows.gaps)


def spe_of(rows: IncompleteRows, spread: GapSpread, variation: Variation | None, counted: Floats) -> RowDistances:
    """The SPE of a least-squares fit to the rows' cells. `counted` is 1 for each column of the residual."""
    xp = rows.backend.xp
    fit = rows.least_squares()
    squares = fit.scores.T @ rows.axes
    squares -= rows.cells
    squares *= squares
    squares *= ~rows.gaps
    spe = squares @ xp.asarray(counted)
    if residual := new_spe(rows.model, variation):
        expected, freedom = spread.of_spe()
        complete = of_complete_spe(rows.model)
        # The rest of the spread comes from what a row's cells share, which gaps do not thin out.
        is_narrow = variation is not None and variation.clear_excess(SPE) < 0
        wanted = min(residual.second if is_narrow else max(residual.second, complete.second), 1)
        complete_mean = residual.mean * (1 + residual.n_regressors / residual.freedom)
        ratios = spe / (complete_mean * expected.mean / complete.mean)
        second = xp.clip(expected.second + (wanted - complete.second), min(wanted, 1 / len(counted)), 1.0)
        moved = _at_same_quantile(ratios, second, wanted)
        spe = xp.where(freedom > LEAST_FREEDOM, complete_mean * moved, 0.0)
    return RowDistances(spe, lambda: squares * counted)


def _at_same_quantile(ratios: Array, second: Array, wanted_second: float) -> Array:
    """Move chi-squares over their mean from ``1 / second`` degrees of freedom to ``1 / wanted_second``.

    The cube root of each is nearly normal (Wilson and Hilferty, 1931).
    """
    variance = 2 / 9 * second
    wanted_variance = 2 / 9 * wanted_second
    normal = (ratios ** (1 / 3) - 1 + variance) / variance**0.5
    return namespace(ratios).maximum(1 - wanted_variance + normal * wanted_variance**0.5, 0.0) ** 3
