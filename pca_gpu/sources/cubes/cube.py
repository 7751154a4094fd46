"""One N-D array as a matrix: some of its axes number the rows, and the others the columns."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from pca_gpu.core.arrays import Array, beside, namespace
from pca_gpu.core.features import Features, Places
from pca_gpu.core.grid import Grid
from pca_gpu.sources.base import Origin, Owner, Source
from pca_gpu.sources.changes import Stamps
from pca_gpu.sources.cubes.boxes import Box, boxes
from pca_gpu.sources.read_options import listing, option


@dataclass(frozen=True, eq=False)
class Cube:
    """An array with its grid, and which of its axes hold the samples and which the features."""

    opened: Callable[[], AbstractContextManager[Any]]  # gives the array, which takes a slice for each axis
    grid: Grid  # of all its axes
    dtype: np.dtype  # of converted slices
    convert: Callable[[Any], Array] = np.asarray  # a slice, to an array on `device`
    device: str = "cpu"
    chunks: tuple[int, ...] | None = None  # the boxes in which it is stored, if each must be unpacked whole
    is_in_memory: bool = False
    may_round: bool = False  # whether it holds 64-bit integers that have become floats
    has_scalar_time: bool = False  # which is the grid's first axis, and no axis of the array
    origin: Origin = Source.origin
    owner: Owner = Source.owner
    stamps: Stamps = field(default_factory=Stamps)
    sample_axes: tuple[int, ...] = (0,)
    feature_axes: tuple[int, ...] = ()
    order: Places | None = None  # which of the stored columns to give, if not all in their order

    @cached_property
    def samples(self) -> Grid:
        return self.grid.part(self.sample_axes)

    @cached_property
    def features(self) -> Grid:
        """The axes of the features, as they are stored."""
        return self.grid.part(self.feature_axes)

    @property
    def label(self) -> str:
        return str(self.origin.paths[0]) if self.origin.paths else "The data"

    def split(self, sample_dims: Sequence[str]) -> "Cube":
        """This cube with its samples along these axes. With none, they lie along time, or else along the first axis."""
        axes = tuple(map(self._axis, sample_dims)) or (self.grid.time_axis() or 0,)
        others = tuple(axis for axis in range(len(self.grid.dims)) if axis not in axes)
        if len(set(axes)) < len(axes) or not others:
            raise ValueError(f"{option('sample_dims')} must give each axis once, and leave one for the features.")
        return replace(self, sample_axes=axes, feature_axes=others)

    def aligned(self, features: Grid, keeps_axes: bool) -> "Cube":
        """This cube with its features as in that grid. Unless it `keeps_axes`, unnamed axes are split as those were.

        If this is another grid, a ValueError gives the reason.
        """
        dims = self.grid.dims
        axes = self.feature_axes
        if features.is_labelled and self.grid.is_labelled:
            if set(features.dims) <= set(dims) and (features.needs_its_names or not self.grid.is_matrix):
                axes = tuple(map(dims.index, features.dims))
            elif features.needs_its_names and self.features.needs_its_names:
                raise ValueError(f"it has the axes {listing(dims)}, not {listing(features.dims)}")
        elif not keeps_axes and len(dims) == features.n_whole_axes:
            axes = features.axes
        elif not keeps_axes:
            axes = tuple(range(len(dims)))[-len(features.dims) :]
        cube = self
        if axes != self.feature_axes:
            others = tuple(axis for axis in range(len(dims)) if axis not in axes)
            is_same_split = set(others) == set(self.sample_axes)
            cube = replace(self, sample_axes=self.sample_axes if is_same_split else others, feature_axes=axes)
        given = Features(cube.features.size, grid=cube.features)
        return replace(cube, order=Features(features.size, grid=features).places_in(given))

    def taking(self, places: Places) -> "Cube":
        """This cube with only these of its columns, in this order."""
        return replace(self, order=places if self.order is None else self.order[places])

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
        """The axis that has this name or number."""
        dims = self.grid.dims
        if dim in dims:
            return dims.index(dim)
        if dim in map(str, range(-len(dims), len(dims))):
            return int(dim) % len(dims)
        raise ValueError(
            f"{self.label} has no axis {dim!r} for {option('sample_dims')}. "
            f"Its axes are {listing(dims)}, or by number 0 to {len(dims) - 1}."
        )
