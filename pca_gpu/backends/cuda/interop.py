"""Using the GPU arrays of other libraries in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from pca_gpu.backends.base import RowBuffer
from pca_gpu.backends.cuda.sparse import SparseRows
from pca_gpu.core.arrays import Array, Matrix, Packed

LARGEST_PITCH = 2**31 - 1  # bytes from one row to the next, in the runtime's own copies


class BFloat16Rows(Packed):
    """The bits of bfloat16 values, with any strides."""

    dtype = np.dtype(np.float32)
    itemsize = 2

    def __init__(self, bits: Array) -> None:
        self.bits = bits.view(np.uint16)
        self.shape = bits.shape
        self.strides = bits.strides
        self.device = bits.device

    def __getitem__(self, key: Any) -> "BFloat16Rows":
        return BFloat16Rows(self.bits[key])

    @property
    def T(self) -> "BFloat16Rows":
        return BFloat16Rows(self.bits.T)

    def unpacked(self) -> Array:
        return (self.bits.astype(np.uint32) << 16).view(np.float32)


class DeviceRowBuffer(RowBuffer):
    """Room on a GPU for the batches of one stream. The host never waits for a copy, and so sees no value."""

    is_checked = False

    def __init__(self, like: Matrix, n_rows: int) -> None:
        self._stored = cupy.empty((n_rows, like.shape[1]), _bits(like).dtype)
        super().__init__(BFloat16Rows(self._stored) if isinstance(like, BFloat16Rows) else self._stored)
        self._stream = cupy.cuda.get_current_stream().ptr
        self._copied = cupy.cuda.Event(disable_timing=True)

    def takes(self, values: Matrix) -> bool:
        with self._stored.device as device:
            is_in_order = cupy.cuda.get_current_stream().ptr == self._stream
        return super().takes(values) and values.device.id == device.id and is_in_order

    def copy(self, values: Matrix, target: Matrix) -> bool:
        with self._stored.device:
            _bits(target)[...] = _bits(values)
            cupy.cuda.get_current_stream().record(self._copied)
        return True

    def filled(self) -> Matrix:
        self._copied.synchronize()  # since another stream may read them
        return self.rows


def every_nth_row(values: Matrix, step: int) -> Matrix:
    """A copy of every `step`-th row. For row-major values it needs no kernel, which would have to be compiled."""
    rows = _bits(values)[::step]
    pitch, cell_stride = rows.strides
    row_bytes = rows.shape[1] * rows.itemsize
    if cell_stride == rows.itemsize and row_bytes <= pitch <= LARGEST_PITCH:
        copy = cupy.empty(rows.shape, rows.dtype)
        runtime = cupy.cuda.runtime
        layout = (copy.data.ptr, row_bytes, rows.data.ptr, pitch, row_bytes, len(rows))
        runtime.memcpy2DAsync(*layout, runtime.memcpyDeviceToDevice, cupy.cuda.get_current_stream().ptr)
    else:
        copy = rows.copy()
    return BFloat16Rows(copy) if isinstance(values, BFloat16Rows) else copy


def _bits(rows: Matrix) -> Array:
    return rows.bits if isinstance(rows, BFloat16Rows) else rows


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
