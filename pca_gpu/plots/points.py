"""Rows as points, or as a density where points would only hide one another."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb

from pca_gpu.core.arrays import Floats
from pca_gpu.plots.canvas import BLUE

MOST_POINTS = 10_000  # beyond which a density is drawn
MOST_VECTOR_POINTS = 1000  # beyond which points are drawn as pixels, to keep an SVG small
BINS_ACROSS = 220
BINS_UP = 160
BULK_QUANTILES = 0.001, 0.999
MARGIN = 0.04  # of the range, at each end of an axis


def draw_rows(ax: Axes, x: Floats, y: Floats, colors: Floats | None = None) -> None:
    """Draw within the limits that `ax` already has."""
    if len(x) > MOST_POINTS:
        _draw_density(ax, x, y, colors)
        return
    order = np.random.default_rng(0).permutation(len(x))  # so that no class lies on top
    # The more points there are, the smaller and paler each is.
    size = np.interp(np.log10(len(x) + 1), [2, 4], [26, 4])
    alpha = float(np.interp(len(x), [300, MOST_POINTS], [0.85, 0.55]))
    color = BLUE if colors is None else colors[order]
    ax.scatter(x[order], y[order], size, color=color, alpha=alpha, linewidths=0, rasterized=len(x) > MOST_VECTOR_POINTS)


def _draw_density(ax: Axes, x: Floats, y: Floats, colors: Floats | None) -> None:
    """A cell has the mean colour of its rows, and is the stronger the more it has."""
    across, x_edges = _binned(ax.xaxis, x, BINS_ACROSS)
    up, y_edges = _binned(ax.yaxis, y, BINS_UP)
    inside = (across >= 0) & (across < BINS_ACROSS) & (up >= 0) & (up < BINS_UP)
    cells = (up * BINS_ACROSS + across)[inside].astype(int)
    n_cells = BINS_ACROSS * BINS_UP
    counts = np.bincount(cells, minlength=n_cells)[:, None]
    if colors is None:
        hues = np.array(to_rgb(BLUE))
    else:
        hues = np.stack([np.bincount(cells, part, n_cells) for part in colors[inside].T], axis=1) / counts.clip(1)
    depth = np.log1p(counts) / np.log1p(counts.max(initial=1))
    # From pale through the hue itself to a darker shade, so that the core has detail too.
    saturation = np.minimum(0.15 + 1.2 * depth, 1)
    brightness = 1 - (depth - 0.7).clip(0)
    shades = (1 - (1 - hues) * saturation) * brightness
    picture = np.hstack([shades, counts > 0]).reshape(BINS_UP, BINS_ACROSS, 4)
    ax.pcolormesh(x_edges, y_edges, picture, rasterized=True)


def _binned(axis: Axis, values: Floats, count: int) -> tuple[Floats, Floats]:
    """Each value's bin, and the edges, for bins of equal width on the page."""
    scale = axis.get_transform()
    low, high = scale.transform(np.array(axis.get_view_interval()))
    bins = np.floor((scale.transform(values.astype(np.float64)) - low) / (high - low) * count)
    return bins, scale.inverted().transform(np.linspace(low, high, count + 1))


def view_of(values: Floats) -> tuple[float, float]:
    """Limits that hold every point, or for a density all but the strays that would shrink it to a dot."""
    values = values[np.isfinite(values)].astype(np.float64)
    low, high = (values.min(), values.max()) if len(values) else (0, 0)
    if len(values) > MOST_POINTS:
        first, last = np.quantile(values, BULK_QUANTILES)
        if last > first:
            reach = (last - first) / 2
            low = max(low, first - reach)
            high = min(high, last + reach)
    margin = MARGIN * (high - low) or abs(high) or 1
    return low - margin, high + margin
