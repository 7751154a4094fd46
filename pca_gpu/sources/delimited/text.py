"""A text file as chunks of whole lines, and those as records."""

import codecs
import csv
import io
import lzma
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from pca_gpu.sources.formats import COMPRESSIONS
from pca_gpu.sources.read_options import option

LONGEST_CELL = 2**22
LONGEST_LINE = 2**26
FILLER = b",;|\t \r\n"  # all there is in the rows that a spreadsheet leaves below its data

# The module's own limit, for the whole process, is less than some documents that lie beside their embeddings.
csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))


class Record(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Chunk:
    data: bytes  # whole lines, each with its line break, in UTF-8
    line: int  # the number of the first
    n_lines: int
    share: float  # how much of the file has been read with it: 1 for the last chunk alone


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str | None = None

    def chunks(self, size: int, skip_lines: int = 0) -> Generator[Chunk, None, None]:
        """About `size` bytes at a time, cut between rows and not within a quoted cell."""
        line = skip_lines + 1
        try:
            with self._opened() as (stream, stored):
                for _ in range(skip_lines):
                    stream.readline()
                while data := _read_rows(stream, size):
                    is_last = not stream.peek(1)
                    if is_last:
                        data = _without_filler(data)
                    if not data.endswith(b"\n"):
                        data += b"\n"
                    n_lines = count(data, "\n")
                    share = 1 if is_last else min(stored.tell() / self.path.stat().st_size, 0.99)
                    yield Chunk(data, line, n_lines, share)
                    line += n_lines
        except (FileNotFoundError, PermissionError):
            raise
        except UnicodeError:
            raise self._wrong_encoding(f"{self.path}") from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{self.path} is truncated or damaged, at or after line {line} ({error}).") from None

    def lines(self, chunk: Chunk) -> list[str]:
        try:
            text = chunk.data.decode()
        except UnicodeDecodeError as error:
            line = chunk.line + chunk.data.count(b"\n", 0, error.start)
            raise self._wrong_encoding(f"{self.path}, line {line}") from None
        if chunk.line == 1 and "\0" in text[:4]:
            raise self._wrong_encoding(f"{self.path}")
        return io.StringIO(text, newline="\n").readlines()

    def _wrong_encoding(self, place: str) -> ValueError:
        return ValueError(
            f"{place} is not {self.encoding or 'UTF-8'} text. Give its {option('encoding')}: "
            "Excel on Windows saves CSV as 'cp1252' in the West, and Unicode text as 'utf-16'."
        )

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, IO[bytes]]]:
        """The text as a stream of UTF-8, and the file under it."""
        with self.path.open("rb") as stored:
            module = COMPRESSIONS.get(self.path.suffix.lower())
            stream: Any = import_module(module).open(stored) if module else stored
            start = stream.read(2**16)
            stream.seek(0)
            ends_lines_with_cr = b"\r" in start[:-2] and b"\n" not in start
            if self.encoding or ends_lines_with_cr:
                stream = io.BufferedReader(_Recoded(io.TextIOWrapper(stream, self.encoding or "utf-8")))
            if stream.peek(3).startswith(codecs.BOM_UTF8):
                stream.read(3)
            with stream:
                yield stream, stored


class _Recoded(io.RawIOBase):
    """Text as UTF-8 bytes."""

    def __init__(self, text: IO[str]) -> None:
        self.text = text

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.text.read(len(buffer) // 4).encode()  # a character takes up to four bytes
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self.text.close()
        super().close()


def count(data: Any, character: str) -> int:
    """As `bytes.count`, several times faster, and letting other threads run."""
    codes, run = np.frombuffer(data, np.uint8), 2**18
    return sum(int(np.count_nonzero(codes[at : at + run] == ord(character))) for at in range(0, len(codes), run))


def _read_lines(stream: IO[bytes], size: int) -> bytes:
    """`size` bytes and the rest of the line that they end in."""
    if isinstance(stream, io.BufferedReader) and stream.seekable():  # a plain file: look ahead, and save a copy
        start = stream.tell()
        stream.seek(size, io.SEEK_CUR)
        rest = stream.readline(LONGEST_LINE)
        stream.seek(start)
        data = stream.read(size + len(rest))
    else:
        data = stream.read(size) + (rest := stream.readline(LONGEST_LINE))
    if len(rest) == LONGEST_LINE:
        raise OSError(f"a line is longer than {LONGEST_LINE >> 20} MiB")
    return data


def _read_rows(stream: IO[bytes], size: int) -> bytes:
    data = _read_lines(stream, size)
    quotes = count(data, '"') if b'"' in data else 0
    pieces, line, extra = [data], data[data.rfind(b"\n", 0, -1) + 1 :], 0
    # A lone quote, as in 5" nail, is never closed, so the search for its partner has a limit.
    while line and extra < LONGEST_CELL and (quotes % 2 or not line.strip(FILLER)):
        pieces.append(line := stream.readline(LONGEST_LINE))
        quotes, extra = quotes + line.count(b'"'), extra + len(line)
    return b"".join(pieces)


def _without_filler(data: bytes) -> bytes:
    end = len(data)
    while end and not data[(start := data.rfind(b"\n", 0, end - 1) + 1) : end].strip(FILLER):
        end = start
    return data[:end]


def records(lines: list[str], first_line: int, separator: str, padded: bool, path: Path) -> Iterator[Record]:
    """The rows among these lines, passing over blank ones."""
    reader, done = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=True), 0
    try:
        for cells in reader:
            if separator == " " and lines[reader.line_num - 1].rstrip("\r\n").endswith(" "):
                cells.pop()
            if len(cells) > 1 or lines[done].strip():
                yield Record(first_line + done, cells)
            done = reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {first_line + done} has a quote or line break out of place ({error})."
        ) from None
