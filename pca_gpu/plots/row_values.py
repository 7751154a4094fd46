"""A value for each row, such as its label or its time: from a sequence, a column, or a table that is matched by id."""

import os
import re
from typing import Any

import numpy as np
import polars as pl

from pca_gpu._util.extras import require
from pca_gpu._util.paths import as_path
from pca_gpu.core.arrays import Block, to_dense, to_host
from pca_gpu.sources.base import Source
from pca_gpu.sources.files.delimited.dialect import find_dialect
from pca_gpu.sources.files.delimited.text import TextFile
from pca_gpu.sources.files.formats.h5ad import CELL_NAMES, H5adFile
from pca_gpu.sources.files.paths import format_of
from pca_gpu.sources.read_options import listing
from pca_gpu.sources.reading import read
from pca_gpu.sources.recognise import is_anndata, is_frame, is_from
from pca_gpu.sources.tables.columns import id_columns

MOST_TABLE_BYTES = 2**28  # of a text file of labels, which is read whole


class RowValues:
    """What the user gave for `option`, matched to the blocks of the source that `X` was opened as."""

    def __init__(self, option: str, given: Any, X: Any, source: Source) -> None:
        self._option = option
        self._features = source.feature_names or ()
        self.is_carried = isinstance(given, str) and given in source.columns.unused
        if isinstance(given, str) and not self.is_carried:
            annotations = _annotations(X, source)
            if given in annotations:
                given = annotations[given]
            elif given not in self._features:
                raise ValueError(
                    f"The input has no column {given!r} to use as `{option}`. "
                    f"Its columns that are not features: {listing([*source.columns.unused, *annotations]) or 'none'}."
                )
        self._series = None if isinstance(given, str) else _as_series(option, given)
        self.name: str = given if self._series is None else self._series.name

    def of(self, block: Block) -> pl.Series:
        if self._series is not None:
            if block.rows.stop > len(self._series):
                self.finish(block.rows.stop)
            return self._series[block.rows]
        if self.is_carried:
            return block.carried[self.name]
        column = self._features.index(self.name)
        return pl.Series(to_dense(to_host(block.values[:, column : column + 1]))[:, 0])

    def finish(self, n_rows: int) -> None:
        if self._series is not None and len(self._series) != n_rows:
            raise ValueError(f"{self._option} has {len(self._series):,} values, but needs one for each row of X.")


class LabelTable:
    """A column of a separate table, in which each row of the input finds its own value by its id."""

    def __init__(self, name: str, labels: Any, X: Any, source: Source) -> None:
        table = _as_table(labels)
        if not isinstance(name, str) or name not in table.columns:
            raise ValueError(f"`color` must name a column of the `labels`, which has {listing(table.columns)}.")
        index = X.obs_names if is_anndata(X) else X.index if is_from(X, "pandas") else None
        own = sorted(id_columns(source), key=lambda column: column != "IID")
        if not own and index is None:
            raise ValueError("The input has no ids to find in the `labels`. Give `color` a value for each row.")
        shared = [(mine, column) for mine in own for column in table.columns if _are_one_name(mine, column)]
        ids, self._key = shared[0] if shared else (own[0] if own else index, _first_key(table.drop(name)))
        self.ids = RowValues("labels", ids, X, source)
        pairs = table.select(key=_as_id(table[self._key]), value=table[name]).drop_nulls("key")
        self._pairs = pairs.unique(maintain_order=True)
        if len(repeated := self._pairs["key"].filter(self._pairs["key"].is_duplicated())):
            raise ValueError(f"In the `labels`, the {self._key} {repeated[0]!r} has more than one {name}. Keep one.")

    def look_up(self, ids: pl.Series) -> pl.Series:
        """The value for each id, or null if the table lacks it."""
        ids = _as_id(ids)
        if not ids.is_in(self._pairs["key"].implode()).any():
            raise ValueError(
                f"None of the input's ids ({self.ids.name or 'its index'}) is in the column {self._key!r} of the "
                f"`labels`, which has {listing(self._pairs['key'].head(3))}. Give the two columns of ids one name."
            )
        return ids.to_frame("key").join(self._pairs, "key", "left", maintain_order="left")["value"]


def _annotations(X: Any, source: Source) -> Any:
    """The ``obs`` of an AnnData object or of some files of one, as a pandas frame; for other input, nothing."""
    if is_anndata(X):
        return X.obs
    if CELL_NAMES not in source.columns.unused or not source.origin.paths:
        return {}
    parts = getattr(read(source.origin.paths, dataset=source.origin.options.dataset), "parts", [])
    frames = [part.annotations() for part in parts if isinstance(part, H5adFile)]
    return require("pandas", "anndata").concat(frames) if frames else {}


def _are_one_name(first: str, second: str) -> bool:
    return first.strip("# ").lower() == second.strip("# ").lower()


def _as_id(column: pl.Series) -> pl.Series:
    return column.cast(pl.String).str.strip_chars()


def _first_key(table: pl.DataFrame) -> str:
    """The first column that tells the rows apart, other than the row numbers that pandas and R write unasked."""
    for column in table.unique():
        are_row_numbers = not column.name and column.cast(pl.Int64, strict=False).sort().diff()[1:].eq_missing(1).all()
        if column.is_unique().all() and not are_row_numbers:
            return column.name
    raise ValueError("The `labels` need a column of ids, in which no value comes twice.")


def _as_table(labels: Any) -> pl.DataFrame:
    """The table in any library's frame, a Parquet file, or a text file with a header, whose cells stay text."""
    if is_from(labels, "pandas"):
        labels = labels if is_from(labels.index, "pandas.RangeIndex") else labels.reset_index()
        return pl.DataFrame([_as_series("labels", labels[name]).alias(str(name)) for name in labels])
    if is_frame(labels):
        return pl.DataFrame(labels)
    if not isinstance(labels, str | os.PathLike):
        raise TypeError(f"`labels` takes a data frame or a path, not a {type(labels).__name__}.")
    path = as_path(labels)
    if format_of(path) == "parquet":
        with path.open("rb") as file:
            return pl.read_parquet(file)
    text = TextFile(path)
    whole = next(text.chunks(MOST_TABLE_BYTES), None)
    if whole is None or not whole.is_last:
        raise ValueError(f"{path} is empty, or over {MOST_TABLE_BYTES >> 20} MB. Pass its labels as a data frame.")
    has_separator = re.match(rb"[^\n]*[,;|\t]", whole.data)  # among words alone, spaces would not be taken for one
    dialect = find_dialect(text, whole, None if has_separator else " ")
    header, *rows = (record.cells for record in dialect.records(text, whole))
    places = {name.strip(): header.index(name) for name in header}
    cells = {name: [row[place] if place < len(row) else None for row in rows] for name, place in places.items()}
    return pl.DataFrame(cells, dict.fromkeys(cells, pl.String))


def _as_series(option: str, given: Any) -> pl.Series:
    """A list, an array or any library's series as a polars series."""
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
