"""T², SPE and alarms along the rows or along time, gathered in a bounded number of bins."""

import re
from datetime import UTC, datetime, tzinfo
from typing import Any

import numpy as np
import polars as pl

from pca_gpu.core.arrays import Block, Floats
from pca_gpu.plots.row_values import RowValues
from pca_gpu.sources.base import Source

MEASURES = ("t2", "spe")
MOST_BINS = 2000  # more than a chart has pixels across
_TIME_NAMES = re.compile(r"time|timestamp|date|datetime", re.IGNORECASE)
_YEAR_FIRST = r"^\d{4}[-/]"  # in any other order, days and months cannot be told apart
_WITH_OFFSET = r":\d\d(\.\d+)? ?(Z|[+-]\d\d(:?\d\d)?)$"
# How each kind of column of two bins combines. The kind is the last word of the column's name.
_COMBINE = {"min": np.minimum, "max": np.maximum, "sum": np.add}

Columns = dict[str, Any]  # arrays, each with an entry for each row or bin


def rows_of(columns: Columns, places: Any) -> Columns:
    return {name: column[places] for name, column in columns.items()}


def has_alarm(measures: Columns) -> Any:
    return measures["t2_alarm"] | measures["spe_alarm"]


class Bins(dict[str, Any]):
    """Columns of the totals and extremes of the rows in each interval of places. Rows may come in any order.

    A bin holds one place, a row number or a time, until there are too many. Then the intervals double in width.
    """

    width = 0.0

    def add(self, places: Floats, measures: Columns) -> None:
        rows: Columns = {"place_min": places, "place_max": places, "rows_sum": np.ones(len(places), np.int64)}
        rows["alarms_sum"] = has_alarm(measures)
        for name in MEASURES:
            values = np.fmin(measures[name], np.inf)  # NaN is a value that overflowed
            rows |= {f"{name}_min": values, f"{name}_max": values, f"{name}_sum": values}
            rows[f"{name}_alarms_sum"] = measures[f"{name}_alarm"]
        bins = self._grouped(rows)
        self.update(self._grouped({name: np.append(self.get(name, []), bins[name]) for name in bins}))
        while len(self["rows_sum"]) > MOST_BINS:
            typical_step = np.median(np.diff(self["place_min"]))
            least_width = typical_step * len(self["rows_sum"]) / MOST_BINS
            # A power of two, so that each new interval is made of whole old ones.
            self.width = max(2 * self.width, 2 ** np.floor(np.log2(least_width)))
            self.update(self._grouped(self))

    def _grouped(self, bins: Columns) -> Columns:
        keys = np.floor(bins["place_min"] / self.width) if self.width else bins["place_min"]
        order = slice(None) if (keys[1:] >= keys[:-1]).all() else np.argsort(keys)
        keys = keys[order]
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        with np.errstate(over="ignore"):
            return {name: _COMBINE[name[-3:]].reduceat(column[order], starts) for name, column in bins.items()}


class Timeline:
    """`Bins` by time, if the rows have times, and otherwise by row number. A date's place is in seconds since 1970.

    Where no `time` is given, it is a column named for it, or an index or first column of dates, if that can be read.
    """

    def __init__(self, X: Any, source: Source, time: Any) -> None:
        self._is_guess = time is None
        given = _likely_time(X, source) if time is None else time
        self.time = None if given is None or given is False else RowValues("time", given, X, source)
        self.zone: tzinfo | None = None  # set if the times are dates
        self._zone_name = ""
        self._n_rows = 0
        self._by_row = Bins()
        self._by_time = Bins()

    @property
    def bins(self) -> Bins:
        return self._by_time if self.time else self._by_row

    @property
    def is_carried(self) -> bool:
        return self.time is not None and self.time.is_carried

    @property
    def title(self) -> str:
        if not self.time:
            return "Row"
        return (self.time.name or "Time") + (f" ({self._zone_name})" if self._zone_name else "")

    def add(self, block: Block, measures: Columns) -> Floats:
        """Take in the rows that were measured, and give the time of every row, or NaN."""
        measured = ~np.isnan(measures["t2"])
        self._n_rows += len(block)
        times = self._times(block, measured)
        if measured.any():
            rows = slice(None) if measured.all() else measured
            measures = rows_of(measures, rows)
            if self.time:
                self._by_time.add(times[rows], measures)
            if not self.time or self._is_guess:
                self._by_row.add(np.arange(block.start, block.rows.stop, dtype=np.float64)[rows], measures)
        return times

    def finish(self) -> None:
        if self.time:
            self.time.finish(self._n_rows)
        if not self.bins:
            raise ValueError("The input has no complete rows to show.")

    def describe(self, place: float) -> str:
        """A place in words, as in "row 1,200" or "2025-03-01 14:30"."""
        if not self.time:
            return f"row {place:,.0f}"
        if not self.zone:
            return f"{self.time.name or 'time'} {place:,.12g}"
        moment = datetime.fromtimestamp(place, self.zone).replace(tzinfo=None).isoformat(" ", "seconds")
        return f"{moment.removesuffix(' 00:00:00').removesuffix(':00')} {self._zone_name}".strip()

    def _times(self, block: Block, measured: np.ndarray) -> Floats:
        if not self.time:
            return np.broadcast_to(np.nan, len(block))
        column = self.time.of(block)
        times = self._as_numbers(column)
        unread = np.flatnonzero(measured & ~np.isfinite(times))
        if len(unread) and not self._is_guess:
            raise ValueError(
                f"Row {block.start + unread[0]} has the time {column[int(unread[0])]!r}. Each row needs a number or a "
                "date such as 2025-03-01 14:30. Without a time, the rows are shown in their own order."
            )
        is_unlikely = self._is_guess and not self.zone and not _TIME_NAMES.fullmatch(self.time.name.strip())
        if len(unread) or is_unlikely:
            self.time = self.zone = None
        return times

    def _as_numbers(self, column: pl.Series) -> Floats:
        if column.dtype in (pl.String, pl.Categorical, pl.Enum):  # a text file carries everything as text
            column = self._parsed(column.cast(pl.String).str.strip_chars())
        if column.dtype == pl.Date:
            column = column.cast(pl.Datetime)
        if isinstance(column.dtype, pl.Datetime):
            self.zone = getattr(column.max(), "tzinfo", None) or UTC
            self._zone_name = column.dtype.time_zone or ""
            return column.dt.epoch("us").to_numpy() / 1e6
        if column.dtype == pl.Duration:
            return column.dt.total_microseconds().to_numpy() / 1e6
        return column.cast(pl.Float64).to_numpy() if column.dtype.is_numeric() else np.full(len(column), np.nan)

    @staticmethod
    def _parsed(text: pl.Series) -> pl.Series:
        first = text.drop_nulls().head(1)
        if not first.str.contains(_YEAR_FIRST).any():
            return text.cast(pl.Float64, strict=False)
        text = text.str.replace(r"^(\d{4}-\d\d)$", "${1}-01")  # a month is placed at its first day
        zone = "UTC" if first.str.contains(_WITH_OFFSET).any() else None
        try:
            return text.str.to_datetime(time_zone=zone, strict=False)
        except pl.exceptions.ComputeError:  # no format fits
            return text


def _likely_time(X: Any, source: Source) -> Any:
    index = getattr(X, "index", None)
    if getattr(getattr(index, "dtype", None), "kind", None) == "M" and hasattr(index, "isna"):
        return index
    unused = source.columns.unused
    named = [name for name in unused if _TIME_NAMES.fullmatch(name.strip())]
    first = [name for name in source.columns.names[:1] if name in unused]
    return next(iter(named + first), None)
