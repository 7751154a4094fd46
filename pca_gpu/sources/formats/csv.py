"""CSV, TSV and other delimited text, compressed or not."""

import math
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import compress, islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from pca_gpu.core.arrays import Array
from pca_gpu.core.blocks import Block
from pca_gpu.sources.delimited.contents import Contents
from pca_gpu.sources.delimited.layout import HEAD_BYTES, Layout, glance, read_head, sniff
from pca_gpu.sources.delimited.parser import Parser
from pca_gpu.sources.delimited.text import Chunk, TextFile
from pca_gpu.sources.formats import COMPRESSIONS
from pca_gpu.sources.numerals import Cells
from pca_gpu.sources.prefetch import Workers, prefetched
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.table import HEAD_ROWS, Kind, Table

OPTIONS = ("columns", "exclude", "na_values", "header", "separator", "decimal", "encoding", "skip_rows")
SMALLEST_CHUNK_BYTES, CHUNK_BYTES = 2**18, 2**21  # what one thread scans, while it is still in the cache
# A block has two chunks for each thread, or up to MOST_CHUNKS where that makes too few rows or cells.
FEWEST_ROWS = 2048
FEWEST_CELLS = 600_000  # the back end takes less for a small input, and computes without its kernels
MOST_CHUNKS = 16
TOTAL_LABELS = ("total", "totals", "grand total", "sum")
SURELY_DISTINCT = 20  # rows of distinct integers in a first column that has no name


def open_file(path: Path, options: ReadOptions) -> "CsvFile":
    return CsvFile(path, options)


def _starts_with_keys(cells: Cells) -> bool:
    """Whether the first column is of distinct integers, beside measurements that are not."""
    keys = cells.values[:, 0]
    return cells.integers[0] and not cells.integers.all() and len(np.unique(keys)) == len(keys) >= SURELY_DISTINCT


class _Ordinary(NamedTuple):
    """What a glance showed of a file, which holds for any other shard that has the same header."""

    header: bytes
    layout: Layout
    measured: list[str]


class CsvFile(Table):
    def __init__(self, path: Path, options: ReadOptions, like: _Ordinary | None = None) -> None:
        self.paths, self.label = (path,), str(path)
        self.file = TextFile(path, options.encoding)
        head = read_head(self.file, options.skip_rows)
        self._ordinary = like if like and head.data.startswith(like.header) else self._glance(head, options)
        if self._ordinary:
            self.contents = Contents(self.file, self._ordinary.layout, self._ordinary.measured)
        else:
            self.contents = self._sniff(head, options)
        self.layout = self.contents.layout
        self.names, self.has_names, self.notes = self.layout.names, self.layout.has_header, self.layout.notes
        self.index_names = tuple(takewhile(lambda name: name.startswith("Unnamed: "), self.names))
        self.bytes_per_second = 1e8 if path.suffix.lower() in COMPRESSIONS else 1e9
        self._expected_rows = round((head.n_lines + head.line - 1 - self.layout.skip_lines) / head.share)
        self._line_bytes = len(head.data) / head.n_lines

    def _glance(self, head: Chunk, options: ReadOptions) -> _Ordinary | None:
        if (seen := glance(self.file, head, options)) is None:
            return None
        layout, cells = seen
        return _Ordinary(head.data[: head.data.index(b"\n") + 1], layout, list(compress(layout.names, cells.fractions)))

    def _sniff(self, head: Chunk, options: ReadOptions) -> Contents:
        layout, cells = sniff(self.file, head, options)
        contents, first = Contents(self.file, layout), layout.names[0]
        contents.learn(layout.names, cells)
        if not layout.has_header and contents.kinds[first] == Kind.NUMBER and _starts_with_keys(cells):
            contents.kinds[first] = Kind.COUNTER
        return contents

    def sibling(self, path: Path, options: ReadOptions) -> "CsvFile":
        return CsvFile(path, options, self._ordinary)

    @property
    def expected_rows(self) -> int:
        return self._expected_rows

    def kinds(self, names: Sequence[str]) -> list[Kind]:
        self.contents.study(names)
        self.contents.follow(names, self._chunks())
        return [self.contents.kinds[name] for name in names]

    def measure(self) -> None:
        self.contents.study(self.features)
        self.dtype, wide = np.dtype(np.float64), self.contents.wide_integers
        self.integer_columns = [at for at, name in enumerate(self.features) if name in wide]

    def empty(self, names: Sequence[str]) -> pl.DataFrame:
        return pl.DataFrame(schema=dict.fromkeys(names, pl.String))

    def blocks(self, max_rows: int) -> Iterator[Block]:
        watched = {name: set[str | None]() for name in self.contents.statuses.intersection(self.passed_over)}
        parser, start, total = self._parser({*watched, *self.carried}), 0, 0.0
        with Workers() as workers, closing(self._batches(max_rows, workers)) as batches:
            for chunks in batches:
                values, texts = parser.parse(*chunks, each=workers.each)
                for name, words in watched.items():
                    self._check_still_text(texts[name], words)
                total += np.nansum(values[:, 0], dtype=float)
                if chunks[-1].share == 1 and len(values) and self._ends_in_totals(chunks[-1], values, total):
                    values, texts = values[:-1], texts[:-1]
                carried = texts[list(self.carried)] if self.carried else None
                yield from Block(values, start, carried=carried).pieces(max_rows)
                start += len(values)

    def _batches(self, max_rows: int, workers: Workers) -> Generator[list[Chunk], None, None]:
        """The chunks of each block. Those of a long file are read, or decompressed, a block ahead."""
        file_bytes = self.expected_rows * self._line_bytes
        size = min(max(int(1.1 * file_bytes / workers.count), SMALLEST_CHUNK_BYTES), CHUNK_BYTES)
        chunk_rows = size / self._line_bytes
        wanted = min(max(FEWEST_ROWS, FEWEST_CELLS / self.n_features) / chunk_rows, MOST_CHUNKS)
        count = max(1, min(workers.count * max(2, math.ceil(wanted / workers.count)), int(max_rows / chunk_rows)))

        def batches() -> Generator[list[Chunk], None, None]:
            with closing(self.file.chunks(size, self.layout.skip_lines, count, workers.each)) as chunks:
                yield from iter(lambda: list(islice(chunks, count)), [])

        return prefetched(batches()) if file_bytes > count * size else batches()

    def sample(self, n_rows: int) -> Array:
        size = min(MOST_CHUNKS * CHUNK_BYTES, max(HEAD_BYTES, round(n_rows * self._line_bytes)))
        for chunk in self.file.chunks(size, self.layout.skip_lines):
            return self._parser().parse(chunk)[0][:n_rows]
        return np.empty((0, self.n_features))

    def place(self, row: int) -> str:
        parser, passed = Parser(self.file, self.layout, []), 0
        for chunk in self._chunks():
            n_rows = len(parser.parse(chunk)[0])
            if row < passed + n_rows:
                return f"{self.label}, line {next(islice(parser.records(chunk), row - passed, None)).line}"
            passed += n_rows
        return f"{self.label}, row {row}"

    def _chunks(self) -> Generator[Chunk, None, None]:
        return self.file.chunks(CHUNK_BYTES, self.layout.skip_lines)

    def _parser(self, texts: Iterable[str] = ()) -> Parser:
        known, features = self.contents, self.features
        flags = [name for name in features if name in known.flags]
        integers = known.integers.issuperset(features) and bool(self.integer_columns)
        return Parser(self.file, self.layout, features, texts, flags, integers, not self.carried)

    def _check_still_text(self, column: pl.Series, seen: set[str | None]) -> None:
        """A sensor that starts the file offline looks like text at first, and must not be dropped for it."""
        words = column.unique()
        if len(words) <= len(seen) and seen.issuperset(words):
            return
        seen.clear()
        seen.update(words.head(HEAD_ROWS))
        cells = Cells(words, 1, self.layout.numerals)
        if cells.is_number.any() and cells.numeric.item():
            parser = Parser(self.file, self.layout, [column.name])
            for chunk in self._chunks():
                parser.parse(chunk)  # raises at the first word

    def _ends_in_totals(self, chunk: Chunk, values: Array, total: float) -> bool:
        last_line = chunk.data[chunk.data.rfind(b"\n", 0, -1) + 1 :].decode(errors="replace")
        labels = {cell.strip(' ":\r\n').lower() for cell in last_line.split(self.layout.separator)}
        if labels.isdisjoint(TOTAL_LABELS) or not math.isclose(2 * values[-1, 0], total, rel_tol=1e-3, abs_tol=1e-9):
            return False
        warnings.warn(f"The last row of {self.label} holds totals, and is left out.", stacklevel=1)
        return True
