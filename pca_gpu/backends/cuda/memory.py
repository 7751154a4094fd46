"""Sharing a GPU's memory with the other libraries in this process. Each function is for the current GPU.

PyTorch, CuPy and RMM all keep memory that they are not using. Ours comes from CuPy's allocator, whatever that is, and
takes back the others' idle blocks when it runs short. Afterwards it is returned.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import cupy
from cupy.cuda import runtime

from pca_gpu._util.memory import format_bytes

OTHER_LIBRARIES = ("torch", "jax", "tensorflow", "rmm")  # which cannot use the idle blocks of a CuPy pool
# Of the card's memory. Allocating afresh takes milliseconds, so some stays in the pool for the next call.
KEPT_ALONE = 1 / 16
KEPT_IN_COMPANY = 1 / 256
HEADROOM = 256 << 20  # bytes for cuBLAS, cuSOLVER and loaded kernels, which allocate outside any pool


@contextmanager
def pooled(total_bytes: int) -> Iterator[None]:
    """Allocate from a pool within this context, and then give back most of what is idle."""
    if isinstance(cupy.cuda.get_allocator(), _Allocator):  # an outer context does it
        yield
        return
    pool = _current_pool()
    try:
        with cupy.cuda.using_allocator(_Allocator(pool)):
            yield
    finally:
        has_company = any(name in sys.modules for name in OTHER_LIBRARIES)
        most_idle = total_bytes * (KEPT_IN_COMPANY if has_company else KEPT_ALONE)
        if pool is not cupy.get_default_memory_pool() or pool.free_bytes() > most_idle:
            pool.free_all_blocks()


class _Allocator:
    """A pool's allocator, which tries once more after `reclaim`."""

    def __init__(self, pool: cupy.cuda.MemoryPool) -> None:
        self.pool = pool

    def __call__(self, n_bytes: int) -> cupy.cuda.MemoryPointer:
        try:
            return self.pool.malloc(n_bytes)
        except MemoryError:  # CuPy's own kind, or RMM's plain one
            reclaim()
        try:
            return self.pool.malloc(n_bytes)
        except MemoryError as error:
            raise shortage(error) from error


def _current_pool() -> cupy.cuda.MemoryPool:
    """CuPy's pool, unless RMM has one or its allocator was replaced, as importing cuDF does.

    Then it is a new pool that draws on that one, and lasts for one call: what is freed later goes straight back.
    """
    allocator = cupy.cuda.get_allocator()
    if isinstance(allocator, _Allocator):
        return allocator.pool
    if allocator != cupy.get_default_memory_pool().malloc:
        return cupy.cuda.MemoryPool(allocator)
    if _rmm_pool_bytes():
        from rmm.allocators.cupy import rmm_cupy_allocator

        return cupy.cuda.MemoryPool(rmm_cupy_allocator)
    return cupy.get_default_memory_pool()


def reclaim() -> None:
    """Return to the card what PyTorch and CuPy hold but do not use."""
    _current_pool().free_all_blocks()
    cupy.get_default_memory_pool().free_all_blocks()
    if torch := _torch_on_gpu():
        torch.cuda.empty_cache()


def available_bytes() -> int:
    """What could be allocated now, counting what lies idle in caches and pools."""
    free, total = runtime.memGetInfo()
    if free < min(HEADROOM, total / 64):
        reclaim()
        free, _ = runtime.memGetInfo()
    pool = _current_pool()
    available = free + pool.free_bytes()
    if available < total / 2:  # only then is it worth asking the others
        if torch := _torch_on_gpu():
            device = runtime.getDevice()
            available += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if "rmm" in sys.modules and pool is not cupy.get_default_memory_pool():
            available = _largest_block(pool, total // 2, available)
    default = cupy.get_default_memory_pool()
    return int(min(available, default.get_limit() - default.used_bytes()) if default.get_limit() else available)


def _largest_block(pool: cupy.cuda.MemoryPool, most: int, least: int) -> int:
    """RMM cannot tell how much of its pool is free. Asking for more than the card has left cannot make it grow."""
    while most > least:
        with suppress(MemoryError):
            pool.malloc(most)
            pool.free_all_blocks()
            return most
        most //= 2
    return least


def shortage(cause: Exception) -> MemoryError:
    """The error for an allocation that failed."""
    return MemoryError(
        f"cuda:{runtime.getDevice()} ran out of memory. {holders()} Free some of it, pass a smaller memory_limit so "
        f'that the work is planned within what is free, or pass device="cpu". ({cause})'
    )


def holders() -> str:
    """A sentence on who holds the memory."""
    free, total = runtime.memGetInfo()
    torch = _torch_on_gpu()
    shares = {
        "PyTorch": torch.cuda.memory_reserved(runtime.getDevice()) if torch else 0,
        "CuPy": cupy.get_default_memory_pool().total_bytes(),
        "RMM's pool": _rmm_pool_bytes(),
    }
    unasked = [name for name in OTHER_LIBRARIES[1:] if name in sys.modules]
    shares[" or ".join([*unasked, "other processes (see nvidia-smi)"])] = total - free - sum(shares.values())
    parts = [f"{format_bytes(n_bytes)} is held by {name}" for name, n_bytes in shares.items() if n_bytes > 0]
    return ", ".join([f"Of the GPU's {format_bytes(total)}, {format_bytes(free)} is free", *parts]) + "."


def _torch_on_gpu() -> Any:
    """The module, if it has been imported and has started CUDA. Otherwise None."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def _rmm_pool_bytes() -> int:
    rmm = sys.modules.get("rmm")
    resource = rmm and rmm.mr.get_current_device_resource()
    return int(resource.pool_size()) if resource and hasattr(resource, "pool_size") else 0
