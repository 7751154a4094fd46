"""Parquet files, on disk or behind a URL. pyarrow decodes them, a run of row groups on each thread."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute
from pyarrow.parquet import ParquetReader

from pca_gpu._util.paths import is_remote
from pca_gpu.core.arrays import Array, Block
from pca_gpu.sources.base import Origin, Rereadable
from pca_gpu.sources.files.formats.arrow import ScannedTable
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.runs import SAMPLED_RUNS, in_groups, own_threads, staggered
from pca_gpu.sources.tables import typed_table
from pca_gpu.sources.tables.typed_table import TypedTable

OPTIONS = typed_table.OPTIONS
PAGE_BYTES = 2**20  # of each column, which is decoded whole however few of its rows are wanted
BUFFER_BYTES = 2**16  # for each column; without a buffer, pyarrow reads all of a group's column at once
BYTES_PER_SAMPLED_RUN = 2**29  # a run costs a page of each column, so a small file gives only its first rows
HELD_STEPS = 4  # so many times the rows that are wanted at once may be fetched together
LEAST_HELD_BYTES = 2**22  # however few rows are wanted at once, as shorter requests would mostly wait
REMOTE_BYTES_PER_SECOND = 2e8


def open_file(path: Path, options: ReadOptions) -> TypedTable:
    try:
        return ParquetFile(path, options)
    except ValueError as error:
        if isinstance(error.__cause__, pa.ArrowNotImplementedError):  # polars alone reads its 128-bit integers
            return ScannedTable(path, options, pl.scan_parquet)
        raise


class ParquetFile(TypedTable, Rereadable):
    """A file, or a run of its row groups."""

    damage = (*TypedTable.damage, pa.ArrowException)
    n_rows: int
    _footer: Callable[[], Any] | None = None  # for a run, the footer that it shares with the file's other runs

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.origin = Origin(paths=(path,))
        self.label = str(path)
        with self.naming(0), self._opened() as reader:
            self._columns = reader.schema_arrow.remove_metadata()  # in which pandas puts each file's length
            self._leaves = [parts[0] for parts in reader.column_paths]  # the name above each stored column
            super().__init__(pl.DataFrame(pa.Table.from_batches([], self._columns)).schema, options)
            self._note_footer(reader.metadata)

    def sibling(self, path: Path, options: ReadOptions) -> "ParquetFile | None":
        file = copy(self)
        file.origin = Origin(paths=(path,))
        file.label = str(path)
        with suppress(*self.damage), file._opened() as reader:  # opening it as usual will say what is wrong
            if reader.schema_arrow.remove_metadata().equals(self._columns, check_metadata=True):
                file._note_footer(reader.metadata)
                return file
        return None

    def _note_footer(self, footer: Any) -> None:
        size = self.path.stat().st_size
        self.note_metadata(footer.metadata)
        self._group_rows = {group: footer.row_group(group).num_rows for group in range(footer.num_row_groups)}
        self.n_rows = footer.num_rows
        self.bytes_per_row = size // max(1, self.n_rows)
        self.bytes_per_second = REMOTE_BYTES_PER_SECOND if is_remote(self.path) else TypedTable.bytes_per_second
        self.sample_seconds = min(size, PAGE_BYTES * len(self.names)) / self.bytes_per_second

    def pieces(self, row_bytes: float, usual_bytes: float) -> list["ParquetFile"]:
        runs = list(in_groups(self._group_rows, lambda group: self._group_rows[group] * row_bytes, usual_bytes))
        if len(runs) <= 1:
            return [self]
        footer = cache(self._read_footer)
        pieces = []
        first_row = 0
        for groups in runs:
            piece = copy(self)
            piece._footer = footer
            piece._group_rows = {group: self._group_rows[group] for group in groups}
            piece.is_piece = True
            piece.first_row = first_row
            piece.n_rows = sum(piece._group_rows.values())
            first_row += piece.n_rows
            pieces.append(piece)
        return pieces

    def frames(self, names: Sequence[str], step: int) -> Iterator[pl.DataFrame]:
        return (pl.DataFrame(batch.select(names)) for batch in self._batches(names, step))

    def blocks(self, max_rows: int) -> Iterator[Block]:
        start = 0
        for batch in self._batches([*self.features, *self.carried], self.rows_at_once(max_rows)):
            features = batch.select(self.features)
            values = self._as_they_are(features)
            if values is None:
                values = self.values(pl.DataFrame(features), self.first_row + start)
            yield Block(values, start, carried=pl.DataFrame(batch.select(self.carried)) if self.carried else None)
            start += len(batch)

    def sample(self, n_rows: int) -> Array:
        run_bytes = max(BYTES_PER_SAMPLED_RUN, self.n_rows * self.row_bytes / SAMPLED_RUNS)
        runs = self.pieces(self.row_bytes, run_bytes)
        heads = ((run.head(self.features, -(-n_rows // len(runs))), run.first_row) for run in runs)
        return np.concatenate([self.values(*head) for head in heads])

    def _as_they_are(self, features: Any) -> Array | None:
        """The values, if they are plain floats, and so need none of polars' conversions and checks."""
        if not self.feature_types <= {pl.Float32, pl.Float64}:
            return None
        if self.vector_column is None:
            is_round = staggered(len(features)) > len(features)
            return None if is_round else np.asarray(features.to_tensor(null_to_nan=True, row_major=False))
        vectors = features.column(0)
        is_list = isinstance(vectors, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)
        if not is_list or not pa.types.is_floating(vectors.type.value_type):
            return None
        are_whole = (np.asarray(pa.compute.list_value_length(vectors)) == self.n_features).all()
        return np.asarray(vectors.flatten()).reshape(-1, self.n_features) if are_whole else None

    def _batches(self, names: Sequence[str], step: int) -> Iterator[Any]:
        wanted = set(names)
        leaves = [number for number, name in enumerate(self._leaves) if name in wanted]
        with self.naming(self.first_row), self._opened(leaves, step) as reader:
            yield from reader.iter_batches(step, list(self._group_rows), leaves, use_threads=own_threads() > 1)

    def _read_footer(self) -> Any:
        with self._opened() as reader:
            return reader.metadata

    @contextmanager
    def _opened(self, leaves: Sequence[int] = (), step: int = 0) -> Iterator[Any]:
        """A reader for `step` rows at a time of these stored columns."""
        path: Any = self.path
        footer = self._footer() if self._footer else None
        buffer_bytes = 0
        if not is_remote(path):
            file = pa.OSFile(str(path))
            buffer_bytes = BUFFER_BYTES
        elif path.downloaded is not None:
            file = pa.BufferReader(path.downloaded)
        elif not leaves:
            file = path.open("rb")
        else:
            footer = footer or self._read_footer()
            groups = map(footer.row_group, self._group_rows)
            wanted = sum(group.column(leaf).total_compressed_size for group in groups for leaf in leaves)
            room = max(LEAST_HELD_BYTES, HELD_STEPS * step * self.bytes_per_row)
            # The columns are fetched together if there is room, and otherwise each through a buffer of its own.
            buffer_bytes = 0 if wanted <= room else max(PAGE_BYTES, room // HELD_STEPS // len(leaves))
            file = path.open("rb", buffering=buffer_bytes or wanted)
        with file:
            reader = ParquetReader()
            reader.open(file, metadata=footer, buffer_size=buffer_bytes, pre_buffer=False)
            yield reader
