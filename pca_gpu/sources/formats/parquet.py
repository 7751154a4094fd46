"""Parquet files."""

import json
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import polars as pl

from pca_gpu.arrays import Array
from pca_gpu.sources import typed_table
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.scanned_table import ScannedTable

OPTIONS = typed_table.OPTIONS
LARGEST_ROW_GROUP_BYTES = 96 * 2**20


def open_file(path: Path, options: ReadOptions) -> "ParquetFile":
    file = ParquetFile(path, options)
    # polars holds a whole row group, and pandas writes a million vectors to each.
    if path.stat().st_size > LARGEST_ROW_GROUP_BYTES and find_spec("pyarrow"):
        with file.naming(0), _open_with_pyarrow(path) as reader:
            groups = [reader.metadata.row_group(index) for index in range(reader.num_row_groups)]
        if any(group.total_byte_size > LARGEST_ROW_GROUP_BYTES for group in groups):
            return PagedParquetFile(path, options)
    return file


def _open_with_pyarrow(path: Path) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False)


class ParquetFile(ScannedTable):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        index = json.loads(pl.read_parquet_metadata(path).get("pandas", "{}")).get("index_columns", [])
        self.index_names = tuple(name for name in index if isinstance(name, str))

    def scan(self) -> pl.LazyFrame:
        return pl.scan_parquet(self.paths[0], glob=False, hive_partitioning=False)


class PagedParquetFile(ParquetFile):
    """A file with row groups too large to hold, which pyarrow reads a page at a time."""

    damage = (*ParquetFile.damage, ValueError)

    def frames(self, names: Sequence[str], step: int) -> Iterator[pl.DataFrame]:
        with _open_with_pyarrow(self.paths[0]) as reader:
            for batch in reader.iter_batches(step, columns=list(names)):
                yield pl.DataFrame(batch)[list(names)]

    def sample(self, n_rows: int) -> Array:
        return self.values(self.head(self.features, n_rows), 0)
