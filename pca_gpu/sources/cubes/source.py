"""The source over N-D arrays: the samples of each `Cube` in turn."""

import math
from bisect import bisect_right
from collections.abc import Generator, Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import accumulate, compress
from typing import Any

import numpy as np

from pca_gpu._util.paths import map_for
from pca_gpu.core.arrays import Array, Block, namespace, to_host
from pca_gpu.core.features import ABSENT, Features, check_same_quantity, places_of
from pca_gpu.core.grid import Coordinate, Grid, joined
from pca_gpu.sources.base import (
    Alignable,
    Carrier,
    ColumnReadable,
    Origin,
    Reopenable,
    Rereadable,
    Sharded,
    Source,
    features_of,
)
from pca_gpu.sources.changes import Stamps
from pca_gpu.sources.cubes.cube import Cube
from pca_gpu.sources.memory.array import check_matrix
from pca_gpu.sources.read_options import listing, option
from pca_gpu.sources.runs import (
    BLOCK_BYTES,
    LARGEST_BLOCK_BYTES,
    SMALL_BYTES,
    Workers,
    prefetched,
    rows_at_once,
    sampled_runs,
    whole_chunks,
)
from pca_gpu.sources.wide_integers import unrounded

MOST_FILES_BY_COLUMNS = 100  # each block of columns opens them all; with more, one copy on disk is quicker
BYTES_PER_SECOND = {"memory": 1e10, "file": 3e9, "chunks": 3e8}
NAMED_FEATURES = "feature name"  # the axis of features that have names in place of a grid, as a table's columns do


def cube_source(cubes: Sequence[Cube]) -> "CubeSource":
    """The cubes on the grid of the first, or of the first that says more about itself than those before it."""
    lead = max(cubes, key=lambda cube: _n_labels(cube.features))
    check_matrix((lead.samples.size, lead.features.size), lead.dtype)
    owner = lead.label if lead.origin.paths else "the first array"
    for cube in cubes:
        check_same_quantity(cube.grid, cube.label, lead.grid, owner)
    aligned = [cube if cube is lead else _aligned(cube, lead.features, keeps_axes=True, owner=owner) for cube in cubes]
    return _source(aligned, lead.features)


def _n_labels(grid: Grid) -> int:
    return grid.is_labelled + sum(dim in grid.coords for dim in grid.dims) + ("units" in grid.attrs)


def _source(cubes: Sequence[Cube], features: Grid) -> "CubeSource":
    n_rows = sum(cube.samples.size for cube in cubes)
    # A chunk that holds a whole sample would be unpacked again for each block of columns.
    chunk_bytes = max(cube.chunk_length(cube.feature_axes) * n_rows * cube.dtype.itemsize for cube in cubes)
    are_few = len(cubes) <= MOST_FILES_BY_COLUMNS or cubes[0].is_in_memory
    need_whole_rows = any(cube.order is not None or cube.may_round for cube in cubes)  # to be ordered, or checked
    has_columns = are_few and chunk_bytes <= BLOCK_BYTES and not need_whole_rows
    return (CubeColumns if has_columns else CubeSource)(cubes, features)


def named_features(names: Sequence[str]) -> Grid:
    dims = (NAMED_FEATURES,)
    return Grid(dims, (len(names),), {NAMED_FEATURES: Coordinate(dims, np.array(names, object))})


def _aligned(cube: Cube, features: Grid, keeps_axes: bool, owner: str) -> Cube:
    try:
        return cube.aligned(features, keeps_axes)
    except ValueError as reason:
        remedy = f"Resize it, or say where its samples lie with {option('sample_dims')}"
        if cube.grid.is_labelled:
            remedy = "Put it on that grid first, as with xarray's rename, assign_coords or interp"
        raise ValueError(f"{cube.label} is not on the grid of {owner}: {reason}. {remedy}.") from None


class CubeSource(Rereadable, Alignable, Sharded, Carrier, Reopenable):
    """The samples of some cubes, whose features are all in the order of one grid."""

    n_rows: int

    def __init__(self, cubes: Sequence[Cube], features: Grid) -> None:
        first = cubes[0]
        self._cubes = cubes
        self._features = features
        self._stamps = Stamps({path: stamp for cube in cubes for path, stamp in cube.stamps.items()})
        self._starts = [0, *accumulate(cube.samples.size for cube in cubes)]
        self.n_rows = self._starts[-1]
        self.n_features = features.size
        self.dtype = np.result_type(*{cube.dtype for cube in cubes})
        is_plain_matrix = len(first.grid.dims) == 2 and not (features.is_labelled or first.grid.is_labelled)
        self.grid = None if is_plain_matrix and not first.grid.is_matrix else features
        self.sample_grid = None if first.grid.is_matrix else joined([cube.samples for cube in cubes])
        if features.dims == (NAMED_FEATURES,):
            self.feature_names = tuple(features.coords[NAMED_FEATURES].values)
            self.grid = None
        self.columns = replace(self.columns, unused=tuple(self.sample_grid.coords if self.sample_grid else ()))
        self.device = first.device
        self.owner = first.owner
        self.bytes_per_second = BYTES_PER_SECOND["chunks" if first.chunks else "file"]
        if first.is_in_memory:
            self.bytes_per_second = BYTES_PER_SECOND["memory"]
        self.origin = Origin(
            paths=tuple(path for cube in cubes for path in cube.origin.paths),
            hides_files=any(cube.origin.hides_files for cube in cubes),
            notes=first.origin.notes if first.grid.is_matrix else (*first.origin.notes, _note(first)),
        )

    def aligned(self, features: Grid, owner: str) -> "CubeSource":
        own = self._features
        if self.origin.options.dataset:  # the user has said which variable is meant
            own = replace(own, name=None)
        is_array = not self.origin.paths  # which may be derived, as an anomaly is, and named for that
        check_same_quantity(own, self._cubes[0].label, features, owner, may_be_renamed=is_array)
        keeps_axes = self._cubes[0].keeps_axes
        first = _aligned(self._cubes[0], features, keeps_axes, owner)
        features = features.completed_by(first.features)
        # Where the grid has no labels, the other cubes follow the first.
        shared = features if features.is_labelled or not first.grid.is_labelled else first.features
        cubes = [first, *(_aligned(cube, shared, keeps_axes, owner) for cube in self._cubes[1:])]
        source = _source(cubes, features)
        source.origin = replace(source.origin, given=self.origin.given, na_values=self.origin.na_values)
        return source

    def select(self, names: Sequence[str]) -> Source | None:
        own = features_of(self).names_beside(Features(len(names), tuple(names)))
        if own is None or own == tuple(names):
            return None
        kind = "row" if self.feature_names else "coordinate"
        places = places_of(names, own, f"{kind}s")
        if lacking := list(compress(names, places == ABSENT)):
            raise ValueError(
                f"The data has no {kind} for {len(lacking):,} of the model's features: {listing(lacking)}."
            )
        source = _source([cube.taking(places) for cube in self._cubes], named_features(names))
        source.origin = self.origin
        return source

    def blocks(self, max_rows: int) -> Iterator[Block]:
        most_bytes = BLOCK_BYTES if self.device == "cpu" else LARGEST_BLOCK_BYTES
        wanted = rows_at_once(most_bytes / self.row_bytes, max_rows)
        step = self._step(wanted, self._cubes[0].sample_axes, self.row_bytes)
        integers = range(self.n_features if any(cube.may_round for cube in self._cubes) else 0)
        return self._ahead(unrounded(self._row_blocks(step, max_rows), self, integers))

    def sample(self, n_rows: int) -> Array:
        if not self.n_rows:
            return np.empty((0, self.n_features), self.dtype)
        with self._stamps.unchanged(), self.owner.active(), Workers() as workers:
            each = map_for(self.origin.paths)
            runs = map(Block, each(lambda run: self._read(run, None, workers), sampled_runs(self.n_rows, n_rows)))
            return np.concatenate([np.array(to_host(block.values)) for block in self.owner.lend(runs)])

    def locate(self, row: int, column: int) -> str:
        number = bisect_right(self._starts, row) - 1
        cube = self._cubes[number]
        if cube.grid.is_matrix:
            return super().locate(row, column)
        cell = f"{cube.samples.describe(row - self._starts[number])} {self._features.describe(column)}".strip()
        return f"{cube.label}, {cell!r}" if cube.origin.paths else repr(cell)

    def shards(self) -> list[Source]:
        if len(self._cubes) == 1:
            return [self]
        return [type(self)([cube], self._features) for cube in self._cubes]

    def carrying(self) -> Source:
        """This source with the samples' coordinates as its carried columns."""
        if not self.columns.unused:
            return self
        source = copy(self)
        source.carried_columns = self._coordinates(slice(0, 0))
        return source

    def _coordinates(self, rows: slice) -> Any:
        import polars as pl

        assert self.sample_grid is not None
        cells = np.arange(rows.start, rows.stop)
        columns = {name: self.sample_grid.values_at(name, cells) for name in self.columns.unused}
        return pl.DataFrame({name: _as_polars_takes(values) for name, values in columns.items()})

    def _row_blocks(self, step: int, max_rows: int) -> Generator[Block, None, None]:
        with self._stamps.unchanged(), Workers() as workers:
            for start in range(0, self.n_rows, step):
                rows = slice(start, min(start + step, self.n_rows))
                carried = None if self.carried_columns is None else self._coordinates(rows)
                yield from Block(self._read(rows, None, workers), start, carried=carried).pieces(max_rows)

    def _ahead(self, blocks: Generator[Block, None, None]) -> Iterator[Block]:
        is_quick = self._cubes[0].is_in_memory or self.n_rows * self.row_bytes < SMALL_BYTES
        return self.owner.lend(blocks if is_quick else prefetched(blocks))

    def _step(self, wanted: int, axes: Sequence[int], line_bytes: float) -> int:
        """About so many rows or columns: whole chunks if there are any, and one box of the array if that fits."""
        cube = self._cubes[0]
        step = whole_chunks(wanted, cube.chunk_length(axes), line_bytes)
        inner_size = math.prod(cube.grid.shape[axis] for axis in axes[1:])
        return step - step % inner_size if step > inner_size else step

    def _read(self, rows: slice, columns: slice | None, workers: Workers) -> Array:
        """These rows, from each cube that has some of them."""
        stop = min(rows.stop, self.n_rows)

        def read_part(number: int) -> Array:
            start, end = self._starts[number : number + 2]
            return self._cubes[number].read(slice(max(rows.start, start) - start, min(stop, end) - start), columns)

        touched = range(bisect_right(self._starts, rows.start) - 1, bisect_right(self._starts, stop - 1))
        numbers = [number for number in touched if self._cubes[number].samples.size]
        each = map if self._cubes[0].is_in_memory else workers.each
        parts = list(each(read_part, numbers))
        values = parts[0] if len(parts) == 1 else namespace(parts[0]).concatenate(parts)
        return values.astype(self.dtype, copy=False)


class CubeColumns(CubeSource, ColumnReadable):
    """Cubes that are stored so that a few columns cost little more than their share."""

    def column_blocks(self, max_columns: int) -> Iterator[Block]:
        step = self._step(max_columns, self._cubes[0].feature_axes, self.n_rows * self.dtype.itemsize)
        return self._ahead(self._column_blocks(step, max_columns))

    def _column_blocks(self, step: int, max_columns: int) -> Generator[Block, None, None]:
        with self._stamps.unchanged(), Workers() as workers:
            for start in range(0, self.n_features, step):
                columns = slice(start, min(start + step, self.n_features))
                yield from Block(self._read(slice(0, self.n_rows), columns, workers).T, start).pieces(max_columns)


def _note(cube: Cube) -> str:
    return f"samples along {_named(cube.samples)}, features along {_named(cube.features)}"


def _named(grid: Grid) -> str:
    return " and ".join(map(repr, grid.dims)) or "no axis"


def _as_polars_takes(values: np.ndarray) -> np.ndarray:
    """Dates of other calendars become text, and polars has no times in seconds or coarser units."""
    if values.dtype.kind in "mM" and np.datetime_data(values.dtype)[0] not in ("ms", "us", "ns"):
        return values.astype(f"{values.dtype.kind}8[ms]")
    return values.astype(str) if values.dtype.kind in "OS" else values
