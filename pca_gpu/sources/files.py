"""One or more files as one input."""

import warnings
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np

from pca_gpu.core.arrays import Array, Matrix
from pca_gpu.core.blocks import Block
from pca_gpu.sources.base import Source
from pca_gpu.sources.prefetch import Workers, prefetched
from pca_gpu.sources.wide_integers import is_wide, unrounded

SAMPLED_FILES = 4
JOINED_BYTES = 2**23  # for each thread
SMALL_BYTES = 2**20  # not worth a thread


class Files(Source):
    """The rows of each part in turn, read ahead on a thread. A part must not reuse the memory of its blocks."""

    def __init__(self, parts: Sequence[Source], na_numbers: Sequence[float] = (), doubt: str | None = None) -> None:
        first = parts[0]
        for part in parts:
            if part.n_features != first.n_features:
                raise ValueError(
                    f"{part.paths[0]} has {part.n_features} features, but {first.paths[0]} has {first.n_features}."
                )
        self.parts, self.na_numbers = list(parts), na_numbers
        self.n_features, self.feature_names = first.n_features, first.feature_names
        self.vector_column, self.is_table, self.density = first.vector_column, first.is_table, first.density
        self.dtype = np.result_type(*{part.dtype for part in parts})
        if na_numbers and self.dtype.kind != "f":
            self.dtype = np.dtype(np.float64)
        self.n_rows = _total([part.n_rows for part in parts])
        self.unused_columns = tuple(dict.fromkeys(name for part in parts for name in part.unused_columns))
        self.notes = tuple(dict.fromkeys(note for part in parts for note in part.notes))
        self.paths = tuple(path for part in parts for path in part.paths)
        self.bytes_per_second = min(part.bytes_per_second for part in parts)
        self.sample_seconds = sum(part.sample_seconds for part in parts[:SAMPLED_FILES])
        self._doubt = doubt
        self._is_matched = False  # to a model, whose fit has shown that rounding its integers does no harm
        self._carried: Any = None  # an empty frame with the carried columns of all parts
        self._rows_read: dict[int, int] = {}

    @property
    def expected_rows(self) -> int | None:
        return _total([part.expected_rows for part in self.parts])

    def blocks(self, max_rows: int) -> Iterator[Block]:
        self._warn()
        integers = set() if self._is_matched else set().union(*map(_integer_columns, self.parts))
        blocks = unrounded(self._read(max_rows), self, sorted(integers))
        is_small = self.expected_rows is not None and self.expected_rows * self.row_bytes < SMALL_BYTES
        return blocks if is_small else prefetched(blocks)

    def sample(self, n_rows: int) -> Array:
        self._warn()
        filled = [part for part in self.parts if part.expected_rows] or self.parts
        chosen = filled[:: -(-len(filled) // SAMPLED_FILES)]
        return np.concatenate([self._conform(part.sample(-(-n_rows // len(chosen)))) for part in chosen])

    def locate(self, row: int, column: int) -> str:
        for index, part in enumerate(self.parts[:-1]):
            count = self._rows_read.get(index, part.n_rows)
            if count is None:
                count = _count_past(part, row)
            if row < count:
                return part.locate(row, column)
            row -= count
        return self.parts[-1].locate(row, column)

    def select(self, names: Sequence[str]) -> Source | None:
        if not any(part.is_table for part in self.parts):
            return None
        parts = [selected for part in self.parts if (selected := part.select(names)) is not None]
        if len(parts) < len(self.parts):
            return None
        files = self._of(parts)
        files._is_matched = True
        return files if self._carried is None else files.carrying()

    def carrying(self) -> Source:
        if not self.is_table:
            return self
        from pca_gpu.sources.table import common_carried

        files = self._of([part.carrying() for part in self.parts], self._doubt)
        files._carried = common_carried(files.parts)
        return files

    def shards(self) -> list[Source]:
        self._warn()
        shards = [self._of([part]) for part in self.parts]
        return [shard if self._carried is None else shard.carrying() for shard in shards]

    def _of(self, parts: Sequence[Source], doubt: str | None = None) -> "Files":
        files = Files(parts, self.na_numbers, doubt)
        files._is_matched = self._is_matched
        return files

    def _warn(self) -> None:
        # Not when opening: the doubt is about columns that `select` may yet replace with a model's.
        doubt, self._doubt = self._doubt, None
        if doubt:
            warnings.warn(doubt, stacklevel=3)

    def _read(self, max_rows: int) -> Generator[Block, None, None]:
        start = 0
        with Workers() as workers:
            for group in self._groups(min(JOINED_BYTES * workers.count, max_rows * self.row_bytes)):
                if len(group) == 1:
                    blocks = self._part_blocks(max_rows, *group)
                else:
                    read = workers.each(lambda index: list(self._part_blocks(max_rows, index)), group)
                    blocks = _joined(list(chain.from_iterable(read)), max_rows)
                for block in blocks:
                    yield replace(block, start=start)
                    start += len(block)

    def _groups(self, most_bytes: float) -> list[list[int]]:
        """The parts by number, with small files together: they are read side by side, and make one block."""
        groups: list[list[int]] = []
        total = np.inf
        for index, part in enumerate(self.parts):
            size = np.inf
            if part.expected_rows is not None and part.density is None and part.paths:
                size = max(part.expected_rows * self.row_bytes, part.paths[0].stat().st_size)
            if (total := total + size) > most_bytes:
                groups.append([])
                total = size
            groups[-1].append(index)
        return groups

    def _part_blocks(self, max_rows: int, index: int) -> Iterator[Block]:
        n_rows = 0
        for block in self.parts[index].blocks(max_rows):
            yield replace(block, values=self._conform(block.values), carried=self._align(block))
            n_rows += len(block)
        self._rows_read[index] = n_rows

    def _conform(self, values: Matrix) -> Matrix:
        """Values in the common dtype, with marks such as -999 as NaN. Wide integers keep their digits."""
        if self.na_numbers:
            marks = np.array(self.na_numbers, values.dtype if values.dtype.kind == "f" else np.float64)
            if (missing := np.isin(values, marks)).any():
                values = np.where(missing, np.nan, values)
        return values if is_wide(values.dtype) else values.astype(self.dtype, copy=False)

    def _align(self, block: Block) -> Any:
        if self._carried is None or not self._carried.width:
            return None
        from pca_gpu.sources.table import aligned

        return aligned(block.carried, self._carried, len(block))


def _integer_columns(part: Source) -> Sequence[int]:
    return getattr(part, "integer_columns", range(part.n_features * (is_wide(part.dtype) and part.density is None)))


def _joined(blocks: list[Block], max_rows: int) -> Iterator[Block]:
    if blocks:
        carried = None if blocks[0].carried is None else reduce(lambda a, b: a.vstack(b), (b.carried for b in blocks))
        yield from Block(np.concatenate([block.values for block in blocks]), carried=carried).pieces(max_rows)


def _total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _count_past(part: Source, row: int) -> int:
    """The rows of a part, counting no further than needed to tell whether `row` is among them."""
    count = 0
    for block in part.blocks(2**20):
        count += len(block)
        if count > row:
            break
    return count
