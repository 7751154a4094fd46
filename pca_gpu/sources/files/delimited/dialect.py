"""How the cells of a text table are separated and quoted, and so where its rows end, and the table itself."""

import importlib.util
import io
import re
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from pca_gpu.sources.files.delimited.summary_rows import label_of
from pca_gpu.sources.files.delimited.text import (
    LIMITS,
    LONGEST_LINE_BYTES,
    MOST_COLUMNS,
    Chunk,
    TextFile,
    start_of_line,
)

SEPARATORS = "\t;|, "  # the earlier wins a tie, as commas and spaces have other uses
TOP_ROWS = 50  # where the separator, titles and the header are looked for
JUDGED_CELLS = 100  # of each row, which are enough to tell whether a separator finds numbers
_NUMBER = r"[-+]?(?:\d++[.,]?\d*+|[.,]\d++)(?:[eE][-+]?\d+)?"
NUMBER = re.compile(rf"\s*{_NUMBER}\s*")
# Numbers with spaces between them, but not 1 234 567.
SEVERAL_NUMBERS = re.compile(rf"\s*(?!-?\d{{1,3}}(?: \d{{3}})+(?:[.,]\d+)?\s*$){_NUMBER}(?: +{_NUMBER})+\s*")
MOST_HELD_BYTES = 2**24  # how long we wait for a closing quote, or for the end of the file after empty rows
MOST_NOTES = 50  # lines
FILLER = b",;|\t \r\n"  # all there is in the rows that a spreadsheet leaves below its data
VALUE = re.compile(rb"\W*(\d[\d.,]*(e[-+]?\d+)?|n/?a|nan|null|inf|true|false)\W*", re.IGNORECASE)
PROSE = re.compile(rb"[:#]|\w \w")


def _private_csv_module() -> Any:
    """The `csv` module's reader, loaded afresh so that raising its limit on a cell's length affects nobody else."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(LONGEST_LINE_BYTES)  # whole documents lie beside their embeddings
    return module


_csv = _private_csv_module()


class Record(NamedTuple):
    """A row of text, and the line on which it starts."""

    line: int
    cells: list[str]


@dataclass(frozen=True)
class Dialect:
    separator: str  # a space stands for any run of spaces and tabs
    padded: bool = False  # whether spaces before a cell are passed over

    @property
    def is_standard(self) -> bool:
        """Whether a CSV library can cut the cells as they are."""
        return not self.padded and self.separator != " "

    def records(self, file: TextFile, chunk: Chunk) -> Iterator[Record]:
        """The rows that are not blank. This is slow: it serves the first rows, and finds the line of an error."""
        self._check_widths(file, chunk)
        lines = io.StringIO(file.decode(replace(chunk, data=self.standard(chunk.data))), newline="\n").readlines()
        reader = _csv.reader(lines, delimiter=self.separator)
        start = 0
        try:
            for cells in reader:
                if len(cells) > 1 or lines[start].strip():
                    yield Record(chunk.line + start, cells)
                start = reader.line_num
        except _csv.Error:
            raise ValueError(f"{file.path}, line {chunk.line + start} has a line break out of place.") from None

    def standard(self, data: bytes) -> bytes:
        """The same lines as a CSV library expects them: no padding, and no cell that only seems to be quoted."""
        if not self._is_simply_quoted(data) and re.search(self._word_with_quote, data):
            data = re.sub(b"(%b)|%b" % (self._word_with_quote, self._quoted_cell), _with_word_quoted, data)
        if self.is_standard:
            return data
        parts = self._split_at_quotes(b"\n" + data)
        parts[::2] = map(self._without_padding, parts[::2])
        return b"".join(parts)[1:]

    def cells(self, file: TextFile, chunk: Chunk, width: int) -> pl.Series | None:
        """The cells of the rows that are not blank, row after row. None unless each row has `width` of them."""
        file.decode(chunk)  # which reports another encoding
        # While the rows are cut, a quote mark stands for each quoted cell.
        parts = Dialect(self.separator)._split_at_quotes(self.standard(chunk.data))
        lines = _with_line_feeds(b'"'.join(parts[::2])).decode().split("\n")
        rows = pl.Series([line for line in lines if self.separator in line or line.strip()], dtype=pl.String)
        rows = rows.str.split(self.separator)
        if (rows.list.len() != width).any():
            return None
        cells = rows.explode()
        if quoted := [cell[1:-1].replace(b'""', b'"').decode() for cell in parts[1::2]]:
            places = cells.str.starts_with('"').arg_true()
            return cells.scatter(places, quoted) if len(places) == len(quoted) else None
        return cells

    def has_cells(self, chunk: Chunk, width: int) -> bool:
        """Whether a count of the separators shows for sure that lines of at most `width` cells all have as many."""
        is_countable = self.is_standard and b'"' not in chunk.data
        return is_countable and chunk.count(self.separator) == chunk.n_lines * (width - 1)

    def open_quote(self, data: bytes, end: int) -> int | None:
        """Where the first quoted cell starts that is not properly closed before `end`, if there is one."""
        if self._is_simply_quoted(data[:end]):
            return None
        within_cell = b'(?!%b)"' % self._opening_quote  # as in 5" nail
        sound = re.compile(_any_run_of(b'[^"]++', self._word_with_quote, self._quoted_cell, within_cell))
        stop = sound.match(data, 0, end).end()  # type: ignore[union-attr]
        return stop if stop < end else None

    def _is_simply_quoted(self, data: bytes) -> bool:
        """Whether any quotes pair up around cells, within lines. This spares most text the slower patterns below."""
        if b'"' not in data:
            return True
        codes = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(codes == ord('"'))
        lines = np.searchsorted(np.flatnonzero(codes == ord("\n")), quotes)
        if not np.array_equal(lines[0::2], lines[1::2]):
            return False
        before = codes[quotes[0::2] - 1].tobytes()  # at the very start, this is the last line break
        after = codes[quotes[1::2] + 1].tobytes()
        boundaries = f"{self.separator}\n".encode()
        return not before.translate(None, boundaries) and not after.translate(None, boundaries + b"\r")

    def _check_widths(self, file: TextFile, chunk: Chunk) -> None:
        for number, line in enumerate(io.BytesIO(chunk.data), chunk.line):
            if len(line) <= MOST_COLUMNS:
                continue
            if self.separator == " ":
                width = len(line.split(maxsplit=MOST_COLUMNS))
            else:
                width = line.count(self.separator.encode()) + 1
            if width > MOST_COLUMNS:
                raise ValueError(f"{file.path}, line {number} has too many columns. {LIMITS}: save wider data as .npy.")

    def _split_at_quotes(self, data: bytes) -> list[bytes]:
        """The text outside quoted cells and those cells, by turns."""
        return re.split(b"(%b)" % self._quoted_cell, data) if b'"' in data else [data]

    def _without_padding(self, text: bytes) -> bytes:
        if self.separator == " ":
            text = text.replace(b"\t", b" ")
        for boundary in (self.separator.encode(), b"\n"):
            text = re.sub(re.escape(boundary) + b"  *", boundary, text)
        if self.separator == " ":
            text = text.replace(b" \n", b"\n").replace(b" \r", b"\r")
        return text

    # These patterns start with the quote mark and then look behind it, as `re` finds a literal start quickly.

    @property
    def _separators(self) -> bytes:
        return b" \t" if self.separator == " " else re.escape(self.separator.encode())

    @property
    def _opening_quote(self) -> bytes:
        padding = b" " if self.padded else b""
        return b'"(?<![^%b%b\n]")' % (self._separators, padding)

    @property
    def _quoted_cell(self) -> bytes:
        closing_quote = b'"(?= *[%b\r\n])' % self._separators
        return self._opening_quote + _any_run_of(b'[^"]++', b'""') + closing_quote

    @property
    def _word_with_quote(self) -> bytes:
        """In a file of word vectors, the word before the numbers may be a quote mark, or start with one."""
        at_line_start = b'"(?<![^\n]")'
        not_closed = b'(?!%b")' % _any_run_of(b'[^"\n]++', b'""')
        numbers = rb"[%b]++[-+.\deE]++[-+.,\deE %b]++\r*\n" % (self._separators, self._separators)
        return at_line_start + not_closed + b"[^%b\n]*+(?=%b)" % (self._separators, numbers)


def _any_run_of(*patterns: bytes) -> bytes:
    """A pattern for as many of these as follow one another. It never backtracks, so it takes no memory."""
    # The last choice always fails. Without it, Python before 3.11.5 ends the match in the wrong place.
    return b"(?:%b|(?!))*+" % b"|".join(patterns)


def _with_line_feeds(text: bytes) -> bytes:
    return re.sub(b"\r\r*\n?", b"\n", text) if b"\r" in text else text


def _with_word_quoted(match: re.Match[bytes]) -> bytes:
    word = match[1]
    return b'"%b"' % word.replace(b'"', b'""') if word else match[0]


def find_dialect(file: TextFile, head: Chunk, separator: str | None) -> Dialect:
    """The dialect of a file that starts with `head`, with this separator if one is given."""
    file.decode(head)  # another encoding is the first thing to report
    filled = (line for line in io.BytesIO(head.data) if line.strip() and not line.startswith((b"# ", b"##")))
    lines = list(islice(filled, TOP_ROWS))
    if separator is None:
        top = replace(head, data=b"".join(lines).replace(b"\r", b""))
        seen = [mark for mark in SEPARATORS if mark == "," or mark.encode() in top.data]
        separator = max(seen, key=lambda mark: _fitness(file, top, mark)) if len(seen) > 1 else ","
    return Dialect(separator, padded=any(_pads_quotes(line, separator) for line in lines))


def common_width(rows: list[Record]) -> int:
    """The usual number of cells. Later rows win a tie, as what is odd is mostly at the top."""
    widths = [len(row.cells) for row in reversed(rows)]
    return Counter(widths).most_common(1)[0][0] if len(rows) > 2 else widths[0]


def _fitness(file: TextFile, top: Chunk, separator: str) -> tuple[bool, float, float]:
    """How well a separator cuts lines: whether it finds numbers, how many equal rows, and what share of numbers."""
    rows = list(Dialect(separator, padded=True).records(file, top))
    width = common_width(rows) if rows else 1
    if width == 1:
        return False, len(rows) if separator == "," else 0, 0
    even = [row for row in rows if len(row.cells) == width]
    cells = [cell for row in even for cell in row.cells[:JUDGED_CELLS]]
    share = sum(NUMBER.fullmatch(cell) is not None for cell in cells) / len(cells)
    # Spaces also part the words of a label, so they lose a tie, unless tabs leave numbers together in a cell.
    bonus = 0.0 if separator == " " else 1.0
    if separator == "\t" and any(map(SEVERAL_NUMBERS.fullmatch, cells)):
        bonus = -0.5
    return share > 0, len(even) + bonus, share


def _pads_quotes(line: bytes, separator: str) -> bool:
    before, found, _ = line.partition(f'{separator} "'.encode())
    return bool(found) and before.count(b'"') % 2 == 0


def row_chunks(file: TextFile, dialect: Dialect, size: int, skip_lines: int) -> Generator[Chunk, None, None]:
    """The table in chunks of about `size` bytes, each of which can be parsed without the others."""
    held = b""
    for chunk in file.chunks(size, skip_lines):
        chunk = chunk.after(held)
        data = chunk.data
        end = _end_of_table(data, dialect) if chunk.is_last else _end_of_rows(data, dialect)
        held = data[end:]
        if chunk.is_last:
            _check_quotes(file, dialect, chunk.until(end))
        elif len(held) > MOST_HELD_BYTES:
            _check_quotes(file, dialect, chunk)
        elif len(data) <= MOST_HELD_BYTES and _may_end_table(data[start_of_line(data, len(data) - 1) :], dialect):
            held = data  # only the end of the file can tell
            continue
        if end:
            yield chunk.until(end)


def _check_quotes(file: TextFile, dialect: Dialect, chunk: Chunk) -> None:
    """Refuse an open quote, since the rows after it would be taken for the text of one cell."""
    quote = dialect.open_quote(chunk.data, len(chunk.data))
    if quote is not None:
        raise ValueError(
            f"{file.path}, line {chunk.line_at(quote)} has a quote that is not closed at the end of its cell. "
            'Close it, or write a quote mark that belongs to the text twice: "say ""when""".'
        )


def _end_of_rows(data: bytes, dialect: Dialect) -> int:
    """Where the last whole row ends. A quoted cell may hold line breaks."""
    end = len(data)
    while (quote := dialect.open_quote(data, end)) is not None:
        end = start_of_line(data, quote)
    return end


def _end_of_table(data: bytes, dialect: Dialect) -> int:
    """Where the last row of a file ends. Notes are prose without values, set off by an empty line or by `#`."""
    end_of_filled = _without_filler(data, len(data))
    end = start = end_of_filled
    for _ in range(MOST_NOTES):
        line = data[start_of_line(data, start - 1) : start] if start else b""
        if not line or not _may_be_footer(line, dialect):
            break
        start -= len(line)
        if line.startswith(b"#") or not line.strip(FILLER):
            end = start
    are_notes = PROSE.search(data, end, end_of_filled) and dialect.open_quote(data, end) is None
    return _without_filler(data, end) if are_notes else end_of_filled


def _without_filler(data: bytes, end: int) -> int:
    """Where the last line before `end` ends that has something in it."""
    while end and not data[start_of_line(data, end - 1) : end].strip(FILLER):
        end = start_of_line(data, end - 1)
    return end


def _may_end_table(line: bytes, dialect: Dialect) -> bool:
    return _may_be_footer(line, dialect) or label_of(line, dialect.separator) is not None


def _may_be_footer(line: bytes, dialect: Dialect) -> bool:
    cells = re.finditer(
        rb"\S+" if dialect.separator == " " else b"[^%b]+" % re.escape(dialect.separator.encode()), line
    )
    return not any(VALUE.fullmatch(cell[0]) for cell in cells)
