"""A growing copy of rows that came in batches: in memory up to a limit, and on disk past it."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from threading import Lock
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse, vstack

from pca_gpu._util.memory import format_bytes
from pca_gpu.core.arrays import Array, Block, Matrix, to_dense
from pca_gpu.sources.base import ColumnReadable
from pca_gpu.sources.memory.array import canonical, density_of
from pca_gpu.sources.runs import in_groups, in_one_run

MOST_MAPS = 64  # that are open at once; each takes one of the process's file handles, and a sparse chunk three


def _not_written(reason: object) -> OSError:
    return OSError(
        f"The rows that partial_fit keeps cannot be written to {tempfile.gettempdir()} ({reason}). "
        "Set TMPDIR to a folder with more room, or raise memory_limit."
    )


class _File:
    """A temporary file that only grows, so copies of a model can share it. It has no name, so it cannot be left."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock = Lock()  # for the file's position
        weakref.finalize(self, self._file.close)

    def append(self, array: Array) -> "OnDisk | Array":
        if not array.size:  # nothing can be mapped
            return array.copy()
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            try:
                np.ascontiguousarray(array).tofile(self._file)
            except OSError as error:
                raise _not_written(error) from error
        return OnDisk(self, offset, array.shape, array.dtype)

    def mapped(self, stored: "OnDisk") -> Array:
        with self._lock:
            return np.memmap(self._file, stored.dtype, "r", stored.offset, stored.shape)


@dataclass(frozen=True)
class OnDisk:
    """An array that `np.asarray` maps. The map lasts only while it is used, and so do its pages and its file handle."""

    file: _File
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.file.mapped(self), dtype, copy=copy)


@dataclass(frozen=True)
class RowChunk:
    """Some rows, as one dense array or as the three of a CSR matrix. Each is a NumPy array or `OnDisk`."""

    arrays: tuple[Any, ...]
    shape: tuple[int, int]

    @classmethod
    def of(cls, rows: Matrix) -> "RowChunk":
        return cls((rows.data, rows.indices, rows.indptr) if issparse(rows) else (rows,), rows.shape)

    @property
    def is_sparse(self) -> bool:
        return len(self.arrays) > 1

    @property
    def rows(self) -> Matrix:
        arrays = tuple(map(np.asarray, self.arrays))
        return csr_array(arrays, self.shape) if self.is_sparse else arrays[0]

    def moved(self, move: Callable[[Array], Any]) -> "RowChunk":
        return replace(self, arrays=tuple(map(move, self.arrays)))


@dataclass(frozen=True, eq=False)
class HeldRows:
    """The rows that `partial_fit` keeps. Adding rows gives a new object, and leaves this one as it is."""

    n_features: int
    room: int  # the bytes that may be in memory
    chunks: tuple[RowChunk, ...] = ()
    n_rows: int = 0
    bytes_in_memory: int = 0
    file: _File | None = None

    def extended(self, matrices: Iterable[Matrix]) -> "HeldRows":
        """These rows, and then a copy of the host `matrices`."""
        chunks = []
        bytes_in_memory = self.bytes_in_memory
        file = self._own_file()
        for chunk in map(RowChunk.of, matrices):
            n_bytes = sum(array.nbytes for array in chunk.arrays)
            if bytes_in_memory + n_bytes <= self.room:
                chunks.append(chunk.moved(np.array))
                bytes_in_memory += n_bytes
            else:
                file = file or _File()
                chunks.append(chunk.moved(file.append))
        n_rows = self.n_rows + sum(chunk.shape[0] for chunk in chunks)
        return HeldRows(self.n_features, self.room, (*self.chunks, *chunks), n_rows, bytes_in_memory, file)

    def on_disk(self) -> "HeldRows":
        """The same rows, with none of them in memory."""
        file = self._own_file() or _File()

        def stored(array: Any) -> Any:
            return array if isinstance(array, OnDisk) else file.append(array)

        chunks = tuple(chunk.moved(stored) for chunk in self.chunks)
        return replace(self, chunks=chunks, bytes_in_memory=0, file=file)

    def _own_file(self) -> _File | None:
        """A forked process must not write to its parent's file."""
        return self.file if self.file and self.file.process == os.getpid() else None

    def check_room(self, n_bytes: float) -> None:
        """Refuse `n_bytes` more if they would fill the disk."""
        past_memory = min(n_bytes, self.bytes_in_memory + n_bytes - self.room)
        if past_memory > 0 and past_memory > (free := shutil.disk_usage(tempfile.gettempdir()).free):
            raise _not_written(f"they need {format_bytes(past_memory)}, and {format_bytes(free)} is free")

    def matrices(self) -> Iterator[Matrix]:
        return (chunk.rows for chunk in self.chunks)


class HeldSource(ColumnReadable):
    """Held rows as one input, in the widest of their dtypes. It is sparse if all of them are."""

    def __init__(self, held: HeldRows) -> None:
        self._held = held
        self.n_rows = held.n_rows
        self.n_features = held.n_features
        entries = [chunk.arrays[0] for chunk in held.chunks]
        self.dtype = np.result_type(*{array.dtype for array in entries} or {np.float64})
        if entries and all(chunk.is_sparse for chunk in held.chunks):
            self.density = density_of(sum(array.shape[0] for array in entries), (self.n_rows, self.n_features))

    def blocks(self, max_rows: int) -> Iterator[Block]:
        # Short batches go together, since each block costs a pass something for every one of its many columns.
        pieces = (piece.values for rows in self._held.matrices() for piece in Block(rows).pieces(max_rows))
        groups = in_groups(pieces, lambda rows: max(rows.shape[0], max_rows / MOST_MAPS), max_rows)
        return in_one_run(Block(self._joined(parts)) for parts in groups)

    def column_blocks(self, max_columns: int) -> Iterator[Block]:
        for start in range(0, self.n_features, max_columns):
            columns = slice(start, min(start + max_columns, self.n_features))
            if self.density is not None:
                yield Block(canonical(self._joined([rows[:, columns] for rows in self._held.matrices()]).T), start)
                continue
            values = np.empty((self.n_rows, columns.stop - start), self.dtype)
            for part in in_one_run(Block(rows[:, columns]) for rows in self._held.matrices()):
                values[part.rows] = to_dense(part.values)
            yield Block(values.T, start)

    def _joined(self, parts: list[Matrix]) -> Matrix:
        if self.density is not None:
            return vstack(parts, format="csr", dtype=self.dtype)
        if len(parts) == 1:
            return to_dense(parts[0]).astype(self.dtype, copy=False)
        return np.concatenate([to_dense(part) for part in parts], dtype=self.dtype)
