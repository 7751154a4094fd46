"""Parquet files."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from polars.exceptions import PolarsError
from polars.io.plugins import register_io_source

from pca_gpu.core.arrays import Block
from pca_gpu.sinks.layout import Layout

# A writer holds a few row groups, and until the end a record of each column of every group: 5 kB in polars.
MOST_COLUMNS_FOR_POLARS = 64
GROUP_BYTES_PER_COLUMN = 512 << 10  # which keeps those records to a hundredth of the data
LEAST_GROUP_BYTES = 8 << 20
MOST_GROUP_BYTES = 64 << 20
NEARLY_FULL = 0.9  # a group with this share of its rows is written, as one more frame might nearly double it


def write(path: Path, blocks: Iterable[Block], layout: Layout) -> None:
    if layout.vector_column is None and len(layout.names) > MOST_COLUMNS_FOR_POLARS:
        _write_wide(path, blocks, layout)
    else:
        _write_narrow(path, blocks, layout)


def _write_narrow(path: Path, blocks: Iterable[Block], layout: Layout) -> None:
    frames = map(layout.frame, layout.pieces(blocks, LEAST_GROUP_BYTES))
    first = next(frames)
    query = register_io_source(lambda *_: chain([first], frames), schema=first.schema)
    try:
        with path.open("wb") as file:
            # Scores are noise to a compressor: zstd saves a tenth, in twice the time.
            query.sink_parquet(file, compression="snappy", row_group_size=_group_rows(first))
    except PolarsError as error:  # which is how polars reports a full disk
        raise OSError(f"Could not write a Parquet file in {path.parent}: {error}") from error


def _write_wide(path: Path, blocks: Iterable[Block], layout: Layout) -> None:
    """pyarrow writes on one thread, but holds one group, and a sixth as much for each column of the earlier ones."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    frames = map(layout.frame, layout.pieces(blocks, 2 * LEAST_GROUP_BYTES))  # each column of a frame has a fixed cost
    first = next(frames)
    group_rows = _group_rows(first)
    results = set(layout.names)
    schema = pa.schema([field.with_nullable(field.name not in results) for field in first.clear().to_arrow().schema])
    carried = [name for name in schema.names if name not in results]
    options = {"compression": dict.fromkeys(carried, "snappy"), "use_dictionary": carried, "write_statistics": carried}
    tables = (pa.Table.from_arrays(frame.to_arrow().columns, schema=schema) for frame in chain([first], frames))
    with ParquetWriter(path, schema, **options) as writer:
        for group in _grouped(tables, NEARLY_FULL * group_rows):
            writer.write_table(pa.concat_tables(group), row_group_size=2 * group_rows)
            group.clear()  # so that two groups are never held at once


def _group_rows(frame: Any) -> int:
    """How many rows like these make a row group."""
    group_bytes = min(max(frame.width * GROUP_BYTES_PER_COLUMN, LEAST_GROUP_BYTES), MOST_GROUP_BYTES)
    row_bytes = max(1, frame.estimated_size() / max(1, len(frame)))
    return max(1, int(group_bytes / row_bytes))


def _grouped(tables: Iterable[Any], least_rows: float) -> Iterator[list[Any]]:
    group = []
    for table in tables:
        group.append(table)
        if sum(map(len, group)) >= least_rows:
            yield group
            group = []
    if group:
        yield group
