"""TextCells of text as numbers, and telling a column of numbers from one of words."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from pca_gpu.core.arrays import Array
from pca_gpu.sources.read_options import listing, option
from pca_gpu.sources.tables.table import Kind, increasing

MISSING_WORDS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null")
FLAGS = {word: word.lower() == "true" for word in ("true", "True", "TRUE", "false", "False", "FALSE")}
STATUS_WORDS = 3  # a column with more distinct words than this, and few numbers, is text
MOST_STATUSES = 20  # distinct words that a logger may write in place of numbers
LONGEST_SHOWN = 40  # characters of a cell in a message

_SIGN = "[-+\u2212(]?"
_DIGITS = "(\\d+|\\d{1,3}([.,' \u00a0\u202f]\\d{3})+)([.,]\\d+)?([eEdD][-+]?\\d+)?"
_UNIT = r"(\s?[%\p{Sc}°]\S{0,2}|\s[\pL/]{1,4})"
# Numbers to the eye but not to a parser: $5, 1,234.5, 12 kg, (3), <0.1, [0.1, 0.2].
DRESSED = rf"^([<>]?{_SIGN}\p{{Sc}}?\s?-?{_DIGITS}[-)]?{_UNIT}?|\[\s*-?\d+\.\d(?s:.*)\])$"
THOUSANDS = r"^-?[1-9]\d{0,2}[.,]\d{3}$"  # 1,234 is a thousand in some countries and one in others


@dataclass(frozen=True)
class Numerals:
    """How numbers are spelled."""

    decimal: str | None = "."  # None: either mark, where that is unambiguous
    na_values: tuple[str, ...] = ()

    @property
    def missing_words(self) -> list[str]:
        return [*MISSING_WORDS, *self.na_values]

    def parse(self, cells: pl.Series) -> tuple[Array, Array]:
        """The cells as floats, and which of them are words: neither a number nor a mark for a missing one."""
        if self.decimal == "." and not self.na_values:
            numbers = cells.cast(pl.Float64, strict=False)
            if numbers.null_count() == cells.null_count():
                return numbers.to_numpy(), np.zeros(len(cells), bool)
        text = cells.str.strip_chars().fill_null("")
        missing = text.is_in(["", *self.missing_words])
        if self.decimal == ",":
            text = text.str.replace(".", "!", literal=True).str.replace(",", ".", literal=True)
        elif self.decimal is None:
            text = text.zip_with(text.str.contains(THOUSANDS), text.str.replace(",", ".", literal=True))
        numbers = text.cast(pl.Float64, strict=False)
        return np.where(missing.to_numpy(), np.nan, numbers.to_numpy()), (numbers.is_null() & ~missing).to_numpy()


def flags_as_digits(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars().replace({word: str(int(truth)) for word, truth in FLAGS.items()})


def is_dressed(word: str) -> bool:
    return pl.Series([word.strip()]).str.contains(DRESSED).item()


def not_a_number(place: str, column: str, word: str, advice: str = "", others: Sequence[str] = ()) -> ValueError:
    """The error for a word among numbers. `others` are the further words that the table holds."""
    also = f" Nor are these: {listing(map(_shortened, others), MOST_STATUSES - 1)}." if others else ""
    if word.lstrip().startswith("[") and len(word.split()) > 1:
        remedy = "If it is a vector, save the table as Parquet, or give each number its own column"
    elif is_dressed(word):
        remedy = f"Write plain numbers, with no units or thousands marks, or set {option('decimal')}"
    elif others:
        remedy = f"If they mark missing values, add them to {option('na_values')}"
    else:
        remedy = f"If it marks a missing value, add it to {option('na_values')}"
    return ValueError(
        f"{place}, column {column!r}: {_shortened(word)!r} is not a number.{also} {remedy}; "
        f"if the column is not a feature, use {option('exclude')}.{advice}"
    )


def _shortened(word: str) -> str:
    word = word.strip()
    return word if len(word) <= LONGEST_SHOWN else word[: LONGEST_SHOWN - 3] + "..."


class TextCells:
    """Some rows of text. Each property is an array of their shape, or has an entry for each column."""

    def __init__(self, cells: Sequence[str | None] | pl.Series, width: int, numerals: Numerals) -> None:
        self.text = pl.Series(cells, dtype=pl.String).str.strip_chars().fill_null("")
        self.width = width
        values, words = numerals.parse(self.text)
        self.values = values.reshape(-1, width)
        self.is_word = words.reshape(-1, width)
        self.is_number = ~np.isnan(self.values)

    def match(self, pattern: str) -> Array:
        return self.text.str.contains(pattern).to_numpy().reshape(-1, self.width)

    @cached_property
    def is_integer(self) -> Array:
        return self.match(r"^[-+]?\d+$") & self.is_number

    @cached_property
    def empty(self) -> Array:
        return ~(self.is_word | self.is_number).any(axis=0)

    @cached_property
    def integers(self) -> Array:
        return (self.is_integer == (self.is_number | self.is_word)).all(axis=0) & ~self.empty

    @cached_property
    def fractions(self) -> Array:
        """Columns that have a fraction and no word: measurements, whatever later rows hold."""
        return (self.is_number & ~self.is_integer).any(axis=0) & ~self.is_word.any(axis=0)

    @cached_property
    def flags(self) -> Array:
        is_flag = self.text.is_in(list(FLAGS)).to_numpy().reshape(-1, self.width)
        return is_flag.any(axis=0) & (is_flag == self.is_word).all(axis=0) & ~self.is_number.any(axis=0)

    @cached_property
    def distinct_words(self) -> Array:
        counts = self.is_word.sum(axis=0)
        for column in np.flatnonzero(counts > 1).tolist():
            counts[column] = self.text.gather_every(self.width, column).filter(self.is_word[:, column]).n_unique()
        return counts

    @cached_property
    def numeric(self) -> Array:
        """Columns meant as numbers. A stray word makes one an error to report, not text to leave out."""
        numbers = self.is_number.sum(axis=0)
        words = self.is_word.sum(axis=0)
        if not words.any():
            return ~self.empty
        dressed = (self.match(DRESSED) & self.is_word).sum(axis=0)
        mostly = (numbers + dressed >= words - dressed) & ~self.empty
        fractions = (self.is_number & ~self.is_integer).sum(axis=0)
        between_statuses = (numbers > 0) & (self.distinct_words <= np.maximum(STATUS_WORDS, fractions))
        return mostly | between_statuses | self.flags

    def kinds(self) -> list[Kind]:
        codes = self.integers & self.match(r"^0\d").any(axis=0)  # 007
        counters = self.integers & increasing(self.values)
        kinds = np.full(self.width, Kind.NUMBER)
        kinds[counters] = Kind.COUNTER
        kinds[~self.numeric | codes] = Kind.OTHER
        return kinds.tolist()
