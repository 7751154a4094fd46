"""Noticing that an input has changed since it was opened, or from one pass to the next."""

import os
import platform
import zlib
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from pca_gpu._util.paths import RemotePath, as_they_are_now, for_each, is_remote
from pca_gpu._util.stores import REQUESTS_AT_ONCE, SMALL_OBJECT_BYTES, in_background
from pca_gpu.core.arrays import Array, Block

HEAD_BYTES = 4096  # catches a new header even within one tick of a file system's clock
SUM_TOLERANCE = 1e-6  # a query may add up float32 numbers in another order each time it runs


class Stamp(NamedTuple):
    """What a file, or a store that is a folder, looked like at one moment."""

    path: Path
    size: int
    checksum: int  # of a file's first bytes, or of the names and sizes of a folder's files
    modified: int
    machine: str

    @classmethod
    def of(cls, path: Any) -> "Stamp":
        """The stamp of a path now or, for an object, as its store first saw it."""
        if isinstance(path, RemotePath):
            version = path.store.version(path.key)
            return cls(cast(Path, path), path.stat().st_size, zlib.crc32(version.encode()), 0, "")
        if not path.is_dir():
            with path.open("rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                checksum = zlib.crc32(file.read(HEAD_BYTES))
            return cls(path, status.st_size, checksum, status.st_mtime_ns, platform.node())
        size = checksum = modified = 0  # sums, so that the order of the files does not matter
        for folder, _, names in os.walk(path):
            for name in names:
                status = os.stat(os.path.join(folder, name))
                size += status.st_size
                checksum += zlib.crc32(os.fsencode(f"{folder}/{name}:{status.st_size}"))
                modified += status.st_mtime_ns
        return cls(path, size, checksum, modified, platform.node())

    def matches(self, other: "Stamp") -> bool:
        # A worker of a cluster may have its own copy of the file, made at another time.
        is_same_age = self.modified == other.modified or self.machine != other.machine
        return is_same_age and self.size == other.size and self.checksum == other.checksum


class Stamps(dict[Path, Stamp]):
    """Files as they were when they were opened. A Zarr store's stamp may cover only the array that is read."""

    @classmethod
    def of(cls, paths: Iterable[Path]) -> "Stamps":
        return cls({stamp.path: stamp for stamp in for_each(Stamp.of, list(paths))})

    def only(self, paths: Iterable[Path]) -> "Stamps":
        return Stamps({path: self[path] for path in paths if path in self})

    def check(self) -> None:
        now = dict(zip(self, as_they_are_now([stamp.path for stamp in self.values()]), strict=True))
        for_each(lambda path: self._check(path, now[path]), list(self))

    def _check(self, path: Path, now: Path) -> None:
        try:
            is_same = self[path].matches(Stamp.of(now))
        except FileNotFoundError:
            raise FileNotFoundError(f"{path} has been moved or deleted since it was opened.") from None
        if not is_same:
            raise changed(path)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Check before and after reading rows."""
        # Asking a store takes a while, and the check afterwards finds any earlier change too.
        self.only(path for path in self if not is_remote(path)).check()
        with self.checked_on_error():
            yield
        self.check()

    @contextmanager
    def checked_on_error(self) -> Iterator[None]:
        """Report a change in place of whatever error it led to. This is enough for headers, as each pass checks too."""
        try:
            yield
        except Exception:
            self.check()
            raise


class Downloads:
    """Small objects that are read one at a time, in order. The next ones are fetched, and checked, meanwhile."""

    def __init__(self, stamps: Stamps) -> None:
        self._stamps = [stamp for path, stamp in stamps.items() if is_remote(path) and stamp.size <= SMALL_OBJECT_BYTES]
        self._numbers = {stamp.path: number for number, stamp in enumerate(self._stamps)}
        self._started: dict[Path, Future[bytes]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker of a cluster reads only the shard that it is sent."""
        return Downloads, (Stamps(),)

    def of(self, stamps: Stamps, room: float) -> AbstractContextManager[None]:
        """The context in which to read a shard that has these stamps. Up to `room` bytes are fetched ahead."""
        path: Any = next(iter(stamps), None)
        if len(stamps) != 1 or path not in self._numbers or stamps[path].size > room:
            return stamps.unchanged()
        first = self._numbers[path]
        for stamp in self._stamps[first : first + REQUESTS_AT_ONCE]:
            room -= stamp.size
            if room >= 0 and stamp.path not in self._started:
                self._started[stamp.path] = in_background(partial(_checked_bytes, stamp))
        return path.served_from(self._started.pop(path).result())


def _checked_bytes(stamp: Stamp) -> bytes:
    with Stamps({stamp.path: stamp}).unchanged():
        return stamp.path.read_bytes()


class SameEachPass:
    """The check on a query, whose files are unknown: every pass must give the rows of the first, in any order."""

    def __init__(self) -> None:
        self._first: tuple[int, np.ndarray | float] | None = None

    def checked(self, blocks: Iterable[Block]) -> Generator[Block, None, None]:
        n_rows = 0
        sums = np.zeros(1)
        try:
            for block in blocks:
                n_rows += len(block)
                sums = sums + _absolute_sums(block.values)
                yield block
        except Exception as error:
            if self._first is None or isinstance(error, MemoryError):
                raise
            # polars remembers the layout of a Parquet file, and takes one that was written anew to be damaged.
            raise _unrepeatable(f"reading it now raises {type(error).__name__}") from error
        self.compare(n_rows, sums)

    def compare(self, n_rows: int, sums: np.ndarray | float = 0.0) -> None:
        self._first = self._first or (n_rows, sums)
        first_rows, first_sums = self._first
        if n_rows != first_rows:
            raise _unrepeatable(f"it now gives {n_rows} rows, not {first_rows}")
        if not np.allclose(sums, first_sums, rtol=SUM_TOLERANCE, atol=0):
            raise _unrepeatable("it now gives other values")


def _unrepeatable(symptom: str) -> ValueError:
    return ValueError(
        f"The lazy input has changed since it was first read: {symptom}. Wait until nothing writes to its files and "
        "make it anew, with a seed for any random step. Or save its rows to a file, and pass that."
    )


def _absolute_sums(values: Array) -> Array:
    sizes = np.abs(values)
    with np.errstate(over="ignore"):
        sums = sizes.sum(axis=0, dtype=np.float64)
        return np.nansum(sizes, axis=0, dtype=np.float64) if np.isnan(sums).any() else sums


def changed(what: object) -> ValueError:
    return ValueError(f"{what} has changed since it was opened. Wait until nothing writes to it, and open it again.")
