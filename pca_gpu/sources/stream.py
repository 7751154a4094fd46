"""Inputs that arrive as blocks: lists, iterators and generators of anything that `as_source` takes."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from itertools import chain
from typing import Any

import numpy as np
from scipy.sparse import issparse

from pca_gpu.core.arrays import Block, on_device
from pca_gpu.core.grid import Grid
from pca_gpu.sources.base import Alignable, Origin, Rereadable, Source, features_of, matched
from pca_gpu.sources.changes import changed
from pca_gpu.sources.runs import in_one_run, total_rows

JOINED_BYTES = 16 << 20  # of short blocks that are copied into one
Opener = Callable[[Any], Source]  # `as_source`, which opens each block


class _Batches(Alignable):
    """The rows of several sources in turn. The first says what they are like, and what kind the results are."""

    _owner_name = "the first block"  # of the grid that they are put on

    def __init__(self, first: Source) -> None:
        self.n_features = first.n_features
        self.dtype = first.dtype
        self.feature_names = first.feature_names
        self.density = first.density
        self.device = first.device
        self.owner = first.owner
        self.grid = first.grid

    @abstractmethod
    def _sources(self) -> Iterator[Source]: ...

    def aligned(self, features: Grid, owner: str) -> Source:
        source = copy(self) if isinstance(self, Rereadable) else self
        source.grid = features
        source._owner_name = owner
        return source

    def select(self, names: Sequence[str]) -> None:
        """Blocks that have names must have the right ones already."""

    def blocks(self, max_rows: int) -> Iterator[Block]:
        joined_rows = min(max_rows, max(1, JOINED_BYTES // (self.n_features * self.dtype.itemsize)))
        blocks = chain.from_iterable(self._checked(source).blocks(max_rows) for source in self._sources())
        yield from in_one_run(_joined(blocks, joined_rows))

    def _checked(self, source: Source) -> Source:
        own = features_of(self)
        if self.grid or source.feature_names != self.feature_names:
            source = matched(source, own, self._owner_name)
        given = features_of(source)
        if source.n_features != self.n_features:
            raise ValueError(f"A block has {source.n_features} columns, but the first had {self.n_features}.")
        if given.names_beside(own) != own.names_beside(given):
            raise ValueError("A block's column names differ from the first's. Select the same columns, in one order.")
        if self.grid and source.grid and not isinstance(source, Alignable):
            own.check_same(given)
        elif source.grid and (self.grid or source.grid.is_matrix):
            self.grid = source.grid  # which has any labels that the earlier blocks lacked
        self.dtype = np.result_type(self.dtype, source.dtype)  # the widest so far sets the accuracy to aim at
        return source


class Stream(_Batches):
    """An iterable of blocks. It is read once, since it may give other rows next time, as a shuffling loader does."""

    def __init__(self, items: Iterable[object], as_source: Opener) -> None:
        sources = (as_source(_checked_block(item)) for item in items)
        first = next(sources, None)
        if first is None:
            raise ValueError("The input gave no blocks. An iterator that was read before must be made anew.")
        super().__init__(first)
        self.origin = Origin(hides_files=True, is_logged=first.origin.is_logged)
        self._unread: Iterator[Source] | None = chain([first], sources)

    def _sources(self) -> Iterator[Source]:
        sources = self._unread
        if sources is None:
            raise ValueError("This iterator was read before. Make it anew.")
        self._unread = None
        return sources


class BlockList(_Batches, Rereadable):
    """A list or tuple of blocks."""

    def __init__(self, items: Sequence[object], as_source: Opener) -> None:
        sources = [as_source(_checked_block(item)) for item in items]
        super().__init__(sources[0])
        self._as_source = as_source
        # A source that watches its files is kept. Any other is made anew for each pass, as it may hold a copy.
        self._items = [source if _reads_files(source) else item for item, source in zip(items, sources, strict=True)]
        self._lengths = [source.n_rows for source in sources]
        self.n_rows = total_rows(self._lengths)
        self.dtype = np.result_type(*(source.dtype for source in sources))
        self.origin = Origin(
            paths=tuple(dict.fromkeys(path for source in sources for path in source.origin.paths)),
            hides_files=any(source.origin.hides_files for source in sources),
            is_logged=any(source.origin.is_logged for source in sources),
        )

    def _sources(self) -> Iterator[Source]:
        for number, item in enumerate(self._items):
            source = self._as_source(item)
            if source.n_rows != self._lengths[number]:
                raise changed(f"Block {number} of the list")
            yield source


def _reads_files(source: Source) -> bool:
    return bool(source.origin.paths) or source.origin.hides_files


def _checked_block(item: Any) -> Any:
    if isinstance(item, tuple | Mapping) or (isinstance(item, list) and item and np.ndim(item[0]) > 1):
        raise ValueError(
            f"Each block must be one 2-D array, but got a {type(item).__name__}. Pass only the features, "
            "as in (batch[0] for batch in loader)."
        )
    if getattr(item, "ndim", None) == 1:
        raise ValueError(
            "Expected 2D array blocks, got a 1D one. If it is a single row, put rows into batches, as "
            "DataLoader(dataset, batch_size=4096) does. If it is a single feature, pass block.reshape(-1, 1)."
        )
    return item


def _joined(blocks: Iterable[Block], n_rows: int) -> Iterator[Block]:
    """Short host blocks copied together, since each block has a fixed cost and its owner may refill it."""
    buffer = np.empty((0, 0))
    n_used = 0
    for block in blocks:
        values = block.values
        joins = not (issparse(values) or on_device(values)) and len(block) <= n_rows // 2
        if n_used and (not joins or values.dtype != buffer.dtype or n_used + len(block) > n_rows):
            yield Block(buffer[:n_used])
            n_used = 0
        if not joins:
            yield block
            continue
        if not len(buffer) or buffer.dtype != values.dtype:
            buffer = np.empty((n_rows, values.shape[1]), values.dtype)
        buffer[n_used : n_used + len(block)] = values
        n_used += len(block)
    if n_used:
        yield Block(buffer[:n_used])
