"""A value for each row, such as its label or its time, given as a sequence or as the name of a column."""

from typing import Any

import numpy as np
import polars as pl

from pca_gpu.core.arrays import to_dense, to_host
from pca_gpu.core.blocks import Block
from pca_gpu.sources.base import Source


class RowValues:
    """What the user gave for `option`, matched to the blocks of a source."""

    def __init__(self, option: str, given: Any, source: Source) -> None:
        self._option = option
        self._series = None if isinstance(given, str) else _as_series(option, given)
        self.name: str = given if self._series is None else self._series.name
        self._features = source.feature_names or ()
        self.is_carried = self._series is None and given in source.columns.unused
        if self._series is None and not self.is_carried and given not in self._features:
            others = ", ".join(map(repr, source.columns.unused[:10])) or "none"
            raise ValueError(
                f"The input has no column {given!r} to use as `{option}`. Its columns that are not features: {others}."
            )

    def of(self, block: Block) -> pl.Series:
        if self._series is not None:
            if block.rows.stop > len(self._series):
                self.check_length(block.rows.stop)
            return self._series[block.rows]
        if self.is_carried:
            return block.carried[self.name]
        column = self._features.index(self.name)
        return pl.Series(to_dense(to_host(block.values[:, column : column + 1]))[:, 0])

    def check_length(self, n_rows: int) -> None:
        if self._series is not None and len(self._series) != n_rows:
            raise ValueError(f"{self._option} has {len(self._series):,} values, but needs one for each row of X.")


def _as_series(option: str, given: Any) -> pl.Series:
    """From a list, an array or any library's series."""
    if isinstance(given, pl.Series):
        return given
    name = str(getattr(given, "name", None) or "")
    dtype = getattr(given, "dtype", None)
    if getattr(dtype, "tz", None):  # NumPy has no time zones
        return pl.Series(name, given)
    values = np.asarray(to_host(given))
    if values.ndim != 1:
        raise ValueError(f"{option} takes a column's name or one value for each row, not shape {values.shape}.")
    if values.dtype.kind == "M":  # polars knows only some of NumPy's units
        return pl.Series(name, values.astype("datetime64[us]"))
    if values.dtype.kind == "m":
        return pl.Series(name, values.astype("timedelta64[us]"))
    is_categorical = str(dtype) == "category"
    if values.dtype != object and not is_categorical:
        return pl.Series(name, values)
    gaps = given.isna() if hasattr(given, "isna") else [value is None or value != value for value in values]
    texts = [None if gap else str(value) for value, gap in zip(values, gaps, strict=True)]
    return pl.Series(name, texts, pl.Categorical if is_categorical else pl.String)
