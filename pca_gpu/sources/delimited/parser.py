"""Chunks of a text table as blocks of numbers."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np
import polars as pl

from pca_gpu.arrays import Array
from pca_gpu.sources.delimited.layout import Layout, ragged
from pca_gpu.sources.delimited.text import Chunk, Record, TextFile, count, records
from pca_gpu.sources.numerals import flags_as_digits, not_a_number
from pca_gpu.sources.read_options import option

WIDE = 2000  # columns, beyond which polars spends longer on each column than on its cells
BATCH_CELLS = 2**17

Parsed = tuple[Array, pl.DataFrame]  # the features, and the columns asked for as text


class Parser:
    """polars reads a regular chunk. It pads short rows and reports no lines, so any other is read row by row."""

    def __init__(
        self,
        file: TextFile,
        layout: Layout,
        features: Sequence[str],
        texts: Sequence[str],
        flags: Sequence[str] = (),
        integers: bool = False,
    ) -> None:
        self.file, self.layout, self.integers = file, layout, integers
        self.features, self.texts, self.flags = list(features), list(texts), list(flags)
        self.position = {name: index for index, name in enumerate(layout.names)}
        self.width = len(layout.names)
        self.has_missing_words = bool(layout.numerals.na_values)  # looking for them costs a fifth of the time

    def parse(self, chunk: Chunk) -> Parsed:
        if self.width <= WIDE and (parsed := self._at_once(chunk)) is not None:
            return parsed
        rows, step = self.records(chunk), max(1, BATCH_CELLS // self.width)
        batches = [self._by_rows(batch) for batch in iter(lambda: list(islice(rows, step)), [])] or [self._by_rows([])]
        return np.concatenate([values for values, _ in batches]), pl.concat([texts for _, texts in batches])

    def records(self, chunk: Chunk) -> Iterator[Record]:
        return records(self.file.lines(chunk), chunk.line, self.layout.separator, self.layout.padded, self.file.path)

    def _at_once(self, chunk: Chunk) -> Parsed | None:
        layout, data = self.layout, chunk.data
        if layout.padded and layout.separator != " ":
            return None
        # With decimal commas polars also takes points, but then 1.234 may be a thousand.
        as_text = self.features if layout.numerals.decimal == "," and b"." in data else self.flags
        frame = self._typed(data, as_text)
        if frame is None and not self.has_missing_words:
            self.has_missing_words = True
            frame = self._typed(data, as_text)
        if frame is None and as_text is not self.features:
            frame = self._typed(data, as_text := self.features)
        if frame is None or len(frame) != chunk.n_lines or not self._is_complete(frame, data):
            return None
        numbers = []
        for name in as_text:
            values, is_word = layout.numerals.parse(flags_as_digits(frame[name]) if name in self.flags else frame[name])
            if is_word.any():
                return None
            numbers.append(pl.Series(name, values))
        texts = frame[self.texts]
        if numbers:
            frame = frame.with_columns(numbers)
        return frame[self.features].to_numpy().reshape(len(frame), len(self.features)) if self.features else np.empty(
            (len(frame), 0)
        ), texts

    def _typed(self, data: bytes, as_text: Sequence[str]) -> pl.DataFrame | None:
        """Every column, as polars notices a long row only then."""
        numerals, numeric = self.layout.numerals, set(self.features).difference(as_text)
        for number in (pl.Int64, pl.Float64) if self.integers else (pl.Float64,):
            try:
                frame = pl.read_csv(
                    data,
                    has_header=False,
                    separator=self.layout.separator,
                    schema={name: number if name in numeric else pl.String for name in self.layout.names},
                    decimal_comma=numerals.decimal == ",",
                    null_values=numerals.missing_words if self.has_missing_words else None,
                )
            except pl.exceptions.PolarsError:
                continue
            if self.has_missing_words and any(frame[name].has_nulls() for name in self.texts):
                # NA is also Namibia, and carried text must not change.
                frame = frame.with_columns(self._as_written(data))
            return frame
        return None

    def _as_written(self, data: bytes) -> pl.DataFrame:
        schema = dict.fromkeys(self.layout.names, pl.String)
        query = pl.scan_csv(data, has_header=False, separator=self.layout.separator, schema=schema)
        return query.select(pl.selectors.by_name(self.texts)).collect()

    def _is_complete(self, frame: pl.DataFrame, data: bytes) -> bool:
        """Whether no row is blank or short, either of which leaves a null in the last column."""
        separator = self.layout.separator
        if separator == " " or self.width == 1:
            return not frame.null_count().to_numpy().any()
        if not frame[:, -1].has_nulls():
            return True
        separators = count(data, separator)
        if b'"' in data:
            separators -= sum(
                column.str.count_matches(separator, literal=True).sum()
                for column in frame.iter_columns()
                if column.dtype == pl.String
            )
            if self.layout.numerals.decimal == separator:
                return False
        return separators == len(frame) * (self.width - 1)

    def _by_rows(self, rows: list[Record]) -> Parsed:
        for row in rows:
            if len(row.cells) != self.width:
                raise ragged(self.file.path, row, self.width)
        cells = pl.Series(list(chain.from_iterable(row.cells for row in rows)), dtype=pl.String)
        starts = np.arange(len(rows)) * self.width
        if self.flags:
            at = (starts[:, None] + self._positions(self.flags)).ravel()
            cells.scatter(at, flags_as_digits(cells.gather(at)))
        numbers = cells.gather((starts[:, None] + self._positions(self.features)).ravel())
        values, is_word = self.layout.numerals.parse(numbers)
        if is_word.any():
            row_index, column = divmod(first := int(is_word.argmax()), len(self.features))
            raise self.not_a_number(rows[row_index].line, self.features[column], numbers[first])
        if self.integers and not (whole := numbers.str.strip_chars().cast(pl.Int64, strict=False)).has_nulls():
            values = whole.to_numpy()
        texts = {name: cells.gather(starts + self.position[name]).replace("", None) for name in self.texts}
        return values.reshape(len(rows), len(self.features)), pl.DataFrame(texts)

    def _positions(self, names: Sequence[str]) -> Array:
        return np.array([self.position[name] for name in names], int)

    def not_a_number(self, line: int, column: str, word: str) -> ValueError:
        advice = ""
        if line == self.layout.skip_lines + 1:
            advice = (
                f" If this line holds names or units, use {option('skip_rows')}."
                if self.layout.has_header
                else f" If this line holds names, use {option('header')}."
            )
        return not_a_number(f"{self.file.path}, line {line}", column, word, advice)
