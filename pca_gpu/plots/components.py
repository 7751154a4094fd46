"""Pictures of the model: its eigenvalues, its loadings, and the matrix that it came from."""

import re
from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike

from pca_gpu.analysis import tables
from pca_gpu.core.arrays import Floats, to_host
from pca_gpu.estimator.core import Core
from pca_gpu.estimator.fitted import view_of
from pca_gpu.plots.canvas import (
    BLUE,
    DIVERGING,
    GREY,
    INK,
    MOST_NAMES,
    PALETTE,
    RED,
    VERBATIM,
    add_colorbar,
    add_note,
    axes_for,
    name_ticks,
    need_components,
    plain,
    spread_out,
    strongest,
)

MOST_BARS = 60  # beyond which eigenvalues are drawn as steps, by default on a logarithmic axis
LEAST_SHOWN = 30  # eigenvalues, kept or not
NULL_SHARE = 1e-14  # of the total variance; a discarded eigenvalue under it is rounding
MOST_TO_SOLVE = 2048  # columns, up to which the discarded eigenvalues take under a second or so to find
MOST_CELLS_ACROSS = 300  # beyond which a cell is under a pixel or two
MOST_NUMBERED_CELLS = 150  # and columns, in which numbers can still be read
MOST_NUMBERED_COLUMNS = 10
ORDERED_FROM = 0.5  # the mean correlation of neighbouring features at which their own order is kept
GROUPING_COMPONENTS = 20
LEAST_FEATURES = 20  # for loadings to look like a curve
N_JUDGED = 3  # leading components, whose smoothness is judged
SMOOTH_FROM = 0.8  # the correlation of a component's neighbouring entries
N_NAMED_TICKS = 6
_NUMBERED = re.compile(r"(\D*?)(-?\d+(?:\.\d+)?(?:e[+-]?\d+)?)(.*)")


def scree(pca: Core, ax: Axes | None = None, *, threshold: float | None = None, log: bool | None = None) -> Axes:
    """The eigenvalues, their cumulative share of the variance, and a threshold.

    Parameters
    ----------
    pca : a fitted PCA
    ax : matplotlib Axes, optional
        By default a new figure.
    threshold : float, optional
        Where to draw a line. By default it is `min_eigenvalue`, or else the mean eigenvalue, which is 1 when
        standardising.
    log : bool, optional
        Whether the eigenvalues are on a logarithmic scale. By default they are if more than 60 are shown.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from pca_gpu import PCA, plots
    >>> plots.scree(PCA(3).fit(load_wine().data), log=True).get_yscale()
    'log'
    """
    view = view_of(pca)
    model = view.model
    options = view.fit_options
    values = _leading_eigenvalues(pca)
    numbers = np.arange(1, len(values) + 1)
    few = len(values) <= MOST_BARS
    ax = axes_for(ax)
    n_kept = pca.n_components_
    for part, color, label in ((slice(n_kept), BLUE, "kept"), (slice(n_kept, None), GREY, "not kept")):
        if not len(values[part]):
            continue
        if few:
            ax.bar(numbers[part], values[part], color=color, label=label)
        else:
            edges = np.append(numbers[part], numbers[part][-1] + 1) - 0.5
            ax.stairs(values[part], edges, fill=True, color=color, label=label)
    is_logarithmic = not few if log is None else log
    if is_logarithmic and values.any():
        ax.set_yscale("log")

    level = options.min_eigenvalue if threshold is None else threshold
    name = "threshold"
    if level is None:
        level = model.total_variance / len(model.mean)
        name = "mean eigenvalue"
    bars = ax.get_legend_handles_labels()[0]
    line = ax.axhline(level, color=RED, linestyle="--", linewidth=1, label=f"{name} {level:.3g}")
    ax.set(xlabel="Component", ylabel="Eigenvalue", xlim=(0.3, len(values) + 0.7))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))

    right = ax.twinx()
    cumulative = np.cumsum(values) / (model.total_variance or 1)
    marker = "o" if few else ""
    right.plot(numbers, cumulative, color=INK, linewidth=1.2, marker=marker, markersize=3, label="cumulative")
    if isinstance(target := options.n_components, float):
        right.axhline(target, color=INK, linestyle=":", linewidth=1, label=f"target {target:.4g}")
    right.set(ylim=(0, 1.03), ylabel="Cumulative share of the variance")
    right.yaxis.set_major_formatter(PercentFormatter(1))
    right.spines["top"].set_visible(False)

    handles = [*bars, line, *right.get_legend_handles_labels()[0]]
    place = "upper right" if len(values) and cumulative[-1] < 0.65 else "center right"
    right.legend(handles=handles, loc=place, fontsize=8, edgecolor="none")  # type: ignore[call-overload]
    if len(values) < len(model.mean):
        add_note(ax, f"the first {len(values):,} of {len(model.mean):,}")
    return ax


def _leading_eigenvalues(pca: Core) -> Floats:
    """The eigenvalues kept and, if the moments can tell, enough of the next to show the elbow."""
    model = view_of(pca).model
    kept = model.explained_variance
    n_features = len(model.mean)
    is_all = len(kept) == n_features or model.skipped_variance is not None  # the next would not be the next largest
    if is_all or n_features > MOST_TO_SOLVE or (moments := pca.moments_) is None:
        return kept
    gain = model.centring.gain
    matrix = moments.moved(to_host).covariance() * gain * gain[:, None]
    if not model.centered:
        matrix += np.outer(model.mean * gain, model.mean * gain) * (model.count / (model.count - 1))
    later = np.linalg.eigvalsh(matrix)[::-1][len(kept) : max(LEAST_SHOWN, 2 * len(kept))]
    return np.append(kept, np.where(later > NULL_SHARE * model.total_variance, later, 0))


def correlation(pca: Core, ax: Axes | None = None) -> Axes:
    """The data's correlation matrix. Many features are sampled evenly, and grouped if their order means little.

    Parameters
    ----------
    pca : a fitted PCA
        It must have `moments_`.
    ax : matplotlib Axes, optional
        By default a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from pca_gpu import PCA, plots
    >>> ax = plots.correlation(PCA(3).fit(load_wine().data))
    """
    return _association(pca, ax, "correlation")


def covariance(pca: Core, ax: Axes | None = None) -> Axes:
    """The data's covariance matrix, laid out as in `correlation`.

    Parameters
    ----------
    pca : a fitted PCA
        It must have `moments_`.
    ax : matplotlib Axes, optional
        By default a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from pca_gpu import PCA, plots
    >>> ax = plots.covariance(PCA(2).fit(load_iris().data))
    """
    return _association(pca, ax, "covariance")


def _association(pca: Core, ax: Axes | None, kind: str) -> Axes:
    moments = pca.moments_
    labels = view_of(pca).schema.labels
    notes = []
    shown = spread_out(len(labels), MOST_CELLS_ACROSS)
    if len(shown) < len(labels):
        notes.append(f"{len(shown)} of {len(labels):,} features")
    if len(shown) > MOST_NAMES and pca.n_components_:
        # Neighbours go together in a spectrum or an image. Otherwise the order hides the structure.
        neighbours = tables.association(moments, "correlation", shown).diagonal(1)
        if np.abs(neighbours).mean() < ORDERED_FROM:
            strengths = tables.loadings(view_of(pca).model, "correlations", slice(GROUPING_COMPONENTS))[shown]
            leading = np.abs(strengths).argmax(axis=1)
            shown = shown[np.lexsort((-strengths[np.arange(len(shown)), leading], leading))]
            notes.append("grouped by component")
    matrix = tables.association(moments, kind, shown)
    names = [labels[column] for column in shown]
    ax = axes_for(ax, (7.2, 6.2))
    _heatmap(ax, matrix, names, kind, aspect="equal")
    name_ticks(ax.xaxis, names, rotation=90, rotation_mode="anchor", ha="right", va="center")
    add_note(ax, ", ".join(notes))
    return ax


def loadings(
    pca: Core,
    ax: Axes | None = None,
    *,
    kind: str = "weights",
    max_components: int = 10,
    max_features: int = MOST_NAMES,
) -> Axes:
    """The first components' loadings, as in `PCA.loadings`. Of many features it shows each component's strongest.

    Parameters
    ----------
    pca : a fitted PCA
    ax : matplotlib Axes, optional
        By default a new figure.
    kind : {"weights", "correlations", "covariances", "contributions"}
        As in `PCA.loadings`.
    max_components, max_features : int
        How many of each to show at most.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from pca_gpu import PCA, plots
    >>> ax = plots.loadings(PCA(3, standardize=True).fit(load_wine().data), kind="correlations")
    """
    need_components(pca.n_components_, 1)
    matrix = tables.loadings(view_of(pca).model, kind, slice(max_components))
    labels = view_of(pca).schema.labels
    shown = np.arange(len(labels))
    if len(labels) > max_features:
        shown = strongest(matrix, max_features)
        shown = shown[np.argsort(np.abs(matrix[shown]).argmax(axis=1), kind="stable")]
    ax = axes_for(ax, (6.4, 2.4 + 0.11 * min(len(shown), MOST_NAMES)))
    _heatmap(ax, matrix[shown], [labels[row] for row in shown], kind.removesuffix("s"), aspect="auto")
    name_ticks(ax.xaxis, tables.component_names(matrix.shape[1]))
    if len(shown) < len(labels):
        add_note(ax, f"the {len(shown)} strongest of {len(labels):,} features")
    return ax


def _heatmap(ax: Axes, matrix: Floats, names: Sequence[str], label: str, aspect: str) -> None:
    largest = float(np.abs(matrix).max())
    limit = 1 if label == "correlation" or not largest else largest
    colors, low = ("Reds", 0.0) if label == "contribution" else (DIVERGING, -limit)
    picture = ax.imshow(matrix, colors, vmin=low, vmax=limit, aspect=aspect, interpolation="nearest")  # type: ignore[arg-type]
    add_colorbar(ax, picture, label)
    name_ticks(ax.yaxis, names)
    ax.spines[:].set_visible(False)
    if matrix.size <= MOST_NUMBERED_CELLS and matrix.shape[1] <= MOST_NUMBERED_COLUMNS:
        for (row, column), value in np.ndenumerate(matrix):
            text = f"{value:z.2f}" if 0.1 <= limit < 10 else f"{value:z.2g}"
            color = "white" if abs(value) > 0.6 * limit else INK
            ax.text(column, row, text, ha="center", va="center", fontsize=7, color=color)


def curves(
    pca: Core, ax: Axes | None = None, *, x: ArrayLike | None = None, kind: str = "weights", max_components: int = 4
) -> Axes:
    """The first components' loadings as curves along the features, for spectra and time series.

    Parameters
    ----------
    pca : a fitted PCA
    ax : matplotlib Axes, optional
        By default a new figure.
    x : array of shape (n_features,), optional
        Each feature's wavelength or time. By default it is the number in the feature's name, such as ``"1100nm"``, or
        else the feature's position.
    kind : {"weights", "correlations", "covariances", "contributions"}
        As in `PCA.loadings`.
    max_components : int
        How many curves to draw at most.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import numpy as np
    >>> from pca_gpu import PCA, plots
    >>> spectra = np.random.default_rng(0).normal(size=(100, 200)).cumsum(axis=1)
    >>> ax = plots.curves(PCA(3).fit(spectra), x=np.linspace(1100, 2500, 200))
    """
    need_components(pca.n_components_, 1)
    matrix = tables.loadings(view_of(pca).model, kind, slice(max_components))
    if x is not None and np.shape(x) != (len(matrix),):
        raise ValueError(f"x needs one value for each of the {len(matrix):,} features, but has shape {np.shape(x)}.")
    ax = axes_for(ax)
    shares = pca.explained_variance_ratio_
    draw_curves(pca, {f"PC{number + 1} ({shares[number]:.1%})": curve for number, curve in enumerate(matrix.T)}, ax, x)
    ax.axhline(0, color=GREY, linewidth=0.8, zorder=0)
    ax.set_ylabel(kind.removesuffix("s").capitalize())
    ax.legend(fontsize=8, edgecolor="none")
    if matrix.shape[1] < pca.n_components_:
        add_note(ax, f"the first {matrix.shape[1]} of {pca.n_components_:,} components")
    return ax


def draw_curves(pca: Core, series: dict[str, Floats], ax: Axes, x: ArrayLike | None = None) -> None:
    """Draw some named series, each of which has a value for every feature."""
    places = _feature_axis(ax, view_of(pca).schema.labels) if x is None else np.asarray(x)
    order = np.argsort(places, kind="stable")
    for (name, values), color in zip(series.items(), cycle(PALETTE)):
        ax.plot(places[order], values[order], color=color, linewidth=1.3, label=name)
    ax.margins(x=0)


def _feature_axis(ax: Axes, names: Sequence[str]) -> Floats:
    """Label the x axis for these features, and give their places on it."""
    matches = [_NUMBERED.fullmatch(name) for name in names]
    parts = [match.groups() for match in matches if match]
    affixes = {(prefix, suffix) for prefix, _, suffix in parts}
    if len(parts) == len(names) and len(affixes) == 1:
        unit = " ".join(affixes.pop()).strip(" _=")
        ax.set_xlabel("Feature" if unit in ("", "x") else plain(unit), **VERBATIM)
        return np.array([float(number) for _, number, _ in parts])
    ticks = spread_out(len(names), N_NAMED_TICKS)
    ax.set_xticks(ticks, [plain(names[tick], 12) for tick in ticks], **VERBATIM)
    ax.set_xlabel("Feature")
    return np.arange(len(names), dtype=np.float64)


def are_ordered(pca: Core) -> bool:
    """Whether the leading components are smooth, which they are only if neighbouring features belong together."""
    leading = view_of(pca).model.components[:N_JUDGED]
    if not len(leading) or leading.shape[1] < LEAST_FEATURES:
        return False
    roughness = (np.diff(leading) ** 2).mean(axis=1) / 2  # the variance times one less the neighbours' correlation
    return bool(np.mean(roughness < (1 - SMOOTH_FROM) * leading.var(axis=1)) >= 0.5)
