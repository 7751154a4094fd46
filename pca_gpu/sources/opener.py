"""The source for whatever a user passed. A new kind of input is one module, and one line of `INPUTS`."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib import import_module
from io import IOBase
from typing import Any, NoReturn

import numpy as np
from scipy.sparse import issparse

from pca_gpu.core.arrays import on_device
from pca_gpu.sources import recognise
from pca_gpu.sources.base import Source
from pca_gpu.sources.memory.array import ArraySource, SparseSource, masked_source, numpy_source
from pca_gpu.sources.memory.foreign import CudfFrame, CupySparse, foreign_source
from pca_gpu.sources.stream import BlockList, Opener, Stream


def as_source(data: Any) -> Source:
    if isinstance(data, Source):
        return data
    if type(data) is np.ndarray and data.dtype.kind in "biuf":  # the commonest input
        return numpy_source(data)
    for matches, open_input in INPUTS:
        if matches(data):
            return open_input(data)
    return Stream(data, as_source)  # all that is left is an iterable of blocks


@cache
def _module(name: str) -> Any:
    """A module that is slow to import or needs an optional library, and so waits until its input is seen."""
    return import_module(f"pca_gpu.sources.{name}")


def _instance_of(*kinds: type) -> Callable[[Any], bool]:
    return lambda data: isinstance(data, kinds)


def _from(*names: str) -> Callable[[Any], bool]:
    return lambda data: recognise.is_from(data, *names)


def _list_of_rows(rows: Any) -> Source:
    has_masks = any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, rows)))
    return as_source(np.ma.array(rows) if has_masks else np.asarray(rows))


def _indexed_dataset(dataset: Any) -> Source:
    return Stream((dataset[index] for index in range(len(dataset))), as_source)


def _refuse(data: Any, remedy: str) -> NoReturn:
    raise TypeError(f"Cannot read rows from a {type(data).__name__}. Pass {remedy}.")


# How to recognise each kind of input, and how to open it. The first match wins, so the general kinds come last.
INPUTS: tuple[tuple[Callable[[Any], object], Opener], ...] = (
    (recognise.is_bfloat16, foreign_source),
    (_instance_of(np.ma.MaskedArray), masked_source),
    (_instance_of(np.ndarray), numpy_source),
    (on_device, ArraySource),
    (_from("torch.Tensor"), lambda data: _module("memory.tensors").tensor_source(data)),
    (_from("cudf.DataFrame"), CudfFrame),
    (issparse, SparseSource),
    (_instance_of(IOBase), lambda data: _refuse(data, "the file's path or URL")),
    (_instance_of(deque), lambda data: as_source(list(data))),
    (recognise.needs_read, lambda data: _module("reading").read(data)),
    (recognise.is_labelled_matrix, lambda data: _module("cubes.opening").rows_of_matrix(data)),
    (_from("PIL.Image"), lambda data: as_source(_module("files.formats.image").as_array(data))),
    (recognise.is_list_of_blocks, lambda data: BlockList(data, as_source)),
    (_instance_of(list, tuple), _list_of_rows),
    (_from("dask"), lambda data: _module("engines.dask").dask_source(data)),
    (
        _from("pyarrow.ParquetFile", "pyarrow.ParquetDataset"),
        lambda data: _refuse(data, "its path, or a pyarrow.dataset.Dataset"),
    ),
    (recognise.is_arrow_batches, lambda data: _module("tables.frames").all_columns(data)),
    (recognise.is_frame, lambda data: _module("memory.frames").frame_source(data)),
    (recognise.is_indexed_dataset, _indexed_dataset),
    (recognise.is_anndata, lambda data: _module("gene_matrix").anndata_source(data)),
    (recognise.is_backed_sparse, lambda data: _module("files.open_arrays").backed_sparse(data)),
    (_from("cupyx"), CupySparse),
    (_from("sparse.SparseArray"), lambda data: SparseSource(data.asformat("coo").to_scipy_sparse())),
    (recognise.shares_its_memory, foreign_source),
    (recognise.is_sliceable, lambda data: _module("cubes.opening").rows_of_matrix(data)),
    (lambda data: hasattr(data, "__array__"), lambda data: as_source(np.asarray(data))),
    (lambda data: not isinstance(data, Iterable), lambda data: as_source(np.asarray(data))),
    (_instance_of(Mapping, bytes), lambda data: _refuse(data, "an array, a data frame or a path")),
)
