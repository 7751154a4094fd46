"""A label for each row, kept as numbers, and the colours that stand for them."""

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
from pca_gpu.plots.row_values import LookedUp, RowValues
from pca_gpu.sources.base import Source

# Paler colours, for the classes after the tenth.
PALE = ("#99BBFF", "#FFAABB", "#99DD88", "#EEDD88", "#AA88DD", "#FFBB77", "#997700", "#AAEEDD", "#CC9988", "#444444")
CLASS_COLORS = to_rgba_array([*PALETTE, *PALE])[:, :3]
MOST_NUMERIC_CLASSES = 10  # numbers with more values than this are taken for amounts
MOST_LEGEND_LINES = 16  # in one column
MOST_LEVELS = 10_000  # distinct labels that get a code, which bounds the memory
OTHER = -1  # the code of any label after those
MISSING = -2
COLORED_QUANTILES = 0.005, 0.995  # the ends of a colour bar, so that a few extremes do not use it up


class Colouring:
    """The labels that colour the rows. They are kept both as classes and as amounts, until the last tells which."""

    def __init__(self, X: Any, source: Source, color: Any, categorical: bool | None, labels: Any) -> None:
        self.values = RowValues("color", color, X, source) if labels is None else LookedUp(color, labels, X, source)
        self.name = self.values.name
        self.categorical = categorical  # None lets the labels decide
        self.levels: dict[str, int] = {}
        self.numeric = True
        self.dates = False

    def encode(self, column: pl.Series) -> tuple[np.ndarray, Floats]:
        """Each label's code and its value as a number."""
        if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary):
            raise ValueError(f"Cannot colour by {self.name!r}, which holds {column.dtype}. Choose text or numbers.")
        if self.categorical is None and column.dtype in (pl.Categorical, pl.Enum):
            self.categorical = True
        column = column.fill_nan(None) if column.dtype.is_float() else column
        column = column.dt.total_seconds() if column.dtype == pl.Duration else column
        text = column.cast(pl.String).replace("", None)
        self.dates = column.dtype in (pl.Date, pl.Datetime)
        if self.dates:
            numbers = date2num(column.to_numpy())
        else:  # a text file carries numbers as text
            parsed = (column if column.dtype.is_numeric() else text).cast(pl.Float64, strict=False)
            unread = text.filter(parsed.is_null()).drop_nulls()
            self.numeric &= unread.str.to_lowercase().is_in(["na", "n/a", "null"]).all()
            numbers = parsed.to_numpy()
        if (room := MOST_LEVELS - len(self.levels)) > 0:
            fresh = text.drop_nulls().unique(maintain_order=True)
            for level in fresh.filter(~fresh.is_in(list(self.levels))).head(room):
                self.levels[level] = len(self.levels)
        codes = text.replace_strict(self.levels, default=OTHER, return_dtype=pl.Int32).to_numpy()
        return np.where(text.is_null().to_numpy(), MISSING, codes).astype(np.int32), numbers

    def paint(self, ax: Axes, codes: np.ndarray, numbers: Floats) -> Floats:
        """Each row's colour, with a legend or a colour bar on `ax`."""
        has_many = len(self.levels) > MOST_NUMERIC_CLASSES
        are_amounts = has_many if self.categorical is None else not self.categorical
        if self.categorical is False and not self.numeric:
            raise ValueError("The labels are not all numbers, so they cannot have a colour bar. Leave out categorical.")
        if are_amounts and self.numeric and np.isfinite(numbers).any():
            return self._paint_amounts(ax, numbers)
        names = list(self.levels)
        counts = np.bincount(codes[codes >= 0], minlength=len(names))
        shown = [code for code in np.argsort(-counts, kind="stable")[: len(CLASS_COLORS)] if counts[code]]
        shown.sort(key=lambda code: names[code])
        if self.numeric:
            shown.sort(key=lambda code: np.nan_to_num(numbers[np.argmax(codes == code)]))
        table = np.tile(to_rgb(GREY), (len(names) + 2, 1))  # the last two serve OTHER and MISSING
        table[shown] = CLASS_COLORS[: len(shown)]
        entries = [(names[code], table[code]) for code in shown]
        rest = {"other": ~np.isin(codes, [*shown, MISSING]), "missing": codes == MISSING}
        if greys := [word for word, rows in rest.items() if rows.any()]:
            entries.append((" or ".join(greys), table[-1]))
        _add_legend(ax, self.name, entries)
        return table[codes]

    def _paint_amounts(self, ax: Axes, numbers: Floats) -> Floats:
        known = np.isfinite(numbers)
        scale = ScalarMappable(Normalize(*np.quantile(numbers[known], COLORED_QUANTILES)), "viridis")
        bar = add_colorbar(ax, scale, self.name)
        if self.dates:
            bar.locator = AutoDateLocator()
            bar.formatter = ConciseDateFormatter(bar.locator)
        return np.where(known[:, None], scale.to_rgba(numbers)[:, :3], to_rgb(GREY))


def colouring_for(X: Any, source: Source, color: Any, categorical: bool | None, labels: Any) -> Colouring | None:
    return None if color is None and labels is None else Colouring(X, source, color, categorical, labels)


def _add_legend(ax: Axes, title: str, entries: list[tuple[str, Any]]) -> None:
    if not entries:
        return
    handles = [Line2D([], [], linestyle="", marker="o", color=color) for _, color in entries]
    place = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    legend = ax.legend(
        handles,
        ["-"] * len(entries),
        title=plain(title),
        frameon=False,
        fontsize=8,
        ncols=1 if len(entries) <= MOST_LEGEND_LINES else 2,
        columnspacing=0.5,
        handletextpad=0,
        alignment="left",
        **place,
    )  # type: ignore[call-overload]
    legend.get_title().set(fontsize=9, **VERBATIM)
    for text, (name, _) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=plain(name), **VERBATIM)  # set late: matplotlib hides a label that starts with an underscore
