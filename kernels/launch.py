"""Compiling and calling the Numba kernels."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np

from .cache import ForgivingCache
from .simd import VECTOR_BYTES
from .target import CONVERTS_FLOAT16

_HALF = np.dtype([("half", np.uint16)])  # Numba has no float16, but passes records through

inlined: Any = numba.njit(inline="always")  # for a part that kernels share


def jit(function: Callable[..., Any]) -> Any:
    """Compile at the first call, without the GIL, and keep the result on disk."""
    dispatcher: Any = numba.njit(function, nogil=True)
    with suppress(RuntimeError, OSError):  # no folder can be written to
        dispatcher._cache = ForgivingCache(function)  # as `cache=True` sets Numba's own
    return dispatcher


def rows_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `jit` for a kernel whose first argument is the data: one compilation serves all its layouts."""
    dispatcher = jit(function)
    compiled: dict[tuple[object, ...], Callable[..., Any]] = {}

    def launch(values: np.ndarray, *args: Any) -> Any:
        values = _readable(values)
        key = (values.dtype, *(getattr(arg, "dtype", None) for arg in args))
        if key not in compiled:
            rows = numba.types.Array(numba.from_dtype(values.dtype), 2, "A", readonly=True)
            compiled[key] = dispatcher.compile((rows, *map(numba.typeof, args)))
        return compiled[key](values, *args)

    return launch


def _readable(values: np.ndarray) -> np.ndarray:
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    if values.dtype == np.float16:
        return values.view(_HALF) if CONVERTS_FLOAT16 else values.astype(np.float32)
    if values.dtype == np.longdouble:
        return values.astype(np.float64)
    return values.view(np.uint8) if values.dtype == np.bool_ else values


def lanes(dtype: Any) -> int:
    return VECTOR_BYTES // np.dtype(dtype).itemsize


def whole(count: int, multiple: int) -> int:
    """`count`, rounded up."""
    return -(-count // multiple) * multiple


def aligned_zeros(shape: tuple[int, ...], dtype: Any, allocate: Callable[..., np.ndarray] = np.zeros) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = allocate(size + VECTOR_BYTES, np.uint8)
    skip = -raw.ctypes.data % VECTOR_BYTES
    return raw[skip : skip + size].view(dtype).reshape(shape)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return aligned_zeros(shape, dtype, np.empty)


def padded(vector: np.ndarray, dtype: Any = np.float64) -> np.ndarray:
    """A copy with zeros after it, so that a vector can be read from any of its positions."""
    result = np.zeros(len(vector) + lanes(np.float32), dtype)
    result[: len(vector)] = vector
    return result
