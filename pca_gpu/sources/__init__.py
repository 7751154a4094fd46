"""Every kind of input, as blocks of rows."""

import os
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from scipy.sparse import issparse

from pca_gpu.core.arrays import on_device
from pca_gpu.sources.array import ArraySource, MemmapSource, memmap_behind
from pca_gpu.sources.base import Source
from pca_gpu.sources.foreign import cupy_sparse_source, foreign_source, is_bfloat16
from pca_gpu.sources.sliced import OpenArray, backed_sparse
from pca_gpu.sources.sparse import SparseSource
from pca_gpu.sources.stream import MaskedSource, StreamSource


def as_source(data: Any) -> Source:
    """The source for whatever a user passed. A library is imported only if the data is one of its objects."""
    if isinstance(data, Source):
        return data
    if is_bfloat16(data):
        return foreign_source(data)
    if isinstance(data, np.ma.MaskedArray):
        return MaskedSource(data, as_source(data.data)) if np.ma.is_masked(data) else as_source(data.data)
    if isinstance(data, np.ndarray):
        return ArraySource(_as_numbers(np.asarray(data))) if memmap_behind(data) is None else MemmapSource(data)
    if on_device(data):
        return ArraySource(data)
    if issparse(data):
        return SparseSource(data)
    if isinstance(data, deque):
        data = list(data)
    first = data[0] if isinstance(data, list | tuple) and data else data
    if isinstance(first, str | os.PathLike):
        from pca_gpu.sources.reading import read

        return read(data)
    if isinstance(data, list | tuple):
        is_block = len(getattr(first, "shape", ())) >= 2
        if is_block:
            return StreamSource(data, as_source)
        has_masks = any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, data)))
        return as_source(np.ma.array(data) if has_masks else np.asarray(data))
    return _from_library(data)


def _from_library(data: Any) -> Source:
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(data).__mro__}
    libraries = {library for library, _ in kinds}
    if ("torch", "Tensor") in kinds:
        from pca_gpu.sources.tensors import tensor_source

        return tensor_source(data)
    if ("torch", "Dataset") in kinds and not isinstance(data, Iterable):
        return StreamSource((data[index] for index in range(len(data))), as_source)
    if "dask" in libraries:
        from pca_gpu.sources.dask_collections import dask_source

        return dask_source(data)
    if ("anndata", "AnnData") in kinds:
        from pca_gpu.sources.cells import cells_source

        return cells_source(data)
    if "anndata" in libraries and hasattr(data, "group"):
        return backed_sparse(data)
    if "cupyx" in libraries:
        return cupy_sparse_source(data)
    if ("sparse", "SparseArray") in kinds:
        return SparseSource(data.asformat("coo").to_scipy_sparse())
    if ("pyarrow", "ParquetFile") in kinds or ("pyarrow", "ParquetDataset") in kinds:
        raise TypeError(f"Cannot read rows from a {type(data).__name__}. Pass its path, or a pyarrow.dataset.Dataset.")
    if is_arrow_batches(data):
        from pca_gpu.sources.frame_table import batches_source

        return batches_source(data)
    if libraries & {"pandas", "polars", "pyarrow"} and hasattr(type(data), "columns"):
        from pca_gpu.sources.frame import frame_source

        return frame_source(data)
    return _from_protocol(data)


def is_arrow_batches(data: Any) -> bool:
    """Whether it is an Arrow dataset, scanner or reader, or another library's stream of record batches."""
    kind = type(data)
    if kind.__module__.startswith("pyarrow.") and hasattr(kind, "to_batches") and hasattr(kind, "count_rows"):
        return True
    return hasattr(kind, "__arrow_c_stream__") and not hasattr(kind, "__array__")


def _from_protocol(data: Any) -> Source:
    if hasattr(data, "__dlpack__") or hasattr(data, "__cuda_array_interface__"):
        return foreign_source(data)
    dtype = getattr(data, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind != "O" and hasattr(data, "shape") and hasattr(data, "__getitem__"):
        return OpenArray(data)
    if hasattr(data, "__array__") or not isinstance(data, Iterable):
        return as_source(np.asarray(data))
    if isinstance(data, Mapping | bytes):
        raise TypeError(f"Cannot read rows from a {type(data).__name__}. Pass an array, a data frame or a path.")
    return StreamSource(data, as_source)


def _as_numbers(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64) if array.dtype == object else array


def named_paths(data: Any) -> tuple[str | os.PathLike[str], ...]:
    """The paths, folders and globs that an input was given as, if it was."""
    if isinstance(data, Source):
        return data.given
    items = data if isinstance(data, list | tuple) else [data]
    return tuple(items) if items and isinstance(items[0], str | os.PathLike) else ()
