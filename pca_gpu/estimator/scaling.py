"""The parameters that give a number for each feature, matched to the features of an input."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pca_gpu.core.arrays import Floats, to_host
from pca_gpu.core.features import ABSENT, Features
from pca_gpu.core.grid import Coordinate, Grid, coslat
from pca_gpu.core.options import Options, PerFeature, is_per_feature
from pca_gpu.estimator.schema import Schema, is_indexed_by_numbers
from pca_gpu.sources.read_options import listing
from pca_gpu.sources.recognise import is_from


@dataclass(frozen=True, eq=False)
class GridValues:
    """Numbers along named axes. A loaded model has one in place of a DataArray, so that loading needs no xarray."""

    dims: tuple[str, ...]
    values: Floats
    coords: Mapping[str, Coordinate]

    @classmethod
    def of(cls, array: Any) -> "GridValues":
        """The numbers and coordinates of a DataArray."""
        coords = {name: Coordinate(coord.dims, coord.values) for name, coord in array.coords.items() if coord.ndim}
        return cls(array.dims, array.values, coords)

    @classmethod
    def along(cls, grid: Grid, dims: tuple[str, ...], values: Any) -> "GridValues":
        """Values that are in the order of the grid's own coordinates."""
        return cls(dims, np.asarray(values), {dim: grid.coords[dim] for dim in dims if dim in grid.coords})

    def __len__(self) -> int:
        return len(self.values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.array(self.values, dtype)

    def features_on(self, grid: Grid) -> tuple[Features, Floats]:
        """The cells that these numbers are for, and a number for each, once they are spread along all of the axes."""
        if not set(self.dims) <= set(grid.dims):
            raise ValueError(f"it has the axes {listing(self.dims)}, not {listing(grid.dims)}")
        sizes = dict(zip(self.dims, self.values.shape, strict=True))
        shape = tuple(sizes.get(dim, size) for dim, size in zip(grid.dims, grid.shape, strict=True))
        values = self.values.transpose([self.dims.index(dim) for dim in grid.dims if dim in sizes])
        values = np.broadcast_to(values.reshape([sizes.get(dim, 1) for dim in grid.dims]), shape)
        return Features(values.size, grid=Grid(grid.dims, shape, self.coords, is_labelled=True)), values.flatten()


def with_scaling(options: Options, params: Mapping[str, Any], schema: Schema) -> Options:
    """`options`, with copies of the divisors and the weights in `params`, which the caller may yet change in place."""
    if is_per_feature(params["standardize"]):
        options = replace(options, standardize=_divisors(params["standardize"], schema))
    if params["feature_weight"] is not None:
        options = replace(options, feature_weight=_weights(params["feature_weight"], schema))
    return options


def _divisors(given: Any, schema: Schema) -> PerFeature:
    divisors = _per_feature("standardize", given, schema)
    _require(divisors.values > 0, "standardize", "a number over 0", divisors.values, schema)
    return divisors


def _weights(given: Any, schema: Schema) -> PerFeature:
    if isinstance(given, str):
        weights = PerFeature(coslat(schema.axes), given)
    else:
        weights = _per_feature("feature_weight", given, schema)
    _require(weights.values >= 0, "feature_weight", "a number from 0 up", weights.values, schema)
    if not weights.values.any():
        raise ValueError("feature_weight is 0 for every feature, which leaves nothing to analyse.")
    return weights


def _per_feature(parameter: str, given: Any, schema: Schema) -> PerFeature:
    """Names and coordinates say which feature a number is for, if it has any."""
    if is_from(given, "xarray.DataArray"):
        given = GridValues.of(given)
    axes = schema.axes if schema.axes and schema.axes.is_labelled else None
    if is_from(given, "pandas.Series") and axes and len(axes.dims) == 1 and is_indexed_by_numbers(given.index):
        given = GridValues(axes.dims, given.to_numpy(), {axes.dims[0]: Coordinate(axes.dims, given.index.to_numpy())})
    if isinstance(given, GridValues) and _have_labels(given, schema.features):
        return _by_coordinates(parameter, replace(given, values=_numbers(parameter, given.values)), schema)
    names = list(given.keys()) if hasattr(given, "keys") else []
    if isinstance(given, Mapping) or any(isinstance(name, str) for name in names):
        return _by_name(parameter, given, schema)
    return _by_position(parameter, given, schema)


def _have_labels(given: GridValues, features: Features) -> bool:
    """Whether both sides have labels. Along one axis its name alone tells nothing."""
    grid = features.grid if features.grid and features.grid.is_labelled else None
    if grid and len(grid.dims) > 1:
        return True
    return len(given.dims) == 1 and bool(given.coords) and bool(features.names or (grid and grid.coords))


def _by_coordinates(parameter: str, given: GridValues, schema: Schema) -> PerFeature:
    """The numbers of a DataArray, matched to the features as new data is to a model."""
    grid = schema.axes or Grid(given.dims, given.values.shape)
    try:
        features, values = given.features_on(grid)
        places = schema.features.places_in(features)
    except ValueError as reason:
        raise ValueError(f"{parameter} is not on the data's grid: {reason}. Put it on that grid first.") from None
    if places is not None:
        if ABSENT in places:
            raise ValueError(f"{parameter} has no number for the feature {schema.labels[np.argmin(places)]!r}.")
        values = values[places]
    if schema.axes is None:
        return _by_position(parameter, values, schema)
    dims = tuple(dim for dim in grid.dims if dim in given.dims)
    own_axes = tuple(slice(None) if dim in dims else 0 for dim in grid.dims)
    return PerFeature(values, GridValues.along(grid, dims, values.reshape(grid.shape)[own_axes]))


def _by_position(parameter: str, given: Any, schema: Schema) -> PerFeature:
    """The numbers of an array in the features' order, which is flat or in their shape."""
    values = _numbers(parameter, given)
    grid_shape = schema.grid.shape if schema.grid else None
    if values.shape not in ((schema.n_features,), grid_shape):
        raise ValueError(
            f"{parameter} has shape {values.shape}, but needs one number for each of the "
            f"{schema.n_features:,} features."
        )
    return PerFeature(values.ravel(), values)


def _by_name(parameter: str, given: Any, schema: Schema) -> PerFeature:
    """The numbers of a mapping or a pandas Series. The features that it does not name get 1."""
    names = list(given.keys())
    labels = schema.labels
    if all(isinstance(name, str) and name not in labels for name in names[:1]):
        labels = schema.features.names_beside(Features(len(names), tuple(map(str, names)))) or labels
    known = set(labels)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"{parameter} names {unknown[0]!r}, which is not a feature. The features begin with {labels[:3]}."
        )
    by_name = dict(zip(names, _numbers(parameter, [given[name] for name in names]).tolist(), strict=True))
    return PerFeature(_numbers(parameter, [by_name.get(name, 1) for name in labels]), by_name)


def _numbers(parameter: str, given: Any) -> Floats:
    try:
        return np.array(to_host(given), np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"The {parameter!r} parameter of PCA must hold only numbers.") from None


def _require(holds: Any, parameter: str, rule: str, values: Floats, schema: Schema) -> None:
    if len(refused := np.flatnonzero(~(holds & np.isfinite(values)))):
        first = refused[0]
        raise ValueError(
            f"{parameter} needs {rule} for each feature, but has {values[first]} for {schema.labels[first]!r}."
        )
