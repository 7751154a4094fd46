"""Reading the next block while the caller works on this one."""

from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

Item = TypeVar("Item")


def prefetched(items: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """The same items, made one ahead of their use.

    Each is made by a thread of its own, so none is left waiting if the caller walks away without closing this.
    """
    with closing(items):
        item = next(items, None)
        while item is not None:
            pool = ThreadPoolExecutor(1, thread_name_prefix="pca_gpu-read")
            try:
                ahead: Future[Item | None] = pool.submit(next, items, None)
                pool.shutdown(wait=False)
                yield item
            finally:
                pool.shutdown()
            item = ahead.result()
