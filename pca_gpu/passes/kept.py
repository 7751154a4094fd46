"""Rows that are copied to the GPU once, for several passes."""

from collections.abc import Iterator

from pca_gpu.backends.base import Backend
from pca_gpu.core.blocks import Block
from pca_gpu.sources.abilities import InMemory, Rereadable
from pca_gpu.sources.base import Source


class KeptRows(Rereadable):
    """A copy of a source of known length, on a back end's device."""

    def __init__(self, original: Source, blocks: Iterator[Block], backend: Backend) -> None:
        assert original.n_rows is not None
        self._original = original
        self.n_rows = original.n_rows
        self.n_features = original.n_features
        self.dtype = original.dtype
        self.density = original.density
        self.device = backend.name
        self._blocks = backend.keep(blocks, self.n_rows, self.dtype, dense=self.density is None)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for block in self._blocks:
            yield from block.pieces(max_rows)

    def locate(self, row: int, column: int) -> str:
        return self._original.locate(row, column)


class KeptMatrix(KeptRows, InMemory):
    """A copy of a dense source, which is one array."""

    def __init__(self, original: Source, blocks: Iterator[Block], backend: Backend) -> None:
        super().__init__(original, blocks, backend)
        self.matrix = self._blocks[0].values
