"""Cells of text as numbers, and telling a column of numbers from one of words."""

import re
from collections import Counter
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
OTHER_MARK = {".": ",", ",": "."}  # which may part the thousands, by the decimal mark
SPACERS = "'\u2019 \u00a0\u202f"  # which part thousands whatever the decimal mark

_SIGN = "[-+\u2212(]?"
_DIGITS = "(\\d+|\\d{1,3}([.,' \u00a0\u202f]\\d{3})+)([.,]\\d+)?([eEdD][-+]?\\d+)?"
_UNIT = r"(\s?[%\p{Sc}°]\S{0,2}|\s[\pL/]{1,4})"
# Numbers to the eye but not to a parser: $5, 1,234, 12 kg, (3), <0.1, [0.1, 0.2].
DRESSED = rf"^([<>]?{_SIGN}\p{{Sc}}?\s?-?{_DIGITS}[-)]?{_UNIT}?|\[\s*-?\d+\.\d(?s:.*)\])$"
THOUSANDS = r"^-?[1-9]\d{0,2}[.,]\d{3}$"  # 1,234 is a thousand in some countries and one in others


def _grouped(marks: str, decimal: str) -> str:
    """The pattern of a number with one of these marks between its thousands, as in 1,234.5 and India's 1,23,456."""
    return rf"^[-+]?[1-9]\d{{0,2}}([{marks}]\d{{2,3}})*[{marks}]\d{{3}}([{decimal}]\d+)?$"


@dataclass(frozen=True)
class Numerals:
    """How numbers are spelled."""

    decimal: str | None = "."  # None: whichever mark the cells at hand show
    na_values: tuple[str, ...] = ()
    has_thousands: bool = False  # whether the other mark is known to part thousands, so that even 1,234 is a number

    @classmethod
    def shown_by(cls, cells: pl.Series, na_values: tuple[str, ...]) -> "Numerals":
        """The marks that these cells leave no doubt about."""
        telling = cells.filter(~cells.str.contains(THOUSANDS))
        marks = [mark for mark in OTHER_MARK if telling.str.contains(mark, literal=True).any()]
        plain = Counter({mark: telling.str.contains(rf"^[-+]?\d*[{mark}]\d+([eE][-+]?\d+)?$").sum() for mark in marks})
        others = [OTHER_MARK[mark] for mark in marks if not plain[mark] or plain[OTHER_MARK[mark]]]
        grouped = Counter({mark: telling.str.contains(_grouped(OTHER_MARK[mark], mark)).sum() for mark in others})
        decimal = max(OTHER_MARK, key=lambda mark: (plain[mark] > 0, plain[mark] + grouped[mark]))
        is_shown = plain[decimal] or grouped[decimal]
        return cls(decimal if is_shown else None, na_values, has_thousands=grouped[decimal] > 0)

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
        spelling = self if self.decimal else self.shown_by(text.filter(text.str.contains("[.,]")), self.na_values)
        numbers = spelling._plain(text)
        if (is_word := numbers.is_null() & ~missing).any():
            numbers = numbers.scatter(is_word.arg_true(), spelling._plain(spelling._ungrouped(text.filter(is_word))))
        return np.where(missing.to_numpy(), np.nan, numbers.to_numpy()), (numbers.is_null() & ~missing).to_numpy()

    def _plain(self, text: pl.Series) -> pl.Series:
        """The numbers that have no mark but the decimal one, and null for the other cells."""
        if self.decimal != ".":
            text = text.str.replace(".", "!", literal=True)
        if self.decimal == ",":
            text = text.str.replace(",", ".", literal=True)
        return text.cast(pl.Float64, strict=False)

    def _ungrouped(self, text: pl.Series) -> pl.Series:
        """The cells without those marks between thousands that cannot be taken for a decimal mark."""
        text = text.str.replace_all("\u2212", "-", literal=True)  # the minus of typesetters and of Swedish spreadsheets
        marks = SPACERS + OTHER_MARK.get(self.decimal or "", "")
        is_grouped = text.str.contains(_grouped(marks, self.decimal or "."))
        if not self.has_thousands:
            is_grouped &= ~text.str.contains(THOUSANDS)
        return text.str.replace_all(f"[{marks}]", "").zip_with(is_grouped, text)


def flags_as_digits(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars().replace({word: str(int(truth)) for word, truth in FLAGS.items()})


def is_dressed(word: str) -> bool:
    return pl.Series([word.strip()]).str.contains(DRESSED).item()


def not_a_number(place: str, column: str, word: str, advice: str = "", others: Sequence[str] = ()) -> ValueError:
    """The error for a word among numbers. `others` are the further words that the table holds."""
    also = f" Nor are these: {listing(map(_shortened, others), MOST_STATUSES - 1)}." if others else ""
    if word.lstrip().startswith("[") and len(word.split()) > 1:
        remedy = "If it is a vector, save the table as Parquet, or give each number its own column"
    elif re.fullmatch(THOUSANDS, word.strip()):
        remedy = f"Its mark may be for thousands or for decimals, so give the decimal mark with {option('decimal')}"
    elif is_dressed(word):
        remedy = f"Write plain numbers, with no units, or set {option('decimal')}"
    elif others:
        remedy = f"If they mark missing values, add them to {option('na_values')}"
    else:
        remedy = f"If it marks a missing value, add it to {option('na_values')}"
    return ValueError(
        f"{place}, column {column!r}: {_shortened(word)!r} is not a number.{also} {remedy}; "
        f"if the column is not a feature, use {option('exclude')}. {advice}".rstrip()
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
