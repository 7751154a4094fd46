"""Chunks of lines as chunks of whole rows, without the empty rows and notes that lie under a table."""

import re
from collections.abc import Generator

from pca_gpu.sources.files.delimited.dialect import Dialect
from pca_gpu.sources.files.delimited.text import Chunk, TextFile, start_of_line

MOST_HELD_BYTES = 2**24  # how long we wait for a closing quote, or for the end of the file after empty rows
MOST_NOTES = 50  # lines
FILLER = b",;|\t \r\n"  # all there is in the rows that a spreadsheet leaves below its data
VALUE = re.compile(rb"\W*(\d[\d.,]*(e[-+]?\d+)?|n/?a|nan|null|inf|true|false)\W*", re.IGNORECASE)
PROSE = re.compile(rb"[:#]|\w \w")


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
        elif len(data) <= MOST_HELD_BYTES and _may_be_footer(data[start_of_line(data, len(data) - 1) :], dialect):
            held = data  # only the end of the file can tell
            continue
        if end:
            yield chunk.until(end)


def _check_quotes(file: TextFile, dialect: Dialect, chunk: Chunk) -> None:
    """Without this check, pyarrow would take the rows after an open quote for the text of one cell."""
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


def _may_be_footer(line: bytes, dialect: Dialect) -> bool:
    cells = re.finditer(
        rb"\S+" if dialect.separator == " " else b"[^%b]+" % re.escape(dialect.separator.encode()), line
    )
    return not any(VALUE.fullmatch(cell[0]) for cell in cells)
