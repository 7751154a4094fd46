"""Tables that arrive as Arrow record batches: datasets, scanners and readers."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import polars as pl
import pyarrow as pa

from pca_gpu.sources.base import LAZY, Rereadable
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.runs import in_groups
from pca_gpu.sources.tables.table import HEAD_ROWS
from pca_gpu.sources.tables.typed_table import TypedTable

DATASET_BATCH_ROWS = 2**17  # Arrow's own default


class ArrowBatches(TypedTable):
    """A table that is read from the start, in the batches that it comes in."""

    damage = (*TypedTable.damage, pa.ArrowException)

    def __init__(self, schema: Any, options: ReadOptions) -> None:
        super().__init__(_to_polars([], schema).schema, options)
        self.note_arrow_schema(schema)

    @abstractmethod
    def batches(self, names: list[str], step: int) -> Iterable[Any]:
        """These columns, in batches of any length. `step` is the length that would suit."""

    def frames(self, names: Sequence[str], step: int) -> Iterator[pl.DataFrame]:
        batches = self.batches(list(names), step)
        pieces = (batch.slice(start, step) for batch in batches for start in range(0, len(batch), step))
        for run in in_groups(pieces, len, step):
            yield _to_polars(run, run[0].schema)


class ArrowDataset(ArrowBatches, Rereadable):
    """A `pyarrow.dataset.Dataset`, which is scanned again for each pass."""

    label = "The Arrow dataset"
    origin = LAZY

    def __init__(self, dataset: Any, options: ReadOptions) -> None:
        self.dataset = dataset
        super().__init__(dataset.schema, options)
        partitioning = getattr(dataset, "partitioning", None)
        if partitioning is not None and partitioning.schema != dataset.schema:
            self.labels.update(partitioning.schema.names)  # as the key=value folders of a path are

    def batches(self, names: list[str], step: int) -> Iterable[Any]:
        from pyarrow.dataset import ParquetFileFormat, ParquetFragmentScanOptions

        is_parquet = isinstance(getattr(self.dataset, "format", None), ParquetFileFormat)
        # With threads or buffering, Arrow reads far ahead of a slower consumer.
        return self.dataset.to_batches(
            columns=names,
            batch_size=min(step, DATASET_BATCH_ROWS),
            batch_readahead=1,
            fragment_readahead=1,
            use_threads=False,
            fragment_scan_options=ParquetFragmentScanOptions(pre_buffer=False) if is_parquet else None,
        )


class ArrowReader(ArrowBatches):
    """A `RecordBatchReader`, which can be read once. Its first rows are held, to show what the columns are."""

    label = "The Arrow reader"
    origin = LAZY

    def __init__(self, reader: Any, options: ReadOptions) -> None:
        super().__init__(reader.schema, options)
        self._first: list[Any] = []
        with self.naming(0):
            while sum(map(len, self._first)) < HEAD_ROWS and (batch := next(reader, None)) is not None:
                self._first.append(batch)
        if not self._first:
            raise ValueError("The Arrow reader gave no rows. One that was read before must be made anew.")
        self._unread = [reader]  # a list, so that the copies that `using` makes all see it go

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """All its rows, the held ones too, so that it can be opened again with other options."""
        schema = self._first[0].schema
        reader = pa.RecordBatchReader.from_batches(schema, self.batches(schema.names, HEAD_ROWS))
        return reader.__arrow_c_stream__(requested_schema)

    def head(self, names: Sequence[str], n_rows: int) -> pl.DataFrame:
        return _to_polars(self._first, self._first[0].schema)[list(names)].head(n_rows)

    def batches(self, names: list[str], step: int) -> Iterable[Any]:
        if not self._unread:
            raise ValueError("This Arrow reader was read before. Make it anew.")
        return (batch.select(names) for batch in chain(self._first, self._unread.pop()))


def open_batches(given: Any, options: ReadOptions) -> ArrowBatches:
    if hasattr(given, "get_fragments"):
        return ArrowDataset(given, options)
    reader = given.to_reader() if hasattr(given, "scan_batches") else pa.RecordBatchReader.from_stream(given)
    return ArrowReader(reader, options)


def _to_polars(batches: list[Any], schema: Any) -> pl.DataFrame:
    return pl.DataFrame(pa.Table.from_batches(batches, schema))
