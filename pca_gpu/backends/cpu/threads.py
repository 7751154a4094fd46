"""Our own threads, with BLAS held to one each."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, partial
from math import sqrt
from queue import SimpleQueue
from typing import Any, TypeVar

from scipy.sparse import issparse
from threadpoolctl import ThreadpoolController

from pca_gpu.backends.cpu.small import is_small
from pca_gpu.blocks import Block

Result = TypeVar("Result")
SPARSE_COST = 8  # of a stored entry, in dense cells
# As slow as reading a cell, as handing a share to a thread, and as making and merging a byte of its state.
READ_OPERATIONS, SHARE_OPERATIONS, STATE_OPERATIONS = 50, 2e7, 6


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


class _BlasHold:
    """Lowers BLAS to one thread, and remembers for other fits how many it had.

    The setting is the process's in some libraries and each thread's in others, and threadpoolctl lets only the thread
    that changed it change it again, until its `limit` ends. So whichever thread finds it raised lowers and restores it.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders = 0
        self.threads_before = 1

    def allowed_threads(self) -> int:
        with self.lock:
            return self.threads_before if self.holders else self._setting()

    def _setting(self) -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return int(min([cores, *(library.num_threads for library in _blas().lib_controllers)]))

    @contextmanager
    def held(self) -> Iterator[None]:
        limits = ExitStack()
        with self.lock:
            if not self.holders:
                self.threads_before = self._setting()
            if any(library.num_threads > 1 for library in _blas().lib_controllers):
                limits.enter_context(_blas().limit(limits=1))
            self.holders += 1
        try:
            yield
        finally:
            with self.lock:
                self.holders -= 1
                limits.close()


_HOLD = _BlasHold()
_ALONE = ContextVar("alone", default=False)


def thread_count() -> int:
    """As many as BLAS may use, which follows OMP_NUM_THREADS, threadpoolctl and the affinity mask."""
    return 1 if _ALONE.get() else _HOLD.allowed_threads()


def on_one_thread(task: Callable[..., Result], *arguments: Any) -> Result:
    """Run `task` with no other thread, ours or BLAS's, as a scheduler that runs a task on each core expects."""
    before = _ALONE.set(True)
    try:
        with _HOLD.held():
            return task(*arguments)
    finally:
        _ALONE.reset(before)


def serial_blas(wanted: bool = True) -> AbstractContextManager[None]:
    """BLAS on one thread. Its others spin for a while after each call, on cores that a team would use."""
    return _HOLD.held() if wanted else nullcontext()


def shares(block: Block, most: int, state_bytes: int = 0, cell_operations: float | None = None) -> list[Block]:
    """The block in equal parts. Each has a cost that threads cannot share, so the best number is a root of the work.

    Unless `cell_operations` says otherwise, the work is taken to be a Gram matrix.
    """
    n_rows, n_features = block.values.shape
    cells = min(n_rows * n_features, SPARSE_COST * block.values.nnz) if issparse(block.values) else block.values.size
    work = cells * (READ_OPERATIONS + (cell_operations or n_features))
    count = min(most, max(1, round(sqrt(work / (SHARE_OPERATIONS + STATE_OPERATIONS * state_bytes)))))
    return list(block.pieces(max(1, -(-n_rows // (1 if is_small(block.values) else count)))))


class Team:
    """Threads that start when first needed, and are all gone when the outermost ``with`` block ends."""

    def __init__(self) -> None:
        self._workers: list[tuple[threading.Thread, SimpleQueue[Any]]] = []
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            for _thread, inbox in self._workers:
                inbox.put(None)
            while self._workers:
                self._workers.pop()[0].join()

    def map(self, function: Callable[..., Result], *arguments: Sequence[Any]) -> list[Result]:
        """Call `function` on each set of arguments, each call in a thread of its own."""
        calls = [partial(function, *call) for call in zip(*arguments, strict=False)]
        if len(calls) <= 1:
            return [call() for call in calls]
        futures: list[Future[Result]] = []
        with _HOLD.held():
            try:
                for place, call in enumerate(calls[1:]):
                    self._inbox(place).put((call, future := Future[Result]()))
                    futures.append(future)
                return [calls[0](), *(future.result() for future in futures)]
            except BaseException:
                wait(futures)  # the others may be using buffers that the caller is about to free
                raise

    def reduce(self, merge: Callable[[Result, Result], Result], items: list[Result]) -> Result:
        """Merge neighbours, side by side, until one is left."""
        while len(items) > 1:
            items = self.map(merge, items[::2], items[1::2]) + items[len(items) // 2 * 2 :]
        return items[0]

    def _inbox(self, place: int) -> SimpleQueue[Any]:
        if place == len(self._workers):
            inbox: SimpleQueue[Any] = SimpleQueue()
            thread = threading.Thread(target=on_one_thread, args=(_serve, inbox), name=f"pca_gpu_{place}", daemon=True)
            thread.start()
            self._workers.append((thread, inbox))
        return self._workers[place][1]


def _serve(inbox: SimpleQueue[Any]) -> None:
    for call, future in iter(inbox.get, None):
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
        del call, future
