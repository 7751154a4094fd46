"""Copies of a stream, for solvers that need its columns or a second look."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain

import numpy as np
from scipy.sparse import csr_array, vstack

from pca_gpu.core.arrays import to_dense, to_host, unpacked
from pca_gpu.core.blocks import Block
from pca_gpu.sources.array import ArraySource, MemmapSource
from pca_gpu.sources.base import Source
from pca_gpu.sources.sparse import SparseSource


@contextmanager
def spooled(source: Source, max_rows: int) -> Iterator[Source]:
    """Dense rows go to a temporary file that has no name and vanishes with the process; sparse ones stay in memory."""
    with ExitStack() as files:
        copy: Source
        if source.density is not None:
            blocks = [csr_array(to_host(block.values), copy=True) for block in source.blocks(max_rows)]
            copy = SparseSource(vstack(blocks or [csr_array((0, source.n_features))], format="csr"))
        else:
            copy = _written((to_dense(to_host(block.values)) for block in source.blocks(max_rows)), source, files)
        copy.locate = source.locate  # type: ignore[method-assign]
        yield copy


def _written(arrays: Iterable[np.ndarray], source: Source, files: ExitStack) -> Source:
    """The arrays in one file, each in its own dtype. If they turn out to differ, a second file has them in one."""
    file = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    layout = []
    for array in arrays:
        layout.append((array.dtype, file.tell(), array.shape))
        file.write(np.ascontiguousarray(array).data)
    file.flush()
    dtypes, shape = {dtype for dtype, _, _ in layout}, (sum(shape[0] for *_, shape in layout), source.n_features)
    if not shape[0]:
        return ArraySource(np.empty(shape))
    if len(dtypes) == 1:
        return MemmapSource(np.memmap(file, dtypes.pop(), "r", shape=shape))
    common = np.result_type(*dtypes)
    return _written((np.memmap(file, dtype, "r", at, size).astype(common) for dtype, at, size in layout), source, files)


class LookedAhead(Source):
    """A stream with up to a square of its first rows held in memory. If that was all, it has a known length."""

    def __init__(self, stream: Source, max_rows: int) -> None:
        self._stream, self.n_features, self.feature_names = stream, stream.n_features, stream.feature_names
        self.density, self.device = stream.density, stream.device
        self._head: list[Block] = []
        self._rest = stream.blocks(max_rows)
        for block in self._rest:
            self._head.append(Block(unpacked(block.values).copy(), block.start))
            if block.rows.stop >= self.n_features:
                self.rereadable = False
                return
        self.n_rows = sum(map(len, self._head))

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self._stream.dtype

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for block in chain(self._head, self._rest):
            yield from block.pieces(max_rows)
