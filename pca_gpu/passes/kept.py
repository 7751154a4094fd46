"""Rows that are copied to the GPU once, for several passes."""

from collections.abc import Iterator

from pca_gpu.core.blocks import Block
from pca_gpu.passes.rows import Rows
from pca_gpu.sources.base import ColumnReadable, InMemory, Rereadable
from pca_gpu.sources.wrappers import Wrapper


class KeptRows(Wrapper, Rereadable):
    """A copy of a source of known length, on the device of its back end. The steps have yet to run."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows.source)
        assert self.n_rows is not None
        self.device = rows.backend.name
        self.bytes_per_second = float("inf")
        if isinstance(rows.source, ColumnReadable) and rows.source.prefers_columns:
            columns = rows.stored_column_blocks(max(1, rows.block_rows() * self.n_features // self.n_rows))
            (transposed,) = rows.backend.keep(columns, self.n_features, self.dtype, dense=True)
            self._blocks = [Block(transposed.values.T)]
        else:
            blocks = rows.stored_blocks(rows.block_rows())
            self._blocks = rows.backend.keep(blocks, self.n_rows, self.dtype, dense=self.density is None)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for block in self._blocks:
            yield from block.pieces(max_rows)


class KeptMatrix(KeptRows, InMemory):
    """A copy of a dense source, which is one array."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        self.matrix = self._blocks[0].values


def kept_on_device(rows: Rows) -> KeptRows:
    return KeptMatrix(rows) if rows.source.density is None else KeptRows(rows)
