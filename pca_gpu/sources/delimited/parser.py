"""Chunks of a text table as blocks of numbers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import polars as pl

from pca_gpu.core.arrays import Array
from pca_gpu.sources.delimited.layout import Layout, ragged
from pca_gpu.sources.delimited.text import Chunk, Compiler, Record, TextFile, records
from pca_gpu.sources.numerals import flags_as_digits, not_a_number
from pca_gpu.sources.read_options import option

BATCH_CELLS = 2**17

Parsed = tuple[Array, pl.DataFrame]  # the features, and the columns asked for as text


def _joined(parts: Sequence[Parsed]) -> Parsed:
    values, texts = zip(*parts, strict=True)
    return np.concatenate(values), pl.concat(texts)


class Parser:
    """The `csv` module defines what a file means, and says what is wrong with one. The scanner only saves time."""

    def __init__(
        self,
        file: TextFile,
        layout: Layout,
        features: Sequence[str],
        texts: Iterable[str] = (),
        flags: Sequence[str] = (),
        integers: bool = False,
        only_digits_matter: bool = False,
    ) -> None:
        self.file, self.layout, self.features, self.integers = file, layout, features, integers
        self.only_digits_matter = only_digits_matter  # whether texts without one may be left out
        self.width = len(layout.names)
        position = {name: index for index, name in enumerate(layout.names)}
        self.feature_columns = np.array([position[name] for name in features], int)
        self.flag_columns = np.array([position[name] for name in flags], int)
        self.text_columns = {name: position[name] for name in sorted(texts, key=position.__getitem__)}
        self._scanner: Any = None

    def parse(self, *chunks: Chunk, each: Callable[..., Iterator[Any]] = map) -> Parsed:
        """The rows of some chunks, which `each` may scan side by side."""
        may_scan = Compiler.is_worth_it(sum(len(chunk.data) for chunk in chunks)) and not self.integers
        if may_scan and (scanned := self.scan(chunks, each)):
            return scanned
        return self.parse_records(*chunks) if len(chunks) == 1 else _joined([self.parse(chunk) for chunk in chunks])

    def records(self, chunk: Chunk) -> Iterator[Record]:
        return records(self.file.lines(chunk), chunk.line, self.layout.separator, self.layout.padded, self.file.path)

    def scan(self, chunks: Sequence[Chunk], each: Callable[..., Iterator[Any]] = map) -> Parsed | None:
        from pca_gpu.sources.delimited.scanner import COPIED, SKIPPED, Scanner

        if self._scanner is None:
            places = np.full(self.width, SKIPPED)
            places[list(self.text_columns.values())] = COPIED
            places[self.feature_columns] = range(len(self.features))
            self._scanner = Scanner(self.layout, places, np.isin(np.arange(self.width), self.flag_columns))
        ends = np.cumsum([chunk.n_lines for chunk in chunks])
        values = np.empty((ends[-1], len(self.features)))
        scanned = list(each(self._scanner.scan, [chunk.data for chunk in chunks], np.split(values, ends[:-1])))
        if not all(scanned):
            return None
        parts, copies = zip(*scanned, strict=True)
        if sum(map(len, parts)) < len(values):  # blank lines, or line breaks within cells
            values = np.concatenate(parts)
        if not self.text_columns:
            return values, pl.DataFrame()
        copied, schema = b"".join(copies), dict.fromkeys(self.text_columns, pl.String)
        if self.only_digits_matter and not any(digit in copied for digit in b"0123456789"):
            return values, pl.DataFrame(schema=schema)
        try:
            texts = pl.read_csv(
                copied, has_header=False, separator=self.layout.separator, schema={"": pl.String} | schema
            )
        except pl.exceptions.PolarsError:
            return None
        return values, texts[:, 1:].select(pl.all().replace("", None))

    def parse_records(self, chunk: Chunk) -> Parsed:
        rows, step = self.records(chunk), max(1, BATCH_CELLS // self.width)
        batches = iter(lambda: list(islice(rows, step)), [])
        return _joined([self._convert(batch) for batch in batches] or [self._convert([])])

    def _convert(self, rows: list[Record]) -> Parsed:
        for row in rows:
            if len(row.cells) != self.width:
                raise ragged(self.file.path, row, self.width)
        cells = pl.Series(list(chain.from_iterable(row.cells for row in rows)), dtype=pl.String)
        starts = np.arange(len(rows)) * self.width
        if len(flags := np.add.outer(starts, self.flag_columns).ravel()):
            cells.scatter(flags, flags_as_digits(cells.gather(flags)))
        numbers = cells.gather(np.add.outer(starts, self.feature_columns).ravel())
        values, is_word = self.layout.numerals.parse(numbers)
        if is_word.any():
            index, column = divmod(first := int(is_word.argmax()), len(self.features))
            raise self._not_a_number(rows[index].line, self.features[column], numbers[first])
        if self.integers and not (whole := numbers.str.strip_chars().cast(pl.Int64, strict=False)).has_nulls():
            values = whole.to_numpy()
        texts = {name: cells.gather(starts + column).replace("", None) for name, column in self.text_columns.items()}
        return values.reshape(len(rows), len(self.features)), pl.DataFrame(texts)

    def _not_a_number(self, line: int, column: str, word: str) -> ValueError:
        advice = ""
        if line == self.layout.skip_lines + 1:
            advice = (
                f" If this line holds units, do without names: header=False, skip_rows={line}."
                if self.layout.has_header
                else f" If this line holds names, use {option('header')}."
            )
        return not_a_number(f"{self.file.path}, line {line}", column, word, advice)
