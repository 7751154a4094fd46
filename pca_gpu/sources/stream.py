"""Inputs that arrive as blocks: lists, iterators and generators of them, and masked arrays."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from scipy.sparse import issparse

from pca_gpu.core.arrays import Array, float_dtype, on_device
from pca_gpu.core.blocks import Block
from pca_gpu.sources.base import Source
from pca_gpu.sources.changes import changed, hides_its_files
from pca_gpu.sources.foreign import Borrowed
from pca_gpu.sources.wide_integers import is_wide, unrounded

JOINED_BYTES = 16 << 20


class StreamSource(Source):
    """Blocks of any kind that `as_source` takes. Only a list of them can be read twice.

    Any other iterable may give other rows the next time, as a shuffling or augmenting data loader does.
    """

    def __init__(self, items: Iterable[object], as_source: Callable[[object], Source]) -> None:
        self._items, self._as_source = items, as_source
        self.rereadable = isinstance(items, list | tuple)
        self.is_lazy = not self.rereadable
        self._parts: Iterator[Source] | None = self._sources()
        first = next(self._parts, None)
        if first is None:
            raise ValueError("The input gave no blocks. An iterator that was read before must be made anew.")
        self._parts = chain([first], self._parts)
        self.n_features, self.dtype, self.feature_names = first.n_features, first.dtype, first.feature_names
        self.density, self.device = first.density, first.device
        self._first = first
        if self.rereadable:
            parts = list(self._parts)
            self.is_lazy = any(map(hides_its_files, parts))
            # A copy of the list, so that its length stays. Parts that watch for changes are kept open.
            pairs = zip(items, parts, strict=True)
            self._items = [part if part.paths or hides_its_files(part) else item for item, part in pairs]
            self._lengths = [part.n_rows for part in parts]
            self.paths = tuple(dict.fromkeys(path for part in parts for path in part.paths))
            self.dtype = np.result_type(*(part.dtype for part in parts))
            self.n_rows = None if None in self._lengths else sum(filter(None, self._lengths))

    def active(self) -> AbstractContextManager[object]:
        return self._first.active()

    def map_rows(self, task: Callable[[Source], Array], n_columns: int, dtype: np.dtype) -> Any:
        """The result is of the first block's kind, unless that kind is lazy."""
        if isinstance(self._first, Borrowed):
            return self._first.map_rows(lambda _: task(self), n_columns, dtype)
        return task(self)

    def _sources(self) -> Iterator[Source]:
        for item in self._items:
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
            yield self._as_source(item)

    def _reopened(self) -> Iterator[Source]:
        for number, part in enumerate(self._sources()):
            if part.n_rows != self._lengths[number]:
                raise changed(f"Block {number} of the list")
            yield part

    def blocks(self, max_rows: int) -> Iterator[Block]:
        parts, self._parts = self._reopened() if self.rereadable else self._parts, None
        if parts is None:
            raise ValueError("This iterator was read before. Make it anew.")
        start = 0
        joined_rows = min(max_rows, max(1, JOINED_BYTES // (self.n_features * self.dtype.itemsize)))
        for block in _joined(chain.from_iterable(self._checked(part).blocks(max_rows) for part in parts), joined_rows):
            yield replace(block, start=start)
            start += len(block)

    def _checked(self, part: Source) -> Source:
        if part.n_features != self.n_features:
            raise ValueError(f"A block has {part.n_features} columns, but the first had {self.n_features}.")
        if part.feature_names != self.feature_names:
            raise ValueError("A block's column names differ from the first's. Select the same columns, in one order.")
        self.dtype = np.result_type(self.dtype, part.dtype)  # the widest so far sets the accuracy to aim at
        return part


def _joined(blocks: Iterable[Block], n_rows: int) -> Iterator[Block]:
    """Short host blocks copied together, since each block has a fixed cost and its owner may refill it."""
    buffer, used = np.empty((0, 0)), 0
    for block in blocks:
        values = block.values
        joins = not (issparse(values) or on_device(values)) and len(block) <= n_rows // 2
        if used and (not joins or values.dtype != buffer.dtype or used + len(block) > n_rows):
            yield Block(buffer[:used])
            used = 0
        if not joins:
            yield block
            continue
        if not len(buffer) or buffer.dtype != values.dtype:
            buffer = np.empty((n_rows, values.shape[1]), values.dtype)
        buffer[used : used + len(block)] = values
        used += len(block)
    if used:
        yield Block(buffer[:used])


class MaskedSource(Source):
    """A masked array, whose masked cells are missing values."""

    def __init__(self, masked: np.ma.MaskedArray, data: Source) -> None:
        self.paths = data.paths
        self._masked, self._integers = masked, range(data.n_features * is_wide(data.dtype))
        self.n_rows, self.n_features, self.dtype = data.n_rows, data.n_features, float_dtype(data.dtype)

    def blocks(self, max_rows: int) -> Iterator[Block]:
        pieces = Block(self._masked).pieces(min(max_rows, max(1, JOINED_BYTES // (8 * self.n_features))))
        filled = (replace(block, values=np.asarray(block.values.astype(self.dtype).filled(np.nan))) for block in pieces)
        return unrounded(filled, self, self._integers)
