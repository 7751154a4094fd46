"""How many threads we may use, holding BLAS to one while ours work, and keeping polars' out of a forked process."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from pca_gpu._util import cgroups

Result = TypeVar("Result")

_cpu_quota = cache(cgroups.cpu_limit)
_first_process: int | None = None  # the one in which we first used polars; a forked child inherits the value


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, _cpu_quota()))


@cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401 (so that its BLAS is loaded, and found)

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
        return int(min([_usable_cores(), *(library.num_threads for library in _blas().lib_controllers)]))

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
    """As many as BLAS may use, which follows OMP_NUM_THREADS and threadpoolctl, within the cores that are ours."""
    return 1 if _ALONE.get() else _HOLD.allowed_threads()


def on_one_thread(task: Callable[..., Result], *arguments: Any) -> Result:
    """Run `task` with no other thread, ours or BLAS's, as a scheduler that runs a task on each core expects."""
    with _being_alone(True), _HOLD.held():
        return task(*arguments)


def on_all_threads(task: Callable[..., Result], *arguments: Any) -> Result:
    """Within `on_one_thread`, run a `task` that the other threads wait for, and that may therefore use their cores."""
    with _being_alone(False):
        return task(*arguments)


@contextmanager
def _being_alone(is_alone: bool) -> Iterator[None]:
    before = _ALONE.set(is_alone)
    try:
        yield
    finally:
        _ALONE.reset(before)


def serial_blas(wanted: bool = True) -> AbstractContextManager[None]:
    """BLAS on one thread. Its others spin for a while after each call, on cores that our threads would use."""
    return _HOLD.held() if wanted else nullcontext()


def check_not_forked() -> None:
    """Call this before handing work to polars, so that a forked child gets an error instead of a hang."""
    global _first_process
    if _first_process is None:
        _first_process = os.getpid()
    if _first_process != os.getpid():
        raise RuntimeError(
            "This process was forked from one that had already read or written a table, and polars would hang in it. "
            "Start worker processes with multiprocessing.get_context('spawn'), or with joblib."
        )
