"""The forms that results take: files, tables with the labels of their rows, and arrays in an N-D input's shape."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pca_gpu._util.paths import StorageOptions, StrPath
from pca_gpu.analysis.diagnostics import COLUMNS, diagnosed_blocks
from pca_gpu.analysis.tables import component_names
from pca_gpu.core.arrays import Block, Floats, float_dtype
from pca_gpu.core.grid import UNCOUNTED, Grid, component_grid
from pca_gpu.core.options import Options
from pca_gpu.estimator.fitted import FittedState, FittedView, view_of
from pca_gpu.estimator.schema import Schema
from pca_gpu.passes.apply import Application
from pca_gpu.passes.row_maps import Reconstruction, Scores
from pca_gpu.sinks.layout import Layout, checked_dtype
from pca_gpu.sinks.writing import Output
from pca_gpu.sources import named_paths, with_storage_options
from pca_gpu.sources.base import Carrier, Partitioned, Source, selected
from pca_gpu.sources.engines import UnnamedColumns
from pca_gpu.sources.memory.array import ArraySource
from pca_gpu.sources.recognise import column_names, is_anndata, is_frame, is_from
from pca_gpu.sources.wrappers import Wrapper

if TYPE_CHECKING:
    import polars as pl


class FileMethods(FittedState):
    """The methods of `PCA` that stream results to files."""

    def transform_to(
        self,
        X: Any,
        out: StrPath,
        *,
        dtype: Any = None,
        unit_length: bool = False,
        unshrink: bool = False,
        diagnostics: bool = False,
        alpha: float = 0.01,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> list[Path]:
        """Stream the scores of `X` to a file, beside the columns of `X` that are not features.

        Parameters
        ----------
        X : anything that `transform` takes
        out : path or URL
            A .npy, .nc, .csv, .tsv or .parquet file. For one file per input file, a folder ("scores/") or a pattern
            ("scores/{name}.npy"). An earlier output is replaced only once the new one is whole.
        dtype : {"float16", "float32", "float64"}, optional
            By default, that of `transform`. A score that it cannot hold is an error.
        unit_length : bool
            Scale each row of scores to length 1, so that their dot products are cosines. Scores of 0 stay so.
        unshrink : bool
            Undo the shrinkage of new rows' scores, which is large if the fit had far more features than rows.
        diagnostics : bool
            Add the columns t2, spe, t2_alarm and spe_alarm, as in `diagnose`.
        alpha : float
            The false-alarm rate of each alarm.
        overwrite : bool
            Replace an existing file even though `X` is lazy (a polars query, a Dask collection, an iterator), so that
            the file may be one that `X` reads. A file that is known to be an input is never replaced.
        storage_options : dict, optional
            If `X` or `out` is a URL, the arguments of its fsspec file system.

        Returns
        -------
        list of Path
            The files written.

        Examples
        --------
        >>> import numpy as np
        >>> from pca_gpu import PCA
        >>> X = [[0, 0], [3, 4], [6, 8]]
        >>> (path,) = PCA(1).fit(X).transform_to(X, "scores.npy", dtype="float16")
        >>> np.load(path).ravel()
        array([-5.,  0.,  5.], dtype=float16)
        """
        X = with_storage_options(X, storage_options)
        source = self._rows(X)
        if is_frame(X) and not set(self._schema.unused_columns).isdisjoint(column_names(X)):
            source = as_table(view_of(self), X, source)
        source = with_index(X, source)
        names = tuple(component_names(self.n_components_))
        layout = Layout(names, _dtype(dtype, source), source.columns.vector, columns=component_grid(len(names)))
        scores = Scores(self._model, self.whiten, unit_length=unit_length, unshrink=unshrink)
        results: Callable[[Source], Iterator[Block]] = Application(scores, without_bar(self._options())).to_blocks
        if diagnostics:
            layout = replace(layout, trailing=COLUMNS)
            results = partial(diagnosed_blocks, view_of(self), scores, without_bar(self._options()), alpha)
        return Output(layout, results, self.progress, overwrite, storage_options).write(source, out, named_paths(X))

    def inverse_transform_to(
        self,
        X: Any,
        out: StrPath,
        *,
        dtype: Any = None,
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> list[Path]:
        """Stream the rows that the scores `X` stand for to a file, under the features' names.

        Parameters
        ----------
        X : anything that `inverse_transform` takes
            Such as a file that `transform_to` wrote. Its columns other than the scores are carried to the output.
        out, dtype, overwrite, storage_options
            As in `transform_to`.

        Returns
        -------
        list of Path
            The files written.

        Examples
        --------
        >>> import numpy as np
        >>> from pca_gpu import PCA
        >>> pca = PCA(1).fit([[0, 0], [3, 4], [6, 8]])
        >>> (path,) = pca.inverse_transform_to([[10]], "rows.npy")
        >>> np.load(path)
        array([[ 9., 12.]])
        """
        X = with_storage_options(X, storage_options)
        source = self._stored_scores(X)
        layout = row_layout(self._schema, source, dtype)
        results = Application(Reconstruction(self._model, self.whiten), without_bar(self._options())).to_blocks
        return Output(layout, results, self.progress, overwrite, storage_options).write(source, out, named_paths(X))

    def _stored_scores(self, X: Any) -> Source:
        """Scores as `transform_to` writes them. Columns PC1, PC2, ... count before a carried column of vectors."""
        source, names = self._score_source(X), component_names(self.n_components_ + 1)
        columns = {*(source.feature_names or ()), *source.columns.unused}
        if names[-1] in columns:
            raise ValueError(
                f"The scores have a column {names[-1]}, but this PCA has {len(names) - 1} components. "
                "Use the model that wrote them, with as many components."
            )
        return self._scores(selected(source, names[:-1]) if names[0] in columns else source)


def _dtype(chosen: Any, source: Source) -> Any:
    return float_dtype(source.dtype) if chosen is None else checked_dtype(chosen)


def row_layout(schema: Schema, source: Source, dtype: Any) -> Layout:
    """The layout of a file that holds rows of features."""
    vector_column = None if schema.feature_names else schema.vector_column or source.columns.vector
    return Layout(schema.labels, _dtype(dtype, source), vector_column, columns=schema.axes)


def without_bar(options: Options) -> Options:
    """The options for one file of an output, which shows one progress bar for all of its files."""
    return replace(options, progress=False)


def as_table(fitted: FittedView, frame: Any, source: Source) -> Source:
    """A bare frame's source again, through `read`, which alone carries its other columns and knows their types."""
    from pca_gpu.sources.reading import read

    return fitted.rows(read(frame, columns=source.feature_names)) if source.feature_names else source


def wants_pandas(pca: object) -> bool:
    return getattr(pca, "_sklearn_output_config", {}).get("transform") == "pandas"


def as_output(pca: object, table: "pl.DataFrame") -> Any:
    """The table in the library that `set_output` chose. In pandas, its first column becomes the index."""
    return table.to_pandas().set_index(table.columns[0]) if wants_pandas(pca) else table


def _indexed(given: Any) -> Any:
    """The pandas frame whose index labels the rows of an input, if there is one."""
    frame = given.obs if is_anndata(given) else given
    return frame if is_from(frame, "pandas.DataFrame") else None


def with_index(given: Any, source: Source) -> Source:
    """The source of a bare frame or an AnnData, able to carry its index to a file, unless that only numbers rows."""
    frame = _indexed(given)
    if frame is None or source.columns.names:  # `read` has opened it, and carries its index
        return source
    index = frame.index
    if is_anndata(given):
        index = index.rename("obs_names")  # as for an .h5ad file
        are_numbers = all(name == str(number) for number, name in enumerate(index))
    else:
        are_numbers = index.name is None and index.dtype.kind in "iu"
    if are_numbers:
        return source
    import polars as pl

    from pca_gpu.sources.tables.frames import index_table

    labels = index_table(frame.iloc[:, :0].set_axis(index))
    if labels is None:
        return source
    # A text file has no room for these types, and the index is written unasked, so it must not cause an error.
    awkward = [column for column in labels if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration)]
    texts = [pl.Series(column.name, list(map(str, column.to_list()))) for column in awkward]
    return _Labelled(source, labels.with_columns(texts))


class _Labelled(Wrapper, Carrier):
    """A source that carries a table of labels, with a line for each of its rows."""

    def __init__(self, inner: Source, labels: Any) -> None:
        super().__init__(inner)
        self._labels = labels
        self.columns = replace(inner.columns, unused=tuple(labels.columns))
        self.carried_columns = labels.clear()

    def carrying(self) -> Source:
        return self

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return (replace(block, carried=self._labels[block.rows]) for block in self._inner.blocks(max_rows))


class RowLabels:
    """The labels of an input's rows: a pandas index, or the ids that pass by while `source` is read."""

    def __init__(self, given: Any, source: Source) -> None:
        self.source = source
        self._frame = _indexed(given)
        if isinstance(source, Carrier) and not isinstance(source, Partitioned) and source.columns.unused:
            from pca_gpu.sources.tables.columns import id_columns

            if names := id_columns(source):
                self.source = _Identified(source, names)

    def beside(self, pca: object, table: "pl.DataFrame", rows: np.ndarray | None = None) -> Any:
        """The table, which has a line for each row or for each of these `rows`, with their labels."""
        if wants_pandas(pca):
            return self._in_pandas(table, rows)
        if (ids := self._ids(rows)) is None:
            return table
        return table.hstack(ids.rename(lambda name: f"{name}_input" if name in table.columns else name))

    def _in_pandas(self, table: "pl.DataFrame", rows: np.ndarray | None) -> Any:
        result = table.to_pandas()
        # Without a type that allows for a missing alarm, pandas would hold Python objects.
        result = result.astype({column.name: "boolean" for column in table if column.has_nulls()})
        if self._frame is not None:
            result.index = self._frame.index if rows is None else self._frame.index[rows]
        elif (ids := self._ids(rows)) is not None:
            result.index = ids.to_pandas().set_index(ids.columns).index
        return result

    def _ids(self, rows: np.ndarray | None) -> "pl.DataFrame | None":
        ids: pl.DataFrame | None = None
        if isinstance(self.source, _Identified):
            ids = self.source.ids()
        elif self._frame is not None:
            from pca_gpu.sources.tables.frames import index_table

            ids = index_table(self._frame)
        return ids if ids is None or rows is None else ids[rows]


class _Identified(Wrapper):
    """A table that keeps the ids of the rows that it has given."""

    def __init__(self, table: Carrier, names: list[str]) -> None:
        super().__init__(table.carrying_only(names))
        self._names = names
        self._seen: list[pl.DataFrame] = []

    def blocks(self, max_rows: int) -> Iterator[Block]:
        assert isinstance(self._inner, Carrier)
        self._seen = [self._inner.carried_columns[self._names]]
        for block in self._inner.blocks(max_rows):
            self._seen.append(block.carried[self._names])
            yield block

    def ids(self) -> "pl.DataFrame":
        import polars as pl

        return pl.concat(self._seen)


def as_maps(fitted: FittedView, loadings: Floats, kind: str) -> Any:
    """A map for each column of loadings, or a row for each if the features have no axes."""
    values, grid = map_cells(fitted, loadings.T, kind)
    return _in_shape(values, component_grid(len(values)), grid, grid.is_labelled) if grid else values


def write_maps(fitted: FittedView, loadings: Floats, out: StrPath, kind: str = "weights") -> list[Path]:
    """Write a map for each row of loadings, as `as_maps` gives them."""
    values, grid = map_cells(fitted, loadings, kind)
    source = ArraySource(values)
    source.sample_grid = component_grid(len(values))
    layout = Layout(fitted.schema.labels, source.dtype, columns=grid)
    return Output(layout, lambda rows: rows.blocks(len(values))).write(source, out)


def map_cells(fitted: FittedView, loadings: Floats, kind: str) -> tuple[Floats, Grid | None]:
    """Rows of loadings with NaN where they are not known, and their grid. Only covariances keep the data's units."""
    model, grid = fitted.model, fitted.schema.grid
    is_known = model.used
    if kind in ("covariances", "correlations") and model.feature_weight is not None:
        is_known = is_known & (model.feature_weight > 0)
    if grid:
        is_in_own_units = kind == "covariances" and "units" in grid.attrs and not model.preprocessing
        attrs = {"units": grid.attrs["units"]} if is_in_own_units else {}
        grid = replace(grid, name="maps", attrs=attrs, axes=(), n_whole_axes=0)
    return np.where(is_known, loadings, np.nan), grid


def shaped_scores(scores: Any, source: Source, n_components: int) -> Any:
    """The scores in the shape of the input's samples, with the components as the last axis."""
    if isinstance(scores, UnnamedColumns):
        return scores.named(component_names(n_components))
    samples = source.sample_grid
    if samples is None or (len(samples.dims) == 1 and not samples.is_labelled):
        return scores
    return _in_shape(scores, samples, component_grid(n_components), samples.is_labelled)


def shaped_rows(rows: Any, source: Source, schema: Schema) -> Any:
    """Rows of features, one for each of the source's samples, with their axes in the order of the fitted input."""
    if isinstance(rows, UnnamedColumns):
        return rows.named(schema.labels)
    features = schema.grid
    if features is None:
        return rows
    samples = source.sample_grid or Grid(UNCOUNTED.dims, (rows.shape[0],))
    shaped = _in_shape(rows, samples, features, features.is_labelled)
    order = features.axis_order(len(samples.dims))
    if is_from(shaped, "xarray"):
        return shaped.transpose(*(shaped.dims[axis] for axis in order))
    return shaped.permute(*order) if is_from(shaped, "torch") else shaped.transpose(*order)


def _in_shape(matrix: Any, rows: Grid, columns: Grid, is_labelled: bool) -> Any:
    rows = rows.apart_from(columns)
    values = matrix.reshape(rows.shape + columns.shape)
    if not is_labelled or is_from(values, "torch"):  # xarray cannot hold a tensor
        return values
    from pca_gpu.sources.cubes.labels import coordinates, xarray

    coords = coordinates(rows) | coordinates(columns)
    return xarray().DataArray(values, coords, rows.dims + columns.dims, columns.name, dict(columns.attrs))
