"""Results in the shape of an N-D input, with its coordinates."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pca_gpu._util.paths import StrPath
from pca_gpu.analysis import tables
from pca_gpu.analysis.tables import component_names
from pca_gpu.core.arrays import Floats
from pca_gpu.core.grid import UNCOUNTED, Grid, component_grid
from pca_gpu.estimator.fitted import FittedState
from pca_gpu.sinks.layout import Layout
from pca_gpu.sinks.writing import Output
from pca_gpu.sources.base import Source
from pca_gpu.sources.engines import UnnamedColumns
from pca_gpu.sources.memory.array import ArraySource
from pca_gpu.sources.recognise import is_from


class ShapeMethods(FittedState):
    """The methods of `PCA` that put results in the shape of the features or of the samples."""

    def maps(self, kind: str = "weights") -> Any:
        """The loadings in the shape of the features.

        Parameters
        ----------
        kind : {"weights", "covariances", "correlations", "contributions"}
            As in `loadings`. The weights are unit vectors in the scaled and weighted space, as in `components_`. The
            covariances are in the data's own units, for one standard deviation of each component's scores.

        Returns
        -------
        xarray.DataArray or array of shape (n_components_, *feature axes)
            A DataArray with the input's coordinates, if its axes had names. A cell that was empty throughout is NaN,
            and so is the covariance or correlation of one whose weight is 0.

        Examples
        --------
        >>> import numpy as np
        >>> from pca_gpu import PCA, read
        >>> frames = np.random.default_rng(0).random((50, 4, 6))
        >>> PCA(2).fit(read(frames, sample_dims=0)).maps().shape
        (2, 4, 6)
        """
        return self._as_maps(tables.loadings(self._model, kind), kind)

    def _as_maps(self, loadings: Floats, kind: str) -> Any:
        """A map for each column of loadings."""
        model = self._model
        is_known = model.used
        if kind in ("covariances", "correlations") and model.feature_weight is not None:
            is_known = is_known & (model.feature_weight > 0)
        values = np.where(is_known, loadings.T, np.nan)
        grid = self._schema.grid
        if grid is None:
            return values
        is_in_own_units = kind == "covariances" and "units" in grid.attrs and not model.preprocessing
        attrs = {"units": grid.attrs["units"]} if is_in_own_units else {}
        return _in_shape(values, component_grid(len(values)), replace(_of_maps(grid), attrs=attrs), grid.is_labelled)

    def _write_maps(self, loadings: Floats, out: StrPath) -> list[Path]:
        """Write a row of loadings for each component, as `maps` has them."""
        assert self._schema.grid is not None
        source = ArraySource(np.where(self._model.used, loadings, np.nan))
        source.sample_grid = component_grid(len(loadings))
        layout = Layout(self._schema.labels, source.dtype, columns=_of_maps(self._schema.grid))
        return Output(layout, lambda rows: rows.blocks(len(loadings))).write(source, out)

    def _shaped_scores(self, scores: Any, source: Source) -> Any:
        """A series or an image for each component, which is the last axis."""
        if isinstance(scores, UnnamedColumns):
            return scores.named(component_names(self.n_components_))
        samples = source.sample_grid
        if samples is None or (len(samples.dims) == 1 and not samples.is_labelled):
            return scores
        return _in_shape(scores, samples, component_grid(self.n_components_), samples.is_labelled)

    def _shaped_rows(self, rows: Any, source: Source) -> Any:
        """Rows of features, one for each of the source's samples, with their axes in the order of the fitted input."""
        if isinstance(rows, UnnamedColumns):
            return rows.named(self._schema.labels)
        features = self._schema.grid
        if features is None:
            return rows
        samples = source.sample_grid or Grid(UNCOUNTED.dims, (rows.shape[0],))
        shaped = _in_shape(rows, samples, features, features.is_labelled)
        order = features.axis_order(len(samples.dims))
        if is_from(shaped, "xarray"):
            return shaped.transpose(*(shaped.dims[axis] for axis in order))
        return shaped.permute(*order) if is_from(shaped, "torch") else shaped.transpose(*order)


def _of_maps(grid: Grid) -> Grid:
    """The grid of maps, which lose the variable's attributes and have the components as their first axis."""
    return replace(grid, name="maps", attrs={}, axes=(), n_whole_axes=0)


def _in_shape(matrix: Any, rows: Grid, columns: Grid, is_labelled: bool) -> Any:
    rows = rows.apart_from(columns)
    values = matrix.reshape(rows.shape + columns.shape)
    if not is_labelled or is_from(values, "torch"):  # xarray cannot hold a tensor
        return values
    from pca_gpu.sources.cubes.labels import coordinates, xarray

    coords = coordinates(rows) | coordinates(columns)
    return xarray().DataArray(values, coords, rows.dims + columns.dims, columns.name, dict(columns.attrs))
