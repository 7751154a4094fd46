"""A compiled reader for regular rows, far faster than a general one. It gives up on anything unusual."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from pca_gpu.arrays import Array
from pca_gpu.kernels.launch import jit
from pca_gpu.sources.delimited.decimals import byte, compiled, inlined, read_number
from pca_gpu.sources.delimited.layout import Layout
from pca_gpu.sources.delimited.text import count
from pca_gpu.sources.numerals import FLAGS

SKIPPED, COPIED = -1, -2  # what becomes of a column that has no place among the features
GAVE_UP = -1
NEWLINE, RETURN, SPACE, QUOTE = b'\n\r "'
SMALLEST_PIECE = 2**18


class Scanner:
    """`places` gives each column's place among the features; those in `flags` may hold true and false."""

    def __init__(self, layout: Layout, places: Array, flags: Array, n_threads: int) -> None:
        self.n_features, self.n_threads = int((places >= 0).sum()), n_threads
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

    def scan(self, data: bytes) -> tuple[Array, bytes] | None:
        """The features of whole lines, and their copied cells as lines that each start with a separator."""
        n_pieces = min(self.n_threads, len(data) // SMALLEST_PIECE)
        # A cut may fall on a line break within quotes, in which case the piece before it gives up.
        return (self._scan_in_pieces(data, n_pieces) if n_pieces > 1 else None) or self._scan_in_pieces(data, 1)

    def _scan_in_pieces(self, data: bytes, n_pieces: int) -> tuple[Array, bytes] | None:
        cuts = [0, *(data.index(b"\n", len(data) * index // n_pieces) + 1 for index in range(1, n_pieces)), len(data)]
        pieces = [np.frombuffer(data, np.uint8)[start:end] for start, end in pairwise(cuts)]
        lines = [count(piece, "\n") for piece in pieces]
        values = np.empty((sum(lines), self.n_features))
        parts = np.split(values, np.cumsum(lines)[:-1])

        def run(piece: Array, part: Array) -> tuple[int, Array]:
            copied = np.empty(self.copies_text * (len(piece) + len(part)), np.uint8)
            n_rows, n_copied = _scan(piece, part, copied, *self.arguments)
            return n_rows, copied[:n_copied]

        with ThreadPoolExecutor(n_pieces, thread_name_prefix="pca_gpu-read") as pool:
            others = pool.map(run, pieces[1:], parts[1:])
            rows, copies = zip(run(pieces[0], parts[0]), *others, strict=True)
        if GAVE_UP in rows:
            return None
        if sum(rows) < len(values):
            values = np.concatenate([part[:n_rows] for part, n_rows in zip(parts, rows, strict=True)])
        return values, b"".join(copies)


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
