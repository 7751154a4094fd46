"""CSV, TSV and other delimited text, compressed or not."""

import math
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import compress, islice, takewhile
from pathlib import Path

import numpy as np
import polars as pl

from pca_gpu.arrays import Array
from pca_gpu.blocks import Block
from pca_gpu.sources.delimited.layout import HEAD_BYTES, read_head, sniff
from pca_gpu.sources.delimited.parser import Parser
from pca_gpu.sources.delimited.text import Chunk, TextFile
from pca_gpu.sources.formats import COMPRESSIONS
from pca_gpu.sources.numerals import Cells
from pca_gpu.sources.prefetch import prefetched
from pca_gpu.sources.read_options import ReadOptions
from pca_gpu.sources.table import HEAD_ROWS, Kind, Table

OPTIONS = ("columns", "exclude", "na_values", "header", "separator", "decimal", "encoding", "skip_rows")
# A chunk is scanned fastest while it is still in the cache, so it is only as large as the first three require.
BYTES_PER_THREAD = 2**21
FEWEST_ROWS = 2048
FEWEST_CELLS = 600_000  # the back end takes less for a small input, and computes without its kernels
MOST_CELLS = 2**22
CHUNK_BYTES = 2**25
MOST_STATUSES = 20  # distinct words
TOTAL_LABELS = ("total", "totals", "grand total", "sum")
SURELY_DISTINCT = 20  # rows of distinct integers in a first column that has no name


def open_file(path: Path, options: ReadOptions) -> "CsvFile":
    return CsvFile(path, options)


def _starts_with_keys(cells: Cells) -> bool:
    """Whether the first column is of distinct integers, beside measurements that are not."""
    keys = cells.values[:, 0]
    return cells.integers[0] and not cells.integers.all() and len(np.unique(keys)) == len(keys) >= SURELY_DISTINCT


class CsvFile(Table):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.paths, self.label = (path,), str(path)
        self.file = TextFile(path, options.encoding)
        head = read_head(self.file, options.skip_rows)
        self.layout, cells = sniff(self.file, head, options)
        self.names, self.has_names, self.notes = self.layout.names, self.layout.has_header, self.layout.notes
        self.index_names = tuple(takewhile(lambda name: name.startswith("Unnamed: "), self.names))
        self.bytes_per_second = 1e8 if path.suffix.lower() in COMPRESSIONS else 1e9
        self._expected_rows = round((head.n_lines + head.line - 1 - self.layout.skip_lines) / head.share)
        self._line_bytes = len(head.data) / head.n_lines
        self._kinds: dict[str, Kind] = {}
        self._flags: set[str] = set()
        self._integers: set[str] = set()
        self._empty: set[str] = set()
        self._statuses: set[str] = set()  # columns of a few words, which may yet turn to numbers
        self._learn(self.names, cells)
        if not self.has_names and self._kinds[self.names[0]] == Kind.NUMBER and _starts_with_keys(cells):
            self._kinds[self.names[0]] = Kind.COUNTER
        self._wide_integers = set(compress(self.names, (np.abs(cells.values) >= 2**53).any(axis=0)))

    def _learn(self, names: Sequence[str], cells: Cells) -> None:
        self._kinds.update(zip(names, cells.kinds(), strict=True))
        self._flags.update(compress(names, cells.flags))
        self._integers.update(compress(names, cells.integers))
        self._empty = self._empty.difference(names).union(compress(names, cells.empty))
        self._statuses.update(compress(names, ~cells.numeric & ~cells.empty & (cells.distinct_words <= MOST_STATUSES)))

    @property
    def expected_rows(self) -> int:
        return self._expected_rows

    def kinds(self, names: Sequence[str]) -> list[Kind]:
        self._look_further([name for name in names if name in self._empty])
        return [self._kinds[name] for name in names]

    def _look_further(self, unknown: list[str]) -> None:
        """Read on until each column that starts empty shows what it holds."""
        numerals, chunks = self.layout.numerals, self._chunks()
        while unknown and (chunk := next(chunks, None)) is not None:
            for column in Parser(self.file, self.layout, [], unknown).parse(chunk)[1]:
                values, is_word = numerals.parse(column)
                if len(filled := column.filter(is_word | ~np.isnan(values))):
                    self._learn([column.name], Cells(filled.head(HEAD_ROWS), 1, numerals))
                    unknown.remove(column.name)

    def measure(self) -> None:
        self.dtype = np.dtype(np.float64)

    def empty(self, names: Sequence[str]) -> pl.DataFrame:
        return pl.DataFrame(schema=dict.fromkeys(names, pl.String))

    def blocks(self, max_rows: int) -> Iterator[Block]:
        with closing(prefetched(self._chunks())) as chunks:  # each is decompressed while the one before is parsed
            for block in self._parsed(chunks):
                yield from block.pieces(max_rows)

    def _parsed(self, chunks: Iterator[Chunk]) -> Iterator[Block]:
        watched = self._statuses.intersection(self.passed_over)
        parser = self._parser(watched.union(self.carried))
        start, total = 0, 0.0
        for chunk in chunks:
            values, texts = parser.parse(chunk)
            for name in watched:
                self._check_still_text(texts[name])
            total += np.nansum(values[:, 0], dtype=float)
            if chunk.share == 1 and len(values) and self._ends_in_totals(chunk, values, total):
                values, texts = values[:-1], texts[:-1]
            yield Block(values, start, carried=texts[list(self.carried)] if self.carried else None)
            start += len(values)

    def sample(self, n_rows: int) -> Array:
        size = min(CHUNK_BYTES, max(HEAD_BYTES, round(n_rows * self._line_bytes)))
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
        width, for_threads = len(self.names), BYTES_PER_THREAD * pl.thread_pool_size() / self._line_bytes
        n_rows = min(max(for_threads, FEWEST_ROWS, FEWEST_CELLS / width), MOST_CELLS / width)
        size = min(math.ceil(n_rows * self._line_bytes), CHUNK_BYTES)
        return self.file.chunks(size, self.layout.skip_lines)

    def _parser(self, texts: Iterable[str] = ()) -> Parser:
        flags = [name for name in self.features if name in self._flags]
        integers = self._integers.issuperset(self.features) and not self._wide_integers.isdisjoint(self.features)
        return Parser(self.file, self.layout, self.features, texts, flags, integers)

    def _check_still_text(self, column: pl.Series) -> None:
        """A sensor that starts the file offline looks like text at first, and must not be dropped for it."""
        cells = Cells(column.unique(), 1, self.layout.numerals)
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
