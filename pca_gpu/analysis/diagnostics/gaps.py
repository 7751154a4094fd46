"""T² and SPE of rows with gaps, on the scale of complete rows, so that the same limits give the same false alarms.

T² starts from the row's likeliest scores, and SPE from what a least-squares fit leaves of its cells. Both are about
chi-square, but smaller and with fewer degrees of freedom than a complete row's. Each is moved to the same quantile of
a complete row's distribution. `Spread` gives the distributions.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pca_gpu.analysis.diagnostics.limits import new_spe, new_t2
from pca_gpu.analysis.diagnostics.spread import Spread, of_complete_spe
from pca_gpu.core.arrays import TINY, Array, Floats, namespace
from pca_gpu.core.variation import SPE, Variation
from pca_gpu.passes.incomplete import IncompleteRows

LEAST_FREEDOM = 0.5  # with less, the components pass through all of a row's cells


@dataclass(frozen=True)
class Measured:
    """One distance for each row, and the way to split it among the cells."""

    distances: Array
    proportions: Callable[[], Array]  # for host rows, of each cell's part in its row's distance

    def parts(self) -> Floats:
        proportions = self.proportions()
        return proportions * (self.distances / np.maximum(proportions.sum(axis=1), TINY))[:, None]


def t2_of(rows: IncompleteRows, spread: Spread, variation: Variation | None) -> Measured:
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
    return Measured(t2, lambda: (whitened @ rows.axes) ** 2 * ~rows.gaps)


def spe_of(rows: IncompleteRows, spread: Spread, variation: Variation | None, counted: Floats) -> Measured:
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
    return Measured(spe, lambda: squares * counted)


def _at_same_quantile(ratios: Array, second: Array, wanted_second: float) -> Array:
    """From chi-squares over their mean, with ``1 / second`` degrees of freedom, to those with ``1 / wanted_second``.

    The cube root of each is nearly normal (Wilson and Hilferty, 1931).
    """
    variance = 2 / 9 * second
    wanted_variance = 2 / 9 * wanted_second
    normal = (ratios ** (1 / 3) - 1 + variance) / variance**0.5
    return namespace(ratios).maximum(1 - wanted_variance + normal * wanted_variance**0.5, 0.0) ** 3
