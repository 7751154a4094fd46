"""A Parquet file behind a URL. pyarrow fetches the columns that it needs, where polars would take the whole file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyarrow import parquet

from pca_gpu.sources.base import Origin, Rereadable
from pca_gpu.sources.files.formats.parquet import LARGEST_ROW_GROUP_BYTES, MOST_STEPS_IN_GROUP
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.tables.arrow_batches import ArrowBatches

LEAST_HELD_BYTES = 2**22  # however few rows are wanted at once, as shorter requests would mostly wait
LEAST_BUFFER_BYTES = 2**20  # for each column, which takes a request to fill


class RemoteParquet(ArrowBatches, Rereadable):
    bytes_per_second = 2e8
    n_rows: int

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.origin = Origin(paths=(path,))
        self.label = str(path)
        with self.naming(0), path.open("rb") as file:
            reader = parquet.ParquetFile(file)
            super().__init__(reader.schema_arrow, options)
        self._metadata = reader.metadata
        self.n_rows = self._metadata.num_rows
        self.bytes_per_row = path.stat().st_size // max(1, self.n_rows)
        self._group_bytes = [self._metadata.row_group(group).total_byte_size for group in range(reader.num_row_groups)]
        self.sample_seconds = min(sum(self._group_bytes[:1]), LARGEST_ROW_GROUP_BYTES) / self.bytes_per_second

    def batches(self, names: list[str], step: int) -> Iterator[Any]:
        room = MOST_STEPS_IN_GROUP * step * self.bytes_per_row
        room = min(max(room, LEAST_HELD_BYTES), LARGEST_ROW_GROUP_BYTES)
        with self.path.open("rb") as file:
            stored: Any = file.raw
            stored.most_ahead_bytes = min(stored.most_ahead_bytes, room // 2)
            for group, size in enumerate(self._group_bytes):
                # A row group comes in a few long requests, unless it is too large to hold.
                buffer_bytes = 0 if size <= room else max(LEAST_BUFFER_BYTES, room // 4 // len(names))
                reader = parquet.ParquetFile(file, metadata=self._metadata, buffer_size=buffer_bytes, pre_buffer=False)
                for batch in reader.iter_batches(step, [group], names, use_threads=False):
                    yield batch.select(names)
