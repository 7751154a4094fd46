"""Copies of a stream, for solvers that need its columns or a second look."""

import tempfile
from collections.abc import Iterable
from itertools import chain

import numpy as np
from scipy.sparse import csr_array, vstack

from pca_gpu.core.arrays import Block, to_dense, to_host, unpacked
from pca_gpu.sources.base import ColumnReadable, Rereadable, Source
from pca_gpu.sources.memory.array import SparseSource, numpy_source
from pca_gpu.sources.wrappers import Resumed


def spool(source: Source, max_rows: int) -> ColumnReadable:
    """A copy of the source. Dense rows go to disk, and sparse ones stay in memory."""
    blocks = (to_host(block.values) for block in source.blocks(max_rows))
    copy: ColumnReadable
    if source.density is None:
        copy = numpy_source(on_disk(map(to_dense, blocks), source.n_features))
    else:
        parts = [csr_array(values, copy=True) for values in blocks]
        copy = SparseSource(vstack(parts or [csr_array((0, source.n_features))], format="csr"))
    copy.locate = source.locate  # type: ignore[method-assign]
    return copy


def on_disk(arrays: Iterable[np.ndarray], n_columns: int) -> np.ndarray:
    """The rows of all the arrays, mapped from a temporary file that has no name and lasts as long as the map."""
    with tempfile.TemporaryFile() as file:
        written = []
        for array in arrays:
            written.append((array.dtype, file.tell(), array.shape))
            file.write(np.ascontiguousarray(array).data)
        file.flush()
        if not file.tell():
            return np.empty((0, n_columns))
        dtypes = {dtype for dtype, _, _ in written}
        if len(dtypes) == 1:
            return np.memmap(file, dtypes.pop(), "r").reshape(-1, n_columns)
        # The dtypes have turned out to differ, so a second file has them in one.
        parts = (np.memmap(file, dtype, "r", offset, shape) for dtype, offset, shape in written)
        return on_disk((part.astype(np.result_type(*dtypes)) for part in parts), n_columns)


def looked_ahead(stream: Source, max_rows: int) -> Source:
    """A stream with up to a square of its first rows held in memory. If that was all, it has a known length."""
    head = []
    blocks = stream.blocks(max_rows)
    for block in blocks:
        head.append(Block(unpacked(block.values).copy(), block.start))
        if block.rows.stop >= stream.n_features:
            return Resumed(stream, chain(head, blocks))
    whole = _WholeStream(stream, head)
    whole.n_rows = sum(map(len, head))
    return whole


class _WholeStream(Resumed, Rereadable):
    """A stream all of whose blocks are held."""
