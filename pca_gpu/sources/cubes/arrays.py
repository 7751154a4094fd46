"""The `Cube` for an array that the user holds, of whichever library."""

import warnings
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import issparse

from pca_gpu.core.arrays import Array, device_of, float_dtype, on_device
from pca_gpu.core.grid import Grid
from pca_gpu.sources.base import LAZY, Owner
from pca_gpu.sources.cubes.cube import Cube
from pca_gpu.sources.cubes.labels import grid_with_time
from pca_gpu.sources.files.conventions import Decoder, Transposed, decoded
from pca_gpu.sources.files.formats import NETCDF
from pca_gpu.sources.files.hierarchy import check_classic_length, choose_dataset
from pca_gpu.sources.files.open_arrays import OpenFile
from pca_gpu.sources.memory.array import MappedFile, memmap_behind
from pca_gpu.sources.memory.foreign import foreign_owner, shared
from pca_gpu.sources.read_options import option
from pca_gpu.sources.recognise import is_frame, is_from, is_sliceable, shares_its_memory


def cube_of(data: Any, dataset: str | None = None) -> Cube:
    if is_from(data, "xarray.Dataset"):
        variables = {name: data[name] for name in data.variables if name in data.data_vars or data[name].ndim < 2}
        return _labelled(data[choose_dataset(data, variables, dataset, "The xarray Dataset")])
    if is_from(data, "xarray"):
        return _labelled(data if hasattr(data, "coords") else _as_data_array(data))
    if issparse(data) or is_frame(data):
        raise ValueError(f"{option('sample_dims')} is for dense arrays. For one feature a row, pass transpose=True.")
    if is_from(data, "torch.Tensor"):
        from pca_gpu.sources.memory.tensors import tensor_slices

        slices, dtype, owner = tensor_slices(data)
        return _held(slices.array, dtype, convert=slices.convert, device=slices.device, owner=owner, is_in_memory=True)
    if is_from(data, "PIL"):
        from pca_gpu.sources.files.formats.image import as_array

        return _numpy(as_array(data))
    if is_from(data, "dask"):
        return _held(data, data.dtype, convert=_computed, chunks=data.chunksize, origin=LAZY)
    if isinstance(data, np.ndarray):
        return _numpy(data)
    if on_device(data):
        return _held(data, data.dtype, convert=shared, device=device_of(data), is_in_memory=True)
    if shares_its_memory(data):
        return replace(cube_of(shared(data)), owner=foreign_owner(data))
    if is_sliceable(data):
        file = OpenFile(data)
        values = decoded(data)
        chunks = getattr(values, "chunks", None)
        return _held(values, values.dtype, chunks=chunks, origin=file.origin, stamps=file.stamps)
    return _numpy(np.asarray(data))


def stack_of(images: list[Any] | tuple[Any, ...], dataset: str | None) -> list[Cube]:
    """Each image is one sample. xarray objects have axes of their own for the samples, and are not stacked."""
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
    from pca_gpu.sources.files.formats.image import decoded

    frames, grid = decoded(image, all_frames)
    return replace(_numpy(frames), grid=grid)


def _held(array: Any, dtype: np.dtype, **facts: Any) -> Cube:
    if any(np.isnan(size) for size in array.shape):
        raise ValueError("This Dask array's shape is unknown. Pass X.compute_chunk_sizes().")
    return Cube(partial(nullcontext, array), Grid.of_shape(array.shape), np.dtype(dtype), **facts)


def _numpy(array: np.ndarray) -> Cube:
    cube = _held(array, array.dtype, is_in_memory=True)
    if np.ma.is_masked(array):
        cube = replace(cube, dtype=float_dtype(array.dtype), convert=_with_nan)
    if memmap_behind(array) is None:
        return cube
    file = MappedFile(array)
    return replace(cube, origin=file.origin, owner=Owner(lend=file.one_at_a_time))


def _with_nan(masked: np.ma.MaskedArray) -> Array:
    return np.ma.filled(masked.astype(float_dtype(masked.dtype)), np.nan)


def _computed(part: Any) -> Array:
    values = part.compute()
    return _with_nan(values) if np.ma.is_masked(values) else np.asarray(values)


def _as_data_array(variable: Any) -> Any:
    import xarray

    return xarray.DataArray(variable)


def _labelled(array: Any) -> Cube:
    variable = array.variable
    # Asking for the data of a variable that is still in its file would load all of it.
    is_in_file = not (array.chunks or variable._in_memory)
    if is_in_file:
        stored = array.encoding.get("preferred_chunks")
        chunks = tuple(stored.get(dim, 1) for dim in array.dims) if stored else None
        cube = _held(_in_stored_order(variable), array.dtype, chunks=chunks, origin=LAZY)
    else:
        cube = cube_of(array.data)
    # Arithmetic drops the encoding. It keeps the attributes, although they describe the values in the file.
    if "dtype" in array.encoding and cube.dtype.kind in "iuf" and cube.device == "cpu":
        cube = _decoded_as_its_file(cube, array, is_in_file)
    grid = grid_with_time(array)
    return replace(cube, grid=grid, has_scalar_time=len(grid.dims) > array.ndim)


def _decoded_as_its_file(cube: Cube, array: Any, is_in_file: bool) -> Cube:
    """The cube of a DataArray that xarray has opened, with the gaps that reading the file itself would give."""
    path = Path(array.encoding.get("source") or "")
    if path.is_file():
        check_classic_length(path)
    is_netcdf = path.suffix.lower() in NETCDF or "contiguous" in array.encoding
    decoder = Decoder(cube.dtype, array.attrs, is_netcdf, array.encoding)
    cube = replace(cube, may_round=decoder.may_round)
    if decoder.is_plain:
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

    return replace(cube, convert=convert, dtype=decoder.dtype)


def _in_stored_order(variable: Any) -> Any:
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
    found = [_side(places) for places in indexed.key.tuple]
    axes = [axis for axis, _ in found if axis is not None]
    if len(axes) != len(set(axes)):  # some cells have been picked one by one
        return variable
    # The variable's axes of length 1 can stand for any in the file that have one place.
    spare = [axis for axis, size in enumerate(variable.shape) if size == 1]
    axes = [spare.pop() if axis is None and spare else axis for axis, _ in found]
    if spare or any(side is None for _, side in found):
        return variable
    sides = tuple(side.start if axis is None else side for axis, (_, side) in zip(axes, found, strict=True))
    data = indexing.LazilyIndexedArray(indexed.array).oindex[indexing.OuterIndexer(sides)]
    for step in map(copy, reversed(steps)):
        step.array = data
        data = step
    axes = [axis for axis in axes if axis is not None]
    return Transposed(type(variable)([variable.dims[axis] for axis in axes], data), np.argsort(axes).tolist())


def _side(places: np.ndarray) -> tuple[int | None, Any]:
    """The axis along which an index for every cell varies, if it does, and the same index for that axis alone."""
    varying = [axis for axis in range(places.ndim) if np.diff(places, axis=axis).any()]
    if len(varying) > 1:
        return None, None
    line = places[tuple(slice(None) if axis in varying else 0 for axis in range(places.ndim))].ravel()
    is_run = (np.diff(line) == 1).all()
    return next(iter(varying), None), slice(int(line[0]), int(line[-1]) + 1) if is_run else line
