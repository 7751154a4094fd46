"""What all the plots share: axes, colours, and users' names as harmless text."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

# Paul Tol's colours, which stay apart under colour blindness.
PALETTE = ("#4477AA", "#EE6677", "#228833", "#CCBB44", "#66CCEE", "#AA3377", "#EE7733", "#332288", "#44AA99", "#882255")
BLUE = PALETTE[0]
RED = "#CC3311"
GREY = "#BBBBBB"
INK = "#222222"
DIVERGING = "RdBu_r"
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}
MOST_NAMES = 40  # that fit along an axis
FIGURE_SIZE = 6.4, 4.4  # inches
_UNPRINTABLE = ("Cc", "Cs", "Cn", "Zl", "Zp")  # Unicode's controls, surrogates, unassigned codes and line breaks


def axes_for(ax: Axes | None, size: tuple[float, float] = FIGURE_SIZE) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=size, layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def two_axes(ax: Any, grid: tuple[int, int], size: tuple[float, float]) -> tuple[Axes, Axes]:
    """The pair that was given, or else a `grid` of two in the place of one Axes."""
    if ax is None or isinstance(ax, Axes):
        whole = axes_for(ax, size)
        if place := whole.get_subplotspec():
            ax = place.subgridspec(*grid).subplots(sharex=grid[1] == 1)
            whole.remove()
    if np.shape(ax) != (2,):
        raise ValueError("This plot has two panels. As ax, pass a pair of Axes, or one from `subplots` to be split.")
    return axes_for(ax[0]), axes_for(ax[1])


def need_components(n_kept: int, n_needed: int) -> None:
    if n_kept < n_needed:
        raise ValueError(f"This plot needs n_components={n_needed} or more, but the PCA kept {n_kept}.")


def plain(name: object, most: int = 24) -> str:
    """One short line. A long name keeps both ends, since such names tend to differ at one of them."""
    text = str(name)
    if len(text) > most:
        text = re.sub(r"(?<==)-?\d+\.\d+$", lambda number: f"{float(number[0]):.7g}", text)  # a coordinate
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[len(text) - (most - 1) // 2 :]}"
    return "".join(" " if unicodedata.category(letter) in _UNPRINTABLE else letter for letter in text)


def spread_out(count: int, most: int) -> np.ndarray:
    """At most `most` of the numbers below `count`, evenly spaced."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int))


def strongest(loadings: np.ndarray, most: int) -> np.ndarray:
    """Row numbers: each column in turn picks its largest entry that is still free."""
    ranked = np.argsort(-np.abs(loadings), axis=0, kind="stable")[:most]
    return np.array(list(dict.fromkeys(ranked.ravel()))[:most], int)


def name_ticks(axis: Any, names: Sequence[str], **style: Any) -> None:
    """Label cells 0, 1, ... with all the names, or with some if they would overlap."""
    places = spread_out(len(names), len(names) if len(names) <= MOST_NAMES else MOST_NAMES // 2)
    size = _font_size(len(names))
    axis.set_ticks(places, [plain(names[place]) for place in places], fontsize=size, **VERBATIM, **style)
    axis.set_tick_params(length=0 if len(places) == len(names) else 2)


def _font_size(n_names: int) -> int:
    if n_names <= 8:
        return 9
    return 8 if n_names <= MOST_NAMES // 2 else 7


def add_colorbar(ax: Axes, mappable: Any, label: str) -> Any:
    bar = ax.figure.colorbar(mappable, ax=ax, shrink=0.7, aspect=25, pad=0.02)
    bar.set_label(plain(label), **VERBATIM)
    bar.ax.spines["outline"].set_visible(False)
    return bar


def add_note(ax: Axes, text: str) -> None:
    """Say, in small type above the plot, what it leaves out."""
    ax.set_title(text, loc="right", fontsize=8, color="#666666", **VERBATIM)
