"""Writing one block while the next is computed."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Semaphore

from pca_gpu.core.blocks import Block


def write_behind(write: Callable[[Iterable[Block]], None], blocks: Iterable[Block]) -> None:
    """Run `write` on a thread. The blocks are made on this one, which gets Ctrl-C and may own a GPU stream.

    That matters for Parquet, where polars asks for blocks from threads of its own.
    The blocks must not share memory with each other.
    """
    waiting: SimpleQueue[Block | None] = SimpleQueue()
    wanted = Semaphore(0)

    def received() -> Iterator[Block]:
        wanted.release()
        while (block := waiting.get()) is not None:
            yield block
            wanted.release()

    with ThreadPoolExecutor(1, thread_name_prefix="pca_gpu-write") as pool:
        try:
            writing = pool.submit(write, received())
            writing.add_done_callback(lambda _: wanted.release())
            for block in blocks:
                wanted.acquire()
                if writing.done():
                    break
                waiting.put(block)
        finally:
            waiting.put(None)
        writing.result()
