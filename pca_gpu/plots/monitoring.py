"""Pictures for watching a process: the control chart, and the features behind an alarm."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from pca_gpu.analysis.diagnostics import contributions as parts
from pca_gpu.analysis.diagnostics import monitor_for
from pca_gpu.analysis.diagnostics.monitor import Monitor
from pca_gpu.analysis.episodes import episodes
from pca_gpu.core.arrays import Floats
from pca_gpu.estimator.core import Core
from pca_gpu.estimator.fitted import view_of
from pca_gpu.plots.canvas import BLUE, PALETTE, RED, VERBATIM, add_note, name_ticks, plain, two_axes
from pca_gpu.plots.components import are_ordered, draw_curves
from pca_gpu.plots.rows import set_distance_scale
from pca_gpu.plots.survey import judged_blocks
from pca_gpu.plots.timeline import MEASURES, Timeline
from pca_gpu.sources.base import carrying

TITLES = {"t2": "T²", "spe": "SPE"}
CONTROL_SIZE = 9.0, 4.6  # inches
CONTRIBUTIONS_SIZE = 9.0, 4.2
MOST_ROWS_APART = 4  # whose contributions are drawn one by one; of more rows, the mean is drawn
BAR_SHARE = 0.8  # of the room between two features


def control(pca: Core, X: Any, ax: Any = None, *, time: Any = None, alpha: float = 0.01) -> tuple[Axes, Axes]:
    """A control chart: each row's T² and SPE, in order, with their limits.

    Alarms are red, and stretches in which they cluster are shaded. Past 2,000 rows, neighbouring rows are drawn as
    their range and mean, and the highest of them is marked if any raises an alarm. Memory does not grow with the rows.

    Parameters
    ----------
    pca : a fitted PCA
    X : anything that `transform` takes
    ax : matplotlib Axes, or a pair of them, optional
        One is split in two. By default a new figure.
    time : str, sequence or False, optional
        A column's name, or a number or date for each row. The rows need not be sorted by it. By default it is a
        frame's index of dates, a column named ``time``, ``timestamp``, ``date`` or ``datetime`` that is not a feature,
        or a first column of dates. Without one, or with False, the rows stay in their own order.
    alpha : float
        The false-alarm rate of each limit.

    Returns
    -------
    tuple of matplotlib.axes.Axes
        The axes of T² and of SPE.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from pca_gpu import PCA, plots
    >>> X = load_wine().data
    >>> t2_axes, spe_axes = plots.control(PCA(3, standardize=True).fit(X[:59]), X)
    """
    view = view_of(pca)
    source = view.rows(X)
    monitor = monitor_for(view, source.dtype, alpha)
    timeline = Timeline(X, source, time)
    for block, _, measures in judged_blocks(view, carrying(source) if timeline.is_carried else source, monitor):
        timeline.add(block, measures)
    timeline.finish()
    return draw_control(timeline, monitor, ax)


def expected_share(monitor: Monitor) -> float:
    """The share of ordinary rows that raise either alarm. T² and SPE are independent in Gaussian rows."""
    has_t2_limit = monitor.limits.t2 < np.inf
    has_spe_limit = monitor.limits.spe < np.inf and monitor.model.residual_variance > 0
    return 1 - (1 - monitor.alpha) ** (int(has_t2_limit) + int(has_spe_limit))


def alarm_episodes(timeline: Timeline, monitor: Monitor) -> list[slice]:
    """The episodes of either alarm or, failing that, of one measure, which the other's false alarms can drown."""
    bins = timeline.bins
    return (
        episodes(bins["alarms_sum"], bins["rows_sum"], expected_share(monitor))
        or episodes(bins["spe_alarms_sum"], bins["rows_sum"], monitor.alpha)
        or episodes(bins["t2_alarms_sum"], bins["rows_sum"], monitor.alpha)
    )


def draw_control(timeline: Timeline, monitor: Monitor, ax: Any) -> tuple[Axes, Axes]:
    upper, lower = two_axes(ax, (2, 1), CONTROL_SIZE)
    bins = timeline.bins
    starts, ends = bins["place_min"], bins["place_max"]
    if timeline.zone:
        starts, ends = date2num((np.array([starts, ends]) * 1e6).astype("datetime64[us]"))
    shaded = alarm_episodes(timeline, monitor)
    for name, panel in zip(MEASURES, (upper, lower), strict=True):
        _draw_measure(panel, timeline, monitor, name, (starts + ends) / 2)
        for episode in shaded:
            panel.axvspan(starts[episode][0], ends[episode][-1], color=RED, alpha=0.1, linewidth=2, zorder=0)
        panel.margins(x=0.01)
        if timeline.zone:
            locator = AutoDateLocator(timeline.zone)
            panel.xaxis.set_major_locator(locator)
            panel.xaxis.set_major_formatter(ConciseDateFormatter(locator, timeline.zone, show_offset=panel is lower))
        elif not timeline.time:
            panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
            panel.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    upper.tick_params(labelbottom=False)
    lower.set_xlabel(plain(timeline.title, 60), **VERBATIM)
    return upper, lower


def _draw_measure(ax: Axes, timeline: Timeline, monitor: Monitor, name: str, places: Floats) -> None:
    bins = timeline.bins
    counts = bins["rows_sum"]
    n_alarms = bins[f"{name}_alarms_sum"]
    limit = getattr(monitor.limits, name)
    set_distance_scale(ax, "y", np.append(bins[f"{name}_max"], 0), limit)
    top = ax.get_ylim()[1]  # where a value that overflowed is drawn
    lows, highs, means = np.minimum([bins[f"{name}_min"], bins[f"{name}_max"], bins[f"{name}_sum"] / counts], top)

    ax.plot(places, means, color=BLUE, linewidth=0.7)
    notes = [f"{n_alarms.sum() / counts.sum():.1%} of rows alarm", "this model sets no limit"]
    if 0 < limit < np.inf:
        ax.axhline(limit, color=RED, linestyle="--", linewidth=1)
        notes[1] = f"limit {limit:.4g} at alpha = {monitor.alpha:g}"
    if counts.max() > 1:
        ax.fill_between(places, lows, highs, color=BLUE, alpha=0.25, linewidth=0)
        notes.append(f"range, mean and highest of about {np.median(counts):,.0f} rows at a time")
    # A mark is the larger the more of its rows alarm, so that a fault stands out from the usual false alarms.
    loud = n_alarms > 0
    sizes = np.interp(n_alarms[loud] / counts[loud], [0, 1], [4, 10])
    ax.scatter(places[loud], highs[loud], sizes, color=RED, linewidths=0, clip_on=False, zorder=3, rasterized=True)
    ax.set_ylabel(TITLES[name])
    add_note(ax, "; ".join(notes))


def contributions(
    pca: Core, X: Any, rows: int | Sequence[int] | None = None, ax: Any = None, *, max_features: int = 12
) -> tuple[Axes, Axes]:
    """Which features make some rows unusual: their parts in T² and in SPE, as in `PCA.contributions`.

    Up to four rows are drawn one by one, and more as their mean. Features that lie in an order, as in a spectrum, are
    all drawn, as a curve.

    Parameters
    ----------
    pca : a fitted PCA
    X : anything that `transform` takes
    rows : int, sequence of int or mask, optional
        Row numbers of `X`, counted from 0. By default all.
    ax : matplotlib Axes, or a pair of them, optional
        One is split in two. By default a new figure.
    max_features : int
        How many of the largest contributions get a bar.

    Returns
    -------
    tuple of matplotlib.axes.Axes
        The axes of T² and of SPE.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from pca_gpu import PCA, plots
    >>> X = load_wine(as_frame=True).data
    >>> t2_axes, spe_axes = plots.contributions(PCA(3, standardize=True).fit(X), X, rows=[73, 121])
    >>> spe_axes.get_yticklabels()[0].get_text()
    'magnesium'
    """
    view = view_of(pca)
    source = view.rows(X)
    monitor = monitor_for(view, source.dtype, alpha=0.01)  # which has no bearing on contributions
    numbers, values = parts.chosen_rows(source, rows, monitor.steps(view.options, checks=True))
    matrices = parts.contributions(monitor, values)
    measured = ~np.isnan(matrices[0]).all(axis=1)
    if not measured.any():
        raise ValueError("There is nothing to draw: no row was chosen, or all those chosen are incomplete.")
    names = [f"row {number}" for number in numbers[measured]]
    panels = two_axes(ax, (1, 2), CONTRIBUTIONS_SIZE)
    for name, matrix, panel in zip(MEASURES, matrices, panels, strict=True):
        matrix = np.nan_to_num(matrix[measured])  # a missing cell contributes nothing
        if len(names) > MOST_ROWS_APART:
            series = {f"mean of {len(names):,} rows": matrix.mean(axis=0)}
        else:
            series = dict(zip(names, matrix, strict=True))
        draw_contributions(pca, series, f"Contribution to {TITLES[name]}", panel, max_features)
    panels[1].legend(fontsize=8, edgecolor="none")
    return panels


def draw_contributions(pca: Core, series: dict[str, Floats], title: str, ax: Axes, max_features: int) -> None:
    """Draw some series, each of which has a value for every feature."""
    labels = view_of(pca).schema.labels
    if len(labels) > max_features and are_ordered(pca):
        draw_curves(pca, series, ax)
        ax.set(ylabel=title, ylim=(0, None))
        return
    shown = np.argsort(-np.max(list(series.values()), axis=0), kind="stable")[:max_features]
    height = BAR_SHARE / len(series)
    for number, (name, values) in enumerate(series.items()):
        places = np.arange(len(shown)) - BAR_SHARE / 2 + number * height
        ax.barh(places, values[shown], height, align="edge", color=PALETTE[number], label=name)
    name_ticks(ax.yaxis, [labels[column] for column in shown])
    ax.set(xlabel=title, xlim=(0, None), ylim=(len(shown) - 0.5, -0.5))
    if len(shown) < len(labels):
        add_note(ax, f"the {len(shown)} largest of {len(labels):,} features")
