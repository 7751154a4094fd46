"""Arrow IPC files, also known as Feather, and the stream layout in which Hugging Face datasets are kept."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from pca_gpu.sources.base import Origin, Rereadable
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.tables import typed_table
from pca_gpu.sources.tables.arrow_batches import ArrowBatches

OPTIONS = typed_table.OPTIONS
STREAM_START = b"\xff\xff\xff\xff"
FEATHER_V1_START = b"FEA1"


def open_file(path: Path, options: ReadOptions) -> typed_table.TypedTable:
    with path.open("rb") as file:
        start = file.read(len(STREAM_START))
    if start == STREAM_START:
        return ArrowStream(path, options)
    return FeatherV1(path, options) if start == FEATHER_V1_START else ArrowFile(path, options)


class ScannedTable(typed_table.TypedTable, Rereadable):
    """A file of which polars can read any run of rows, with the function `scan`."""

    n_rows: int

    def __init__(self, path: Path, options: ReadOptions, scan: Callable[..., pl.LazyFrame]) -> None:
        self.origin = Origin(paths=(path,))
        self.label = str(path)
        self._scan = scan
        with self.naming(0):
            super().__init__(self._query().collect_schema(), options)
            self.n_rows = self._query().select(pl.len()).collect().item()
        self.bytes_per_row = path.stat().st_size // max(1, self.n_rows)

    def _query(self) -> pl.LazyFrame:
        # polars maps a file that it is given by path, which kills the process if the file is then cut short.
        return self._scan(Path(self.path).resolve().as_uri(), glob=False, hive_partitioning=False)

    def frames(self, names: Sequence[str], step: int) -> Iterator[pl.DataFrame]:
        # One query for each slice: `collect_batches` reads gigabytes ahead of a slower consumer.
        query = self._query().select(pl.selectors.by_name(names))
        return (query[start : start + step].collect() for start in range(0, self.n_rows, step))


class ArrowFile(ScannedTable):
    """A file in the layout that has an index, as Feather has since its second version."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options, pl.scan_ipc)
        # polars alone reads 128-bit integers, and writes no metadata of interest beside them.
        with self.naming(0), suppress(pa.ArrowNotImplementedError), path.open("rb") as file:
            self.note_arrow_schema(pa.ipc.open_file(file).schema)


class ArrowStream(ArrowBatches, Rereadable):
    """A file in the stream layout. It has no index, so its length is a guess."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.origin = Origin(paths=(path,))
        self.label = str(path)
        with self.naming(0), path.open("rb") as file:
            reader = pa.ipc.open_stream(file)
            super().__init__(reader.schema, options)
            first = next(filter(len, reader), ())
            self._expected_rows = len(first) * path.stat().st_size // file.tell()

    @property
    def expected_rows(self) -> int:
        return self._expected_rows

    def batches(self, names: list[str], step: int) -> Iterator[Any]:
        with self.path.open("rb") as file:
            for batch in pa.ipc.open_stream(file):
                yield batch.select(names)


class FeatherV1(ArrowBatches, Rereadable):
    """The first version of Feather, which is one batch."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.origin = Origin(paths=(path,))
        self.label = str(path)
        with self.naming(0):
            table = self._table(None)
            super().__init__(table.schema, options)
        self.n_rows = len(table)

    def batches(self, names: list[str], step: int) -> Iterable[Any]:
        return self._table(names).select(names).to_batches()

    def _table(self, names: list[str] | None) -> Any:
        from pyarrow.feather import read_table

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Feather V1 files are deprecated")
            return read_table(self.path, names, memory_map=False)
