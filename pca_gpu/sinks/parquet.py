"""Parquet files."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from polars.exceptions import PolarsError
from polars.io.plugins import register_io_source

from pca_gpu.core.blocks import Block
from pca_gpu.sinks.layout import Layout

# A writer holds a few row groups, and until the end a record of each column of every group: 5 kB in polars.
MOST_COLUMNS_FOR_POLARS = 64
GROUP_BYTES_PER_COLUMN, LEAST_GROUP_BYTES, MOST_GROUP_BYTES = 512 << 10, 8 << 20, 64 << 20


def write(path: Path, blocks: Iterable[Block], layout: Layout) -> None:
    is_wide = layout.vector_column is None and len(layout.names) > MOST_COLUMNS_FOR_POLARS
    frames = map(layout.frame, layout.pieces(blocks, LEAST_GROUP_BYTES * (2 if is_wide else 1)))
    first = next(frames)
    group_bytes = min(max(first.width * GROUP_BYTES_PER_COLUMN, LEAST_GROUP_BYTES), MOST_GROUP_BYTES)
    group_rows = max(1, int(group_bytes / max(1, first.estimated_size() / max(1, len(first)))))
    if is_wide:
        _write_wide(path, chain([first], frames), first.clear(), set(layout.names), group_rows)
        return
    try:
        with path.open("wb") as file:
            register_io_source(lambda *_: chain([first], frames), schema=first.schema).sink_parquet(
                file,
                compression="snappy",  # scores are noise to a compressor: zstd saves a tenth, in twice the time
                row_group_size=group_rows,
            )
    except PolarsError as error:  # which is how polars reports a full disk
        raise OSError(f"Could not write a Parquet file in {path.parent}: {error}") from error


def _write_wide(path: Path, frames: Iterator[Any], empty: Any, results: set[str], group_rows: int) -> None:
    """pyarrow writes on one thread, but holds one group, and a sixth as much for each column of the earlier ones."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    schema = pa.schema([field.with_nullable(field.name not in results) for field in empty.to_arrow().schema])
    carried = [name for name in schema.names if name not in results]
    options = {"compression": dict.fromkeys(carried, "snappy"), "use_dictionary": carried, "write_statistics": carried}
    with ParquetWriter(path, schema, **options) as writer:
        group = []
        for frame in chain(frames, [None]):
            if frame is not None:
                group.append(pa.Table.from_arrays(frame.to_arrow().columns, schema=schema))
            if group and (frame is None or sum(map(len, group)) >= 0.9 * group_rows):
                writer.write_table(pa.concat_tables(group), 2 * group_rows)
                group.clear()
