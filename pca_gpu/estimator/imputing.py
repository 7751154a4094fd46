"""`PCA.impute`: a pass that fills gaps from a model, and hands every other cell on as it came."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from pca_gpu._util.paths import StorageOptions, StrPath
from pca_gpu.backends.base import Backend
from pca_gpu.core.arrays import Array, Block, Matrix, beside, namespace, to_dense
from pca_gpu.core.gap_rules import GapRule
from pca_gpu.core.options import Options
from pca_gpu.estimator.fitted import FittedState, view_of
from pca_gpu.estimator.outputs import as_table, row_layout, shaped_rows, with_index, without_bar
from pca_gpu.passes.apply import Application
from pca_gpu.passes.incomplete import IncompleteRows
from pca_gpu.passes.row_maps import RowMap, undo_steps
from pca_gpu.passes.rows import Rows
from pca_gpu.sinks.layout import Layout
from pca_gpu.sinks.writing import Output
from pca_gpu.sources import named_paths, with_storage_options
from pca_gpu.sources.base import Source
from pca_gpu.sources.files.concatenated import Concatenated, Files
from pca_gpu.sources.recognise import is_frame, is_from
from pca_gpu.sources.runs import BLOCK_BYTES
from pca_gpu.sources.wide_integers import EXACT_UP_TO, wide_columns


class Estimates(RowMap):
    """The map that gives each gap its mean, given the row's other cells. Those cells of the result are undefined."""

    measures_distances = False
    takes_empty_rows = True

    @property
    def n_columns(self) -> int:
        return len(self.model.mean)

    def takes_gaps(self, options: Options) -> bool:
        return True

    def write(self, backend: Backend, values: Matrix, out: Array, careful: bool) -> bool:
        out[...] = np.nan
        return False  # nothing has looked for the gaps yet

    def write_incomplete(self, backend: Backend, values: Matrix, out: Array, rule: GapRule) -> None:
        rows = IncompleteRows(self.model, backend, values)
        estimates = rows.in_data_units(rows.likeliest())
        undo_steps(self.model, estimates)
        if self.model.preprocessing and self.model.preprocessing.takes_counts:
            estimates = namespace(estimates).maximum(estimates, 0)
        out[...] = beside(out, estimates)


@dataclass(frozen=True)
class Imputation(Application):
    """The pass that writes `Estimates` into the gaps, and copies the other cells."""

    integer_columns: list[int]  # that come back only as floats, and so must not be too large for those

    def write(self, rows: Rows, stored: Block, out: Array) -> None:
        super().write(rows, stored, out)
        xp = namespace(out)
        given = beside(out, to_dense(stored.values))
        out[...] = xp.where(xp.isnan(given), out, given)
        if self.integer_columns and bool((xp.abs(out[:, self.integer_columns]) >= EXACT_UP_TO).any()):
            raise ValueError(
                "The input has integers beyond 2^53, which would lose digits in an array of floats. Subtract each "
                "such column's smallest value from it, or pass a data frame or a table, and write .parquet or .csv."
            )


class ImputingMethods(FittedState):
    """The method of `PCA` that fills gaps."""

    def impute(
        self,
        X: Any,
        out: StrPath | None = None,
        *,
        dtype: Any = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Any:
        """Fill each gap of `X` with its mean under the model, given the other cells of its row.

        Every other cell comes back unchanged. A row with no cell gets the means, and the gaps of `empty_columns_` stay.
        This does not depend on `missing`.

        Parameters
        ----------
        X : anything that `transform` takes
        out : path or URL, optional
            Stream the rows to this file, beside the columns of `X` that are not features.
        dtype, overwrite, storage_options
            With `out`, as in `transform_to`.

        Returns
        -------
        array, data frame or list of Path
            A pandas or polars frame for one of those, and otherwise the kind of array that `inverse_transform` gives.
            With `out`, the files written.

        Examples
        --------
        >>> from pca_gpu import PCA
        >>> pca = PCA(1).fit([[0, 0], [3, 4], [6, 8]])
        >>> pca.impute([[9, float("nan")], [1, 1]]).round(3)
        array([[ 9., 12.],
               [ 1.,  1.]])
        """
        X = with_storage_options(X, storage_options)
        source = self._rows(X)
        if out is not None:
            if is_frame(X):
                source = as_table(view_of(self), X, source)
            layout = row_layout(self._schema, source, dtype)
            rounded = []
            if dtype is None:
                layout = _with_stored_types(layout, source)
                rounded = [place for place in _integer_columns(source) if layout.names[place] not in layout.copied]
            results = self._imputation(without_bar(self._options()), rounded).to_blocks
            output = Output(layout, results, self.progress, overwrite, storage_options)
            return output.write(with_index(X, source), out, named_paths(X))
        if dtype is not None:
            raise ValueError("dtype is that of a file. Pass out too, or convert the result.")
        if is_from(X, "pandas", "polars") and type(X).__name__ != "LazyFrame":
            rounded = _integer_columns(source) if source.columns.vector else []
            return _in_frame(X, self._imputation(self._options(), rounded).to_array(source), source)
        integers = _integer_columns(as_table(view_of(self), X, source) if is_frame(X) else source)
        return shaped_rows(self._imputation(self._options(), integers).to_array(source), source, self._schema)

    def _imputation(self, options: Options, integer_columns: list[int]) -> Imputation:
        preprocessing = self._model.preprocessing
        if preprocessing and preprocessing.normalize is not None:
            raise ValueError(
                "This model normalises each row by a total or a length that its gaps hide, so it cannot fill them. "
                "Fit one without normalize."
            )
        return Imputation(Estimates(self._model), replace(options, missing="pairwise"), integer_columns)


def _integer_columns(source: Source) -> list[int]:
    """The features that are stored as 64-bit integers."""
    parts = source.parts if isinstance(source, Concatenated) else [source]
    return sorted({*wide_columns(source), *(place for part in parts for place in getattr(part, "integer_columns", ()))})


def _with_stored_types(layout: Layout, source: Source) -> Layout:
    """The layout in which a table's columns keep their types, but for whole numbers whose gaps take a fraction."""
    tables: list[Any] = source.parts if isinstance(source, Files) else []
    if not source.columns.names or not tables or any(table.features != layout.names for table in tables):
        return layout
    import polars as pl

    schemas = {tuple(map(table.stored_type, layout.names)) for table in tables}
    frames = [pl.DataFrame(schema=dict(zip(layout.names, types, strict=True))) for types in schemas]
    schema = pl.concat(frames, how="vertical_relaxed").schema
    usual = pl.Series(np.empty(0, layout.dtype)).dtype
    types = {name: dtype for name, dtype in schema.items() if dtype != usual}
    places = [place for place, dtype in enumerate(schema.values()) if not dtype.is_float()]
    is_whole = np.ones(len(places), bool)
    is_wide = np.zeros(len(places), bool)
    if places:  # a file's types are fixed before its first row, so this takes a pass
        for block in source.blocks(max(1, int(BLOCK_BYTES / source.row_bytes))):
            values = block.values[:, places].astype(np.float64)
            is_whole &= (values == np.rint(values)).all(axis=0)
            is_wide |= (np.abs(values) >= EXACT_UP_TO).any(axis=0)
    names = [layout.names[place] for place in places]
    for name in compress(names, is_wide | ~is_whole):
        del types[name]
    return replace(layout, types=types, copied=tuple(compress(names, is_wide)))


def _in_frame(frame: Any, rows: Array, source: Source) -> Any:
    """A copy of the frame with these features. A column that had no gap keeps its dtype."""
    if source.columns.vector is not None:
        return _with_columns(frame, {source.columns.vector: rows})
    names = source.feature_names or [name for name in frame.columns if name not in source.columns.unused]
    changed = {}
    for name, column in zip(names, rows.T, strict=True):
        has_nulls = is_from(frame, "pandas") and frame[name].hasnans
        given = frame[name].to_numpy(na_value=np.nan) if has_nulls else frame[name].to_numpy()
        if np.array_equal(given.astype(column.dtype), column, equal_nan=True):
            continue
        if np.nanmax(np.abs(column)) >= EXACT_UP_TO and (integers := _filled_integers(frame[name], column)) is not None:
            changed[name] = integers
        else:
            changed[name] = column.astype(given.dtype if given.dtype.kind == "f" else column.dtype)
    return _with_columns(frame, changed)


def _filled_integers(given: Any, estimates: Array) -> Any:
    """A frame's column of integers with the nearest ones in its gaps. None if it holds anything else."""
    if is_from(given, "polars"):
        import polars as pl

        is_integer = given.dtype.is_integer()
        return given.fill_null(pl.Series(estimates).round().cast(given.dtype, strict=False)) if is_integer else None
    from pandas.api.types import infer_dtype

    if infer_dtype(given) != "integer":
        return None
    gaps = given.isna().to_numpy()
    filled = given.array.copy()
    filled[gaps] = [round(estimate) for estimate in estimates[gaps].tolist()]
    return filled


def _with_columns(frame: Any, columns: dict[Any, Array]) -> Any:
    if is_from(frame, "polars"):
        import polars as pl

        return frame.with_columns(pl.Series(name, values) for name, values in columns.items())
    frame = frame.copy()
    for name, values in columns.items():
        frame[name] = values if values.ndim == 1 else list(values)
    return frame
