"""Compiling and calling the Numba kernels."""

import inspect
import math
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.serialize import dumps
from numba.extending import register_jitable

from .simd import CONVERTS_FLOAT16, VECTOR_BYTES

_HALF = np.dtype([("half", np.uint16)])  # Numba has no float16, but passes records through

inlined: Any = numba.njit(inline="always")  # for a part that kernels share


def jit(function: Callable[..., Any]) -> Any:
    """Compile at the first call, without the GIL, and keep the result on disk."""
    dispatcher: Any = numba.njit(function, nogil=True)
    with suppress(RuntimeError, OSError):  # no folder can be written to
        dispatcher._cache = _ForgivingCache(function)  # as `cache=True` sets Numba's own
    return dispatcher


def rows_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel that takes the data, and then keywords. One compilation serves all of the data's layouts."""
    dispatcher = jit(function)
    _, *names = inspect.signature(function).parameters
    compiled: dict[tuple[object, ...], Callable[..., Any]] = {}

    def launch(values: np.ndarray, **named: Any) -> Any:
        values = _readable(values)
        arguments = [named[name] for name in names]
        dtypes = (values.dtype, *(getattr(argument, "dtype", None) for argument in arguments))
        if dtypes not in compiled:
            any_layout = numba.types.Array(numba.from_dtype(values.dtype), 2, "A", readonly=True)
            compiled[dtypes] = dispatcher.compile((any_layout, *map(numba.typeof, arguments)))
        return compiled[dtypes](values, *arguments)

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


@register_jitable
def ceil_div(count: int, size: int) -> int:
    """How many parts of this size hold `count`."""
    return -(-count // size)


@register_jitable
def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def odd_pitch(n_columns: int, dtype: Any) -> int:
    """Room for a row, in an odd number of vectors. An even one would map the rows to few of the cache's sets."""
    return (ceil_div(n_columns, lanes(dtype)) | 1) * lanes(dtype)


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


class _WithChecksum(CompileResultCacheImpl):
    """A cached kernel with a checksum, since damaged machine code would crash the process."""

    def reduce(self, compiled: Any) -> tuple[bytes, int]:
        data = dumps(super().reduce(compiled))
        return data, zlib.crc32(data)

    def rebuild(self, target_context: Any, payload: tuple[bytes, int]) -> Any:
        data, checksum = payload
        if zlib.crc32(data) != checksum:
            raise ValueError("The cached kernel fails its checksum.")
        return super().rebuild(target_context, pickle.loads(data))


class _ForgivingCache(FunctionCache):
    """Numba's cache on disk, made so that no fault in it can fail a fit.

    What cannot be read is compiled again, and what cannot be written is kept only in memory.
    """

    _impl_class = _WithChecksum

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling bad bytes may raise anything
            with suppress(OSError):
                self.flush()  # an empty index, to which the new compilation can be added
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):  # a full disk, or a damaged index that could not be replaced
            super().save_overload(sig, data)
