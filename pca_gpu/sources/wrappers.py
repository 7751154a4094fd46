"""Sources whose blocks are made from another's."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse

from pca_gpu.core.arrays import Array, Block
from pca_gpu.sources.base import Rereadable, Source
from pca_gpu.sources.memory.array import ArraySource, canonical


class Wrapper(Source):
    """A source with the facts of `inner` and with none of its abilities, so that nothing can read around `blocks`.

    A subclass corrects the facts that it changes, and inherits and implements the abilities that it keeps.
    """

    def __init__(self, inner: Source) -> None:
        self._inner = inner
        self.n_features = inner.n_features
        self.dtype = inner.dtype
        self.n_rows = inner.n_rows
        self.feature_names = inner.feature_names
        self.density = inner.density
        self.device = inner.device
        self.given_gpu = inner.given_gpu
        self.bytes_per_second = inner.bytes_per_second
        self.columns = inner.columns
        self.origin = inner.origin
        self.owner = inner.owner
        self.grid = inner.grid
        self.sample_grid = inner.sample_grid
        self.mapper = inner.mapper

    @property
    def expected_rows(self) -> int | None:
        return self._inner.expected_rows if self.n_rows is None else self.n_rows

    def locate(self, row: int, column: int) -> str:
        return self._inner.locate(row, column)


class SameRows(Wrapper, Rereadable):
    """The blocks and samples of `inner`, without its other abilities."""

    _inner: Rereadable

    def __init__(self, inner: Source) -> None:
        assert isinstance(inner, Rereadable)
        super().__init__(inner)
        self.sample_seconds = inner.sample_seconds

    def blocks(self, max_rows: int) -> Iterator[Block]:
        return self._inner.blocks(max_rows)

    def sample(self, n_rows: int) -> Array:
        return self._inner.sample(n_rows)


class Resumed(Wrapper):
    """An input that someone else has started to read, with the blocks that they hand on. It can be read only once."""

    def __init__(self, inner: Source, blocks: Iterable[Block]) -> None:
        super().__init__(inner)
        self._blocks = blocks

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for block in self._blocks:
            self.dtype = self._inner.dtype  # which widens as a stream is read
            yield from block.pieces(max_rows)


class Selected(Wrapper, Rereadable):
    """Some of the columns, taken from each block as it is read."""

    def __init__(self, inner: Rereadable, places: NDArray[np.intp]) -> None:
        super().__init__(inner)
        self._places = places
        self.n_features = len(places)
        self.feature_names = inner.feature_names and tuple(inner.feature_names[place] for place in places)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for block in self._inner.blocks(max_rows):
            values = block.values[:, self._places]
            yield replace(block, values=canonical(values) if issparse(values) else values)

    def locate(self, row: int, column: int) -> str:
        return Source.locate(self, row, column)


class Partition(SameRows):
    """Consecutive rows of a larger input. Its blocks count rows from 0, and `locate` counts them in the whole."""

    def __init__(self, inner: Source, first_row: int, locate: Callable[[int, int], str]) -> None:
        super().__init__(inner)
        self.first_row = first_row
        self._locate = locate

    @classmethod
    def of_block(cls, whole: Source, block: Block) -> "Partition":
        partition = cls(ArraySource(block.values), first_row(whole) + block.start, whole.locate)
        partition.density = whole.density
        return partition

    def locate(self, row: int, column: int) -> str:
        return self._locate(row, column)


def first_row(source: Source) -> int:
    """Where a source starts in the whole input."""
    return source.first_row if isinstance(source, Partition) else 0
