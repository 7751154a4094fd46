"""Copies of a stream, for solvers that need its columns or a second look."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import numpy as np
from scipy.sparse import csr_array, vstack

from pca_gpu.arrays import to_dense, to_host
from pca_gpu.blocks import Block
from pca_gpu.sources.array import ArraySource, MemmapSource
from pca_gpu.sources.base import Source
from pca_gpu.sources.sparse import SparseSource


@contextmanager
def spooled(source: Source, max_rows: int) -> Iterator[Source]:
    """Dense rows go to a temporary file that has no name and vanishes with the process; sparse ones stay in memory."""
    with tempfile.TemporaryFile() as file:
        copy: Source
        if source.density is not None:
            blocks = [csr_array(block.values, copy=True) for block in source.blocks(max_rows)]
            copy = SparseSource(vstack([csr_array((0, source.n_features), dtype=source.dtype), *blocks], format="csr"))
        else:
            # Later blocks may hold fractions or gaps that an integer first block did not.
            dtype, n_rows = source.dtype if source.dtype.kind == "f" else np.dtype(np.float64), 0
            for block in source.blocks(max_rows):
                if block.values.dtype.kind == "f" and block.values.dtype.itemsize > dtype.itemsize:
                    raise ValueError(f"A block is {block.values.dtype}, but the first was {dtype}. Give all one dtype.")
                file.write(np.ascontiguousarray(to_dense(to_host(block.values)), dtype).data)
                n_rows += len(block)
            file.flush()
            shape = (n_rows, source.n_features)
            copy = MemmapSource(np.memmap(file, dtype, "r", shape=shape)) if n_rows else ArraySource(np.empty(shape))
        copy.locate = source.locate  # type: ignore[method-assign]
        yield copy


class LookedAhead(Source):
    """A stream with up to a square of its first rows held in memory. If that was all, it has a known length."""

    def __init__(self, stream: Source, max_rows: int) -> None:
        self.n_features, self.dtype = stream.n_features, stream.dtype
        self.density, self.device = stream.density, stream.device
        self._head: list[Block] = []
        self._rest = stream.blocks(max_rows)
        for block in self._rest:
            self._head.append(Block(block.values.copy(), block.start))
            if block.rows.stop >= self.n_features:
                self.rereadable = False
                return
        self.n_rows = sum(map(len, self._head))

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for block in chain(self._head, self._rest):
            yield from block.pieces(max_rows)
