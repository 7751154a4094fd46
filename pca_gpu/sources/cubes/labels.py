"""The names, coordinates and units of arrays, and the way to the stored values of an xarray object."""

import posixpath
import warnings
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pca_gpu._util.extras import require
from pca_gpu.core.grid import TIME_NAMES, Coordinate, Grid
from pca_gpu.sources.files.conventions import Decoder, Transposed, decoded, text_of
from pca_gpu.sources.files.formats import NETCDF
from pca_gpu.sources.files.hierarchy import check_classic_length
from pca_gpu.sources.recognise import is_from, scalar_time

# The attributes that still hold for a result. Others, such as `valid_range` and `bounds`, are about what was stored.
KEPT_ATTRIBUTES = ("units", "calendar", "long_name", "standard_name", "axis", "positive")
LEVEL_NAMES = ("level", "lev", "plev", "pressure_level", "depth", "height")


def xarray() -> Any:
    return require("xarray", "xarray", "Data with named axes")


def netcdf_lock() -> Any:
    """The netCDF library may be used by one thread at a time. xarray holds this lock while it reads."""
    require("netCDF4", "xarray", "NetCDF")
    return require("xarray.backends.netCDF4_", "xarray", "NetCDF").NETCDF4_PYTHON_LOCK


def grid_of(array: Any) -> Grid:
    """The axes, coordinates, name and units of a DataArray. A scalar time becomes a first axis, which it lacks."""
    coords = {
        str(name): Coordinate(tuple(map(str, coord.dims)), coord.to_numpy(), _kept(coord.attrs))
        for name, coord in array.coords.items()
        if coord.ndim and not (name in array.dims and hasattr(array.indexes.get(name), "levels"))  # a stack's tuples
    }
    grid = Grid(tuple(map(str, array.dims)), array.shape, coords, is_labelled=True, attrs=_kept(array.attrs))
    grid = replace(grid, name=None if array.name is None else str(array.name), level=_level(array))
    time = scalar_time(array)
    if time is None or grid.time_axis() is not None:
        return grid
    coord = Coordinate((time.name,), time.to_numpy()[None], _kept(time.attrs))
    return replace(grid, dims=coord.dims + grid.dims, shape=(1, *grid.shape), coords={time.name: coord, **grid.coords})


def _level(array: Any) -> str | None:
    """The one height, depth or pressure that a DataArray lies at, such as "plev=50000"."""
    for name, coord in array.coords.items():
        is_vertical = name in LEVEL_NAMES or "positive" in coord.attrs or coord.attrs.get("axis") == "Z"
        if is_vertical and not coord.ndim and coord.dtype.kind in "iuf":
            return f"{name}={coord.item():g}"
    return None


def grid_in_file(place: Any, dataset: str, **options: Any) -> Grid:
    """The grid of a variable in a NetCDF file or Zarr store, which xarray opens with these options."""
    group, name = posixpath.split(dataset)
    options |= {"group": group or None, "decode_timedelta": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are about how it would decode values that it will not read
        try:
            file = xarray().open_dataset(place, **options)
        except ValueError:  # such as for "months since 1960", which stay numbers
            file = xarray().open_dataset(place, decode_times=False, **options)
        with file:
            return grid_of(file[name])


def stored_grid(array: Any) -> Grid:
    """What an open netCDF4, h5py or Zarr array says of its axes and units. Its results stay plain arrays."""
    grid = Grid.of_shape(decoded(array).shape)
    attrs = vars(array) if is_from(array, "netCDF4") else array.attrs if is_from(array, "h5py", "zarr") else {}
    axes = {}
    with suppress(OSError, KeyError, RuntimeError, ValueError):  # an array may have been copied without its axes
        axes = _named_axes(array)
    if len(axes) != len(grid.dims):
        axes = dict.fromkeys(grid.dims)
    coords = {
        dim: Coordinate((dim,), np.asarray(decoded(scale)[(slice(None),)]))
        for (dim, scale), size in zip(axes.items(), grid.shape, strict=True)
        if scale is not None
        and scale.shape == (size,)
        and np.dtype(scale.dtype).kind in "iuf"
        and dim not in TIME_NAMES
    }
    units = {"units": text_of(attrs["units"])} if "units" in attrs else {}
    grid = replace(grid, dims=tuple(axes), coords=coords, attrs=units)
    is_matrix = len(axes) == 2 and bool(coords or units or grid.time_axis())
    return replace(grid, is_labelled=is_matrix, is_matrix=is_matrix)


def _named_axes(array: Any) -> dict[str, Any]:
    """The name of each axis, with the array of its coordinate if there is one."""
    if is_from(array, "netCDF4.Variable"):
        return {dim: array.group().variables.get(dim) for dim in array.dimensions}
    if is_from(array, "h5py.Dataset"):
        return dict(_hdf5_axis(number, scales) for number, scales in enumerate(array.dims))
    if is_from(array, "zarr.Array") and (names := axis_names(array)):
        zarr = require("zarr", "zarr")
        group = zarr.open_group(array.store, mode="r", path=posixpath.dirname(array.path)) if array.path else {}
        return {dim: group.get(dim) for dim in names}
    return {}


def _hdf5_axis(number: int, scales: Any) -> tuple[str, Any]:
    if not len(scales):
        return f"axis_{number}", None
    is_blank = "not a netCDF variable" in text_of(scales[0].attrs.get("NAME"))  # so it marks an axis with no coordinate
    return posixpath.basename(scales[0].name), None if is_blank else scales[0]


def axis_names(array: Any) -> tuple[str, ...]:
    """The names that a Zarr array gives its axes, as xarray writes them to version 2 or 3, if it names them all."""
    names = array.attrs.get("_ARRAY_DIMENSIONS") or getattr(array.metadata, "dimension_names", None) or ()
    return tuple(names) if all(names) else ()


def coordinates(grid: Grid) -> dict[str, Any]:
    """The grid's coordinates, as xarray takes them."""
    return {name: (coord.dims, coord.values, dict(coord.attrs)) for name, coord in grid.coords.items()}


def _kept(attrs: Mapping[str, Any]) -> dict[str, str]:
    return {key: str(attrs[key]) for key in KEPT_ATTRIBUTES if key in attrs}


def decoder_of(array: Any) -> Decoder | None:
    """What is left to do to a DataArray that xarray has opened, for the gaps that reading its file would give."""
    # Arithmetic drops the encoding. It keeps the attributes, although they describe the values in the file.
    if "dtype" not in array.encoding or array.dtype.kind not in "iuf":
        return None
    path = Path(array.encoding.get("source") or "")
    if path.is_file():
        check_classic_length(path)
    is_netcdf = path.suffix.lower() in NETCDF or "contiguous" in array.encoding
    return Decoder(array.dtype, array.attrs, is_netcdf, array.encoding)


def in_stored_order(variable: Any) -> Any:
    """A variable that is still in its file, with a quick way to slice it even if it has been transposed there.

    xarray keeps a transposition as an index for every cell, and reading through that is over ten times slower.
    """
    from xarray.core import indexing

    layers = [variable._data]  # the steps of decoding, and then the index
    while not hasattr(layers[-1], "key") and hasattr(layers[-1], "array"):
        layers.append(layers[-1].array)
    *steps, indexed = layers
    if not isinstance(indexed, indexing.LazilyVectorizedIndexedArray) or min(variable.shape) == 0:
        return variable
    axes, sides = map(list, zip(*map(_side, indexed.key.tuple), strict=True))
    # An axis of length 1 can stand for any axis of the file that has one place.
    spare = [axis for axis, size in enumerate(variable.shape) if size == 1]
    axes = [spare.pop() if axis is None and spare else axis for axis in axes]
    kept = [axis for axis in axes if axis is not None]
    if sorted(kept) != list(range(variable.ndim)) or any(
        side is None for side in sides
    ):  # cells were picked one by one
        return variable
    key = tuple(side.start if axis is None else side for axis, side in zip(axes, sides, strict=True))
    data = indexing.LazilyIndexedArray(indexed.array).oindex[indexing.OuterIndexer(key)]
    for step in map(copy, reversed(steps)):
        step.array = data
        data = step
    return Transposed(type(variable)([variable.dims[axis] for axis in kept], data), np.argsort(kept).tolist())


def _side(places: np.ndarray) -> tuple[int | None, Any]:
    """The axis along which an index for every cell varies, if it does, and the same index for that axis alone."""
    varying = [axis for axis in range(places.ndim) if np.diff(places, axis=axis).any()]
    if len(varying) > 1:
        return None, None
    line = places[tuple(slice(None) if axis in varying else 0 for axis in range(places.ndim))].ravel()
    is_run = (np.diff(line) == 1).all()
    return next(iter(varying), None), slice(int(line[0]), int(line[-1]) + 1) if is_run else line
