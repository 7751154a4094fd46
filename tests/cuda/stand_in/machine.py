"""The pretended GPU: its memory, and streams that run their work as late as the events allow."""

import threading
import weakref
from collections import Counter, deque
from contextlib import contextmanager
from time import perf_counter
from types import SimpleNamespace

import numpy as np

from tests.cuda.stand_in.ledger import Ledger

POISON = 0xFF  # every float made of these bytes is NaN
lock = threading.RLock()


class OutOfMemoryError(MemoryError):
    pass


class Machine(threading.local):
    """Each thread has its own current device and streams, and shares the rest."""

    def __init__(self):
        self.device, self.entered, self.own_allocator = 0, [], None

    @classmethod
    def reset(cls, memory, n_gpus, float64_slowdown, n_processors=1):
        cls.n_processors = n_processors
        cls.memory, cls.n_gpus, cls.float64_slowdown = memory, n_gpus, float64_slowdown
        cls.counts = Ledger()
        cls.usage = Counter()  # bytes: in arrays "now" and at their "peak"; and "taken" from the card by anybody
        cls.lost = []  # blocks that no pool will ever free
        cls.pool = MemoryPool()
        cls.allocator = cls.pool.malloc
        cls.default_streams, cls.current_streams = [], {}  # by device; by thread and device
        for device in range(n_gpus):
            with Device(device):
                cls.default_streams.append(Stream())
        cls.on_launch = None


machine = Machine()
addressed = weakref.WeakSet()  # the allocations whose addresses have been asked for
pinned = weakref.WeakValueDictionary()
streams = weakref.WeakValueDictionary()


class Taken:
    """What cudaMalloc gives: some of the card's memory, for as long as this object lives."""

    size = 0

    def __init__(self, size):
        self._usage = machine.usage
        if self._usage["taken"] + size > machine.memory:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        self._usage["taken"] += size
        self._usage["peak taken"] = max(self._usage["peak taken"], self._usage["taken"])
        self.size = size

    def __del__(self):
        self._usage["taken"] -= self.size


class MemoryPool:
    """As CuPy's, it cuts a request out of the idle block that fits best, and can give up only blocks that are wholly
    idle. It does so when the card is full, but not when another allocator raises its own error. When the pool itself
    goes, a block that is idle or cut is lost for good.
    """

    def __init__(self, allocator=None):
        self._allocator, self._blocks, self._lost = allocator or Taken, [], machine.lost

    def malloc(self, size):
        with lock:
            block = min((each for each in self._blocks if each.idle >= size), key=lambda each: each.idle, default=None)
            if block is None:
                try:
                    memory = self._allocator(size)
                except OutOfMemoryError:
                    self.free_all_blocks()
                    memory = self._allocator(size)
                block = SimpleNamespace(memory=memory, size=size, idle=size, n_cuts=0)
                self._blocks.append(block)
            return _Lent(block, size)

    def free_all_blocks(self):
        with lock:
            self._blocks = [block for block in self._blocks if block.n_cuts]

    def free_bytes(self):
        return sum(block.idle for block in self._blocks)

    def used_bytes(self):
        return self.total_bytes() - self.free_bytes()

    def total_bytes(self):
        return sum(block.size for block in self._blocks)

    def get_limit(self):
        return 0

    def __del__(self):
        self._lost += [block for block in self._blocks if block.idle or block.n_cuts > 1]


class _Lent:
    def __init__(self, block, size):
        self._block, self._size = block, size
        block.idle -= size
        block.n_cuts += 1

    def __del__(self):
        with lock:
            self._block.idle += self._size
            self._block.n_cuts -= 1


def get_default_memory_pool():
    return machine.pool


def get_allocator():
    return machine.own_allocator or Machine.allocator


def set_allocator(allocator=None):
    Machine.allocator = allocator or Taken


@contextmanager
def using_allocator(allocator=None):
    outer, machine.own_allocator = machine.own_allocator, allocator or Taken
    try:
        yield
    finally:
        machine.own_allocator = outer


class Allocation:
    """Device memory. Once freed it is overwritten in the order of the stream that allocated it, as a pool would."""

    bytes = None

    def __init__(self, contents, owned=True):
        self.device, self.stream = machine.device, get_current_stream()
        self.usage = machine.usage if owned else None
        if owned:
            self._memory = get_allocator()(contents.nbytes)
            self.usage["now"] += contents.nbytes
            self.usage["peak"] = max(self.usage["peak"], self.usage["now"])
            machine.counts["allocations"] += 1
        self.bytes = contents
        self.bounds = np.lib.array_utils.byte_bounds(contents)

    def __del__(self):
        if self.bytes is not None and self.usage is not None:
            self.usage["now"] -= self.bytes.nbytes
            self.stream.queue.append(lambda contents=self.bytes: contents.fill(POISON))


def _within(buffers, address, n_bytes, kind):
    for buffer in buffers:
        start = address - buffer.ctypes.data
        if start >= 0 and start + n_bytes <= buffer.nbytes:
            return buffer[start : start + n_bytes]
    raise RuntimeError(f"{n_bytes} bytes at {address:#x} are not within one allocation of {kind} memory")


def device_bytes(address, n_bytes):
    with lock:
        here = [allocation.bytes for allocation in addressed if allocation.device == machine.device]
    return _within(here, address, n_bytes, "device")


def pinned_bytes(address, n_bytes):
    with lock:
        return _within(list(pinned.values()), address, n_bytes, "pinned")


def is_pinned(address):
    with lock:
        return any(0 <= address - buffer.ctypes.data < buffer.nbytes for buffer in list(pinned.values()))


def empty_pinned(shape, dtype=float):
    memory = np.full(np.prod(shape) * np.dtype(dtype).itemsize, POISON, np.uint8)
    with lock:
        pinned[id(memory)] = memory
    machine.counts["pinned allocations"] += 1
    return memory.view(dtype).reshape(shape)


class Device:
    def __init__(self, device=None):
        self.id, self._outer = machine.device if device is None else int(device), []

    def __enter__(self):
        if not 0 <= self.id < machine.n_gpus:
            raise RuntimeError("invalid device ordinal")
        self._outer.append(machine.device)
        machine.device = self.id
        return self

    def __exit__(self, *error):
        machine.device = self._outer.pop()

    def synchronize(self):
        for stream in list(streams.values()):
            stream.synchronize()


class Event:
    def __init__(self, *, disable_timing=False):
        self.reach = lambda: None  # runs whatever comes before the event
        self._times, self._is_timed = [], not disable_timing

    def synchronize(self):
        machine.counts["event waits"] += 1
        self.reach()


def get_elapsed_time(start_event, end_event):
    """In milliseconds of the host's clock, which say nothing of a GPU's."""
    if not (start_event._is_timed and end_event._is_timed):
        raise RuntimeError("cudaErrorInvalidResourceHandle")
    return 1e3 * (end_event._times[0] - start_event._times[0])


class Stream:
    """No stream waits for another unless told to, not even for the default one."""

    def __init__(self, *, non_blocking=False):
        self.device_id = machine.device
        self.queue, self.ptr = deque(), id(self)
        streams[self.ptr] = self

    @classmethod
    def from_external(cls, obj):
        return streams.get(obj.__cuda_stream__()[1]) or machine.default_streams[machine.device]

    def __cuda_stream__(self):
        return 0, self.ptr

    def use(self):
        if self.device_id != machine.device:
            raise RuntimeError("The stream belongs to another device")
        machine.current_streams[threading.current_thread(), self.device_id] = self
        return self

    def __enter__(self):
        machine.entered.append(self.use())
        return self

    def __exit__(self, *error):
        """As in CuPy, this goes back to the enclosing ``with``, whatever `use` had chosen."""
        machine.entered.pop()
        outer = (stream for stream in reversed(machine.entered) if stream.device_id == self.device_id)
        with Device(self.device_id):
            next(outer, machine.default_streams[self.device_id]).use()

    def run(self, until=lambda: False):
        with lock:
            while self.queue and not until():
                self.queue.popleft()()

    def synchronize(self):
        machine.counts["synchronisations"] += 1
        self.run()

    def record(self, event=None):
        event, reached = event or Event(), []
        self.queue.append(lambda: reached.append(perf_counter()))
        event._times = reached
        event.reach = lambda: self.run(until=lambda: reached)
        return event

    def wait_event(self, event):
        self.queue.append(event.reach)


def get_current_stream():
    chosen = machine.current_streams.get((threading.current_thread(), machine.device))
    return chosen or machine.default_streams[machine.device]
