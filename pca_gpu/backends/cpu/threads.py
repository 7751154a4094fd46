"""Our own threads, with BLAS held to one each."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


class _BlasHold:
    """Lowers BLAS to one thread, and remembers for other fits how many it had.

    The setting is the process's in some libraries and each thread's in others, and threadpoolctl lets only the thread
    that changed it change it back. So whichever thread finds it raised lowers it, and restores it on leaving.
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


class Team(ExitStack):
    """Threads that start when first needed, and are all gone when the ``with`` block ends."""

    _pool: ThreadPoolExecutor | None = None

    def map(self, function: Callable[..., Result], *arguments: Sequence[Any]) -> list[Result]:
        """Call `function` on each set of arguments, each call in a thread of its own."""
        calls = list(zip(*arguments, strict=False))
        if len(calls) <= 1:
            return [function(*call) for call in calls]
        if self._pool is None:
            self.enter_context(_HOLD.held())
            self._pool = self.enter_context(ThreadPoolExecutor(thread_count(), thread_name_prefix="pca_gpu"))
        others = [self._pool.submit(on_one_thread, function, *call) for call in calls[1:]]
        return [function(*calls[0]), *(future.result() for future in others)]
