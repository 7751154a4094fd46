"""Telling what a user has passed, and choosing the columns of a data frame, without importing its library."""

import os
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from pca_gpu._util.paths import StorageOptions, located
from pca_gpu.core.grid import TIME_NAMES
from pca_gpu.sources.base import Source


@lru_cache(maxsize=256)
def _ancestry(kind: type) -> frozenset[str]:
    """The libraries and classes that a type descends from, such as "torch" and "torch.Tensor"."""
    names = set()
    for ancestor in kind.__mro__:
        library = ancestor.__module__.partition(".")[0]
        names |= {library, f"{library}.{ancestor.__name__}"}
    return frozenset(names)


def is_from(data: object, *names: str) -> bool:
    """Whether it is an object of one of these libraries, such as "dask", or classes, such as "torch.Tensor"."""
    kind: type = type(data)
    return not _ancestry(kind).isdisjoint(names)


def named_paths(data: Any) -> tuple[str | os.PathLike[str], ...]:
    """The paths, folders and globs that an input was given as, if it was."""
    if isinstance(data, Source):
        return data.origin.given
    items = data if isinstance(data, list | tuple) else [data]
    return tuple(items) if items and isinstance(items[0], str | os.PathLike) else ()


def with_storage_options(data: Any, storage_options: StorageOptions) -> Any:
    """The input, with these options for any URLs that it consists of. One that `read` has opened keeps its own."""
    paths = () if isinstance(data, Source) else named_paths(data)
    if not paths:
        return data
    if not all(isinstance(item, str | os.PathLike) and item != "" for item in paths):
        raise ValueError("`read` takes a path, a glob, a folder, a list of these, or a data frame.")
    return [located(item, storage_options) for item in paths]


def is_bfloat16(data: Any) -> bool:
    """Whether it has the dtype that ml_dtypes adds to NumPy, JAX and CuPy."""
    dtype = getattr(data, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind == "V" and dtype.name == "bfloat16"


def is_list_of_blocks(data: Any) -> bool:
    return isinstance(data, list | tuple) and len(data) > 0 and len(getattr(data[0], "shape", ())) >= 2


def is_cube(data: Any) -> bool:
    """Whether it is an xarray Dataset, or an array of more than two dimensions."""
    return is_from(data, "xarray.Dataset") or len(getattr(data, "shape", ())) > 2


def needs_read(data: Any) -> bool:
    """Whether only `read` opens it: paths, a list of images, N-D xarray objects, a Spark frame or a Ray dataset."""
    is_list = isinstance(data, list | tuple) and len(data) > 0
    first = data[0] if is_list else data
    if is_from(first, "xarray"):
        are_time_steps = is_list and is_labelled_matrix(first) and scalar_time(first) is not None
        return are_time_steps or is_cube(first)
    return bool(named_paths(data)) or (is_list and is_from(first, "PIL.Image")) or is_engine_table(data)


def scalar_time(array: Any) -> Any:
    """A DataArray's coordinate of time if that has no axis, and otherwise None."""
    return next((array[name] for name in TIME_NAMES if name in array.coords and not array[name].ndim), None)


def is_labelled_matrix(data: Any) -> bool:
    return is_from(data, "xarray.DataArray") and data.ndim == 2 and is_sliceable(data)


def is_indexed_dataset(data: Any) -> bool:
    return is_from(data, "torch.Dataset") and not isinstance(data, Iterable)


def is_anndata(data: Any) -> bool:
    return is_from(data, "anndata.AnnData")


def is_backed_sparse(data: Any) -> bool:
    return is_from(data, "anndata") and hasattr(data, "group")


def is_arrow_batches(data: Any) -> bool:
    """Whether it is an Arrow dataset, scanner or reader, or another library's stream of record batches."""
    kind = type(data)
    if kind.__module__.startswith("pyarrow.") and hasattr(kind, "to_batches") and hasattr(kind, "count_rows"):
        return True
    return hasattr(kind, "__arrow_c_stream__") and not hasattr(kind, "__array__")


def is_frame(data: Any) -> bool:
    return is_from(data, "pandas", "polars", "pyarrow") and hasattr(type(data), "columns")


def is_engine_table(data: Any) -> bool:
    """Whether it is a Spark frame or a Ray dataset."""
    return is_from(data, "ray.Dataset") or (is_from(data, "pyspark") and hasattr(type(data), "mapInArrow"))


def is_table(data: Any) -> bool:
    """Whether it is a data frame of any library but Dask, or a stream of Arrow batches."""
    return is_arrow_batches(data) or (hasattr(type(data), "columns") and not is_from(data, "dask"))


def shares_its_memory(data: Any) -> bool:
    return hasattr(data, "__dlpack__") or hasattr(data, "__cuda_array_interface__")


def is_sliceable(data: Any) -> bool:
    """Whether it is an array that gives NumPy's slices, as an open HDF5 or Zarr array does."""
    dtype = getattr(data, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind != "O" and hasattr(data, "shape") and hasattr(data, "__getitem__")


def without_columns(data: Any, names: tuple[str, ...]) -> Any:
    """A bare frame without those of these columns that it has. No values are copied."""
    if not names or not is_bare_frame(data):
        return data
    if is_from(data, "pandas"):  # where choosing columns would copy them
        frame = data.copy(deep=False)
        for name in set(names).intersection(frame.columns):
            del frame[name]
        return frame
    present = column_names(data)
    return (
        data if set(names).isdisjoint(present) else only_columns(data, [name for name in present if name not in names])
    )


def column_names(frame: Any) -> list[str]:
    if is_from(frame, "polars"):
        return frame.collect_schema().names()
    return frame.column_names if is_from(frame, "pyarrow") else list(frame.columns)


def only_columns(frame: Any, names: list[str]) -> Any:
    if is_from(frame, "polars"):
        import polars as pl

        return frame.select(pl.selectors.by_name(names))
    return frame.select(names) if is_from(frame, "pyarrow") else frame[names]


def is_bare_frame(data: Any) -> bool:
    return is_frame(data) or (is_from(data, "dask") and hasattr(type(data), "columns"))
