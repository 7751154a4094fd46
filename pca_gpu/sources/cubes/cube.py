"""One N-D array as a matrix: some of its axes number the rows, and the others the columns.

`cube_of` makes one of an array that the user holds, of whichever library.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.sparse import issparse

from pca_gpu.core.arrays import Array, beside, device_of, float_dtype, namespace, on_device
from pca_gpu.core.features import Features, Places
from pca_gpu.core.grid import Grid
from pca_gpu.sources.base import LAZY, Origin, Owner, Source
from pca_gpu.sources.changes import Stamps
from pca_gpu.sources.cubes.boxes import Box, boxes
from pca_gpu.sources.cubes.labels import decoder_of, grid_of, in_stored_order, stored_grid, xarray
from pca_gpu.sources.files.conventions import Decoded, decoded
from pca_gpu.sources.files.hierarchy import choose_dataset
from pca_gpu.sources.files.open_arrays import OpenFile
from pca_gpu.sources.memory.array import MappedFile, memmap_behind
from pca_gpu.sources.memory.foreign import foreign_owner, shared
from pca_gpu.sources.na_values import na_as_nan
from pca_gpu.sources.read_options import listing, option
from pca_gpu.sources.recognise import is_frame, is_from, is_sliceable, shares_its_memory
from pca_gpu.sources.wide_integers import is_wide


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
    keeps_axes: bool = False  # whether the user has said which axes the samples lie along
    na_numbers: Sequence[float] = ()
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
        return replace(self, sample_axes=axes, feature_axes=others, keeps_axes=bool(sample_dims))

    def with_na(self, marks: Sequence[float]) -> "Cube":
        """This cube with NaN in place of these numbers."""
        if not marks or self.dtype.kind not in "biu":
            return replace(self, na_numbers=marks)
        may_round = is_wide(self.dtype) and self.device == "cpu"
        return replace(self, na_numbers=marks, dtype=np.dtype(np.float64), may_round=may_round)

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
        """The values in a box. Both have the axes of the samples, and then those of the features."""
        axes = self.sample_axes + self.feature_axes
        index = tuple(box[axes.index(axis)] for axis in range(len(axes)))
        values = self.convert(array[index[1:]])[None] if self.has_scalar_time else self.convert(array[index])
        return na_as_nan(values, self.na_numbers).transpose(*axes)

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


def cube_of(data: Any, dataset: str | None = None) -> Cube:
    """The cube of an array or, for an xarray Dataset, of its variable `dataset`. It is not yet split."""
    if is_from(data, "xarray.Dataset"):
        variables = {name: data[name] for name in data.variables if name in data.data_vars or data[name].ndim < 2}
        return _labelled(data[choose_dataset(data, variables, dataset, "The xarray Dataset")])
    if is_from(data, "xarray"):
        return _labelled(data if hasattr(data, "coords") else xarray().DataArray(data))
    if issparse(data) or is_frame(data):
        raise ValueError(f"{option('sample_dims')} is for dense arrays. For one feature a row, pass transpose=True.")
    if is_from(data, "torch.Tensor"):
        from pca_gpu.sources.memory.tensors import tensor_slices

        slices, dtype, owner = tensor_slices(data)
        return _plain(slices.array, dtype, convert=slices.convert, device=slices.device, owner=owner, is_in_memory=True)
    if is_from(data, "PIL"):
        from pca_gpu.sources.files.formats.image import as_array

        return _numpy(as_array(data))
    if is_from(data, "dask"):
        return _plain(data, data.dtype, convert=_computed, chunks=data.chunksize, origin=LAZY)
    if isinstance(data, np.ndarray):
        return _numpy(data)
    if on_device(data):
        return _plain(data, data.dtype, convert=shared, device=device_of(data), is_in_memory=True)
    if shares_its_memory(data):
        return replace(cube_of(shared(data)), owner=foreign_owner(data))
    if is_sliceable(data):
        file = OpenFile(data)
        values = decoded(data)
        chunks = getattr(values, "chunks", None)
        may_round = isinstance(values, Decoded) and values.decoder.may_round
        cube = _plain(values, values.dtype, chunks=chunks, may_round=may_round, origin=file.origin, stamps=file.stamps)
        return replace(cube, grid=stored_grid(data))
    return _numpy(np.asarray(data))


def stack_of(images: list[Any] | tuple[Any, ...], dataset: str | None) -> list[Cube]:
    """A cube of one sample for each image. xarray objects keep their own axes for the samples."""
    if is_from(images[0], "xarray"):
        return [cube_of(image, dataset) for image in images]
    are_frames = any(image.tell() for image in images if is_from(image, "PIL"))  # which the user has sought out
    cubes = [_image_cube(image, all_frames=not are_frames) for image in images]
    if len({cube.device for cube in cubes}) > 1:
        raise ValueError("These images are on different devices. Move them to one.")
    return cubes


def _image_cube(image: Any, all_frames: bool) -> Cube:
    if not is_from(image, "PIL"):
        return cube_of((image if hasattr(image, "shape") else np.asarray(image))[None])
    from pca_gpu.sources.files.formats import image as images

    frames, grid = images.decoded(image, all_frames)
    return replace(_numpy(frames), grid=grid)


def _plain(array: Any, dtype: np.dtype, **facts: Any) -> Cube:
    if any(np.isnan(size) for size in array.shape):
        raise ValueError("This Dask array's shape is unknown. Pass X.compute_chunk_sizes().")
    return Cube(partial(nullcontext, array), Grid.of_shape(array.shape), np.dtype(dtype), **facts)


def _numpy(array: np.ndarray) -> Cube:
    cube = _plain(array, array.dtype, is_in_memory=True)
    if np.ma.is_masked(array):
        cube = replace(cube, dtype=float_dtype(array.dtype), convert=_with_nan, may_round=is_wide(array.dtype))
    if memmap_behind(array) is None:
        return cube
    file = MappedFile(array)
    return replace(cube, origin=file.origin, owner=Owner(lend=file.one_at_a_time))


def _with_nan(masked: np.ma.MaskedArray) -> Array:
    return np.ma.filled(masked.astype(float_dtype(masked.dtype)), np.nan)


def _computed(part: Any) -> Array:
    values = part.compute()
    return _with_nan(values) if np.ma.is_masked(values) else np.asarray(values)


def _labelled(array: Any) -> Cube:
    """The cube of a DataArray."""
    # Asking for the data of a variable that is still in its file would load all of it.
    is_in_file = not (array.chunks or array.variable._in_memory)
    if is_in_file:
        stored = array.encoding.get("preferred_chunks")
        chunks = tuple(stored.get(dim, 1) for dim in array.dims) if stored else None
        cube = _plain(in_stored_order(array.variable), array.dtype, chunks=chunks, origin=LAZY)
    else:
        cube = cube_of(array.data)
    grid = grid_of(array)
    cube = replace(cube, grid=grid, has_scalar_time=len(grid.dims) > array.ndim)
    if cube.device != "cpu" or (decoder := decoder_of(array)) is None:
        return cube

    def convert(part: Any) -> Array:
        values = cube.convert(part)
        if not is_in_file and "scale_factor" not in array.attrs and decoder.is_invalid(values).any():
            warnings.warn(
                f"{array.name!r} has values outside its valid range, which count as missing, as they do in its file. "
                "If you have changed its values since it was opened, as with -=, pass X.drop_encoding().",
                stacklevel=2,
            )
        return decoder(values)

    if decoder.is_plain:
        return replace(cube, may_round=decoder.may_round)
    return replace(cube, may_round=decoder.may_round, convert=convert, dtype=decoder.dtype)
