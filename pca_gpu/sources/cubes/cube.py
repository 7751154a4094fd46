"""One N-D array as a matrix: some of its axes number the rows, and the others the columns."""

import math
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pca_gpu.core.arrays import Array, beside, namespace
from pca_gpu.core.grid import Grid
from pca_gpu.sources.base import Origin, Owner, Source
from pca_gpu.sources.changes import Stamps
from pca_gpu.sources.cubes.boxes import Box, boxes
from pca_gpu.sources.read_options import listing, option

PIXELS = "pixel_type"  # the attribute of an image's grid that gives its depth, and so the scale of its values
COLOURS = "pixel_colours"  # and the one that says what its channels mean
# What xarray, Dask and our own NetCDF output call an array that has no name.
_NO_NAME = re.compile(r"__xarray_dataarray_variable__|.+-[0-9a-f]{32}|values|")


def check_same_quantity(grid: Grid, label: str, wanted: Grid, owner: str, *, may_be_renamed: bool = False) -> None:
    """Refuse values that are evidently of another kind than `owner` has, however well their axes match."""
    are_named = not any(_NO_NAME.fullmatch(name or "") for name in (grid.name, wanted.name))
    if are_named and grid.name != wanted.name:
        finding = f"{label} holds the variable {grid.name!r}, but {owner} holds {wanted.name!r}."
        if not may_be_renamed:
            raise ValueError(
                f"{finding} Use one variable at a time. If these are the same quantity, give them one name. "
                f"A model also takes a file's variable if you ask for it with {option('dataset')}."
            )
        warnings.warn(f"{finding} If these are the same quantity, rename it to silence this.", stacklevel=2)
    depth = grid.attrs.get(PIXELS)
    wanted_depth = wanted.attrs.get(PIXELS)
    are_16_bit = {depth, wanted_depth} == {"uint16", "int32"}  # Pillow's mode I holds those of 16 bits too
    if depth and wanted_depth and depth != wanted_depth and not are_16_bit:
        raise ValueError(
            f"{label} has {depth} pixels, but {owner} has {wanted_depth}, so their values are on different scales. "
            "Convert the images to one depth."
        )
    colours = grid.attrs.get(COLOURS)
    wanted_colours = wanted.attrs.get(COLOURS)
    if colours and wanted_colours and colours != wanted_colours:
        raise ValueError(f"{label} has {colours} colours, but {owner} has {wanted_colours}. Convert the images to RGB.")


@dataclass(frozen=True, eq=False)
class Cube:
    opened: Callable[[], AbstractContextManager[Any]]  # gives the array, which takes a slice for each axis
    grid: Grid  # of all its axes
    dtype: np.dtype  # of converted slices
    convert: Callable[[Any], Array] = np.asarray  # a slice, to an array on `device`
    device: str = "cpu"
    chunks: tuple[int, ...] | None = None  # the boxes in which it is stored, if each must be unpacked whole
    is_in_memory: bool = False
    has_scalar_time: bool = False  # which is the grid's first axis, and no axis of the array
    origin: Origin = Source.origin
    owner: Owner = Source.owner
    stamps: Stamps = field(default_factory=Stamps)
    sample_axes: tuple[int, ...] = (0,)
    feature_axes: tuple[int, ...] = ()
    order: NDArray[np.intp] | None = None  # which of the stored columns to give, if not all in their order

    @cached_property
    def samples(self) -> Grid:
        return self.grid.part(self.sample_axes)

    @cached_property
    def features(self) -> Grid:
        """As they are stored."""
        return self.grid.part(self.feature_axes)

    @property
    def label(self) -> str:
        return str(self.origin.paths[0]) if self.origin.paths else "The data"

    def split(self, sample_dims: Sequence[str]) -> "Cube":
        """With the samples along these axes. With none, they lie along time, or else along the first axis."""
        axes = tuple(map(self._axis, sample_dims)) or (self.grid.time_axis() or 0,)
        others = tuple(axis for axis in range(len(self.grid.dims)) if axis not in axes)
        if len(set(axes)) < len(axes) or not others:
            raise ValueError(f"{option('sample_dims')} must give each axis once, and leave one for the features.")
        return replace(self, sample_axes=axes, feature_axes=others)

    def aligned(self, features: Grid, keeps_axes: bool) -> "Cube":
        """With the features as in that grid. Unless it `keeps_axes`, unnamed ones are split as that grid's were.

        If this is another grid, a ValueError gives the reason.
        """
        dims = self.grid.dims
        axes = self.feature_axes
        if features.is_labelled and self.grid.is_labelled:
            if not set(features.dims) <= set(dims):
                raise ValueError(f"it has the axes {listing(dims)}, not {listing(features.dims)}")
            axes = tuple(map(dims.index, features.dims))
        elif not keeps_axes and len(dims) == features.n_whole_axes:
            axes = features.axes
        elif not keeps_axes:
            axes = tuple(range(len(dims)))[-len(features.dims) :]
        cube = self
        if axes != self.feature_axes:
            others = tuple(axis for axis in range(len(dims)) if axis not in axes)
            is_same_split = set(others) == set(self.sample_axes)
            cube = replace(self, sample_axes=self.sample_axes if is_same_split else others, feature_axes=axes)
        return replace(cube, order=features.order_in(cube.features))

    def read(self, rows: slice, columns: slice | None = None) -> Array:
        """A part of the matrix, which is a view of the array where that can be. The slices must lie within it."""
        if self.order is not None:
            values = self._stored(rows, slice(0, self.features.size))
            return values[:, beside(values, self.order[columns or slice(None)])]
        return self._stored(rows, columns or slice(0, self.features.size))

    def chunk_length(self, axes: Sequence[int]) -> int:
        """How many rows or columns it takes to cover whole chunks, given the axes that number them."""
        for number, axis in enumerate(axes):
            if self.chunks and self.chunks[axis] > 1:
                length = min(self.chunks[axis], self.grid.shape[axis])
                return length * math.prod(self.grid.shape[later] for later in axes[number + 1 :])
        return 1

    def _stored(self, rows: slice, columns: slice) -> Array:
        row_boxes = list(boxes(self.samples.shape, rows.start, rows.stop))
        column_boxes = list(boxes(self.features.shape, columns.start, columns.stop))
        matrix = None
        with self.opened() as array:
            for row_box, row_place in row_boxes:
                for column_box, column_place in column_boxes:
                    values = self._box(array, row_box + column_box).reshape(row_place.stop - row_place.start, -1)
                    if len(row_boxes) == len(column_boxes) == 1:
                        return values
                    if matrix is None:
                        shape = rows.stop - rows.start, columns.stop - columns.start
                        matrix = namespace(values).empty(shape, self.dtype)
                    matrix[row_place, column_place] = values
        return matrix

    def _box(self, array: Any, box: Box) -> Array:
        """The box and the result have the axes of the samples, and then those of the features."""
        axes = self.sample_axes + self.feature_axes
        index = tuple(box[axes.index(axis)] for axis in range(len(axes)))
        values = self.convert(array[index[1:]])[None] if self.has_scalar_time else self.convert(array[index])
        return values.transpose(*axes)

    def _axis(self, dim: str) -> int:
        """From its name or its number."""
        dims = self.grid.dims
        if dim in dims:
            return dims.index(dim)
        if dim in map(str, range(-len(dims), len(dims))):
            return int(dim) % len(dims)
        raise ValueError(
            f"{self.label} has no axis {dim!r} for {option('sample_dims')}. "
            f"Its axes are {listing(dims)}, or by number 0 to {len(dims) - 1}."
        )
