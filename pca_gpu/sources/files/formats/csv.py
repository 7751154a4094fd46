"""CSV, TSV and other delimited text, compressed or not."""

import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import compress, islice, takewhile
from pathlib import Path

import numpy as np
import polars as pl

from pca_gpu.core.arrays import Array, Block
from pca_gpu.sources.base import Origin, Rereadable
from pca_gpu.sources.files.delimited.layout import HEAD_BYTES, Layout, read_head, sniff
from pca_gpu.sources.files.delimited.parser import Parsed, Parser
from pca_gpu.sources.files.delimited.summary_rows import count_summary_rows, last_labels
from pca_gpu.sources.files.delimited.text import Chunk, TextFile
from pca_gpu.sources.files.formats import COMPRESSIONS
from pca_gpu.sources.files.paths import refuse_by_content
from pca_gpu.sources.read_options import ReadOptions, listing
from pca_gpu.sources.runs import Workers
from pca_gpu.sources.tables.numerals import MOST_STATUSES, TextCells
from pca_gpu.sources.tables.table import HEAD_ROWS, Kind, Table
from pca_gpu.sources.wide_integers import EXACT_UP_TO

OPTIONS = ("columns", "exclude", "na_values", "header", "separator", "decimal", "encoding", "skip_rows", "skip_footer")
CHUNK_BYTES = 2**23  # of text for one block: enough cells for the back end to use its kernels
LEAST_CHUNK_BYTES = 2**21  # as each chunk has a fixed cost
SAMPLE_BYTES = 2**25  # the most text that is parsed for a sample
PLAIN_BYTES_PER_SECOND = 5e8
PACKED_BYTES_PER_SECOND = 1e8
CHECKED_CELLS = 2**22  # that are read again to confirm rows of statistics, in at least one column
SURELY_DISTINCT = 20  # rows of distinct integers in a first column that has no name


def open_file(path: Path, options: ReadOptions) -> "CsvFile":
    return CsvFile(path, options)


class CsvFile(Table, Rereadable):
    """A text table. If it has the same plain header as the shard that it is `like`, it is taken to be written alike."""

    contents: "Contents"
    layout: Layout
    _first_line: bytes

    def __init__(self, path: Path, options: ReadOptions, like: "CsvFile | None" = None) -> None:
        self.label = str(path)
        refuse_by_content(path)
        file = TextFile(path, options.encoding, options.skip_footer)
        head = read_head(file, options.skip_rows)
        self._first_line = head.data[: head.data.index(b"\n")]
        if like and like._first_line == self._first_line and like.layout.skip_lines == head.line:
            self.contents = Contents(replace(like.layout, file=file), like.contents.measured)
        else:
            self.contents = _sniff(file, head, options)
        self.layout = self.contents.layout
        self.names = self.layout.names
        self.has_names = self.layout.has_header
        self.origin = Origin(paths=(path,), notes=self.layout.notes)
        self.index_names = tuple(takewhile(lambda name: name.startswith("Unnamed: "), self.names))
        is_packed = path.suffix.lower() in COMPRESSIONS
        self.bytes_per_second = PACKED_BYTES_PER_SECOND if is_packed else PLAIN_BYTES_PER_SECOND
        self._line_bytes = len(head.data) / head.n_lines
        head_rows = head.line + head.n_lines - 1 - self.layout.skip_lines
        self._expected_rows = round(head_rows / head.progress)

    def sibling(self, path: Path, options: ReadOptions) -> "CsvFile | None":
        return CsvFile(path, options, self) if self.contents.measured and not self.layout.notes else None

    @property
    def expected_rows(self) -> int:
        return self._expected_rows

    def kinds(self, names: Sequence[str]) -> list[Kind]:
        self.contents.study(names)
        self.contents.follow(names)
        return [self.contents.kinds[name] for name in names]

    def measure(self) -> None:
        self.contents.study(self.features)
        self.dtype = np.dtype(np.float64)
        self.integer_columns = [at for at, name in enumerate(self.features) if name in self.contents.wide_integers]

    def empty(self, names: Sequence[str]) -> pl.DataFrame:
        return pl.DataFrame(schema=dict.fromkeys(names, pl.String))

    def stored_type(self, feature: str) -> pl.DataType:
        if feature in self.contents.flags:
            return pl.Boolean()
        return pl.Int64() if feature in self.contents.integers else pl.Float64()

    def blocks(self, max_rows: int) -> Iterator[Block]:
        watched = {name: set[str | None]() for name in self.passed_over if name in self.contents.statuses}
        parser = self._parser(dict.fromkeys([*self.carried, *watched]))
        start = 0
        with closing(self._parsed(parser, max_rows)) as parts:
            for chunk, values, texts, *_ in map(parser.checked, parts):
                for name, words in watched.items():
                    self._check_still_text(texts[name], words)
                if chunk.is_last and (n_left_out := self._summary_rows(chunk)):
                    values = values[:-n_left_out]
                    texts = texts[:-n_left_out]
                carried = texts[list(self.carried)] if self.carried else None
                yield from Block(values, start, carried=carried).pieces(max_rows)
                start += len(values)

    def sample(self, n_rows: int) -> Array:
        size = min(SAMPLE_BYTES, max(HEAD_BYTES, round(n_rows * self._line_bytes)))
        for parsed in self._parser().each(size):
            return parsed.values[:n_rows]
        return np.empty((0, self.n_features))

    def place(self, row: int) -> str:
        passed = 0
        for chunk, values, *_ in Parser(self.layout).each(CHUNK_BYTES):
            if row < passed + len(values):
                record = next(islice(self.layout.records(chunk), row - passed, None))
                return f"{self.label}, line {record.line}"
            passed += len(values)
        return f"{self.label}, row {row}"

    def _parsed(self, parser: Parser, max_rows: int) -> Generator[Parsed, None, None]:
        """The chunks, a thread parsing each, with no more at once than `max_rows` leaves room for."""
        room = max_rows * self._line_bytes
        n_bytes = self.expected_rows * self._line_bytes
        with Workers() as workers:
            share = int(min(room, n_bytes) / (workers.count + 1))
            size = min(CHUNK_BYTES, max(LEAST_CHUNK_BYTES, share))
            with closing(self.layout.chunks(size)) as chunks:
                is_shared = n_bytes > size and workers.count > 1
                yield from workers.ahead(parser, chunks, max(1, int(room / size))) if is_shared else map(parser, chunks)

    def _parser(self, texts: Iterable[str] = ()) -> Parser:
        flags = self.contents.flags.intersection(self.features)
        keep_integers = bool(self.integer_columns) and self.contents.integers.issuperset(self.features)
        return Parser(self.layout, self.features, texts, flags=flags, keep_integers=keep_integers)

    def _check_still_text(self, column: pl.Series, seen: set[str | None]) -> None:
        """A sensor that starts the file offline looks like text at first, and must not be dropped for it."""
        words = column.unique()
        if len(words) <= len(seen) and seen.issuperset(words):
            return
        seen.clear()
        seen.update(words.head(HEAD_ROWS))
        cells = TextCells(words, 1, self.layout.numerals)
        if cells.is_number.any() and cells.numeric.item():
            deque(Parser(self.layout, [column.name]).each(CHUNK_BYTES), maxlen=0)  # raises at the first word

    def _summary_rows(self, last: Chunk) -> int:
        """How many of the last rows are statistics of the others. If their labels suggest so, all are read again."""
        labels = last_labels(last.data, self.layout.dialect.separator)
        if not any(labels):
            return 0
        features = self.features[: max(1, CHECKED_CELLS // max(1, self.expected_rows))]
        parser = Parser(self.layout, features, flags=self.contents.flags)
        values = np.concatenate([parsed.values for parsed in parser.each(CHUNK_BYTES)])
        if count := count_summary_rows(labels, values):
            named = listing(filter(None, labels[-count:]), most=count)
            warnings.warn(
                f"The end of {self.label} holds totals or other statistics ({named}), which are left out.", stacklevel=1
            )
        return count


def _sniff(file: TextFile, head: Chunk, options: ReadOptions) -> "Contents":
    layout, cells = sniff(file, head, options)
    contents = Contents(layout, list(compress(layout.names, cells.fractions)))
    contents.learn(layout.names, cells)
    first = layout.names[0]
    if not layout.has_header and contents.kinds[first] == Kind.NUMBER and _starts_with_keys(cells):
        contents.kinds[first] = Kind.COUNTER
    return contents


def _starts_with_keys(cells: TextCells) -> bool:
    """Whether the first column is of distinct integers, beside measurements that are not."""
    keys = cells.values[:, 0]
    return cells.integers[0] and not cells.integers.all() and len(np.unique(keys)) == len(keys) >= SURELY_DISTINCT


class Contents:
    """What each column of a text table holds, worked out from its first rows when it is first asked.

    `measured` are columns that are already known to hold numbers with fractions.
    """

    def __init__(self, layout: Layout, measured: Sequence[str]) -> None:
        self.layout = layout
        self.measured = measured
        self.kinds = dict.fromkeys(measured, Kind.NUMBER)
        self.flags: set[str] = set()
        self.integers: set[str] = set()
        self.wide_integers: set[str] = set()
        self.empty: set[str] = set()
        self.statuses: set[str] = set()  # columns of a few words, which may yet turn to numbers

    def learn(self, names: Sequence[str], cells: TextCells) -> None:
        is_wide = (np.abs(cells.values) >= EXACT_UP_TO).any(axis=0)
        self.kinds.update(zip(names, cells.kinds(), strict=True))
        self.flags.update(compress(names, cells.flags))
        self.integers.update(compress(names, cells.integers))
        self.wide_integers.update(compress(names, cells.integers & is_wide))
        self.empty = self.empty.difference(names).union(compress(names, cells.empty))
        self.statuses.update(compress(names, ~cells.numeric & ~cells.empty & (cells.distinct_words <= MOST_STATUSES)))

    def study(self, names: Sequence[str]) -> None:
        """Learn from the head of the file about those of these columns that are not yet known."""
        unknown = [name for name in names if name not in self.kinds]
        if not unknown:
            return
        layout = self.layout
        position = {name: index for index, name in enumerate(layout.names)}
        columns = [position[name] for name in unknown]
        head = next(layout.chunks(HEAD_BYTES), None)
        records = islice(layout.records(head), HEAD_ROWS) if head else ()
        cells = [row.cells[column] for row in records if len(row.cells) == len(position) for column in columns]
        self.learn(unknown, TextCells(cells, len(unknown), layout.numerals))

    def follow(self, names: Sequence[str]) -> None:
        """Read on until each of these columns that starts empty shows what it holds."""
        numerals = self.layout.numerals
        unknown = [name for name in names if name in self.empty]
        chunks = self.layout.chunks(CHUNK_BYTES)
        while unknown and (chunk := next(chunks, None)):
            for column in Parser(self.layout, texts=unknown)(chunk).texts:
                values, is_word = numerals.parse(column)
                filled = column.filter(is_word | ~np.isnan(values))
                if len(filled):
                    self.learn([column.name], TextCells(filled.head(HEAD_ROWS), 1, numerals))
                    unknown.remove(column.name)
