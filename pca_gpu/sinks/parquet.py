"""Parquet files."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from polars.exceptions import PolarsError
from polars.io.plugins import register_io_source

from pca_gpu.blocks import Block
from pca_gpu.sinks.layout import Layout

# The writer holds a few row groups, and about 5 kB for each column of every group until the end.
GROUP_BYTES_PER_COLUMN, LEAST_GROUP_BYTES, MOST_GROUP_BYTES = 256 << 10, 8 << 20, 32 << 20
MOST_COLUMNS_WITH_STATISTICS = 256


def write(path: Path, blocks: Iterable[Block], layout: Layout) -> None:
    frames = layout.frames(blocks)
    first = next(frames)
    group_bytes = min(max(first.width * GROUP_BYTES_PER_COLUMN, LEAST_GROUP_BYTES), MOST_GROUP_BYTES)
    row_bytes = max(1, first.estimated_size() / max(1, len(first)))
    try:
        with path.open("wb") as file:
            register_io_source(lambda *_: chain([first], frames), schema=first.schema).sink_parquet(
                file,
                compression="snappy",  # scores are noise to a compressor: zstd saves a tenth, in twice the time
                row_group_size=max(1, int(group_bytes / row_bytes)),
                statistics=first.width <= MOST_COLUMNS_WITH_STATISTICS,
            )
    except PolarsError as error:  # which is how polars reports a full disk
        raise OSError(f"Could not write a Parquet file in {path.parent}: {error}") from error
