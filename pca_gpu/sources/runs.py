"""Cutting an input into runs of consecutive rows, reading them on threads, and putting them together again."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from dataclasses import replace
from threading import local
from typing import Any, TypeVar

import numpy as np

from pca_gpu._util.threads import thread_count
from pca_gpu.core.arrays import Array, Block

BLOCK_BYTES = 32 * 2**20  # read at a time: enough to hide the fixed cost of a block
LARGEST_BLOCK_BYTES = 128 * 2**20  # read at a time from a GPU, or to take a tall chunk whole
SMALL_BYTES = 2**20  # an input this small is not worth a thread that reads ahead
SAMPLED_RUNS = 4
Item = TypeVar("Item")
THREAD_NAME = "pca_gpu-read"
_THREAD = local()


def sampled_runs(total: int, wanted: int, n_runs: int = SAMPLED_RUNS) -> list[slice]:
    """A few evenly spread runs that hold about `wanted` of `total` rows."""
    stride = max(1, math.ceil(total / n_runs))
    length = min(stride, math.ceil(wanted / n_runs))
    return [slice(start, start + length) for start in range(0, total or 1, stride)]


def rows_at_once(usual: float, max_rows: int) -> int:
    """The `usual` number for two threads and more for more threads, but no more than the caller takes."""
    return max(1, min(int(usual * max(1, thread_count() / 2)), max_rows))


def whole_chunks(wanted: int, chunk: int, line_bytes: float) -> int:
    """About `wanted` rows or columns in whole chunks, so that each is unpacked once, unless one is too tall to hold."""
    if chunk > wanted:
        return max(wanted, min(chunk, int(LARGEST_BLOCK_BYTES // line_bytes)))
    return wanted - wanted % chunk


def staggered(n_rows: int) -> int:
    """A length for columns that lie end to end. At a round one they would all compete for the same cache lines."""
    is_round = n_rows > 0 and n_rows % 256 == 0
    return n_rows + 16 if is_round else n_rows


def stacked(parts: list[Array]) -> Array:
    """The rows of all parts. Parts that lie column by column stay so, with the columns `staggered`."""
    if parts[0].flags.c_contiguous:
        return np.ascontiguousarray(np.concatenate(parts))
    n_rows = sum(map(len, parts))
    spaced = np.empty((staggered(n_rows), parts[0].shape[1]), np.result_type(*parts), order="F")
    return np.concatenate(parts, out=spaced[:n_rows])


def in_groups(items: Iterable[Item], size: Callable[[Item], float], most: float) -> Iterator[list[Item]]:
    """The items in runs whose sizes add up to no more than `most`. A larger item is alone in its run."""
    run: list[Item] = []
    total = 0.0
    for item in items:
        if run and total + size(item) > most:
            yield run
            run = []
            total = 0
        run.append(item)
        total += size(item)
    if run:
        yield run


def total_rows(counts: Sequence[int | None]) -> int | None:
    """The sum, if all are known."""
    return None if None in counts else sum(filter(None, counts))


def in_one_run(blocks: Iterable[Block]) -> Generator[Block, None, None]:
    """The blocks, numbered as the rows of one input."""
    start = 0
    for block in blocks:
        yield replace(block, start=start)
        start += len(block)


def prefetched(items: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """The same items, made one ahead of their use. Closing or dropping this ends the thread."""
    context = copy_context()  # which holds the caller's limit on threads
    with closing(items), ThreadPoolExecutor(1, THREAD_NAME) as pool:
        item = next(items, None)
        while item is not None:
            ahead = pool.submit(lambda: context.run(next, items, None))
            yield item
            item = ahead.result()


def own_threads(wanted: int | None = None) -> int:
    """By default as many threads as a fit may use, and one within one of the `Workers`."""
    return 1 if hasattr(_THREAD, "is_worker") else wanted or thread_count()


class Workers(ThreadPoolExecutor):
    """As many threads as `own_threads` allows. They end with the ``with`` block."""

    def __init__(self, count: int | None = None) -> None:
        self.count = own_threads(count)
        super().__init__(self.count, THREAD_NAME, initializer=lambda: setattr(_THREAD, "is_worker", True))

    def each(self, function: Callable[..., Item], first: Sequence[Any], *others: Sequence[Any]) -> Iterator[Item]:
        """As `map`, and on the calling thread if only one thread would have work."""
        if self.count > 1 and len(first) > 1:
            return self.map(function, first, *others)
        return map(function, first, *others)

    def ahead(self, function: Callable[[Any], Item], items: Iterable[Any], most: int) -> Generator[Item, None, None]:
        """As `map`, with up to `most` results, or one for each thread, being made while the last one is in use."""
        pending: deque[Future[Item]] = deque()
        try:
            for item in items:
                pending.append(self.submit(function, item))
                if len(pending) > min(most, self.count):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()
