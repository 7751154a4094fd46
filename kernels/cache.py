"""Numba's cache of compiled kernels on disk, made so that no fault in it can fail a fit."""

import pickle
import zlib
from contextlib import suppress
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.serialize import dumps


class _WithChecksum(CompileResultCacheImpl):
    """Damaged machine code would crash the process, so it must be noticed before it is loaded."""

    def reduce(self, compiled: Any) -> tuple[bytes, int]:
        data = dumps(super().reduce(compiled))
        return data, zlib.crc32(data)

    def rebuild(self, target_context: Any, payload: tuple[bytes, int]) -> Any:
        data, checksum = payload
        if zlib.crc32(data) != checksum:
            raise ValueError("The cached kernel fails its checksum.")
        return super().rebuild(target_context, pickle.loads(data))


class ForgivingCache(FunctionCache):
    """What cannot be read is compiled again, and what cannot be written is kept only in memory."""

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
