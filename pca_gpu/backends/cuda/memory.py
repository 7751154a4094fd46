"""Sharing a GPU's memory with the other libraries in this process. Each function is for the current GPU.

PyTorch, CuPy and RMM all keep memory that they are not using. Ours comes from CuPy's allocator, whatever that is, and
takes back the others' idle blocks when it runs short. Afterwards it is returned.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import cupy
from cupy.cuda import runtime

from pca_gpu._util.memory import format_bytes
from pca_gpu.backends.cuda.sizes import round_up

OTHER_LIBRARIES = ("torch", "jax", "tensorflow", "rmm")  # which cannot use the idle blocks of a CuPy pool
# Of the card's memory. Allocating afresh takes milliseconds, so some stays in the pool for the next call.
KEPT_ALONE = 1 / 16
KEPT_IN_COMPANY = 1 / 256
HEADROOM = 256 << 20  # bytes for cuBLAS, cuSOLVER and loaded kernels, which allocate outside any pool
LEAST_BLOCK_BYTES = 512  # as in CuPy
SIZE_BITS = 5  # a block's size is rounded up to so many leading bits, so that nearly equal pieces share blocks

Allocator = Callable[[int], Any]


@contextmanager
def pooled(total_bytes: int, memory_limit: int | None) -> Iterator[None]:
    """Allocate from a `CallPool` within this context, and then give back most of what is idle."""
    if isinstance(cupy.cuda.get_allocator(), CallPool):  # an outer context does it
        yield
        return
    has_company = any(name in sys.modules for name in OTHER_LIBRARIES)
    most_kept = total_bytes * (KEPT_IN_COMPANY if has_company else KEPT_ALONE)
    _trim(most_kept)  # or a small array could be cut out of a huge idle block, and keep it from being reclaimed
    pool = CallPool(most_kept, most_idle=(memory_limit or total_bytes) // 4)
    try:
        with cupy.cuda.using_allocator(pool):
            yield
    finally:
        pool.release()
        _trim(most_kept)


def _trim(most_idle: float) -> None:
    """Empty CuPy's pool if more than this lies idle in it."""
    if cupy.get_default_memory_pool().free_bytes() > most_idle:
        cupy.get_default_memory_pool().free_all_blocks()


class CallPool:
    """The allocator for one call. It reuses freed blocks, through a CuPy pool for each size.

    A single pool would cut small arrays out of large idle blocks. Any that outlived the call, as a result does, would
    keep its whole block from going back; and for good once the pool had gone, since CuPy never frees such a block.
    """

    def __init__(self, most_kept: float, most_idle: int) -> None:
        self.lender = _lender()
        self._most_kept = most_kept  # a larger block goes back to the card when it is freed, and not to CuPy's pool
        self._most_idle = most_idle
        self._pools: dict[int, cupy.cuda.MemoryPool] = {}

    def __call__(self, n_bytes: int) -> cupy.cuda.MemoryPointer:
        size = round_up(n_bytes, max(LEAST_BLOCK_BYTES, 2 ** n_bytes.bit_length() >> SIZE_BITS))
        try:
            return self._pool_for(size).malloc(size)
        except MemoryError:  # CuPy's own kind, or RMM's plain one
            reclaim()
        try:
            return self._pool_for(size).malloc(size)
        except MemoryError as error:
            raise shortage(error) from error

    def idle_bytes(self) -> int:
        return sum(pool.free_bytes() for pool in self._pools.values())

    def release(self) -> None:
        """Give back the idle blocks. Those in use go straight back when they are freed."""
        while self._pools:
            self._pools.popitem()[1].free_all_blocks()

    def _pool_for(self, size: int) -> cupy.cuda.MemoryPool:
        if size not in self._pools:
            if self.idle_bytes() > self._most_idle:  # left by an earlier stage of the work
                self.release()
            cupys_own = cupy.get_default_memory_pool().malloc if size <= self._most_kept else None
            self._pools[size] = cupy.cuda.MemoryPool(self.lender or cupys_own)
        return self._pools[size]


def _lender() -> Allocator | None:
    """The allocator that replaced CuPy's own, as importing cuDF does; or else that of RMM's pool, if it has one."""
    allocator = cupy.cuda.get_allocator()
    if isinstance(allocator, CallPool):
        return allocator.lender
    if allocator != cupy.get_default_memory_pool().malloc:
        return allocator
    if _rmm_pool_bytes():
        from rmm.allocators.cupy import rmm_cupy_allocator

        return rmm_cupy_allocator
    return None


def reclaim() -> None:
    """Return to the card what this call, CuPy and PyTorch hold but do not use."""
    if isinstance(pool := cupy.cuda.get_allocator(), CallPool):
        pool.release()
    _trim(0)
    if torch := _torch_on_gpu():
        torch.cuda.empty_cache()


def available_bytes() -> int:
    """What could be allocated now, counting what lies idle in caches and pools."""
    free, total = runtime.memGetInfo()
    if free < min(HEADROOM, total / 64):
        reclaim()
        free, _ = runtime.memGetInfo()
    default = cupy.get_default_memory_pool()
    available = free + default.free_bytes()
    if isinstance(pool := cupy.cuda.get_allocator(), CallPool):
        available += pool.idle_bytes()
    if available < total / 2:  # only then is it worth asking the others
        if torch := _torch_on_gpu():
            device = runtime.getDevice()
            available += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if "rmm" in sys.modules and (lender := _lender()):
            available = _largest_block(lender, total // 2, available)
    return int(min(available, default.get_limit() - default.used_bytes()) if default.get_limit() else available)


def _largest_block(lender: Allocator, most: int, least: int) -> int:
    """RMM cannot tell how much of its pool is free. Asking for more than the card has left cannot make it grow."""
    while most > least:
        with suppress(MemoryError, runtime.CUDARuntimeError):  # the second is cudaMalloc's, with no pool around it
            lender(most)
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
