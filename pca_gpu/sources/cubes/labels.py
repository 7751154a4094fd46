"""xarray's names and coordinates: taken from an input, and given to results."""

import posixpath
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pca_gpu._util.extras import require
from pca_gpu.core.grid import Coordinate, Grid
from pca_gpu.sources.recognise import scalar_time

# The attributes that still hold for a result. Others, such as `valid_range` and `bounds`, are about what was stored.
KEPT_ATTRIBUTES = ("units", "calendar", "long_name", "standard_name", "axis", "positive")


def xarray() -> Any:
    return require("xarray", "xarray", "Data with named axes")


def netcdf_lock() -> Any:
    """The netCDF library may be used by one thread at a time. xarray holds this lock while it reads."""
    require("netCDF4", "xarray", "NetCDF")
    return require("xarray.backends.netCDF4_", "xarray", "NetCDF").NETCDF4_PYTHON_LOCK


def grid_of(array: Any) -> Grid:
    """The axes, coordinates, name and units of a DataArray."""
    coords = {
        str(name): Coordinate(tuple(map(str, coord.dims)), coord.to_numpy(), _kept(coord.attrs))
        for name, coord in array.coords.items()
        if coord.ndim and not (name in array.dims and hasattr(array.indexes.get(name), "levels"))  # a stack's tuples
    }
    name = None if array.name is None else str(array.name)
    return Grid(tuple(map(str, array.dims)), array.shape, coords, is_labelled=True, name=name, attrs=_kept(array.attrs))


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
            return grid_with_time(file[name])


def grid_with_time(array: Any) -> Grid:
    """As `grid_of`, but a scalar time becomes a first axis. `expand_dims` would load the variable to do that."""
    grid = grid_of(array)
    time = scalar_time(array)
    if time is None or grid.time_axis() is not None:
        return grid
    coord = Coordinate((time.name,), time.to_numpy()[None], _kept(time.attrs))
    return replace(grid, dims=coord.dims + grid.dims, shape=(1, *grid.shape), coords={time.name: coord, **grid.coords})


def coordinates(grid: Grid) -> dict[str, Any]:
    """The grid's coordinates, as xarray takes them."""
    return {name: (coord.dims, coord.values, dict(coord.attrs)) for name, coord in grid.coords.items()}


def _kept(attrs: Mapping[str, Any]) -> dict[str, str]:
    return {key: str(attrs[key]) for key in KEPT_ATTRIBUTES if key in attrs}
