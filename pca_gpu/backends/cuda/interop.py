"""Using the GPU arrays of other libraries in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from pca_gpu.backends.cuda import launches
from pca_gpu.core.arrays import Array


def view(array: Any) -> Array:
    """The same memory as a CuPy array. Both protocols put the current stream after the work that fills it."""
    return cupy.from_dlpack(array) if hasattr(array, "__dlpack__") else cupy.asarray(array)


def dense(rows: Any) -> Array:
    """A CuPy CSR matrix with no repeated entry. Its own `toarray` sorts all entries first, to find repeats."""
    columns, row_starts = rows.indices.astype(np.int32, copy=False), rows.indptr.astype(np.int64, copy=False)
    return launches.densify(rows.data, columns, row_starts, rows.shape)


@contextmanager
def on_stream(index: int, handle: int) -> Iterator[None]:
    """Work on another library's stream, so that memory which either side frees is reused in one order."""
    stream = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    with cupy.cuda.Device(index), using(cupy.cuda.Stream.from_external(stream)):
        yield


@contextmanager
def using(stream: cupy.cuda.Stream) -> Iterator[None]:
    """Make `stream` current. CuPy's ``with stream:`` would, on leaving, forget one that the caller chose by `use`."""
    outer = cupy.cuda.get_current_stream()
    stream.use()
    try:
        yield
    finally:
        outer.use()


def finish_reading(array: Array) -> None:
    """Wait for the work queued so far, after which the owner of `array` may overwrite or free it."""
    with array.device:
        cupy.cuda.get_current_stream().synchronize()
