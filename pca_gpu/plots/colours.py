"""The colours that stand for the rows' labels, with their legend or colour bar."""

from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgb, to_rgba_array
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.lines import Line2D

from pca_gpu.core.arrays import Floats
from pca_gpu.plots.canvas import GREY, PALETTE, VERBATIM, add_colorbar, plain
from pca_gpu.plots.row_values import LabelTable, RowValues
from pca_gpu.sources.base import Source

# Paler colours, for the classes after the tenth.
PALE = ("#99BBFF", "#FFAABB", "#99DD88", "#EEDD88", "#AA88DD", "#FFBB77", "#997700", "#AAEEDD", "#CC9988", "#444444")
CLASS_COLORS = to_rgba_array([*PALETTE, *PALE])[:, :3]
MOST_NUMERIC_CLASSES = 10  # numbers with more values than this are taken for amounts
MOST_LEGEND_LINES = 16  # in one column
BESIDE_AXES: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "alignment": "left"}
TIGHT: dict[str, Any] = {"frameon": False, "fontsize": 8, "columnspacing": 0.5, "handletextpad": 0}
COLORED_QUANTILES = 0.005, 0.995  # the ends of a colour bar, so that a few extremes do not use it up


class Colouring:
    """The labels that colour the rows: classes, which get a legend, or amounts, which get a colour bar."""

    def __init__(self, X: Any, source: Source, color: Any, categorical: bool | None, labels: Any) -> None:
        self._table = None if labels is None else LabelTable(color, labels, X, source)
        self.values = self._table.ids if self._table else RowValues("color", color, X, source)
        self.name = color if self._table else self.values.name
        self.categorical = categorical  # None lets the labels decide

    def paint(self, ax: Axes, values: pl.Series) -> Floats:
        """The colours of some rows, given their `values`. The key is drawn on `ax`."""
        labels = self._table.look_up(values) if self._table else values
        if labels.dtype.is_nested() or labels.dtype in (pl.Object, pl.Binary):
            raise ValueError(f"Cannot colour by {self.name!r}, which holds {labels.dtype}. Choose text or numbers.")
        labels = labels.fill_nan(None) if labels.dtype.is_float() else labels
        labels = labels.dt.total_seconds() if labels.dtype == pl.Duration else labels
        texts = labels.cast(pl.String).replace("", None)
        numbers = _as_numbers(labels, texts)
        if self.categorical is False and numbers is None:
            raise ValueError("The labels are not all numbers, so they cannot have a colour bar. Leave out categorical.")
        are_classes = self.categorical
        if are_classes is None:
            are_few = texts.drop_nulls().n_unique() <= MOST_NUMERIC_CLASSES
            are_classes = are_few or labels.dtype in (pl.Categorical, pl.Enum)
        if are_classes or numbers is None or not np.isfinite(numbers).any():
            return self._paint_classes(ax, texts, numbers)

        is_known = np.isfinite(numbers)
        scale = ScalarMappable(Normalize(*np.quantile(numbers[is_known], COLORED_QUANTILES)), "viridis")
        bar = add_colorbar(ax, scale, self.name)
        if labels.dtype in (pl.Date, pl.Datetime):
            bar.locator = AutoDateLocator()
            bar.formatter = ConciseDateFormatter(bar.locator)
        return np.where(is_known[:, None], scale.to_rgba(numbers)[:, :3], to_rgb(GREY))

    def _paint_classes(self, ax: Axes, texts: pl.Series, numbers: Floats | None) -> Floats:
        """The commonest classes get colours, in the order of their numbers or names. The rest are grey."""
        rows = pl.DataFrame({"name": texts, "number": numbers}).drop_nulls("name")
        classes = rows.group_by("name").agg(pl.first("number"), pl.len())
        shown = classes.top_k(len(CLASS_COLORS), by=["len", "name"], reverse=[False, True]).sort("number", "name")
        names = shown["name"].to_list()
        colors = np.vstack([CLASS_COLORS[: len(names)], to_rgb(GREY)])
        rest = ["other"] * (len(classes) > len(names)) + ["missing"] * texts.has_nulls()
        _add_legend(ax, self.name, [*names, " or ".join(rest)] if rest else names, colors)
        return colors[texts.cast(pl.Enum(names), strict=False).to_physical().fill_null(len(names)).to_numpy()]


def colouring_for(X: Any, source: Source, color: Any, categorical: bool | None, labels: Any) -> Colouring | None:
    return None if color is None and labels is None else Colouring(X, source, color, categorical, labels)


def _as_numbers(labels: pl.Series, texts: pl.Series) -> Floats | None:
    """The labels as numbers, with NaN for those that are missing; None if any is a word."""
    if labels.dtype in (pl.Date, pl.Datetime):
        return date2num(labels.to_numpy())
    numbers = (labels if labels.dtype.is_numeric() else texts).cast(pl.Float64, strict=False)  # as from a text file
    words = texts.filter(numbers.is_null()).drop_nulls().unique()
    return numbers.to_numpy() if words.str.to_lowercase().is_in(["na", "n/a", "null"]).all() else None


def _add_legend(ax: Axes, title: str, names: list[str], colors: Floats) -> None:
    handles = [Line2D([], [], linestyle="", marker="o", color=color) for color in colors[: len(names)]]
    n_columns = 1 if len(names) <= MOST_LEGEND_LINES else 2
    legend = ax.legend(handles, ["-"] * len(names), title=plain(title), ncols=n_columns, **BESIDE_AXES, **TIGHT)
    legend.get_title().set(fontsize=9, **VERBATIM)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=plain(name), **VERBATIM)  # set late: matplotlib hides a label that starts with an underscore
