"""Arrow IPC files, also known as Feather, and the stream layout in which Hugging Face datasets are kept."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from pca_gpu.sources import typed_table
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.scanned_table import ScannedTable

OPTIONS = typed_table.OPTIONS
STREAM_START = b"\xff\xff\xff\xff"


def open_file(path: Path, options: ReadOptions) -> typed_table.TypedTable:
    with path.open("rb") as file:
        is_stream = file.read(len(STREAM_START)) == STREAM_START
    return ArrowStream(path, options) if is_stream else ArrowFile(path, options)


class ArrowFile(ScannedTable):
    def scan(self) -> pl.LazyFrame:
        return pl.scan_ipc(self.paths[0], glob=False, hive_partitioning=False)


class ArrowStream(typed_table.TypedTable):
    """It has no index, so it is read from the start, in the batches that it was written in."""

    damage = (*typed_table.TypedTable.damage, ValueError)

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.paths, self.label = (path,), str(path)
        with self.naming(0), path.open("rb") as file:
            reader = _batches(file)
            super().__init__(pl.DataFrame(reader.schema.empty_table()).schema, options)
            first = next(filter(len, reader), ())
            self._expected_rows = len(first) * path.stat().st_size // file.tell()

    @property
    def expected_rows(self) -> int:
        return self._expected_rows

    def frames(self, names: Sequence[str], step: int) -> Iterator[pl.DataFrame]:
        with self.paths[0].open("rb") as file:
            for batch in _batches(file):
                yield from pl.DataFrame(batch.select(list(names))).iter_slices(step)


def _batches(file: Any) -> Any:
    import pyarrow.ipc

    return pyarrow.ipc.open_stream(file)
