"""Sources that differ from another in one respect."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse

from pca_gpu.core.arrays import Array
from pca_gpu.core.blocks import Block
from pca_gpu.sources.base import Source
from pca_gpu.sources.sparse import canonical


class Wrapped(Source):
    """Reads as `inner` does, until a subclass says otherwise."""

    def __init__(self, inner: Source) -> None:
        self.inner = inner
        vars(self).update({name: getattr(inner, name) for name in Source.__annotations__})

    @property
    def expected_rows(self) -> int | None:
        return self.inner.expected_rows

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return self.inner.blocks(max_rows)

    def column_blocks(self, max_columns: int) -> Iterator[Block]:
        return self.inner.column_blocks(max_columns)

    def sample(self, n_rows: int) -> Array:
        return self.inner.sample(n_rows)

    def locate(self, row: int, column: int) -> str:
        return self.inner.locate(row, column)

    def active(self) -> AbstractContextManager[object]:
        return self.inner.active()


class Selected(Wrapped):
    """Some of the columns, taken from each block as it is read."""

    def __init__(self, inner: Source, columns: NDArray[np.intp]) -> None:
        super().__init__(inner)
        self.columns, self.n_features, self.matrix = columns, len(columns), None
        self.feature_names = inner.feature_names and tuple(inner.feature_names[column] for column in columns)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for block in self.inner.blocks(max_rows):
            values = block.values[:, self.columns]
            yield replace(block, values=canonical(values) if issparse(values) else values)

    def sample(self, n_rows: int) -> Array:
        # From blocks, since a dense sample of all the columns may be far larger than one of these.
        return Source.sample(self, n_rows)

    def locate(self, row: int, column: int) -> str:
        return Source.locate(self, row, column)
