"""Pictures of rows: scores, the biplot and the outlier map. Many rows are drawn as a density."""

from collections.abc import Sequence
from math import floor, log10
from typing import Any

import numpy as np
import scipy
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb

from pca_gpu.core.arrays import Floats
from pca_gpu.estimator.core import Core
from pca_gpu.estimator.fitted import view_of
from pca_gpu.plots.canvas import BLUE, INK, RED, VERBATIM, add_note, axes_for, need_components, plain, strongest
from pca_gpu.plots.colours import colouring_for
from pca_gpu.plots.survey import Survey
from pca_gpu.plots.timeline import has_alarm

# The biplot's layout, in shares of the view's width or height.
LONGEST_ARROW = 0.42
NAME_GAP = 0.05  # between the arrows and their names, and between names
LETTER_WIDTH = 0.02
# The outlier map.
MOST_ALARMS_OVER_DENSITY = 50
MOST_NUMBERED = 8
NUMBER_SIZE = 0.1, 0.045  # the share of the view's width and height that a row's number takes
N_TICKS = 7
AXIS_TITLES = {"t2": "T², distance along the components", "spe": "SPE, distance from the components", "row": "Row"}
MOST_POINTS = 10_000  # beyond which a density is drawn
MOST_VECTOR_POINTS = 1000  # beyond which points are drawn as pixels, to keep an SVG small
BINS_ACROSS = 220
BINS_UP = 160
BULK_QUANTILES = 0.001, 0.999
MARGIN = 0.04  # of the range, at each end of an axis


def scores(
    pca: Core,
    X: Any,
    ax: Axes | None = None,
    *,
    color: Any = None,
    categorical: bool | None = None,
    labels: Any = None,
    components: Sequence[int] = (1, 2),
) -> Axes:
    """The rows of `X` on two components. Past 10,000 rows they are drawn as a density.

    Parameters
    ----------
    pca : a fitted PCA
    X : anything that `transform` takes
    ax : matplotlib Axes, optional
        By default a new figure.
    color : str or sequence, optional
        The name of a column of a table, of an AnnData's ``obs`` or of `labels`; or a label or number for each row.
    categorical : bool, optional
        Whether numbers in `color` are classes, with a colour each, or amounts, with a colour bar. By default they are
        classes if they have a categorical dtype or at most 10 values.
    labels : data frame or path, optional
        A separate table that has the column `color` and a column of the rows' ids, in any order.
    components : pair of int
        Counted from 1.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from pca_gpu import PCA, plots
    >>> X, species = load_iris(return_X_y=True)
    >>> plots.scores(PCA(2).fit(X), X, color=species).get_xlabel()
    'PC1 (92.5%)'
    """
    need_components(pca.n_components_, 1)
    source = view_of(pca).rows(X)
    colouring = colouring_for(X, source, color, categorical, labels)
    return draw_scores(Survey(pca, source, components=components, colouring=colouring), ax)


def biplot(
    pca: Core,
    X: Any,
    ax: Axes | None = None,
    *,
    color: Any = None,
    categorical: bool | None = None,
    labels: Any = None,
    components: Sequence[int] = (1, 2),
    max_features: int = 10,
) -> Axes:
    """`scores`, with an arrow for each of the features that these two components carry most of.

    Parameters
    ----------
    pca, X, ax, color, categorical, labels, components
        As in `scores`.
    max_features : int
        How many arrows to draw at most.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from pca_gpu import PCA, plots
    >>> X, species = load_iris(return_X_y=True, as_frame=True)
    >>> ax = plots.biplot(PCA(2, standardize=True).fit(X), X, color=species)
    """
    need_components(pca.n_components_, 2)
    source = view_of(pca).rows(X)
    colouring = colouring_for(X, source, color, categorical, labels)
    return draw_biplot(Survey(pca, source, components=components, colouring=colouring), ax, max_features)


def outliers(pca: Core, X: Any, ax: Axes | None = None, *, alpha: float = 0.01) -> Axes:
    """Each row's SPE against its T², with the control limits and the numbers of the worst rows.

    Parameters
    ----------
    pca : a fitted PCA
    X : anything that `transform` takes
    ax : matplotlib Axes, optional
        By default a new figure.
    alpha : float
        The false-alarm rate of each limit.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from pca_gpu import PCA, plots
    >>> X = load_wine().data
    >>> ax = plots.outliers(PCA(3, standardize=True).fit(X), X, alpha=0.05)
    """
    return draw_outliers(Survey(pca, X, alpha=alpha), ax)


def draw_scores(survey: Survey, ax: Axes | None, wash: float = 0) -> Axes:
    """Draw the sampled rows. `wash`, from 0 to 1, makes them paler, for what is drawn over them."""
    ax = axes_for(ax)
    sample = survey.sample
    shares = survey.pca.explained_variance_ratio_
    titles = [f"PC{number} ({shares[number - 1]:.1%})" for number in survey.components]
    x, y = sample["x"], sample.get("y")
    if y is None:  # a single component is drawn against the row number
        x, y = sample["row"], x
        titles.insert(0, "Row")
    left, right = _axis_limits(x)
    bottom, top = _axis_limits(y)
    ax.set(xlim=(left, right), ylim=(bottom, top), xlabel=titles[0], ylabel=titles[1])
    colors = survey.colouring.paint(ax, sample["label"]) if survey.colouring else None
    _draw_rows(ax, x, y, colors)
    if wash:
        ax.collections[-1].set_alpha(1 - wash)
    beyond = np.mean((x < left) | (x > right) | (y < bottom) | (y > top))
    add_note(ax, _sample_note(survey) + (f"; {100 * beyond:.2g}% lie outside" if beyond else ""))
    return ax


def draw_biplot(survey: Survey, ax: Axes | None, max_features: int = 10) -> Axes:
    pca = survey.pca
    chosen = np.subtract(survey.components, 1)
    ax = draw_scores(survey, ax, wash=0.5 if len(survey.sample["row"]) <= MOST_POINTS else 0)
    tips = pca.components_[chosen].T * np.sqrt(pca.explained_variance_[chosen])
    shown = strongest(tips, max_features)
    shown = shown[tips[shown].any(axis=1)]
    if len(shown):
        _draw_arrows(ax, tips[shown], [plain(survey.view.schema.labels[column]) for column in shown])
    return ax


def _draw_arrows(ax: Axes, tips: Floats, names: list[str]) -> None:
    """Arrows from the origin, with their names in a column on either side. The view grows to hold them all."""
    view = np.array([ax.get_xlim(), ax.get_ylim()])  # a row for each axis, from its low end to its high end
    with np.errstate(divide="ignore"):
        stretch = (LONGEST_ARROW * np.diff(view)[:, 0] / np.abs(tips).max(axis=0)).min()
    tips = tips * stretch
    reach = np.array([np.minimum(tips.min(axis=0), 0), np.maximum(tips.max(axis=0), 0)]).T
    view[:, 0] = np.minimum(view[:, 0], 1.1 * reach[:, 0])
    view[:, 1] = np.maximum(view[:, 1], 1.1 * reach[:, 1])
    width, height = np.diff(view)[:, 0]

    for side, (outward, alignment) in enumerate([(-1, "right"), (1, "left")]):
        members = np.flatnonzero((tips[:, 0] >= 0) == (outward > 0))
        members = members[np.argsort(tips[members, 1], kind="stable")]
        names_x = reach[0, side] + outward * NAME_GAP * width
        for member, name_y in zip(members, _apart(tips[members, 1], NAME_GAP * height, *view[1]), strict=True):
            _draw_arrow(ax, tips[member], names[member], (names_x, name_y), alignment)
        names_width = LETTER_WIDTH * width * max((len(names[member]) for member in members), default=0)
        view[0, side] = outward * max(outward * view[0, side], outward * names_x + names_width)
    ax.set(xlim=view[0], ylim=view[1])


def _draw_arrow(ax: Axes, tip: Floats, name: str, name_at: tuple[float, float], alignment: str) -> None:
    ax.annotate("", tuple(tip), (0, 0), arrowprops={"arrowstyle": "-|>", "color": INK, "shrinkA": 0, "shrinkB": 0})
    ax.plot([tip[0], name_at[0]], [tip[1], name_at[1]], color=INK, linewidth=0.5, linestyle=":")
    box = {"facecolor": "white", "alpha": 0.7, "edgecolor": "none", "pad": 0.8}
    ax.text(*name_at, name, ha=alignment, va="center", fontsize=8, bbox=box, **VERBATIM)


def _apart(levels: Floats, gap: float, bottom: float, top: float) -> Floats:
    """The nearest rising levels that are `gap` apart and inside the view."""
    if not len(levels):
        return levels
    steps = np.arange(len(levels)) * min(gap, (top - bottom - gap) / len(levels))
    rising = scipy.optimize.isotonic_regression(levels - steps).x
    return np.clip(rising, bottom + gap / 2, top - gap / 2 - steps[-1]) + steps


def draw_outliers(survey: Survey, ax: Axes | None) -> Axes:
    ax = axes_for(ax)
    sample = survey.sample
    extremes = survey.extremes
    has_spe = bool(extremes["spe"].any()) and (survey.view.model.residual_variance > 0 or survey.n_spe_alarms > 0)
    across, up = ("t2", "spe") if has_spe else ("row", "t2")
    for letter, name, line in (("x", across, ax.axvline), ("y", up, ax.axhline)):
        ax.set(**{f"{letter}label": AXIS_TITLES[name]})
        if name == "row":
            ax.set_xlim(-0.02 * survey.n_rows, 1.02 * survey.n_rows)
            continue
        limit = getattr(survey.monitor.limits, name)
        set_distance_scale(ax, letter, np.append(sample[name], extremes[name]), limit)
        if 0 < limit < np.inf:
            line(limit, color=RED, linestyle="--", linewidth=1)

    is_density = len(sample["row"]) > MOST_POINTS
    is_marked = has_alarm(sample) & np.isin(sample["row"], extremes["row"])
    ordinary = is_density | ~is_marked
    _draw_rows(ax, sample[across][ordinary], sample[up][ordinary])
    marked = np.flatnonzero(has_alarm(extremes))  # the worst first
    if is_density:
        marked = marked[:MOST_ALARMS_OVER_DENSITY]
    ax.scatter(extremes[across][marked], extremes[up][marked], 14, color=RED, linewidths=0, clip_on=False, zorder=3)
    numbered = marked[:MOST_NUMBERED]
    _number_rows(ax, np.column_stack([extremes[across], extremes[up]])[numbered], extremes["row"][numbered])
    add_note(ax, "; ".join(filter(None, [_sample_note(survey), f"limits at alpha = {survey.monitor.alpha:g}"])))
    return ax


def set_distance_scale(ax: Axes, letter: str, values: Floats, limit: float) -> None:
    """A square root up to the limit, which makes squares distances, and a logarithm beyond, which holds any outlier."""
    values = values[np.isfinite(values)]
    unit = limit if 0 < limit < np.inf else values.max(initial=0) or 1

    def forward(value: Any) -> Any:
        return np.sign(value) * np.arcsinh(np.sqrt(np.abs(value) / unit))

    def inverse(place: Any) -> Any:
        return np.sign(place) * unit * np.sinh(place) ** 2

    low = forward(values.min(initial=unit))
    high = forward(values.max(initial=unit))
    margin = 0.08 * (high - low or high)
    start = low - margin if low > 0.3 * high else 0  # from zero, unless that would leave much of the axis empty
    marks = inverse(np.linspace(start, high + margin, N_TICKS))
    # As few digits as keep the ticks about evenly spaced.
    ticks = np.unique(
        [round(mark, -floor(log10(min(mark, gap) or 1))) for mark, gap in zip(marks, np.gradient(marks), strict=True)]
    )
    getattr(ax, f"set_{letter}scale")("function", functions=(forward, inverse))
    getattr(ax, f"set_{letter}ticks")(ticks, [f"{tick:,g}" for tick in ticks])
    ax.set(**{f"{letter}lim": marks[[0, -1]]})


def _number_rows(ax: Axes, points: Floats, rows: np.ndarray) -> None:
    """Number the points, but for those too near one that has a number already."""
    numbered: list[Floats] = []
    for point, row in zip(points, rows, strict=True):
        place = (ax.transScale + ax.transLimits).transform(point)
        if np.isfinite(place).all() and all((np.abs(place - other) > NUMBER_SIZE).any() for other in numbered):
            numbered.append(place)
            ax.annotate(str(row), point, (3, 3), textcoords="offset points", fontsize=8, color=INK)


def _sample_note(survey: Survey) -> str:
    n_shown = len(survey.sample["row"])
    n_rows = survey.n_complete
    if n_shown <= MOST_POINTS:
        return ""
    return f"density of {n_rows:,} rows" + (f", from a random {n_shown:,}" if n_shown < n_rows else "")


def _draw_rows(ax: Axes, x: Floats, y: Floats, colors: Floats | None = None) -> None:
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
    """Draw cells, each of which has the mean colour of its rows, and is the stronger the more it has."""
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


def _axis_limits(values: Floats) -> tuple[float, float]:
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
