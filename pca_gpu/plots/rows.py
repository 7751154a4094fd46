"""Pictures of rows: scores, the biplot and the outlier map."""

from collections.abc import Sequence
from math import floor, log10
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from pca_gpu.core.arrays import Floats
from pca_gpu.estimator.core import Core
from pca_gpu.plots.canvas import INK, RED, VERBATIM, add_note, axes_for, need_components, plain, strongest
from pca_gpu.plots.points import MOST_POINTS, draw_rows, view_of
from pca_gpu.plots.survey import Survey


def scores(pca: Core, X: Any, ax: Axes | None = None, *, color: Any = None, components: Sequence[int] = (1, 2)) -> Axes:
    """The rows of `X` on two components, counted from 1. Many rows become a density.

    `color` is a label or a number for each row, or the name of a column of a table.
    """
    need_components(pca.n_components_, 1)
    return draw_scores(Survey(pca, X, components=components, color=color), ax)


def biplot(
    pca: Core,
    X: Any,
    ax: Axes | None = None,
    *,
    color: Any = None,
    components: Sequence[int] = (1, 2),
    max_features: int = 10,
) -> Axes:
    """`scores`, with an arrow for each of the features that these two components carry most of."""
    need_components(pca.n_components_, 2)
    return draw_biplot(Survey(pca, X, components=components, color=color), ax, max_features)


def outliers(pca: Core, X: Any, ax: Axes | None = None, *, alpha: float = 0.01) -> Axes:
    """Each row's SPE against its T², with the control limits and the numbers of the worst rows."""
    return draw_outliers(Survey(pca, X, alpha=alpha), ax)


def draw_scores(survey: Survey, ax: Axes | None, wash: float = 0) -> Axes:
    ax, sample, shares = axes_for(ax), survey.sample, survey.pca.explained_variance_ratio_
    titles = [f"PC{number} ({shares[number - 1]:.1%})" for number in survey.components]
    x, y = (sample["x"], sample["y"]) if len(titles) == 2 else (sample["row"], sample["x"])
    (left, right), (bottom, top) = view_of(x), view_of(y)
    ax.set(xlim=(left, right), ylim=(bottom, top), xlabel=["Row", *titles][-2], ylabel=titles[-1])
    draw_rows(ax, x, y, survey.labels.paint(ax, sample["code"], sample["number"]) if survey.labels else None)
    if wash:
        ax.collections[-1].set_alpha(1 - wash)
    beyond = np.mean((x < left) | (x > right) | (y < bottom) | (y > top))
    add_note(ax, _sample_note(survey) + (f"; {100 * beyond:.2g}% lie outside" if beyond else ""))
    return ax


def draw_biplot(survey: Survey, ax: Axes | None, max_features: int = 10) -> Axes:
    pca, chosen = survey.pca, np.subtract(survey.components, 1)
    ax = draw_scores(survey, ax, wash=0.5 if len(survey.sample["row"]) <= MOST_POINTS else 0)
    tips = pca.components_[chosen].T * np.sqrt(pca.explained_variance_[chosen])
    shown = strongest(tips, max_features)
    shown = shown[tips[shown].any(axis=1)]
    if not len(shown):
        return ax

    # One factor stretches all arrows to fill the view, which grows to hold the origin and their names.
    view = np.array([ax.get_xlim(), ax.get_ylim()])
    with np.errstate(divide="ignore"):
        tips = tips[shown] * (0.42 * np.diff(view)[:, 0] / np.abs(tips[shown]).max(axis=0)).min()
    reach = np.array([np.minimum(tips.min(axis=0), 0), np.maximum(tips.max(axis=0), 0)]).T
    view = np.array([np.minimum(view[:, 0], 1.1 * reach[:, 0]), np.maximum(view[:, 1], 1.1 * reach[:, 1])]).T
    (width, height), names = np.diff(view)[:, 0], [plain(pca._schema.labels[column]) for column in shown]
    for side, sign in enumerate((-1, 1)):
        members = np.flatnonzero((tips[:, 0] >= 0) == side)
        members = members[np.argsort(tips[members, 1], kind="stable")]
        column, room = reach[0, side] + sign * 0.05 * width, 0.0
        for member, level in zip(members, _apart(tips[members, 1], 0.05 * height, *view[1]), strict=True):
            tip, room = tuple(tips[member]), max(room, 0.02 * width * len(names[member]))
            ax.annotate("", tip, (0, 0), arrowprops={"arrowstyle": "-|>", "color": INK, "shrinkA": 0, "shrinkB": 0})
            ax.plot([tip[0], column], [tip[1], level], color=INK, linewidth=0.5, linestyle=":")
            box = {"facecolor": "white", "alpha": 0.7, "edgecolor": "none", "pad": 0.8}
            ha = "left" if side else "right"
            ax.text(column, level, names[member], ha=ha, va="center", fontsize=8, bbox=box, **VERBATIM)
        view[0, side] = sign * max(sign * view[0, side], sign * column + room)
    ax.set(xlim=view[0], ylim=view[1])
    return ax


def _apart(levels: Floats, gap: float, bottom: float, top: float) -> Floats:
    """The nearest rising levels that are `gap` apart and inside the view."""
    from scipy.optimize import isotonic_regression

    if not len(levels):
        return levels
    steps = np.arange(len(levels)) * min(gap, (top - bottom - gap) / len(levels))
    return np.clip(isotonic_regression(levels - steps).x, bottom + gap / 2, top - gap / 2 - steps[-1]) + steps


def draw_outliers(survey: Survey, ax: Axes | None) -> Axes:
    ax, sample, extremes, limits = axes_for(ax), survey.sample, survey.extremes, survey.monitor.limits
    has_spe = bool(extremes["spe"].any()) and (survey.pca._model.residual_variance > 0 or survey.n_spe_alarms > 0)
    across, up = ("t2", "spe") if has_spe else ("row", "t2")
    titles = {"t2": "T², distance along the components", "spe": "SPE, distance from the components", "row": "Row"}
    for letter, name, line in (("x", across, ax.axvline), ("y", up, ax.axhline)):
        ax.set(**{f"{letter}label": titles[name]})
        if name == "row":
            ax.set_xlim(-0.02 * survey.n_rows, 1.02 * survey.n_rows)
            continue
        limit = getattr(limits, name)
        _set_distance_scale(ax, letter, np.append(sample[name], extremes[name]), limit)
        if 0 < limit < np.inf:
            line(limit, color=RED, linestyle="--", linewidth=1)

    dense, alarms = len(sample["row"]) > MOST_POINTS, sample["t2_alarm"] | sample["spe_alarm"]
    rest = dense | ~(alarms & np.isin(sample["row"], extremes["row"]))
    draw_rows(ax, sample[across][rest], sample[up][rest])
    loud = np.flatnonzero(extremes["t2_alarm"] | extremes["spe_alarm"])[: 50 if dense else None]
    ax.scatter(extremes[across][loud], extremes[up][loud], 14, color=RED, linewidths=0, clip_on=False, zorder=3)
    _number_rows(ax, np.column_stack([extremes[across], extremes[up]])[loud[:8]], extremes["row"][loud[:8]])
    add_note(ax, "; ".join(filter(None, [_sample_note(survey), f"limits at alpha = {survey.monitor.alpha:g}"])))
    return ax


def _set_distance_scale(ax: Axes, letter: str, values: Floats, limit: float) -> None:
    """A square root up to the limit, which makes squares distances, and a logarithm beyond, which holds any outlier."""
    values = values[np.isfinite(values)]
    unit = limit if 0 < limit < np.inf else values.max(initial=0) or 1

    def forward(value: Any) -> Any:
        return np.sign(value) * np.arcsinh(np.sqrt(np.abs(value) / unit))

    def inverse(place: Any) -> Any:
        return np.sign(place) * unit * np.sinh(place) ** 2

    low, high = forward(values.min(initial=unit)), forward(values.max(initial=unit))
    margin = 0.08 * (high - low or high)
    marks = inverse(np.linspace(low - margin if low > 0.3 * high else 0, high + margin, 7))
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
        if np.isfinite(place).all() and all((np.abs(place - other) > (0.1, 0.045)).any() for other in numbered):
            numbered.append(place)
            ax.annotate(str(row), point, (3, 3), textcoords="offset points", fontsize=8, color=INK)


def _sample_note(survey: Survey) -> str:
    n_shown, n_rows = len(survey.sample["row"]), survey.n_rows - survey.n_incomplete
    if n_shown <= MOST_POINTS:
        return ""
    return f"density of {n_rows:,} rows" + (f", from a random {n_shown:,}" if n_shown < n_rows else "")
