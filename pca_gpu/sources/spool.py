"""Copies of a stream, for solvers that need its columns or a second look."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain

import numpy as np
from scipy.sparse import csr_array, vstack

from pca_gpu.core.arrays import to_dense, to_host, unpacked
from pca_gpu.core.blocks import Block
from pca_gpu.sources.base import ColumnReadable, Rereadable, Source
from pca_gpu.sources.memory.array import ArraySource, MemmapSource, SparseSource
from pca_gpu.sources.wrappers import Resumed


@contextmanager
def spooled(source: Source, max_rows: int) -> Iterator[ColumnReadable]:
    """Dense rows go to a temporary file that has no name and vanishes with the process; sparse ones stay in memory."""
    with ExitStack() as files:
        copy: ColumnReadable
        if source.density is not None:
            blocks = [csr_array(to_host(block.values), copy=True) for block in source.blocks(max_rows)]
            copy = SparseSource(vstack(blocks or [csr_array((0, source.n_features))], format="csr"))
        else:
            copy = _written((to_dense(to_host(block.values)) for block in source.blocks(max_rows)), source, files)
        copy.locate = source.locate  # type: ignore[method-assign]
        yield copy


def _written(arrays: Iterable[np.ndarray], source: Source, files: ExitStack) -> ColumnReadable:
    """The arrays in one file, each in its own dtype. If they turn out to differ, a second file has them in one."""
    file = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    written = []
    n_rows = 0
    for array in arrays:
        written.append((array.dtype, file.tell(), array.shape))
        file.write(np.ascontiguousarray(array).data)
        n_rows += len(array)
    file.flush()
    if not n_rows:
        return ArraySource(np.empty((0, source.n_features)))
    dtypes = {dtype for dtype, _, _ in written}
    if len(dtypes) == 1:
        return MemmapSource(np.memmap(file, dtypes.pop(), "r", shape=(n_rows, source.n_features)))
    common = np.result_type(*dtypes)
    widened = (np.memmap(file, dtype, "r", offset, shape).astype(common) for dtype, offset, shape in written)
    return _written(widened, source, files)


def looked_ahead(stream: Source, max_rows: int) -> Source:
    """A stream with up to a square of its first rows held in memory. If that was all, it has a known length."""
    head = []
    blocks = stream.blocks(max_rows)
    for block in blocks:
        head.append(Block(unpacked(block.values).copy(), block.start))
        if block.rows.stop >= stream.n_features:
            return Resumed(stream, chain(head, blocks))
    held = _Held(stream, head)
    held.n_rows = sum(map(len, head))
    return held


class _Held(Resumed, Rereadable):
    """A stream all of whose blocks are held."""
