"""Moving host data to and from the GPU through rings of pinned buffers, while it computes.

Computing happens on CuPy's current stream. Each direction of copying has a stream of its own, and events guard every
reuse of a buffer. The host waits only when it is a whole ring ahead of the copies.
"""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate

import cupy
import cupyx
import numpy as np
from cupy.cuda import runtime

from pca_gpu.backends.cuda.interop import using
from pca_gpu.backends.cuda.launches import order_of
from pca_gpu.backends.cuda.sizes import round_up
from pca_gpu.backends.cuda.variants import device_dtype
from pca_gpu.core.arrays import Array

N_SLOTS = 3  # one being filled, one in flight, one being computed on
ALIGNMENT = 256
COPY_THREADS = 8  # into pinned memory: one thread copies at a fraction of the link's rate
BYTES_PER_THREAD = 1 << 20


class Slot:
    """A pinned buffer, and the device array that it is copied to or from."""

    def __init__(self) -> None:
        self.pinned = np.empty(0, np.uint8)
        self.on_device: Array = None
        self.destination: Array = None  # where a download is to end up
        self.copied = cupy.cuda.Event(disable_timing=True)  # the copy is over
        self.computed = cupy.cuda.Event(disable_timing=True)  # the compute stream is done with `on_device`

    def reserve(self, n_bytes: int) -> None:
        if len(self.pinned) < n_bytes:
            self.pinned = cupyx.empty_pinned(1 << (n_bytes - 1).bit_length(), np.uint8)


class Transfers:
    """The rings and streams for one GPU, to be used by one thread at a time."""

    def __init__(self) -> None:
        self._up = cupy.cuda.Stream(non_blocking=True)
        self._down = cupy.cuda.Stream(non_blocking=True)
        self._uploads = deque(Slot() for _ in range(N_SLOTS))
        self._downloads = deque(Slot() for _ in range(N_SLOTS))
        self._reads_originals = False  # whether an upload may be reading the caller's own pinned memory
        self._is_idle = True
        self._copiers: ThreadPoolExecutor | None = None
        self._n_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    @contextmanager
    def uploaded(self, arrays: Sequence[Array]) -> Iterator[list[Array]]:
        """Device copies of host arrays, for work launched within the context.

        The originals may be overwritten after `release_originals`.
        """
        # The arrays lie one after the other in a single buffer, so that one copy takes them all.
        dtypes = [device_dtype(array.dtype) for array in arrays]
        sizes = [round_up(array.size * dtype.itemsize, ALIGNMENT) for array, dtype in zip(arrays, dtypes, strict=True)]
        *starts, n_bytes = accumulate(sizes, initial=0)
        places = list(zip(arrays, dtypes, starts, map(order_of, arrays), strict=True))

        slot = self._next(self._uploads)
        slot.copied.synchronize()
        if len(arrays) == 1 and arrays[0].dtype == dtypes[0] and is_pinned(arrays[0]):
            source = arrays[0]
            self._reads_originals = True
        else:
            slot.reserve(n_bytes)
            for array, dtype, start, order in places:
                self._copy(np.ndarray(array.shape, dtype, slot.pinned, start, order=order), array)
            source = slot.pinned[:n_bytes]

        self._up.wait_event(slot.computed)
        if slot.on_device is None or slot.on_device.size < n_bytes:
            slot.on_device = None
            with using(self._up):  # CuPy's pool reuses memory on the stream that allocated it
                slot.on_device = cupy.empty(n_bytes, np.uint8)
        memory = slot.on_device.data
        runtime.memcpyAsync(memory.ptr, source.ctypes.data, source.nbytes, runtime.memcpyHostToDevice, self._up.ptr)
        self._up.record(slot.copied)

        compute = cupy.cuda.get_current_stream()
        compute.wait_event(slot.copied)
        try:
            yield [cupy.ndarray(a.shape, dtype, memory + start, order=order) for a, dtype, start, order in places]
        finally:
            compute.record(slot.computed)

    def release_originals(self) -> None:
        """Wait until no upload reads the caller's own pinned memory."""
        if self._reads_originals:
            self._up.synchronize()
            self._reads_originals = False

    def download(self, result: Array, destination: Array) -> None:
        """Start copying a contiguous device array to the host. It has arrived after `finish_downloads`."""
        slot = self._next(self._downloads)
        self._deliver(slot)
        slot.reserve(result.nbytes)
        slot.on_device = result  # kept alive until it has been copied
        slot.destination = destination
        cupy.cuda.get_current_stream().record(slot.computed)
        self._down.wait_event(slot.computed)
        pinned = slot.pinned.ctypes.data
        runtime.memcpyAsync(pinned, result.data.ptr, result.nbytes, runtime.memcpyDeviceToHost, self._down.ptr)
        self._down.record(slot.copied)

    def finish_downloads(self) -> None:
        for slot in self._downloads:
            self._deliver(slot)

    def settle(self) -> None:
        """Drop undelivered results, end the copying threads, wait for the GPU, and let go of its memory."""
        for slot in self._downloads:
            slot.destination = None
        copiers, self._copiers = self._copiers, None
        if copiers is not None:
            copiers.shutdown()
        cupy.cuda.get_current_stream().synchronize()
        if not self._is_idle:
            self._up.synchronize()
            self._down.synchronize()
            self._is_idle = True
        for slot in (*self._uploads, *self._downloads):
            slot.on_device = None

    def _next(self, ring: deque[Slot]) -> Slot:
        """The slot that was used longest ago."""
        self._is_idle = False
        ring.rotate(-1)
        return ring[-1]

    def _deliver(self, slot: Slot) -> None:
        if slot.destination is not None:
            slot.copied.synchronize()
            result = slot.on_device
            self._copy(slot.destination, np.ndarray(result.shape, result.dtype, slot.pinned, order=order_of(result)))
            slot.on_device = slot.destination = None

    def _copy(self, target: Array, source: Array) -> None:
        """Copy within the host, on several threads if that pays."""
        n_parts = min(COPY_THREADS, self._n_cores, target.nbytes // BYTES_PER_THREAD)
        if n_parts < 2:
            np.copyto(target, source)
            return
        if not target.flags.c_contiguous:
            target, source = target.T, source.T
        axis = 0 if len(target) >= n_parts else -1
        self._copiers = self._copiers or ThreadPoolExecutor(COPY_THREADS, "pca_gpu-copy")
        list(self._copiers.map(np.copyto, np.array_split(target, n_parts, axis), np.array_split(source, n_parts, axis)))


def is_pinned(array: np.ndarray) -> bool:
    """Whether the GPU can copy the array as it lies, as it can a PyTorch tensor after ``pin_memory``."""
    contiguous = array.flags.c_contiguous or array.flags.f_contiguous
    return bool(contiguous and runtime.pointerGetAttributes(array.ctypes.data).type == runtime.memoryTypeHost)


class _Loans(threading.local):
    def __init__(self) -> None:
        self.by_gpu: dict[int, Transfers] = {}


_loans = _Loans()
_idle: defaultdict[int, list[Transfers]] = defaultdict(list)  # pinned buffers are slow to make, so they are kept


def current(gpu: int) -> Transfers:
    """What this thread has `borrowed`."""
    return _loans.by_gpu[gpu]


@contextmanager
def borrowed(gpu: int) -> Iterator[None]:
    """Lend this thread rings for the current GPU, unless it has some. They settle when returned, or on any error."""
    if gpu in _loans.by_gpu:
        try:
            yield
        except BaseException:
            current(gpu).settle()
            raise
        return
    try:
        transfers = _idle[gpu].pop()
    except IndexError:
        transfers = Transfers()
    try:
        _loans.by_gpu[gpu] = transfers
        yield
    finally:
        del _loans.by_gpu[gpu]
        transfers.settle()
        _idle[gpu].append(transfers)
