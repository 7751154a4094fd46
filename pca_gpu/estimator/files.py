"""The methods of `PCA` that write results to files."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pca_gpu._util.paths import StorageOptions, StrPath
from pca_gpu.analysis.diagnostics import COLUMNS, diagnosed_blocks
from pca_gpu.analysis.tables import component_names
from pca_gpu.core.arrays import float_dtype
from pca_gpu.core.blocks import Block
from pca_gpu.core.grid import component_grid
from pca_gpu.core.options import Options
from pca_gpu.estimator.fitted import FittedState, view_of
from pca_gpu.estimator.frames import with_index
from pca_gpu.passes.apply import Application
from pca_gpu.passes.row_maps import Reconstruction, Scores
from pca_gpu.sinks.layout import Layout, checked_dtype
from pca_gpu.sinks.writing import Output
from pca_gpu.sources import named_paths, with_storage_options
from pca_gpu.sources.base import Source, selected
from pca_gpu.sources.recognise import column_names, is_frame


class FileMethods(FittedState):
    progress: bool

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
            source = self._as_table(X, source)
        source = with_index(X, source)
        layout = Layout(tuple(component_names(self.n_components_)), _dtype(dtype, source), source.columns.vector)
        layout = replace(layout, columns=component_grid(self.n_components_))
        scores = Scores(self._model, self.whiten, unit_length=unit_length, unshrink=unshrink)
        results: Callable[[Source], Iterator[Block]] = Application(scores, self._quiet_options).to_blocks
        if diagnostics:
            layout = replace(layout, trailing=COLUMNS)
            results = partial(diagnosed_blocks, view_of(self), scores, self._quiet_options, alpha)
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
        layout = self._row_layout(source, dtype)
        results = Application(Reconstruction(self._model, self.whiten), self._quiet_options).to_blocks
        return Output(layout, results, self.progress, overwrite, storage_options).write(source, out, named_paths(X))

    def _row_layout(self, source: Source, dtype: Any) -> Layout:
        """For rows of features."""
        schema = self._schema
        vector_column = None if schema.feature_names else schema.vector_column or source.columns.vector
        return Layout(schema.labels, _dtype(dtype, source), vector_column, columns=schema.axes)

    @property
    def _quiet_options(self) -> Options:
        """An output shows one progress bar for all of its files."""
        return replace(self._options(), progress=False)

    def _as_table(self, frame: Any, source: Source) -> Source:
        """A bare frame's source again, through `read`, which alone carries its other columns and knows their types."""
        from pca_gpu.sources.reading import read

        return self._rows(read(frame, columns=source.feature_names)) if source.feature_names else source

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
