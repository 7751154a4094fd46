"""Components as maps and pictures, for a model of fields or images; and the scores of a scene's pixels as images."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil, prod, sqrt

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from pca_gpu.analysis import tables
from pca_gpu.core.arrays import Floats
from pca_gpu.core.grid import Coordinate, Grid, latitude_name
from pca_gpu.estimator.core import Core
from pca_gpu.estimator.fitted import view_of
from pca_gpu.estimator.outputs import map_cells
from pca_gpu.plots.canvas import DIVERGING, GREY, VERBATIM, add_colorbar, axes_for, need_components, plain

FIGURE_WIDTH = 8.0  # inches
PANELS_ASPECT = 1.3  # the width over the height that all the panels together aim for
SHAPE_LIMITS = 0.3, 1.5  # of a panel's height over its width, beyond which cells are stretched
MARGIN_INCHES = 0.45  # for each row of panels, for its title and ticks
N_COLOURS = 3
MOST_MAPS = 6
MOST_TICKS = 4  # on a map's axis, as projected coordinates have many digits
MOST_PIXELS_ACROSS = 500  # of an image of scores; of more, evenly spaced ones are shown
SCORE_LIMIT = 3  # standard deviations, at which the colours end


def maps(pca: Core, ax: Axes | None = None, *, kind: str = "weights", max_components: int = MOST_MAPS) -> Axes:
    """The first components as maps, on the coordinates of the input. Cells that were empty throughout are grey.

    Parameters
    ----------
    pca : a fitted PCA
        Its features must lie along two axes, or be colour images.
    ax : matplotlib Axes, optional
        The area for all the maps. By default a new figure.
    kind : {"weights", "covariances", "correlations", "contributions"}
        As in `PCA.maps`. Colour images always show the weights.
    max_components : int
        How many maps to draw at most.

    Returns
    -------
    matplotlib.axes.Axes
        The maps are its first `child_axes`.

    Examples
    --------
    >>> import numpy as np
    >>> from pca_gpu import PCA, plots, read
    >>> frames = np.random.default_rng(0).normal(size=(50, 12, 20)).cumsum(axis=2)
    >>> ax = plots.maps(PCA(4).fit(read(frames, sample_dims=0)))
    """
    need_components(pca.n_components_, 1)
    view = view_of(pca)
    grid = view.schema.grid
    if grid is None or not has_maps(pca):
        raise ValueError(
            "plots.maps needs features that lie along two axes, as from read(X, sample_dims=...). "
            "For one axis use plots.curves, and for more draw a slice of pca.maps()."
        )
    if _is_colour(grid):
        return images(pca, grid.shape, ax, max_components=max_components)
    layers, _ = map_cells(view, tables.loadings(view.model, kind).T[:max_components], kind)
    ax = axes_for(ax, figure_size(grid, len(layers)))
    return _draw_maps(pca, layers, grid, np.nanmax(np.abs(layers)), kind.removesuffix("s"), ax)


class ScoreImages:
    """The leading scores of rows that are the pixels of a scene, or of the first of several scenes."""

    def __init__(self, pca: Core, pixels: Grid) -> None:
        self._pca = pca
        self.pixels = pixels
        plane = sorted(_long_axes(pixels))[-2:]
        step = ceil(max(pixels.shape[axis] for axis in plane) / MOST_PIXELS_ACROSS)
        self._steps = np.array([step if axis in plane else size for axis, size in enumerate(pixels.shape)])
        coords = {
            dim: Coordinate((dim,), _places(pixels, axis)[:: self._steps[axis]]) for axis, dim in enumerate(pixels.dims)
        }
        self.grid = replace(pixels, shape=tuple(len(coord.values) for coord in coords.values()), coords=coords)
        self.scores = np.full((min(pca.n_components_, MOST_MAPS), *self.grid.shape), np.nan)

    def add(self, first_row: int, scores: Floats) -> None:
        places = np.unravel_index(np.arange(first_row, first_row + len(scores)), self.pixels.shape)
        cells, remainders = np.divmod(places, self._steps[:, None])
        is_shown = ~remainders.any(axis=0)
        self.scores[:, *cells[:, is_shown]] = scores[is_shown, : len(self.scores)].T

    def draw(self, ax: Axes) -> Axes:
        pca = self._pca
        spreads = np.sqrt(pca.explained_variance_[: len(self.scores)])
        spreads[(spreads == 0) | pca.whiten] = 1
        layers = self.scores.reshape(len(spreads), -1) / spreads[:, None]
        return _draw_maps(pca, layers, self.grid, SCORE_LIMIT, "standard deviations", ax)


def are_pixels(samples: Grid | None) -> bool:
    """Whether the rows lie along two axes or more, of which none is time."""
    return samples is not None and len(axes := _long_axes(samples)) > 1 and samples.time_axis() not in axes


def has_maps(pca: Core) -> bool:
    grid = view_of(pca).schema.grid
    return grid is not None and pca.n_components_ > 0 and (len(_long_axes(grid)) == 2 or _is_colour(grid))


def figure_size(grid: Grid, n_panels: int) -> tuple[float, float]:
    n_down, n_across = _panel_counts(grid, n_panels)
    panel_height = 0.8 * FIGURE_WIDTH / n_across * _height_over_width(grid)
    return FIGURE_WIDTH, min(FIGURE_WIDTH, n_down * (panel_height + MARGIN_INCHES))


def _panels(pca: Core, grid: Grid, count: int, ax: Axes) -> Iterator[Axes]:
    """Divide `ax` into a titled panel for each of the leading components. Only the outer ones label their ticks."""
    n_down, n_across = _panel_counts(grid, count)
    ax.set_axis_off()
    for number, share in enumerate(pca.explained_variance_ratio_[:count]):
        row, column = divmod(number, n_across)
        # As shares of the whole, with a gap to the right and room for a title above.
        panel = ax.inset_axes((column / n_across, 1 - (row + 1) / n_down, 0.95 / n_across, 0.85 / n_down))
        panel.set_title(f"PC{number + 1}  {share:.1%}", fontsize=9, pad=3)
        is_lowest = number + n_across >= count
        panel.tick_params(labelsize=7, length=2, labelleft=not column, labelbottom=is_lowest)
        panel.xaxis.label.set_visible(is_lowest)
        panel.yaxis.label.set_visible(not column)
        yield panel


def _draw_maps(pca: Core, layers: Floats, grid: Grid, limit: float, label: str, ax: Axes) -> Axes:
    """A map for each of the leading components, whose row of `layers` has a value for each cell."""
    down, across = _long_axes(grid)
    x = _places(grid, across)
    y = _places(grid, down)
    colours = colormaps[DIVERGING].with_extremes(bad=GREY)
    for panel, layer in zip(_panels(pca, grid, len(layers), ax), layers, strict=True):
        values = np.moveaxis(layer.reshape(grid.shape), (down, across), (0, 1)).reshape(len(y), len(x))
        ordered = values[np.ix_(np.argsort(y), np.argsort(x))]
        mesh = panel.pcolormesh(np.sort(x), np.sort(y), ordered, cmap=colours, vmin=-limit, vmax=limit, rasterized=True)
        panel.locator_params(nbins=MOST_TICKS)
        panel.set_box_aspect(_height_over_width(grid))
        if grid.is_labelled:
            panel.set_xlabel(plain(grid.dims[across]), fontsize=8, labelpad=1, **VERBATIM)
            panel.set_ylabel(plain(grid.dims[down]), fontsize=8, labelpad=1, **VERBATIM)
        else:  # an image, whose first row is at the top
            panel.invert_yaxis()
    add_colorbar(ax, mesh, label).ax.tick_params(labelsize=8)
    return ax


def _is_colour(grid: Grid) -> bool:
    return not grid.is_labelled and grid.shape[2:] == (N_COLOURS,)


def _long_axes(grid: Grid) -> list[int]:
    """The axes that are longer than 1, the vertical one first."""
    axes = [axis for axis, size in enumerate(grid.shape) if size > 1]
    upright = (latitude_name(grid), "y")
    return sorted(axes, key=lambda axis: grid.dims[axis] not in upright)


def _height_over_width(grid: Grid) -> float:
    height, width = [*(grid.shape[axis] for axis in _long_axes(grid)), 1, 1][:2]
    return float(np.clip(height / width, *SHAPE_LIMITS))


def _panel_counts(grid: Grid, count: int) -> tuple[int, int]:
    n_down = ceil(count / max(1, round(sqrt(PANELS_ASPECT * count * _height_over_width(grid)))))
    return n_down, ceil(count / n_down)


def _places(grid: Grid, axis: int) -> np.ndarray:
    coord = grid.coords.get(grid.dims[axis])
    return coord.values if coord and coord.values.dtype.kind in "iuf" else np.arange(grid.shape[axis])


def images(pca: Core, shape: Sequence[int], ax: Axes | None = None, *, max_components: int = 12) -> Axes:
    """The first components as pictures.

    Parameters
    ----------
    pca : a fitted PCA
    shape : tuple of int
        (height, width), or (height, width, 3) for colour.
    ax : matplotlib Axes, optional
        By default a new figure.
    max_components : int
        How many to show at most.

    Returns
    -------
    matplotlib.axes.Axes
        The pictures are its `child_axes`.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from pca_gpu import PCA, plots
    >>> ax = plots.images(PCA(6).fit(load_digits().data), (8, 8))
    """
    need_components(pca.n_components_, 1)
    if len(shape) < 2 or tuple(shape[2:]) not in ((), (1,), (3,)) or prod(shape) != pca.n_features_in_:
        raise ValueError(
            f"shape must be (height, width) or (height, width, 3), with {pca.n_features_in_} cells, but is {shape}."
        )
    components = pca.components_[:max_components]
    grid = Grid(("y", "x"), tuple(shape[:2]))
    ax = axes_for(ax, figure_size(grid, len(components)))
    for panel, component in zip(_panels(pca, grid, len(components), ax), components, strict=True):
        image = 0.5 + component.reshape(shape) / (2 * np.abs(component).max())  # zero is the middle grey
        panel.imshow(image, "gray", vmin=0, vmax=1, interpolation="nearest")
        panel.set_axis_off()
    return ax
