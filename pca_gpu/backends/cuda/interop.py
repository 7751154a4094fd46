"""Using the GPU arrays of other libraries in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from pca_gpu.backends.cuda.packed import BFloat16Rows, SparseRows
from pca_gpu.core.arrays import Array


def view(array: Any) -> Array:
    """The same memory as a CuPy array. Both protocols put the current stream after the work that fills it."""
    return cupy.from_dlpack(array) if hasattr(array, "__dlpack__") else cupy.asarray(array)


def view_bfloat16(bits: Array) -> BFloat16Rows:
    """The bfloat16 values whose bits a CuPy array of 16-bit integers holds."""
    return BFloat16Rows(bits)


def view_sparse(rows: Any) -> SparseRows:
    """The same for a CuPy CSR matrix with no repeated entry. CuPy lets its parts be strided, but our kernels do not."""
    entries = cupy.ascontiguousarray(rows.data)
    columns = cupy.ascontiguousarray(rows.indices, np.int32)
    row_starts = cupy.ascontiguousarray(rows.indptr, np.int64)
    return SparseRows(entries, columns, row_starts, rows.shape[1])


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
