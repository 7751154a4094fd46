"""A compiled reader for regular rows, far faster than a general one. It gives up on anything unusual."""

import numpy as np

from pca_gpu.core.arrays import Array
from pca_gpu.kernels.launch import jit
from pca_gpu.sources.delimited.decimals import ZERO, byte, compiled, inlined, is_digit, read_number
from pca_gpu.sources.delimited.layout import Layout
from pca_gpu.sources.delimited.windows import WINDOW, occurrences
from pca_gpu.sources.numerals import FLAGS

SKIPPED, COPIED = -1, -2  # what becomes of a column that has no place among the features
GAVE_UP = -1
NEWLINE, RETURN, SPACE, QUOTE = b'\n\r "'


class Scanner:
    """`places` gives each column's place among the features; those in `flags` may hold true and false."""

    def __init__(self, layout: Layout, places: Array, flags: Array) -> None:
        self.copies_text = bool((places == COPIED).any())
        missing = dict.fromkeys(["", "nan", "NaN", *layout.numerals.missing_words], np.nan)
        words = {word.encode(): float(value) for word, value in (FLAGS | missing).items()}
        self.arguments = (
            ord(layout.separator),
            ord(layout.numerals.decimal or "."),
            layout.padded,
            places,
            flags,
            np.array([list(word.ljust(max(map(len, words)) + 1, b"\n")) for word in words], np.uint8),
            np.array(list(words.values())),
        )

    def scan(self, data: bytes, values: Array) -> tuple[Array, Array] | None:
        """The rows of `values` that whole lines fill, and their copied cells as lines that start with a separator."""
        copied = np.empty(self.copies_text * (len(data) + len(values)), np.uint8)
        n_rows, n_copied = _scan(np.frombuffer(data, np.uint8), values, copied, *self.arguments)
        return None if n_rows == GAVE_UP else (values[:n_rows], copied[:n_copied])


@jit
def count_breaks_and_quotes(text: Array) -> tuple[int, int]:
    n_breaks = n_quotes = 0
    whole = len(text) - len(text) % WINDOW
    for at in range(0, whole, WINDOW):
        n_breaks, n_quotes = n_breaks + occurrences(text, at, NEWLINE), n_quotes + occurrences(text, at, QUOTE)
    for code in text[whole:]:
        n_breaks, n_quotes = n_breaks + (code == NEWLINE), n_quotes + (code == QUOTE)
    return n_breaks, n_quotes


@inlined
def _past(text: Array, at: int, code: int) -> int:
    while byte(text, at) == code:
        at += 1
    return at


@inlined
def _cell_end(text: Array, at: int, separator: int) -> int:
    """The first byte after a cell, or its last if the quote that opens it is never closed."""
    if byte(text, at) != QUOTE:
        while byte(text, at) not in (separator, NEWLINE, RETURN, QUOTE):
            at += 1
        return at
    while byte(text, at) == QUOTE:
        opening, at = at, at + 1
        while byte(text, at) != QUOTE:
            at += 1
            if at == len(text):
                return opening
        at += 1
    return at


@compiled
def _find_word(text: Array, start: int, end: int, words: Array) -> int:
    if end > start and byte(text, start) == QUOTE:
        start, end = start + 1, end - 1
    while start < end and byte(text, start) == SPACE:
        start += 1
    while start < end and byte(text, end - 1) == SPACE:
        end -= 1
    for index in range(len(words)):
        length = 0
        while words[index, length] != NEWLINE and start + length < end and words[index, length] == text[start + length]:
            length += 1
        if start + length == end and words[index, length] == NEWLINE:
            return index
    return GAVE_UP


@compiled
def _spelled_number(text: Array, start: int, separator: int, mark: int) -> tuple[int, float]:
    """As `read_number`, within quotes or spaces."""
    is_quoted = byte(text, start) == QUOTE
    at, value = read_number(text, _past(text, start + is_quoted, SPACE), mark if is_quoted or mark != separator else -1)
    if is_quoted or separator != SPACE:
        at = _past(text, at, SPACE)
    return (at + is_quoted, value) if not is_quoted or byte(text, at) == QUOTE else (at, np.nan)


@jit
def _scan(
    text: Array,
    values: Array,
    copied: Array,
    separator: int,
    mark: int,
    padded: bool,
    places: Array,
    flags: Array,
    words: Array,
    meanings: Array,
) -> tuple[int, int]:
    """Fill `values` and `copied`, and say how far. `text` ends in a line break, which stops every loop."""
    at, row, n_copied, last = 0, 0, 0, len(places) - 1
    bare_mark = mark if mark != separator else -1
    while at < len(text):
        blank = _past(text, _past(text, at, SPACE), RETURN)
        if byte(text, blank) == NEWLINE:
            at = blank + 1
            continue
        for column in range(last + 1):
            start = _past(text, at, SPACE) if padded else at
            place, ending = places[column], NEWLINE if column == last else separator
            if place >= 0:
                if is_digit(byte(text, start)) and byte(text, start + 1) == ending:  # most cells of counts or pixels
                    at, value = start + 1, float(byte(text, start) - ZERO)
                else:
                    at, value = read_number(text, start, bare_mark)
                if byte(text, at) == ending and not np.isnan(value):  # nearly every cell
                    values[np.uint64(row), np.uint64(place)] = value
                    at += 1
                    continue
                at, value = _spelled_number(text, start, separator, mark)
                if np.isnan(value):
                    at = _cell_end(text, start, separator)
                    word = _find_word(text, start, at, words)
                    if word == GAVE_UP or not (np.isnan(meanings[word]) or flags[column]):
                        return GAVE_UP, 0
                    value = meanings[word]
                values[row, place] = value
            else:
                at = _cell_end(text, start, separator)
                if place == COPIED:
                    copied[n_copied] = separator
                    for offset in range(at - start):
                        copied[n_copied + 1 + offset] = text[start + offset]
                    n_copied += 1 + at - start
            if separator == SPACE and at == start:
                return GAVE_UP, 0
            if column == last:
                at = _past(text, _past(text, at, SPACE) if separator == SPACE else at, RETURN)
            if byte(text, at) != ending:
                return GAVE_UP, 0
            at += 1
        if len(copied):
            copied[n_copied] = NEWLINE
            n_copied += 1
        row += 1
    return row, n_copied
