"""A text file as chunks of whole lines, and those as records."""

import codecs
import csv
import io
import lzma
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from isal import isal_zlib

from pca_gpu.sources.formats import COMPRESSIONS
from pca_gpu.sources.read_options import option

WORTH_COMPILING_BYTES = 2**23
LONGEST_CELL = 2**22
LONGEST_LINE = 2**26
FILLER = b",;|\t \r\n"  # all there is in the rows that a spreadsheet leaves below its data

# The module's own limit, for the whole process, is less than some documents that lie beside their embeddings.
csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))


class Compiler:
    """A small file never waits for Numba. It is loaded once the process has that much text to parse."""

    bytes_seen = 0

    @classmethod
    def is_worth_it(cls, more_bytes: float = 0) -> bool:
        cls.bytes_seen += int(more_bytes)
        return cls.bytes_seen > WORTH_COMPILING_BYTES


class Record(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Chunk:
    data: bytes  # whole lines, each with its line break, in UTF-8
    line: int  # the number of the first
    n_lines: int
    share: float  # how much of the file has been read with it: 1 for the last chunk alone


class _Run(NamedTuple):
    """Whole lines, the last of which may end within a quoted cell."""

    data: bytes
    n_lines: int
    n_quotes: int
    share: float

    @classmethod
    def of(cls, data: bytes, share: float) -> "_Run":
        codes = np.frombuffer(data, np.uint8)
        if not Compiler.is_worth_it():
            return cls(data, int(np.count_nonzero(codes == ord("\n"))), int(np.count_nonzero(codes == ord('"'))), share)
        from pca_gpu.sources.delimited.scanner import count_breaks_and_quotes

        n_lines, n_quotes = count_breaks_and_quotes(codes)
        return cls(data, n_lines, n_quotes, share)


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str | None = None

    def chunks(
        self, size: int, skip_lines: int = 0, at_once: int = 1, each: Callable[..., Iterator[Any]] = map
    ) -> Generator[Chunk, None, None]:
        """About `size` bytes at a time, cut between rows. A plain file's are read `at_once` at a time, by `each`."""
        line = skip_lines + 1
        try:
            with self._opened() as (stream, stored):
                for _ in range(skip_lines):
                    stream.readline()
                runs = (
                    self._plain_runs(stream, size, at_once, each)
                    if stream is stored
                    else self._runs(stream, stored, size)
                )
                for data, n_lines, _, share in _between_rows(runs):
                    yield Chunk(data, line, n_lines, share)
                    line += n_lines
        except (FileNotFoundError, PermissionError):
            raise
        except UnicodeError:
            raise self._wrong_encoding(f"{self.path}") from None
        except (EOFError, OSError, isal_zlib.error, lzma.LZMAError) as error:  # type: ignore[misc]
            raise ValueError(f"{self.path} is truncated or damaged, at or after line {line} ({error}).") from None

    def _share(self, stream: Any, stored: IO[bytes]) -> float:
        return min(stored.tell() / self.path.stat().st_size, 0.99) if stream.peek(1) else 1

    def _runs(self, stream: Any, stored: IO[bytes], size: int) -> Iterator[_Run]:
        while data := stream.read(size) + _rest_of_line(stream):
            yield _Run.of(data, self._share(stream, stored))

    def _plain_runs(self, file: Any, size: int, at_once: int, each: Callable[..., Iterator[Any]]) -> Iterator[_Run]:
        def read(span: tuple[int, int, float]) -> _Run:
            start, end, share = span
            with self.path.open("rb") as own:
                own.seek(start)
                return _Run.of(own.read(end - start), share)

        while file.peek(1):
            spans: list[tuple[int, int, float]] = []
            while len(spans) < at_once and file.peek(1):
                start = file.tell()
                file.seek(size, io.SEEK_CUR)
                _rest_of_line(file)
                spans.append((start, file.tell(), self._share(file, file)))
            yield from each(read, spans)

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
        module = COMPRESSIONS.get(self.path.suffix.lower())
        with _ShortReads(io.FileIO(self.path)) if module else self.path.open("rb") as stored:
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


class _ShortReads(io.BufferedReader):
    """A file whose position tells how much has been unpacked, even by a reader that asks for a lot at a time."""

    def readinto(self, buffer: Any) -> int:
        return super().readinto(memoryview(buffer)[: 2**15])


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


def _rest_of_line(stream: IO[bytes]) -> bytes:
    if len(rest := stream.readline(LONGEST_LINE)) == LONGEST_LINE:
        raise OSError(f"a line is longer than {LONGEST_LINE >> 20} MiB")
    return rest


def _between_rows(runs: Iterator[_Run]) -> Iterator[_Run]:
    """The same text, with the lines of an unfinished row held back for the next run."""
    held = b""
    for run in runs:
        if held:
            run = _Run.of(held + run.data, run.share)
        data = run.data
        if run.share < 1 and not data.endswith(b"\n"):
            raise OSError("it changed while it was read")
        if run.share == 1:
            data = _without_filler(data)
            data += b"" if data.endswith(b"\n") else b"\n"
            yield run if data is run.data else _Run.of(data, 1)
            return
        # A lone quote, as in 5" nail, is never closed, so the wait for its partner has a limit.
        end = _end_of_rows(run)
        end = end if len(data) - end < LONGEST_CELL else len(data)
        held = data[end:]
        if end:
            yield _Run.of(data[:end], run.share * end / len(data)) if held else run


def _end_of_rows(run: _Run) -> int:
    """Where the last whole row ends; or 0 after filler, which only the end of the file can explain."""
    data, end, n_quotes = run.data, len(run.data), run.n_quotes
    while n_quotes % 2:
        start = data.rfind(b"\n", 0, data.rfind(b'"', 0, end)) + 1
        n_quotes, end = n_quotes - data.count(b'"', start, end), start
    return end if data[data.rfind(b"\n", 0, end - 1) + 1 : end].strip(FILLER) else 0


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
