"""Chunks of a text table as numbers, which polars parses, and the errors that say where a bad row or cell is."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np
import polars as pl

from pca_gpu._util.threads import thread_count
from pca_gpu.core.arrays import Array
from pca_gpu.sources.files.delimited.dialect import NUMBER
from pca_gpu.sources.files.delimited.layout import HEAD_BYTES, Layout, ragged
from pca_gpu.sources.files.delimited.text import Chunk
from pca_gpu.sources.read_options import option
from pca_gpu.sources.tables.numerals import MOST_STATUSES, flags_as_digits, is_dressed, not_a_number
from pca_gpu.sources.tables.table import to_matrix

MOST_TYPED_COLUMNS = 4000  # each costs polars 2 microseconds a chunk, so more are read as one long column
FOOTER_LINES = 10  # a word this near the end of a file may belong to a note


class Parsed(NamedTuple):
    """The rows of one chunk."""

    chunk: Chunk
    values: Array  # the features
    texts: pl.DataFrame  # the columns that were asked for as text
    words: Sequence[str] = ()  # the distinct words among the features, in the order met
    first_word: int = 0  # its place among the values, row after row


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
        flags = set(flags)
        self._is_flag = np.array([name in flags for name in features], bool)
        self._position = {name: index for index, name in enumerate(layout.names)}
        self._feature_columns = np.array([self._position[name] for name in features], int)
        self._schema: dict[str, pl.DataType] | None = None
        has_one_type_each = not keep_integers and set(self.texts).isdisjoint(features)
        # polars' reader takes a blank line for a row of a single column, and heeds no limit on threads.
        if features and has_one_type_each and 1 < len(layout.names) <= MOST_TYPED_COLUMNS and thread_count() > 1:
            self._schema = dict.fromkeys(layout.names, pl.String())  # it notices a long row only if it reads them all
            self._schema |= dict.fromkeys(features, pl.Float64())
            self._schema |= dict.fromkeys(flags.intersection(features), pl.Boolean())

    def __call__(self, chunk: Chunk) -> Parsed:
        """Parse a chunk, on any thread. Words among the numbers are left for `checked`, which reports them once."""
        if parsed := self._by_columns(chunk):
            return parsed
        self._schema = None  # the other chunks are likely to be as this one is
        return self._by_cells(chunk)

    def checked(self, parsed: Parsed) -> Parsed:
        if parsed.words:
            raise self._not_a_number(parsed)
        return parsed

    def each(self, chunk_bytes: int) -> Iterator[Parsed]:
        """The whole table, a chunk at a time."""
        return map(self.checked, map(self, self.layout.chunks(chunk_bytes)))

    def _by_columns(self, chunk: Chunk) -> Parsed | None:
        """Read the features straight into columns of numbers. None unless each line is a whole row of plain ones."""
        schema = self._schema
        dialect = self.layout.dialect
        numerals = self.layout.numerals
        if schema is None or (numerals.decimal != "." and b"." in chunk.data):  # polars always takes it for a decimal
            return None
        # Each of these words slows it down, and would be taken out of the texts too.
        words = [] if self.texts else numerals.missing_words
        initials = {initial for initial in {word[:1] for word in words} if initial.encode() in chunk.data}
        missing = [word for word in words if word[:1] in initials]
        try:
            frame = pl.read_csv(
                chunk.data if dialect.is_standard else dialect.standard(chunk.data),
                has_header=False,
                separator=dialect.separator,
                schema=schema,
                null_values=missing or None,
                decimal_comma=numerals.decimal == ",",
            )
        except (pl.exceptions.PolarsError, OSError):
            return None
        may_have_short_rows = frame.to_series(-1).has_nulls()  # which polars fills with nulls
        if len(frame) != chunk.n_lines or (may_have_short_rows and not dialect.has_cells(chunk, frame.width)):
            return None
        values = to_matrix(frame if self.features == frame.columns else frame[self.features], np.dtype(np.float64))
        return Parsed(chunk, values, _texts({name: frame[name] for name in self.texts}))

    def _by_cells(self, chunk: Chunk) -> Parsed:
        """Cut the chunk into one long column of text, and have `Numerals` say what each cell means."""
        width = len(self.layout.names)
        cells = self.layout.dialect.cells(self.layout.file, chunk, width)
        if cells is None:
            raise self._ragged(chunk)
        texts = _texts({name: cells.gather_every(width, self._position[name]) for name in self.texts})
        row_starts = np.arange(0, len(cells), width)
        cells = cells.gather(np.add.outer(row_starts, self._feature_columns).ravel())
        if self._is_flag.any():
            cells = flags_as_digits(cells).zip_with(pl.Series(np.resize(self._is_flag, len(cells))), cells)
        values, is_word = self.layout.numerals.parse(cells)
        if self.keep_integers and not (integers := cells.str.strip_chars().cast(pl.Int64, strict=False)).has_nulls():
            values = integers.to_numpy()
        values = values.reshape(len(row_starts), len(self.features))
        if not is_word.any():
            return Parsed(chunk, values, texts)
        words = cells.filter(is_word).str.strip_chars().unique(maintain_order=True)
        return Parsed(chunk, values, texts, words.head(MOST_STATUSES + 1).to_list(), int(is_word.argmax()))

    def _ragged(self, chunk: Chunk) -> ValueError:
        path = self.layout.file.path
        width = len(self.layout.names)
        for record in self.layout.records(chunk):
            if len(record.cells) != width:
                is_text = not any(map(NUMBER.fullmatch, record.cells))
                return ragged(path, record, width, self.layout.advice_under_header(record.line) if is_text else "")
        return ValueError(f"{path} cannot be read, at or after line {chunk.line}.")

    def _not_a_number(self, parsed: Parsed) -> ValueError:
        layout = self.layout
        chunk = parsed.chunk
        row, feature = divmod(parsed.first_word, len(self.features))
        line = next(islice(layout.records(chunk), row, None)).line
        advice = layout.advice_under_header(line)
        if line == layout.skip_lines + 1 and not layout.has_header:
            advice = f"If this line holds names, use {option('header')}."
        elif not advice and chunk.is_last and chunk.line + chunk.n_lines - line <= FOOTER_LINES:
            advice = f"If the table ends above this line, use {option('skip_footer')}."
        word = parsed.words[0]
        others = [] if is_dressed(word) else self._words_from(chunk.line)[1:]
        return not_a_number(f"{layout.file.path}, line {line}", self.features[feature], word, advice, others)

    def _words_from(self, line: int) -> list[str]:
        """The words among the features from this line on, so that the user can declare them all at once."""
        words: dict[str, None] = {}
        with suppress(ValueError):  # another fault, further on, ends the search
            for chunk in self.layout.chunks(HEAD_BYTES, from_line=line):
                words |= dict.fromkeys(self(chunk).words)
                if len(words) > MOST_STATUSES:
                    break
        return list(words)


def _texts(columns: dict[str, pl.Series]) -> pl.DataFrame:
    """A frame with null for an empty cell. A series has no name meanwhile, as polars may take that for a pattern."""
    return pl.DataFrame({name: column.alias("").replace("", None) for name, column in columns.items()})
