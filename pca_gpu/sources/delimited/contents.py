"""What each column of a text table holds, worked out from its first rows when it is first asked."""

from collections.abc import Iterator, Sequence
from itertools import chain, compress, islice

import numpy as np

from pca_gpu.sources.delimited.layout import HEAD_BYTES, Layout
from pca_gpu.sources.delimited.parser import Parser
from pca_gpu.sources.delimited.text import Chunk, TextFile
from pca_gpu.sources.numerals import Cells
from pca_gpu.sources.table import HEAD_ROWS, Kind

MOST_STATUSES = 20  # distinct words


class Contents:
    def __init__(self, file: TextFile, layout: Layout, measured: Sequence[str] = ()) -> None:
        self.file, self.layout = file, layout
        self.kinds = dict.fromkeys(measured, Kind.NUMBER)
        self.flags: set[str] = set()
        self.integers: set[str] = set()
        self.wide_integers: set[str] = set()
        self.empty: set[str] = set()
        self.statuses: set[str] = set()  # columns of a few words, which may yet turn to numbers

    def learn(self, names: Sequence[str], cells: Cells) -> None:
        self.kinds.update(zip(names, cells.kinds(), strict=True))
        self.flags.update(compress(names, cells.flags))
        self.integers.update(compress(names, cells.integers))
        self.wide_integers.update(compress(names, cells.integers & (np.abs(cells.values) >= 2**53).any(axis=0)))
        self.empty = self.empty.difference(names).union(compress(names, cells.empty))
        self.statuses.update(compress(names, ~cells.numeric & ~cells.empty & (cells.distinct_words <= MOST_STATUSES)))

    def study(self, names: Sequence[str]) -> None:
        """Learn from the head of the file about those of these columns that are not yet known."""
        if unknown := [name for name in names if name not in self.kinds]:
            parser, head = Parser(self.file, self.layout, unknown), self.file.chunks(HEAD_BYTES, self.layout.skip_lines)
            records = islice(chain.from_iterable(map(parser.records, islice(head, 1))), HEAD_ROWS)
            rows = [row.cells for row in records if len(row.cells) == parser.width]
            columns = parser.feature_columns.tolist()
            cells = [row[column] for row in rows for column in columns]
            self.learn(unknown, Cells(cells, len(unknown), self.layout.numerals))

    def follow(self, names: Sequence[str], chunks: Iterator[Chunk]) -> None:
        """Read on until each of these columns that starts empty shows what it holds."""
        numerals, unknown = self.layout.numerals, [name for name in names if name in self.empty]
        while unknown and (chunk := next(chunks, None)) is not None:
            for column in Parser(self.file, self.layout, [], unknown).parse(chunk)[1]:
                values, is_word = numerals.parse(column)
                if len(filled := column.filter(is_word | ~np.isnan(values))):
                    self.learn([column.name], Cells(filled.head(HEAD_ROWS), 1, numerals))
                    unknown.remove(column.name)
