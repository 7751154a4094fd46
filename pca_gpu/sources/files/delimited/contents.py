"""What each column of a text table holds, worked out from its first rows when it is first asked."""

from collections.abc import Sequence
from itertools import compress, islice

import numpy as np

from pca_gpu.sources.files.delimited.layout import HEAD_BYTES, Layout
from pca_gpu.sources.files.delimited.parser import Parser
from pca_gpu.sources.tables.numerals import MOST_STATUSES, TextCells
from pca_gpu.sources.tables.table import HEAD_ROWS, Kind
from pca_gpu.sources.wide_integers import EXACT_UP_TO


class Contents:
    """`measured` are columns that are already known to hold numbers with fractions."""

    def __init__(self, layout: Layout, measured: Sequence[str] = ()) -> None:
        self.layout = layout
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

    def follow(self, names: Sequence[str], chunk_bytes: int) -> None:
        """Read on until each of these columns that starts empty shows what it holds."""
        numerals = self.layout.numerals
        unknown = [name for name in names if name in self.empty]
        chunks = self.layout.chunks(chunk_bytes)
        while unknown and (chunk := next(chunks, None)):
            for column in Parser(self.layout, texts=unknown).parse(chunk).texts:
                values, is_word = numerals.parse(column)
                filled = column.filter(is_word | ~np.isnan(values))
                if len(filled):
                    self.learn([column.name], TextCells(filled.head(HEAD_ROWS), 1, numerals))
                    unknown.remove(column.name)
