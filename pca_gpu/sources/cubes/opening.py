"""What `read` does with N-D input: arrays and lists of them, and the arrays of files."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from scipy.sparse import issparse

from pca_gpu.core.grid import TIME_NAMES, Grid
from pca_gpu.sources import as_source
from pca_gpu.sources.base import Source, with_na_values
from pca_gpu.sources.changes import Stamps
from pca_gpu.sources.cubes.arrays import cube_of, stack_of
from pca_gpu.sources.cubes.cube import Cube, check_same_quantity
from pca_gpu.sources.cubes.labels import grid_of
from pca_gpu.sources.cubes.source import CubeSource, Reading, cube_source
from pca_gpu.sources.cubes.transposed import transposed_table
from pca_gpu.sources.files.concatenated import Concatenated
from pca_gpu.sources.files.formats import NETCDF
from pca_gpu.sources.files.open_arrays import OpenArray
from pca_gpu.sources.files.stored import StoredArray
from pca_gpu.sources.part import Part, naming
from pca_gpu.sources.read_options import ReadOptions, option
from pca_gpu.sources.recognise import is_cube, is_frame, is_from, is_list_of_blocks, named_paths


def are_cubes(parts: Sequence[Part], options: ReadOptions) -> bool:
    has_more_axes = any(isinstance(part, StoredArray) and len(part.shape) > 2 for part in parts)
    return bool(options.sample_dims) or has_more_axes or _are_netcdf_series(parts)


def _are_netcdf_series(parts: Sequence[Part]) -> bool:
    """Whether they are NetCDF matrices with a time axis, which a file of stations often has second."""
    first = parts[0]
    if not (isinstance(first, StoredArray) and _have_labels(parts) and first.path.suffix.lower() in NETCDF):
        return False
    return first.whole_grid().time_axis() is not None


def check_one_variable(parts: Sequence[Part]) -> None:
    """For matrices that are read as plain rows, as `cube_source` does for cubes."""
    named = [part for part in parts if isinstance(part, StoredArray) and part.has_labels]
    for before, part in pairwise(named):
        if part.origin.notes != before.origin.notes:  # which name the dataset, and are quicker to get than a grid
            check_same_quantity(part.whole_grid(), str(part.path), before.whole_grid(), str(before.path))


def rows_of_matrix(array: Any) -> Source:
    """A bare 2-D DataArray has a sample in each row, as in scikit-learn and as any other matrix has."""
    grid = grid_of(array)
    if grid.time_axis() == 1:
        rows, columns = grid.dims
        warnings.warn(
            f"The samples of this DataArray are its rows, along {rows!r}, and {columns!r} gives the features. "
            f"For samples along {columns!r}, pass read(X). To keep the rows, pass read(X, sample_dims={rows!r}).",
            stacklevel=5,
        )
    return OpenArray(array)


def are_arrays(given: Any, options: ReadOptions) -> bool:
    """Whether this is for `open_arrays`: an N-D array, an xarray object, or a list of images."""
    if named_paths(given):
        return False
    return bool(options.sample_dims) or is_cube(given) or is_from(given, "xarray") or _is_stack(given)


def _is_stack(given: Any) -> bool:
    return is_list_of_blocks(given) or (isinstance(given, list | tuple) and bool(given) and is_from(given[0], "PIL"))


def open_arrays(given: Any, options: ReadOptions) -> CubeSource:
    is_dataset = is_from(given, "xarray.Dataset")
    options.allow(("sample_dims", "na_values", *(["dataset"] if is_dataset else [])), "an array")
    cubes = stack_of(given) if _is_stack(given) else [cube_of(given, options.dataset)]
    return _source(cubes, options)


def open_parts(parts: Sequence[Part], options: ReadOptions, stamps: Stamps) -> CubeSource:
    return _source([_stored_cube(part, stamps) for part in parts], options)


def open_transposed(given: Any, options: ReadOptions, open_input: Callable[[Any, ReadOptions], Source]) -> Source:
    """A matrix is read in place, with its samples along its second axis."""
    if options.sample_dims:
        raise ValueError(f"Give either {option('transpose')} or {option('sample_dims')}, not both.")
    if issparse(given):
        options.allow((), "a sparse matrix")
        return as_source(given.T)
    if named_paths(given) or is_frame(given):
        source = open_input(given, options)
        if len(source.origin.paths) > 1:
            raise ValueError(f"{option('transpose')} takes one file, since more may hold more samples or features.")
        if source.columns.names:
            return transposed_table(source, options)
    source = open_input(given, replace(options, sample_dims=("1",)))
    if source.grid and source.grid.n_whole_axes > 2:
        raise ValueError(f"{option('transpose')} is for a matrix. For more axes, give {option('sample_dims')}.")
    return source


def on_grid(source: Source, features: Grid, owner: str) -> Source:
    """The input with its features as in the grid of `owner`, which a refusal names. A matrix stays as it is."""
    if features.is_labelled and isinstance(source, Concatenated) and source.reopen and _have_labels(source.parts):
        source = source.reopen(sample_dims=0)  # a matrix with named axes, which may be in either order
    return source.aligned(features, owner) if isinstance(source, CubeSource) and source.grid else source


def read_on_grid(data: Any, features: Grid, owner: str, na_values: Sequence[str] = ()) -> Source:
    """As `on_grid`. An N-D array needs no `read`, since the grid tells which of its axes hold the features."""
    from pca_gpu.sources.reading import read

    has_names = features.is_labelled and is_from(data, "xarray.DataArray")
    if has_names and data.ndim == len(features.dims):
        data = data.expand_dims(next((name for name in TIME_NAMES if name in data.coords), "sample"))
    source = read(data) if has_names or is_cube(data) else as_source(data)
    return on_grid(with_na_values(source, na_values), features, owner)


def _have_labels(parts: Sequence[Part]) -> bool:
    return all(isinstance(part, StoredArray) and part.has_labels for part in parts)


def _source(cubes: Sequence[Cube], options: ReadOptions) -> CubeSource:
    reading = Reading(bool(options.sample_dims), options.na_numbers)
    cubes = [_as_time_step(cube, options.sample_dims, len(cubes)) if cube.has_scalar_time else cube for cube in cubes]
    return cube_source([cube.split(options.sample_dims) for cube in cubes], reading)


def _as_time_step(cube: Cube, sample_dims: Sequence[str], n_cubes: int) -> Cube:
    """A lone cube of more than two axes, such as an ensemble at one time, holds samples of its own instead."""
    time, *dims = cube.grid.dims
    is_time_step = time in sample_dims if sample_dims else n_cubes > 1 or len(dims) == 2
    if is_time_step:
        return replace(cube, chunks=cube.chunks and (1, *cube.chunks))
    return replace(cube, grid=cube.grid.part(range(1, len(dims) + 1)), has_scalar_time=False)


def _stored_cube(part: Part, stamps: Stamps) -> Cube:
    if not isinstance(part, StoredArray):
        label = part.path if part.origin.paths else "a table"
        raise ValueError(f"{option('sample_dims')} is for arrays, and does not apply to {label}.")
    grid = part.whole_grid()
    has_scalar_time = len(grid.dims) > len(part.shape)
    cube = Cube(partial(_opened, part), grid, part.dtype, chunks=part.chunks, has_scalar_time=has_scalar_time)
    return replace(cube, origin=part.origin, stamps=stamps.only(part.origin.paths))


@contextmanager
def _opened(part: StoredArray) -> Iterator[Any]:
    with naming(part.path, *part.damage), part.opened() as array:
        yield array
