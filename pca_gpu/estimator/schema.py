"""The input that a model was fitted on, and matching later input and per-feature parameters to its features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pca_gpu.core.arrays import Floats, to_host
from pca_gpu.core.features import ABSENT, Features, check_same_quantity, mismatch
from pca_gpu.core.grid import Coordinate, Grid, coslat
from pca_gpu.core.options import Options, PerFeature, is_per_feature
from pca_gpu.sources import as_source, named_paths
from pca_gpu.sources.base import Source, matched, with_na_values
from pca_gpu.sources.mapped import Mapped, with_na_as_nan
from pca_gpu.sources.read_options import NO_OPTIONS, ReadOptions, listing
from pca_gpu.sources.recognise import column_names, is_anndata, is_engine_table, is_frame, is_from, without_columns
from pca_gpu.sources.weight_column import has_column, split_weights


@dataclass(frozen=True)
class Schema:
    """A model's features, and how they were taken from its input."""

    n_features: int
    feature_names: tuple[str, ...] | None
    unused_columns: tuple[str, ...] = ()
    vector_column: str | None = None  # the list column that held the features, if one did
    numbered_columns: tuple[str, ...] | None = None  # what `read` calls the features of a table without a header
    axes: Grid | None = None  # of the features, if the input was N-D or had named axes
    mapped_from: tuple[str, ...] | None = None  # if the input went through `map`, the columns that the function took
    passed_over: tuple[str, ...] = ()  # the unused columns that held no numbers
    read_options: ReadOptions = NO_OPTIONS  # for later paths; the `na_values` hold for all later input
    weight_column: str | None = None

    @classmethod
    def of(cls, source: Source) -> "Schema":
        return cls(
            n_features=source.n_features,
            feature_names=source.feature_names,
            unused_columns=() if source.sample_grid else source.columns.unused,  # coordinates are no columns
            vector_column=source.columns.vector,
            numbered_columns=source.columns.numbered,
            axes=_axes_of(source),
            mapped_from=source.origin.mapped_from,
            passed_over=() if source.columns.vector else source.columns.passed_over,
            read_options=source.origin.options,
            weight_column=source.columns.weights,
        )

    @property
    def na_values(self) -> tuple[str, ...]:
        return self.read_options.na_values

    @property
    def dataset(self) -> str | None:
        return self.read_options.dataset

    @cached_property
    def features(self) -> Features:
        return Features(self.n_features, self.feature_names, self.axes)

    @property
    def grid(self) -> Grid | None:
        """The shape that results take, unless they are plain matrices."""
        return None if self.axes is None or self.axes.is_matrix else self.axes

    @property
    def labels(self) -> tuple[str, ...]:
        """What to call each feature: by its name or its coordinates, or else x0, x1, ... as in scikit-learn."""
        if self.grid and self.grid.is_labelled:
            return self.grid.labels
        return self.feature_names or self.numbered_columns or tuple(f"x{column}" for column in range(self.n_features))

    def joined(self, other: "Schema") -> "Schema":
        """This schema after rows of another were added: their marks of a gap, weight column and units hold too."""
        axes = self.axes
        if axes and other.axes and other.axes is not axes:
            axes = axes.completed_by(other.axes)
        options = replace(self.read_options, na_values=tuple(dict.fromkeys([*self.na_values, *other.na_values])))
        return replace(self, axes=axes, read_options=options, weight_column=other.weight_column or self.weight_column)

    def opened(self, data: Any, **stated: Any) -> Any:
        """A bare path, read as the fit's input was but for the `stated` options. Most other input stays as it is."""
        if not self._needs_read(data):
            return data
        from pca_gpu.sources.reading import read, read_as_fitted

        if is_engine_table(data):  # which often has several columns of vectors
            return read(data, columns=self.vector_column or self.feature_names, na_values=self.na_values)
        options = self.read_options
        if not named_paths(data):
            options = ReadOptions(dataset=self.dataset, na_values=self.na_values)
        elif self.axes:  # which tell the features from the samples
            options = replace(options, sample_dims=())
        return read_as_fitted(data, options, self.features, **stated)

    def split_weights(self, data: Any, sample_weight: Any) -> tuple[Any, Any]:
        """A later batch and its weights, which by default come from the fit's weight column if the batch has it."""
        if self.weight_column is None and not isinstance(sample_weight, str):
            return data, sample_weight
        data = self.opened(data)
        if sample_weight is None and self.weight_column and has_column(data, self.weight_column):
            sample_weight = self.weight_column
        if isinstance(sample_weight, str) and sample_weight in (self.feature_names or self.numbered_columns or ()):
            raise ValueError(f"Column {sample_weight!r} is a feature of this model, so it cannot hold the weights.")
        return split_weights(data, sample_weight)

    def matched(self, data: Any, adds_rows: bool = False) -> Source:
        """The source for `data`. Files and AnnData objects are matched by name; anything else must already agree."""
        data = self.opened(data)
        has_one_coordinate = self.axes and len(self.axes.dims) == 1 and self.axes.coords
        if has_one_coordinate and _is_indexed_by_numbers(getattr(data, "columns", None)):
            data = data.rename(columns=str)  # which are then matched to the coordinate
        if is_anndata(data):
            from pca_gpu.sources.gene_matrix import anndata_source

            data = anndata_source(data, self.feature_names, self.dataset)
        if self.grid:
            from pca_gpu.sources.cubes.opening import cubes_for

            data = cubes_for(data, self.grid, self.na_values)
        source = with_na_values(as_source(without_columns(data, self.unused_columns)), self.na_values)
        if adds_rows and (late := [name for name in self.passed_over if name in (source.feature_names or ())]):
            raise ValueError(
                f"Column {listing(late)} held no numbers in the first batch, and so is not a feature, but holds some "
                "in this one. Start again with read(..., columns=...) to make it one, or leave it out with `exclude`."
            )
        if isinstance(source, Mapped) and (names := self.mapped_from):
            source = source.taking(names)
        elif self.mapped_from is None:
            source = matched(source, self.features, "the model")
        self.check(Features(source.n_features, source.feature_names, _axes_of(source)), source.origin.mapped_from)
        return with_na_as_nan(source, self.na_values)

    def _needs_read(self, data: Any) -> bool:
        """Whether `data` is a path, or only `read` would find the fit's dataset, its marks of a gap, or its vectors."""
        if isinstance(data, np.ndarray | Source):
            return False
        if named_paths(data) or is_engine_table(data) or (self.dataset and is_from(data, "xarray.Dataset")):
            return True
        if not ((self.na_values or self.vector_column) and is_frame(data)):
            return False
        needed = (self.vector_column,) if self.vector_column else self.feature_names
        return needed is not None and set(needed) <= set(column_names(data))

    def check(self, features: Features, mapped_from: tuple[str, ...] | None) -> None:
        """Refuse features that are not these in this order, or that did not go through `map` as these did."""
        self._check_mapped(features, mapped_from)
        self.features.check_same(features)

    def check_mergeable(self, other: "Schema") -> None:
        self.check(other.features, other.mapped_from)
        other._check_mapped(self.features, self.mapped_from)
        if self.axes and other.axes:
            check_same_quantity(other.axes, "The other model", self.axes, "this one")

    def _check_mapped(self, features: Features, mapped_from: tuple[str, ...] | None) -> None:
        if self.mapped_from is not None and mapped_from is None:
            raise ValueError(
                "This PCA was fitted on read(...).map(function), and a model does not keep the function. In Python, "
                "pass read(X).map(function) here too or, if X has been through it already, read(X).map(lambda x: x)."
            )
        is_mapped_already = mapped_from == self.feature_names == features.names
        if self.mapped_from and mapped_from and self.mapped_from != mapped_from and not is_mapped_already:
            raise ValueError(mismatch(self.mapped_from, mapped_from))


def _axes_of(source: Source) -> Grid | None:
    """The axes of an input's features, unless only some of their cells were chosen."""
    return source.grid if source.grid and source.grid.size == source.n_features else None


def _is_indexed_by_numbers(index: Any) -> bool:
    """Whether this is a pandas index of numbers such as wavelengths, and not merely 0, 1, 2, ..."""
    is_numeric = is_from(index, "pandas.Index") and index.dtype.kind in "iuf"
    return is_numeric and not np.array_equal(index, np.arange(len(index)))


def along_axes(grid: Grid, dims: Sequence[str], values: Any) -> dict[str, Any]:
    """The plain form of a DataArray on the model's grid, which a loaded model has so that loading needs no xarray."""
    coords = {dim: grid.coords[dim].values for dim in dims if dim in grid.coords}
    return {"dims": list(dims), "values": np.asarray(values), "coords": coords}


def is_along_axes(parameter: Any) -> bool:
    """Whether a parameter has the form of `along_axes`. A mapping by name holds only numbers, and so no list."""
    return isinstance(parameter, dict) and isinstance(parameter.get("dims"), list)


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
    """A number for each feature, matched by coordinates or names if it has any, and otherwise by position."""
    own = _own_grid(given, schema)
    given = given["values"] if is_along_axes(given) else given
    if own and _have_labels(own, schema):
        return _by_coordinates(parameter, _numbers(parameter, given), own, schema)
    names = list(given.keys()) if hasattr(given, "keys") else []
    if isinstance(given, Mapping) or any(isinstance(name, str) for name in names):
        return _by_name(parameter, given, schema)
    return _by_position(parameter, given, schema)


def _own_grid(given: Any, schema: Schema) -> Grid | None:
    """The axes that a parameter's numbers lie along, if it names them or is a Series along the features' only axis."""
    if is_from(given, "xarray.DataArray"):
        coords = {name: Coordinate(coord.dims, coord.values) for name, coord in given.coords.items() if coord.ndim}
        return Grid(given.dims, given.shape, coords)
    if is_along_axes(given):
        coords = {dim: Coordinate((dim,), values) for dim, values in given["coords"].items()}
        return Grid(tuple(given["dims"]), given["values"].shape, coords)
    dims = schema.axes.dims if schema.axes and schema.axes.is_labelled else ()
    if is_from(given, "pandas.Series") and len(dims) == 1 and _is_indexed_by_numbers(given.index):
        return Grid(dims, given.shape, {dims[0]: Coordinate(dims, given.index.to_numpy())})
    return None


def _have_labels(own: Grid, schema: Schema) -> bool:
    """Whether both a parameter and the features have labels. Along one axis its name alone tells nothing."""
    grid = schema.axes if schema.axes and schema.axes.is_labelled else None
    if grid and len(grid.dims) > 1:
        return True
    return len(own.dims) == 1 and bool(own.coords) and bool(schema.feature_names or (grid and grid.coords))


def _by_coordinates(parameter: str, values: Floats, own: Grid, schema: Schema) -> PerFeature:
    """The numbers along their `own` axes, matched to the features as new data is to a model."""
    grid = schema.axes or own
    try:
        values = _broadcast(values, own.dims, grid)
        spread = Grid(grid.dims, values.shape, own.coords, is_labelled=True)
        places = schema.features.places_in(Features(values.size, grid=spread))
    except ValueError as reason:
        raise ValueError(f"{parameter} is not on the data's grid: {reason}. Put it on that grid first.") from None
    if places is not None and ABSENT in places:
        raise ValueError(f"{parameter} has no number for the feature {schema.labels[np.argmin(places)]!r}.")
    values = values.flatten() if places is None else values.flat[places]
    if schema.axes is None:
        return _by_position(parameter, values, schema)
    dims = [dim for dim in grid.dims if dim in own.dims]
    own_axes = tuple(slice(None) if dim in dims else 0 for dim in grid.dims)
    return PerFeature(values, along_axes(grid, dims, values.reshape(grid.shape)[own_axes]))


def _broadcast(values: Floats, dims: tuple[str, ...], grid: Grid) -> Floats:
    """An array with the axes `dims`, put in the order of the grid's axes and repeated along the others."""
    if not set(dims) <= set(grid.dims):
        raise ValueError(f"it has the axes {listing(dims)}, not {listing(grid.dims)}")
    sizes = dict(zip(dims, values.shape, strict=True))
    values = values.transpose([dims.index(dim) for dim in grid.dims if dim in sizes])
    values = values.reshape([sizes.get(dim, 1) for dim in grid.dims])
    return np.broadcast_to(values, [sizes.get(dim, size) for dim, size in zip(grid.dims, grid.shape, strict=True)])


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
