"""Parquet files."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from queue import SimpleQueue
from threading import Semaphore

import polars as pl
from polars.io.plugins import register_io_source

from pca_gpu.blocks import Block
from pca_gpu.sinks.layout import Layout

PIECE_BYTES = 8 << 20
# The writer holds a few row groups, and a record of each column of every group until the end.
GROUP_BYTES_PER_COLUMN, LEAST_GROUP_BYTES, MOST_GROUP_BYTES = 64 << 10, 8 << 20, 32 << 20
MOST_COLUMNS_WITH_STATISTICS = 256


def write(path: Path, blocks: Iterable[Block], layout: Layout) -> None:
    """polars pulls its frames, so it runs on a thread while this one, which may own a GPU stream, makes them."""
    frames = _frames(blocks, layout)
    first = next(frames)
    waiting: SimpleQueue[pl.DataFrame | None] = SimpleQueue()
    room = Semaphore(1)

    def pull(*_: object) -> Iterator[pl.DataFrame]:
        while (frame := waiting.get()) is not None:
            room.release()
            yield frame

    with ThreadPoolExecutor(1, thread_name_prefix="pca_gpu-write") as pool:
        try:
            writing = pool.submit(_sink, register_io_source(pull, schema=first.schema), path, first)
            writing.add_done_callback(lambda _: room.release())
            for frame in chain([first], frames):
                room.acquire()
                if writing.done():
                    break
                waiting.put(frame)
        finally:
            waiting.put(None)
        writing.result()


def _frames(blocks: Iterable[Block], layout: Layout) -> Iterator[pl.DataFrame]:
    for block in blocks:
        for piece in block.pieces(max(1, PIECE_BYTES // layout.row_bytes)) if len(block) else [block]:
            yield layout.frame(piece)


def _sink(query: pl.LazyFrame, path: Path, first: pl.DataFrame) -> None:
    group_bytes = min(max(first.width * GROUP_BYTES_PER_COLUMN, LEAST_GROUP_BYTES), MOST_GROUP_BYTES)
    row_bytes = max(1, first.estimated_size() / max(1, len(first)))
    with path.open("wb") as file:
        query.sink_parquet(
            file,
            compression="snappy",  # scores are noise to a compressor: zstd saves a tenth, in twice the time
            row_group_size=max(1, int(group_bytes / row_bytes)),
            statistics=first.width <= MOST_COLUMNS_WITH_STATISTICS,
        )
