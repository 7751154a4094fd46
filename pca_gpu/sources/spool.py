"""A copy of a stream, for solvers that need its columns or a second look."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from scipy.sparse import csr_array, vstack

from pca_gpu.arrays import to_dense, to_host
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
