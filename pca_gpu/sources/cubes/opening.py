"""What `read` does with N-D input: arrays and lists of them, and the arrays of files."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import issparse

from pca_gpu.core.arrays import to_dense
from pca_gpu.core.features import Features
from pca_gpu.core.grid import TIME_NAMES, Coordinate, Grid
from pca_gpu.sources import as_source
from pca_gpu.sources.base import Source, carrying, matched, selected
from pca_gpu.sources.changes import Stamps
from pca_gpu.sources.cubes.cube import Cube, cube_of, stack_of
from pca_gpu.sources.cubes.labels import stored_grid
from pca_gpu.sources.cubes.source import CubeColumns, CubeSource, cube_source, named_features
from pca_gpu.sources.files.concatenated import Concatenated
from pca_gpu.sources.files.open_arrays import OpenArray
from pca_gpu.sources.files.stored import StoredArray
from pca_gpu.sources.part import Part, naming
from pca_gpu.sources.read_options import ReadOptions, listing, option
from pca_gpu.sources.recognise import is_cube, is_frame, is_from, is_list_of_blocks, named_paths
from pca_gpu.sources.runs import BLOCK_BYTES
from pca_gpu.sources.spool import on_disk


def are_cubes(parts: Sequence[Part], options: ReadOptions) -> bool:
    """Whether these files are for `open_parts`: arrays that have named axes, or more than two."""
    arrays = [part for part in parts if isinstance(part, StoredArray)]
    are_labelled = len(arrays) == len(parts) and any(array.has_labels for array in arrays)
    return bool(options.sample_dims) or are_labelled or any(len(array.shape) > 2 for array in arrays)


def rows_of_matrix(array: Any) -> Source:
    """A bare matrix, with a sample in each row as in scikit-learn. Its columns keep any coordinates."""
    if not (is_from(array, "xarray.DataArray") or stored_grid(array).is_matrix):
        return OpenArray(array)
    cube = cube_of(array)
    if cube.has_scalar_time:
        cube = _without_time(cube)
    rows, columns = cube.grid.dims
    if cube.grid.time_axis() == 1:
        warnings.warn(
            f"The samples of this array are its rows, along {rows!r}, and {columns!r} gives the features. "
            f"For samples along {columns!r}, pass read(X). To keep the rows, pass read(X, sample_dims={rows!r}).",
            stacklevel=5,
        )
    grid = replace(cube.grid, is_matrix=True)
    return cube_source([replace(cube, grid=grid).split([rows])])


def are_arrays(given: Any, options: ReadOptions) -> bool:
    """Whether this is for `open_arrays`: an N-D array, an xarray object, or a list of images."""
    if named_paths(given):
        return False
    has_labels = is_from(given, "xarray") or (
        is_from(given, "netCDF4.Variable", "h5py.Dataset", "zarr.Array") and stored_grid(given).is_matrix
    )
    return bool(options.sample_dims) or is_cube(given) or has_labels or _is_stack(given)


def _is_stack(given: Any) -> bool:
    is_list = isinstance(given, list | tuple) and len(given) > 0
    return is_list_of_blocks(given) or (is_list and is_from(given[0], "PIL", "xarray"))


def open_arrays(given: Any, options: ReadOptions) -> CubeSource:
    is_dataset = is_from(given[0] if _is_stack(given) else given, "xarray.Dataset")
    options.allow(("sample_dims", "na_values", *(["dataset"] if is_dataset else [])), "an array")
    cubes = stack_of(given, options.dataset) if _is_stack(given) else [cube_of(given, options.dataset)]
    return _source(cubes, options)


def open_parts(parts: Sequence[Part], options: ReadOptions, stamps: Stamps) -> CubeSource:
    return _source([_stored_cube(part, stamps) for part in parts], options)


def open_transposed(given: Any, options: ReadOptions, open_input: Callable[[Any, ReadOptions], Source]) -> Source:
    """Input that has one feature a row. A matrix is read in place, with its samples along its second axis."""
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
            return _transposed_table(source, options)
    source = open_input(given, replace(options, sample_dims=("1",)))
    if source.grid and source.grid.n_whole_axes > 2:
        raise ValueError(f"{option('transpose')} is for a matrix. For more axes, give {option('sample_dims')}.")
    return source


def _transposed_table(table: Source, options: ReadOptions) -> Source:
    """A table whose columns of numbers are the samples, and whose first other column names the features.

    A sample needs a cell of every row, so the table is read now, into a file that has no name.
    """
    table = _with_all_samples(table, options)
    unused = table.columns.unused
    names: list[str] = []

    def rows_noting_names() -> Iterator[np.ndarray]:
        for block in carrying(table).blocks(max(1, int(BLOCK_BYTES // table.row_bytes))):
            if unused:
                names.extend(map(str, block.carried[unused[0]].to_list()))
            yield to_dense(block.values).astype(table.dtype, copy=False)

    matrix = on_disk(rows_noting_names(), table.n_features)
    if not len(matrix):
        raise ValueError(f"The table has no rows, so with {option('transpose')} it has no features.")
    sample_names = table.feature_names or table.columns.numbered
    coords = {"sample": Coordinate(("sample",), np.array(sample_names))} if sample_names else {}
    grid = Grid(("feature", "sample"), matrix.shape, coords)
    origin = replace(table.origin, index=None)  # a frame's index labels the features here
    if unused:
        origin = replace(origin, notes=(*origin.notes, f"not samples: {listing(unused)}"))
    cube = replace(cube_of(matrix), grid=grid, origin=origin).split(["sample"])
    source = CubeColumns([cube], named_features(names) if names else cube.features)
    source.origin = replace(origin, notes=(*origin.notes, "one feature a row, one sample a column"))
    if not names:  # they are then called as the columns of a table without a header are
        source.columns = replace(source.columns, numbered=tuple(f"column_{row + 1}" for row in range(len(matrix))))
    return source


def _with_all_samples(table: Source, options: ReadOptions) -> Source:
    """The table with every sample, as `read` chose its columns by rules that would drop one called "target"."""
    from pca_gpu.sources.tables.columns import sample_columns

    if options.columns or table.columns.vector or not isinstance(table, Concatenated):
        return table
    part: Any = table.parts[0]
    return selected(table, sample_columns(part, options.exclude))


def cubes_for(data: Any, features: Grid, na_values: Sequence[str] = ()) -> Source:
    """The source for input that is to be put on a grid. An N-D array needs no `read`, as the grid tells its axes."""
    has_names = features.is_labelled and is_from(data, "xarray.DataArray")
    if has_names and data.ndim == len(features.dims):
        data = data.expand_dims(next((name for name in TIME_NAMES if name in data.coords), "sample"))
    if not (has_names or is_cube(data)):
        return as_source(data)
    source = open_arrays(data, ReadOptions(na_values=tuple(na_values)))
    source.origin = replace(source.origin, na_values=tuple(na_values))
    return source


def read_on_grid(data: Any, features: Grid, owner: str) -> Source:
    """The input with its features as in the grid of `owner`, which a refusal names. A matrix stays as it is."""
    source = cubes_for(data, features)
    return matched(source, Features(features.size, grid=features), owner) if source.grid else source


def _source(cubes: Sequence[Cube], options: ReadOptions) -> CubeSource:
    cubes = [_as_time_step(cube, options.sample_dims, len(cubes)) if cube.has_scalar_time else cube for cube in cubes]
    return cube_source([cube.split(options.sample_dims).with_na(options.na_numbers) for cube in cubes])


def _as_time_step(cube: Cube, sample_dims: Sequence[str], n_cubes: int) -> Cube:
    """A cube at one time as one sample, unless it is alone and has more than two axes, as an ensemble does."""
    time, *dims = cube.grid.dims
    is_time_step = time in sample_dims if sample_dims else n_cubes > 1 or len(dims) == 2
    if is_time_step:
        return replace(cube, chunks=cube.chunks and (1, *cube.chunks))
    return _without_time(cube)


def _without_time(cube: Cube) -> Cube:
    return replace(cube, grid=cube.grid.part(range(1, len(cube.grid.dims))), has_scalar_time=False)


def _stored_cube(part: Part, stamps: Stamps) -> Cube:
    if not isinstance(part, StoredArray):
        label = part.path if part.origin.paths else "a table"
        raise ValueError(f"{option('sample_dims')} is for arrays, and does not apply to {label}.")
    grid = part.whole_grid()
    has_scalar_time = len(grid.dims) > len(part.shape)
    cube = Cube(partial(_opened, part), grid, part.dtype, chunks=part.chunks, has_scalar_time=has_scalar_time)
    may_round = part.dtype.kind == "f" and bool(part.integer_columns)
    return replace(cube, may_round=may_round, origin=part.origin, stamps=stamps.only(part.origin.paths))


@contextmanager
def _opened(part: StoredArray) -> Iterator[Any]:
    with naming(part.path, *part.damage), part.opened() as array:
        yield array
