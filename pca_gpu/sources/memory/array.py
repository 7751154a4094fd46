"""Arrays that are whole in host or GPU memory: dense, mapped from a file, sparse or masked."""

import math
import mmap
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from pca_gpu.core.arrays import Array, Block, Matrix, device_of, float_dtype, to_dense, to_host
from pca_gpu.sources.base import ColumnReadable, InMemory, Origin, Owner, Rereadable, Source
from pca_gpu.sources.changes import changed
from pca_gpu.sources.wide_integers import unrounded, wide_columns

MAPPED_RUNS = 16  # in a sample of a mapped file
FILLED_CELLS = 2**21  # copied at a time, to put NaN in the gaps


def check_matrix(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse what is not a 2-D array of real numbers."""
    if dtype.kind == "c":
        raise ValueError("Complex data not supported. Pass np.hstack([X.real, X.imag]), or np.abs(X).")
    if dtype.kind not in "biuf":
        raise ValueError(f"PCA needs numbers, but the data has dtype {dtype}. Pass only numeric columns.")
    if len(shape) < 2:
        raise ValueError(
            f"Expected 2D array, got {len(shape)}D array instead. Reshape your data with X.reshape(-1, 1) "
            "if it has a single feature, or X.reshape(1, -1) if it is a single sample."
        )
    if len(shape) > 2:
        raise ValueError(
            f"Expected 2D array, got shape {shape}. Pass pca_gpu.read(X, sample_dims=0) if each item, such as an "
            f"image, is one sample, or read(X, sample_dims={tuple(range(len(shape) - 1))}) or "
            f"X.reshape(-1, {shape[-1]}) if the last axis holds the features."
        )
    if shape[1] == 0:
        raise ValueError(f"Found array with 0 feature(s) (shape={shape}) while a minimum of 1 is required.")


def numpy_source(array: np.ndarray) -> "ArraySource":
    if memmap_behind(array) is not None:
        return MemmapSource(array)
    array = np.asarray(array)
    if array.dtype == object and array.ndim == 1 and len(array) and np.ndim(array[0]) == 1:
        array = np.stack(list(array))  # a column of vectors, as pandas holds embeddings
    return ArraySource(array.astype(np.float64) if array.dtype == object else array)


def spread_rows(matrix: Matrix, n_rows: int) -> Array:
    """At most `n_rows` evenly spread rows, as a dense host array."""
    stride = max(1, matrix.shape[0] // n_rows)
    return to_dense(to_host(matrix[::stride][:n_rows]))


class ArraySource(InMemory):
    """A matrix whose blocks are views of it."""

    def __init__(self, matrix: Matrix, owner: Owner = Source.owner) -> None:
        check_matrix(matrix.shape, matrix.dtype)
        self.matrix = matrix
        self.n_rows, self.n_features = matrix.shape
        self.dtype = matrix.dtype
        self.device = device_of(matrix)
        self.owner = owner

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return self.owner.lend(Block(self.matrix).pieces(max_rows))

    def sample(self, n_rows: int) -> Array:
        return spread_rows(self.matrix, n_rows)


def memmap_behind(array: object) -> np.memmap | None:
    """The mapped file that an array is, or is a view of."""
    found = None
    while isinstance(array, np.ndarray):
        found = array if isinstance(array, np.memmap) else found
        array = array.base
    return found if isinstance(array, mmap.mmap) else None


class MappedFile:
    """The file behind a view. Pages are handed back after each block, so the process does not grow to its size."""

    def __init__(self, view: np.ndarray) -> None:
        mapped = memmap_behind(view)
        assert mapped is not None
        self.origin = Origin(paths=(Path(mapped.filename),) if mapped.filename else ())
        self._pages: Any = mapped.base
        self._end = mapped.offset + mapped.nbytes
        self._is_private = mapped.mode == "c"  # the caller's changes are nowhere but in its pages
        self._check_length()

    def one_at_a_time(self, blocks: Iterator[Block]) -> Iterator[Block]:
        self._check_length()
        for block in blocks:
            yield block
            if not self._is_private and hasattr(mmap, "MADV_DONTNEED"):
                self._pages.madvise(mmap.MADV_DONTNEED)
            self._check_length()

    def _check_length(self) -> None:
        """Touching a page past the end of the file would kill the process."""
        if self._pages.size() < self._end:
            raise changed(self.origin.paths[0] if self.origin.paths else "The mapped file")


class MemmapSource(ArraySource):
    """A view of a mapped file."""

    def __init__(self, view: np.ndarray) -> None:
        file = MappedFile(view)
        super().__init__(np.asarray(view), Owner(lend=file.one_at_a_time))
        self.origin = file.origin

    def sample(self, n_rows: int) -> Array:
        # Touching one row maps many pages around it, so read a few runs and let each go.
        blocks = self.blocks(max(1, math.ceil(self.n_rows / MAPPED_RUNS)))
        return np.concatenate([block.values[: math.ceil(n_rows / MAPPED_RUNS)].copy() for block in blocks])


def canonical(rows: Matrix) -> Matrix:
    """CSR with sorted, distinct indices. The input is shared if it has them, and never changed."""
    rows = csr_array(rows)
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


def density_of(n_stored: int, shape: tuple[int, int]) -> float:
    return n_stored / max(1, shape[0] * shape[1])


class SparseSource(ColumnReadable):
    """A SciPy sparse matrix. Any format other than canonical CSR is converted once, when first read."""

    def __init__(self, matrix: Any, owner: Owner = Source.owner) -> None:
        check_matrix(matrix.shape, matrix.dtype)
        self._matrix = matrix
        self.n_rows, self.n_features = matrix.shape
        self.dtype = matrix.dtype
        self.density = density_of(matrix.nnz, matrix.shape)
        self.owner = owner

    @cached_property
    def _rows(self) -> Matrix:
        return canonical(self._matrix)

    @cached_property
    def _columns(self) -> Matrix:
        return canonical(self._matrix.T)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return Block(self._rows).pieces(max_rows)

    def column_blocks(self, max_columns: int) -> Iterator[Block]:
        return Block(self._columns).pieces(max_columns)

    def sample(self, n_rows: int) -> Array:
        return spread_rows(self._rows, n_rows)


def masked_source(masked: np.ma.MaskedArray) -> Source:
    unmasked = numpy_source(masked.data)
    return MaskedSource(masked, unmasked) if np.ma.is_masked(masked) else unmasked


class MaskedSource(Rereadable):
    """A masked array, with NaN in its masked cells."""

    def __init__(self, masked: np.ma.MaskedArray, unmasked: Source) -> None:
        self._masked = masked
        self.integer_columns = wide_columns(unmasked)
        self.n_rows, self.n_features = masked.shape
        self.dtype = float_dtype(unmasked.dtype)
        self.origin = unmasked.origin

    def blocks(self, max_rows: int) -> Iterator[Block]:
        step = min(max_rows, max(1, FILLED_CELLS // self.n_features))
        return unrounded(map(self._filled, Block(self._masked).pieces(step)), self, self.integer_columns)

    def _filled(self, block: Block) -> Block:
        return replace(block, values=np.asarray(block.values.astype(self.dtype).filled(np.nan)))
