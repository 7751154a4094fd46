"""Chunks of a text table as numbers. polars parses plain ones and pyarrow the others, and this says what is wrong."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv

from pca_gpu._util.threads import thread_count
from pca_gpu.core.arrays import Array
from pca_gpu.sources.files.delimited.dialect import NUMBER
from pca_gpu.sources.files.delimited.layout import HEAD_BYTES, Layout, ragged
from pca_gpu.sources.files.delimited.text import Chunk
from pca_gpu.sources.read_options import option
from pca_gpu.sources.runs import stacked
from pca_gpu.sources.tables.numerals import FLAGS, MOST_STATUSES, flags_as_digits, is_dressed, not_a_number
from pca_gpu.sources.tables.table import to_matrix

MOST_TYPED_COLUMNS = 2000  # each costs pyarrow 9 microseconds and 7 kB a chunk, so more are read as one long column
NO_MARK = "\x01"  # as the decimal mark, it lets pyarrow read only whole numbers
FOOTER_LINES = 10  # a word this near the end of a file may belong to a note


class Parsed(NamedTuple):
    values: Array  # the features; in one chunk's result, they may still be a polars frame
    texts: pl.DataFrame  # the columns that were asked for as text


class _WordsAmongNumbers(Exception):
    """The first word in a chunk's features, at this row and feature, and the distinct words in the order met."""

    def __init__(self, chunk: Chunk, row: int, feature: int, words: list[str]) -> None:
        self.chunk = chunk
        self.row = row
        self.feature = feature
        self.words = words


class Parser:
    """Reads `features` as numbers and `texts` as they are. The features in `flags` hold true and false."""

    def __init__(
        self,
        layout: Layout,
        features: Sequence[str] = (),
        texts: Iterable[str] = (),
        *,
        flags: Iterable[str] = (),
        keep_integers: bool = False,
    ) -> None:
        self.layout = layout
        self.features = list(features)
        self.texts = list(texts)
        self.keep_integers = keep_integers
        self._reads_twice = not set(self.texts).isdisjoint(features)  # pyarrow gives a column only one type
        flags = set(flags)
        self._is_flag = np.array([name in flags for name in features], bool)
        self._types = {name: pa.bool_() if name in flags else pa.float64() for name in features}
        self._types |= dict.fromkeys(self.texts, pa.string())
        self._position = {name: index for index, name in enumerate(layout.names)}
        self._feature_columns = np.array([self._position[name] for name in features], int)
        self._has_columns = 1 < len(layout.names) <= MOST_TYPED_COLUMNS and not (keep_integers or self._reads_twice)
        # polars notices a long row only if it reads every column, and it has threads of its own.
        is_mostly_numbers = 2 * len(features) > len(layout.names) and not flags
        is_usual = layout.numerals.decimal == "." and not layout.numerals.na_values and layout.dialect.is_standard
        self._may_be_plain = self._has_columns and is_mostly_numbers and is_usual and thread_count() > 1
        self._schema = dict.fromkeys(layout.names, pl.String()) | dict.fromkeys(features, pl.Float64())

    def parse(self, chunk: Chunk) -> Parsed:
        return self.join(map(self.parse_part, [chunk]))

    def join(self, results: Iterator[Parsed]) -> Parsed:
        """The results of `parse_part` as one. A word among the numbers is reported here, once for all threads."""
        try:
            parts = list(results)
        except _WordsAmongNumbers as found:
            raise self._not_a_number(found) from None
        texts = (
            pl.concat([part.texts for part in parts]).select(pl.all().replace("", None))
            if self.texts
            else parts[0].texts
        )
        values = [part.values for part in parts]
        if all(isinstance(part, pl.DataFrame) for part in values):
            return Parsed(to_matrix(pl.concat(values), np.dtype(np.float64)), texts)
        return Parsed(stacked(list(map(np.asarray, values))), texts)

    def parse_part(self, chunk: Chunk) -> Parsed:
        if self._may_be_plain and (parsed := self._parse_plain(chunk)):
            return parsed
        self._may_be_plain = False  # the other chunks are likely to be as this one is
        data = self.layout.dialect.standard(chunk.data)
        # In a table of one column, pyarrow would take a line of spaces for a row.
        if self._has_columns:
            with suppress(pa.ArrowInvalid):  # some cell is more than a plain number, or some row is ragged
                return self._parse_columns(data)
        return self._parse_cells(data, chunk)

    def _parse_plain(self, chunk: Chunk) -> Parsed | None:
        """Have polars, which is quicker, read a chunk. None unless each line is a whole row with plain numbers."""
        separator = self.layout.dialect.separator
        try:
            frame = pl.read_csv(chunk.data, has_header=False, separator=separator, schema=self._schema)
        except (pl.exceptions.PolarsError, OSError):
            return None
        if len(frame) != chunk.n_lines:
            return None
        # polars fills a short row with nulls.
        if frame.to_series(-1).has_nulls() and (
            b'"' in chunk.data or chunk.count(separator) != len(frame) * (frame.width - 1)
        ):
            return None
        values = frame if self.features == frame.columns else frame[self.features]
        return Parsed(values, frame[self.texts] if self.texts else pl.DataFrame())

    def _parse_columns(self, data: bytes) -> Parsed:
        """Have pyarrow read the features straight into columns of numbers."""
        numerals = self.layout.numerals
        missing = ["", *numerals.missing_words]
        conversion = pyarrow.csv.ConvertOptions(
            column_types=self._types,
            include_columns=list(self._types),
            null_values=[*missing, *(" " + word for word in missing)],
            true_values=[word for word, truth in FLAGS.items() if truth],
            false_values=[word for word, truth in FLAGS.items() if not truth],
            decimal_point=numerals.decimal or NO_MARK,
        )
        quote = '"' if b'"' in data else False  # pyarrow is quicker when it need not look for any
        parsing = pyarrow.csv.ParseOptions(delimiter=self.layout.dialect.separator, quote_char=quote)
        table = _read_csv(data, self.layout.names, parsing, conversion)
        texts = pl.DataFrame(table.select(self.texts)) if self.texts else pl.DataFrame()
        if not self.features or not len(table):
            return Parsed(np.empty((len(table), len(self.features))), texts)
        numbers = table.select(range(len(self.features)))
        if self._is_flag.any():
            numbers = numbers.cast(pa.schema(dict.fromkeys(self.features, pa.float64())))
        (batch,) = numbers.combine_chunks().to_batches()
        return Parsed(np.asarray(batch.to_tensor(null_to_nan=True, row_major=False)), texts)

    def _parse_cells(self, data: bytes, chunk: Chunk) -> Parsed:
        """Have pyarrow read all cells as one long column of text, and `Numerals` say what each means."""
        dialect = self.layout.dialect
        counts, is_blank = dialect.count_cells(data)
        if (counts[~is_blank] != len(self.layout.names)).any():
            raise self._malformed(chunk)
        parsing = pyarrow.csv.ParseOptions(delimiter=dialect.separator, ignore_empty_lines=False)
        conversion = pyarrow.csv.ConvertOptions(column_types={"cell": pa.string()})
        try:
            cells = pl.Series(_read_csv(dialect.one_cell_a_line(data), ["cell"], parsing, conversion)["cell"])
        except pa.ArrowInvalid:
            raise self._malformed(chunk) from None
        row_starts = (np.cumsum(counts) - counts)[~is_blank]
        texts = pl.DataFrame({name: cells.gather(row_starts + self._position[name]) for name in self.texts})
        values = self._numbers(cells.gather(np.add.outer(row_starts, self._feature_columns).ravel()), chunk)
        return Parsed(values.reshape(len(row_starts), len(self.features)), texts)

    def _numbers(self, cells: pl.Series, chunk: Chunk) -> Array:
        """The values of the features' cells, which come row after row."""
        if self._is_flag.any():
            cells = flags_as_digits(cells).zip_with(pl.Series(np.resize(self._is_flag, len(cells))), cells)
        values, is_word = self.layout.numerals.parse(cells)
        if is_word.any():
            row, feature = divmod(int(is_word.argmax()), len(self.features))
            words = cells.filter(is_word).str.strip_chars().unique(maintain_order=True)
            raise _WordsAmongNumbers(chunk, row, feature, words.head(MOST_STATUSES + 1).to_list())
        if self.keep_integers:
            integers = cells.str.strip_chars().cast(pl.Int64, strict=False)
            return values if integers.has_nulls() else integers.to_numpy()
        return values

    def _malformed(self, chunk: Chunk) -> ValueError:
        """Find the line of a ragged row. Reading the records reports a wrong encoding, or too many columns."""
        path = self.layout.file.path
        width = len(self.layout.names)
        for record in self.layout.records(chunk):
            if len(record.cells) != width:
                is_text = not any(map(NUMBER.fullmatch, record.cells))
                return ragged(path, record, width, self.layout.advice_under_header(record.line) if is_text else "")
        return ValueError(f"{path} cannot be read, at or after line {chunk.line}.")

    def _not_a_number(self, found: _WordsAmongNumbers) -> ValueError:
        layout = self.layout
        chunk = found.chunk
        line = next(islice(layout.records(chunk), found.row, None)).line
        advice = layout.advice_under_header(line)
        if line == layout.skip_lines + 1 and not layout.has_header:
            advice = f"If this line holds names, use {option('header')}."
        elif not advice and chunk.is_last and chunk.line + chunk.n_lines - line <= FOOTER_LINES:
            advice = f"If the table ends above this line, use {option('skip_footer')}."
        word = found.words[0]
        others = [] if is_dressed(word) else self._words_from(chunk.line)[1:]
        return not_a_number(f"{layout.file.path}, line {line}", self.features[found.feature], word, advice, others)

    def _words_from(self, line: int) -> list[str]:
        """The words among the features from this line on, so that the user can declare them all at once."""
        words: dict[str, None] = {}
        with suppress(ValueError):  # another fault, further on, ends the search
            for chunk in self.layout.chunks(HEAD_BYTES, from_line=line):
                try:
                    self.parse_part(chunk)
                except _WordsAmongNumbers as found:
                    words |= dict.fromkeys(found.words)
                if len(words) > MOST_STATUSES:
                    break
        return list(words)


def _read_csv(data: bytes, names: Sequence[str], parsing: Any, conversion: Any) -> pa.Table:
    # Our own threads take a chunk each, which keeps to the user's limit on threads.
    reading = pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1)
    return pyarrow.csv.read_csv(pa.py_buffer(data), reading, parsing, conversion)
