"""The one dense matrix in memory that every library is given."""

from dataclasses import dataclass, field

import numpy as np
from scipy.fft import dct

from pca_gpu._util.memory import format_bytes
from pca_gpu.core.arrays import float_dtype, to_dense, to_host
from pca_gpu.sources.base import Source

# The matrix, and beside it scikit-learn's centred copy, LAPACK's copy, the singular vectors and a workspace.
COPIES = 6
BLOCK_CELLS = 1 << 20  # read or generated at a time
GENERATED_ROWS = 200_000
GENERATED_FEATURES = 256


@dataclass
class Rows:
    values: np.ndarray
    notes: list[str] = field(default_factory=list)  # how they differ from what was asked for


def generated(n_rows: int, n_features: int, memory: int) -> Rows:
    """Correlated Gaussian float32 columns, whose i-th eigenvalue is about 1 / i, with means near 1."""
    dtype = np.dtype(np.float32)
    room = _rows_that_fit(n_features, dtype, memory)
    rng = np.random.default_rng(0)
    deviations = np.arange(1, n_features + 1) ** -0.5
    values = np.empty((min(n_rows, room), n_features), dtype)
    step = max(1, BLOCK_CELLS // n_features)
    for first in range(0, len(values), step):
        block = values[first : first + step]
        # The cosine transform is a rotation that needs no d x d matrix.
        block[...] = dct(rng.standard_normal(block.shape) * deviations, norm="ortho") + 1
    return Rows(values, [_memory_note(room, memory)] if room < n_rows else [])


def first_rows(source: Source, most_rows: int | None, memory: int) -> Rows:
    """The first complete rows, as floats, since the other libraries take no missing values."""
    dtype = float_dtype(source.dtype)
    room = _rows_that_fit(source.n_features, dtype, memory)
    limit = min(room, most_rows or room)
    parts = [np.empty((0, source.n_features), dtype)]
    n_taken = n_incomplete = 0
    for block in source.blocks(max(1, BLOCK_CELLS // source.n_features)):
        values = to_dense(to_host(block.values))
        is_complete = np.isfinite(values).all(axis=1)
        parts.append(values[is_complete].astype(dtype, copy=False))
        n_taken += len(parts[-1])
        n_incomplete += len(block) - len(parts[-1])
        if n_taken > limit:
            break

    notes = []
    if n_taken > limit:
        notes.append(_memory_note(room, memory) if limit == room else f"Only the first {limit:,} rows are used.")
    if n_incomplete:
        notes.append(f"Of the rows read, those with missing or infinite values are left out: {n_incomplete:,}.")
    if source.density is not None:
        notes.append("The sparse input is made dense for every library.")
    if source.dtype != dtype:
        notes.append(f"The {source.dtype} input is converted to {dtype} for every library.")
    return Rows(np.ascontiguousarray(np.concatenate(parts)[:limit]), notes)


def _rows_that_fit(n_features: int, dtype: np.dtype, memory: int) -> int:
    room = memory // (COPIES * n_features * dtype.itemsize)
    if room < 2:
        raise MemoryError(f"{format_bytes(memory)} is too little for two rows and their copies. Raise memory_limit.")
    return room


def _memory_note(room: int, memory: int) -> str:
    return (
        f"Only the first {room:,} rows are used: no more fit in {format_bytes(memory)} beside the copies that the "
        "libraries make. For more, raise --memory-limit."
    )
