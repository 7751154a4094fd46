"""One or more files as one input."""

import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from pca_gpu._util.forks import check_not_forked
from pca_gpu.core.arrays import Array, Matrix
from pca_gpu.core.blocks import Block
from pca_gpu.sources.base import Source
from pca_gpu.sources.changes import SameEachPass, Stamps
from pca_gpu.sources.marks import is_marked
from pca_gpu.sources.prefetch import Workers, prefetched
from pca_gpu.sources.wide_integers import is_wide, unrounded

SAMPLED_FILES = 4
JOINED_BYTES = 2**23  # for each thread
SMALL_BYTES = 2**20  # not worth a thread


@dataclass(frozen=True)
class Opening:
    """What `read` knows of its files, besides what is in them."""

    na_numbers: Sequence[float] = ()
    stamps: Stamps = field(default_factory=Stamps)
    keys: Mapping[Path, Mapping[str, str | None]] = field(default_factory=dict)  # from each file's key=value folders


class Files(Source):
    """The rows of each part in turn, read ahead on a thread. A part must not reuse the memory of its blocks."""

    def __init__(self, parts: Sequence[Source], opening: Opening, doubt: str | None = None) -> None:
        first = parts[0]
        for part in parts:
            if part.n_features != first.n_features:
                raise ValueError(
                    f"{part.paths[0]} has {part.n_features} features, but {first.paths[0]} has {first.n_features}."
                )
        self.parts = list(parts)
        self._opening = opening
        self.n_features, self.feature_names = first.n_features, first.feature_names
        self.vector_column, self.is_table, self.density = first.vector_column, first.is_table, first.density
        self.dtype = np.result_type(*{part.dtype for part in parts})
        if opening.na_numbers and self.dtype.kind != "f":
            self.dtype = np.dtype(np.float64)
        self.n_rows = _total([part.n_rows for part in parts])
        self.rereadable = first.rereadable
        self._passes = SameEachPass() if getattr(first, "is_lazy", False) and first.rereadable else None
        self._key_names = tuple(dict.fromkeys(name for part in parts for name in self._keys(part)))
        unused = [name for part in parts for name in part.unused_columns]
        self.unused_columns = tuple(dict.fromkeys([*unused, *self._key_names]))
        self.numbered_columns = first.numbered_columns
        self.notes = tuple(dict.fromkeys(note for part in parts for note in part.notes))
        self.paths = tuple(path for part in parts for path in part.paths)
        self.bytes_per_second = min(part.bytes_per_second for part in parts)
        self.sample_seconds = sum(part.sample_seconds for part in parts[:SAMPLED_FILES])
        self._doubt = doubt
        self._is_matched = False  # to a model, whose fit has shown that rounding its integers does no harm
        self.carried_columns: Any = None  # an empty frame with those of all parts, once `carrying`
        self._rows_read: dict[int, int] = {}

    @property
    def expected_rows(self) -> int | None:
        return _total([part.expected_rows for part in self.parts])

    def blocks(self, max_rows: int) -> Iterator[Block]:
        self._check_process()
        self._warn()
        integers = set() if self._is_matched else set().union(*map(_integer_columns, self.parts))
        blocks = unrounded(self._read(max_rows), self, sorted(integers))
        if self._passes is not None:
            blocks = self._passes.checked(blocks)
        is_small = self.expected_rows is not None and self.expected_rows * self.row_bytes < SMALL_BYTES
        return blocks if is_small else prefetched(blocks)

    def sample(self, n_rows: int) -> Array:
        self._check_process()
        self._warn()
        filled = [part for part in self.parts if part.expected_rows] or self.parts
        chosen = filled[:: -(-len(filled) // SAMPLED_FILES)]
        with self._unchanged(*chosen):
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
        with self._unchanged(*self.parts):
            parts = [selected for part in self.parts if (selected := part.select(names)) is not None]
        if len(parts) < len(self.parts):
            return None
        files = self._of(parts)
        files._is_matched = True
        return files if self.carried_columns is None else files.carrying()

    def carrying(self) -> Source:
        if not self.is_table and not self._key_names:
            return self
        import polars as pl

        from pca_gpu.sources.table import common_carried

        files = self._of([part.carrying() for part in self.parts], self._doubt)
        own = common_carried(files.parts) if self.is_table else pl.DataFrame()
        files.carried_columns = pl.DataFrame(schema=own.schema | dict.fromkeys(self._key_names, pl.String))
        return files

    def shards(self) -> list[Source]:
        """Their outputs keep the key=value folders, so they have no columns for the keys."""
        self._warn()
        shards = [self._of([part], with_keys=False) for part in self.parts]
        return [shard if self.carried_columns is None else shard.carrying() for shard in shards]

    def _of(self, parts: Sequence[Source], doubt: str | None = None, with_keys: bool = True) -> "Files":
        stamps = self._opening.stamps.only(path for part in parts for path in part.paths)
        files = Files(parts, Opening(self._opening.na_numbers, stamps, self._opening.keys if with_keys else {}), doubt)
        files._is_matched = self._is_matched
        if files.feature_names == self.feature_names:
            files._passes = self._passes
        return files

    def _unchanged(self, *parts: Source) -> AbstractContextManager[None]:
        return self._opening.stamps.only(path for part in parts for path in part.paths).unchanged()

    def _keys(self, part: Source) -> dict[str, str | None]:
        """What the folders of a file say, where it has no such column itself."""
        keys = self._opening.keys.get(part.paths[0], {}) if part.paths else {}
        return {name: value for name, value in keys.items() if name not in getattr(part, "names", ())}

    def _check_process(self) -> None:
        """A table that was opened before a fork cannot be read in the child."""
        if any(getattr(part, "runs_polars", False) for part in self.parts):
            check_not_forked()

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
            if part.expected_rows is not None and part.density is None and part.paths and len(self.parts) > 1:
                size = max(part.expected_rows * self.row_bytes, self._opening.stamps[part.paths[0]].size)
            if (total := total + size) > most_bytes:
                groups.append([])
                total = size
            groups[-1].append(index)
        return groups

    def _part_blocks(self, max_rows: int, index: int) -> Iterator[Block]:
        n_rows = 0
        part = self.parts[index]
        with self._unchanged(part):
            for block in part.blocks(max_rows):
                yield replace(block, values=self._conform(block.values), carried=self._align(block, part))
                n_rows += len(block)
        self._rows_read[index] = n_rows

    def _conform(self, values: Matrix) -> Matrix:
        """Values in the common dtype, with marks such as -999 as NaN. Wide integers keep their digits."""
        if (marks := self._opening.na_numbers) and (missing := is_marked(values, marks)).any():
            values = np.where(missing, np.nan, values)
        return values if is_wide(values.dtype) else values.astype(self.dtype, copy=False)

    def _align(self, block: Block, part: Source) -> Any:
        if self.carried_columns is None or not self.carried_columns.width:
            return None
        import polars as pl

        from pca_gpu.sources.table import aligned

        keys = [pl.lit(value, pl.String).alias(name) for name, value in self._keys(part).items()]
        carried = aligned(block.carried, self.carried_columns, len(block))
        return carried.with_columns(keys) if keys else carried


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
