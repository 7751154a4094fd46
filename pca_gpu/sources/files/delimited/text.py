"""A text file as chunks of whole lines in UTF-8, whatever its compression, encoding and line ending."""

import codecs
import io
import lzma
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import IO, Any, AnyStr

import numpy as np
from isal import isal_zlib

from pca_gpu.sources.files.formats import COMPRESSIONS
from pca_gpu.sources.read_options import option

# Each column costs over a kilobyte while the header is studied, so a tiny gzip file could otherwise fill the memory.
MOST_COLUMNS = 1_000_000
LONGEST_LINE_BYTES = 2**26
LIMITS = f"Text may have {MOST_COLUMNS:,} columns and {LONGEST_LINE_BYTES >> 20} MiB in a line"
LINE_ENDING_BYTES = 2**16  # how much of a file shows whether its lines end in a bare CR
PACKED_READ_BYTES = 2**15  # small beside the head of a file, from which its number of rows is estimated


@dataclass(frozen=True)
class Chunk:
    """Some consecutive lines of a file, in UTF-8."""

    data: bytes  # whole lines, each with its line break
    line: int  # the number of the first
    progress: float  # the fraction of the file that has been read with it, which is 1 for the last chunk alone

    @property
    def is_last(self) -> bool:
        return self.progress == 1

    @cached_property
    def n_lines(self) -> int:
        return self.count("\n")

    def count(self, character: str) -> int:
        # This is three times as fast as `bytes.count`, and lets other threads run.
        return int(np.count_nonzero(np.frombuffer(self.data, np.uint8) == ord(character)))

    def line_at(self, offset: int) -> int:
        return self.line + self.data.count(b"\n", 0, offset)

    def until(self, offset: int) -> "Chunk":
        return self if offset == len(self.data) else Chunk(self.data[:offset], self.line, self.progress)

    def after(self, earlier: bytes) -> "Chunk":
        """This chunk with the lines that come just before it."""
        return Chunk(earlier + self.data, self.line - earlier.count(b"\n"), self.progress) if earlier else self


def start_of_line(data: bytes, offset: int) -> int:
    """Where the line starts that holds the byte at `offset`."""
    return data.rfind(b"\n", 0, offset) + 1


@dataclass(frozen=True)
class TextFile:
    """A file of text, which is opened anew for each pass."""

    path: Path
    encoding: str | None = None
    skip_footer: int = 0

    def chunks(self, size: int, skip_lines: int = 0) -> Generator[Chunk, None, None]:
        """About `size` bytes at a time, without the first `skip_lines` lines and the last `skip_footer`."""
        held = b""
        for chunk in self._all_chunks(size, skip_lines):
            chunk = chunk.after(held)
            end = len(chunk.data)
            for _ in range(min(self.skip_footer, chunk.n_lines)):
                end = start_of_line(chunk.data, end - 1)
            held = chunk.data[end:]
            if end:
                yield chunk.until(end)

    def decode(self, chunk: Chunk) -> str:
        try:
            text = chunk.data.decode()
        except UnicodeDecodeError as error:
            raise self._wrong_encoding(f"{self.path}, line {chunk.line_at(error.start)}") from None
        if chunk.line == 1 and "\0" in text[:4]:  # UTF-16 without a byte order mark
            raise self._wrong_encoding(f"{self.path}")
        return text

    def _all_chunks(self, size: int, skip_lines: int) -> Iterator[Chunk]:
        line = skip_lines + 1
        try:
            with self._opened() as (stream, stored):
                file_bytes = self.path.stat().st_size
                for _ in range(skip_lines):
                    self._rest_of_line(stream)
                following = stream.read(1)  # which tells whether a chunk is the last
                while following:
                    data = _in_utf8(following, stream.read(size), self._rest_of_line(stream))
                    following = stream.read(1)
                    progress = min(stored.tell() / file_bytes, 0.99) if following else 1
                    if line == 1:
                        data = data.removeprefix(codecs.BOM_UTF8)
                    if not data.endswith(b"\n"):
                        data += b"\n"
                    chunk = Chunk(data, line, progress)
                    line += chunk.n_lines
                    yield chunk
        except (FileNotFoundError, PermissionError, ConnectionError):
            raise
        except UnicodeError:
            raise self._wrong_encoding(f"{self.path}") from None
        except (EOFError, OSError, isal_zlib.error, lzma.LZMAError) as error:  # type: ignore[misc]
            raise ValueError(f"{self.path} is truncated or damaged, at or after line {line} ({error}).") from None

    def _rest_of_line(self, stream: IO[AnyStr]) -> AnyStr:
        rest = stream.readline(LONGEST_LINE_BYTES)
        if len(rest) == LONGEST_LINE_BYTES:
            raise ValueError(f"{self.path} has a line that is too long. {LIMITS}: save wider data as .npy.")
        return rest

    def _wrong_encoding(self, place: str) -> ValueError:
        return ValueError(
            f"{place} is not {self.encoding or 'UTF-8'} text. Give its {option('encoding')}: "
            "Excel on Windows saves CSV as 'cp1252' in the West, and Unicode text as 'utf-16'."
        )

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, IO[bytes]]]:
        """The unpacked stream, which gives text if it must be decoded and otherwise bytes, and the file under it."""
        module = COMPRESSIONS.get(self.path.suffix.lower())
        with _ShortReads(self.path.open("rb", buffering=0)) if module else self.path.open("rb") as stored:
            stream: Any = import_module(module).open(stored) if module else stored
            start = stream.read(LINE_ENDING_BYTES)
            stream.seek(0)
            ends_lines_with_cr = b"\r" in start[:-2] and b"\n" not in start
            if self.encoding or ends_lines_with_cr:
                stream = io.TextIOWrapper(stream, self.encoding or "utf-8")
            with stream:
                yield stream, stored


class _ShortReads(io.BufferedReader):
    """A file whose position tells how much has been unpacked, even by a reader that asks for a lot at a time."""

    def readinto(self, buffer: Any) -> int:
        return super().readinto(memoryview(buffer)[:PACKED_READ_BYTES])


def _in_utf8(*parts: Any) -> bytes:
    return b"".join(part.encode() if isinstance(part, str) else part for part in parts)
