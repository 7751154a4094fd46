"""One or more files, or a frame that `read` was given, as one input."""

import math
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np

from pca_gpu._util.paths import is_remote
from pca_gpu._util.stores import REQUESTS_AT_ONCE
from pca_gpu.core.arrays import Array, Matrix
from pca_gpu.core.blocks import Block
from pca_gpu.sources.base import Carrier, Origin, Reopenable, Rereadable, Selectable, Sharded, Source
from pca_gpu.sources.changes import SameEachPass, Stamps
from pca_gpu.sources.files.parsed_copy import ParsedCopy
from pca_gpu.sources.na_values import na_as_nan
from pca_gpu.sources.part import Part
from pca_gpu.sources.runs import SMALL_BYTES, Workers, in_one_run, prefetched, total_rows
from pca_gpu.sources.wide_integers import is_wide, unrounded

SAMPLED_FILES = 4
REMOTE_SAMPLE_SECONDS = 0.1  # for one object, since a sample takes several requests in turn
JOINED_BYTES = 2**23  # of small files that make one block, for each thread
FETCHED_BYTES = 2**26  # of objects that are fetched side by side, since one request cannot fill a network
COUNTED_ROWS = 2**20  # at a time, in the search for a row's file
COPY_BYTES_PER_SECOND = 1e9  # a table that is read more slowly than this is worth copying
LARGEST_COPY_BYTES = 2**31  # as the temporary folder may be in memory
COPY_SHARE_OF_DISK = 0.25


@dataclass(frozen=True)
class Opening:
    """What `read` knows of its files, besides what is in them."""

    na_numbers: Sequence[float] = ()
    stamps: Stamps = field(default_factory=Stamps)
    keys: Mapping[Path, Mapping[str, str | None]] = field(default_factory=dict)  # from each file's key=value folders
    copy: ParsedCopy | None = None


def concatenated(parts: Sequence[Part], opening: Opening, doubt: str | None = None) -> "Concatenated":
    """`doubt` is a warning about the choice of features, to be given when they are first read."""
    kind = Files if all(isinstance(part, Rereadable) for part in parts) else Concatenated
    return kind(parts, opening, doubt)


def parse_once(source: Source) -> None:
    """Have slow tables, such as text, keep what their first pass parses, if there is room. They then cannot pickle."""
    if not isinstance(source, Files) or not source.columns.names or source.bytes_per_second >= COPY_BYTES_PER_SECOND:
        return
    n_bytes = sum(map(source._joined_bytes, source.parts))
    if n_bytes <= min(LARGEST_COPY_BYTES, COPY_SHARE_OF_DISK * shutil.disk_usage(tempfile.gettempdir()).free):
        source._opening = replace(source._opening, copy=ParsedCopy())


class Concatenated(Selectable, Carrier, Sharded, Reopenable):
    """The rows of each part in turn, read ahead on a thread."""

    def __init__(self, parts: Sequence[Part], opening: Opening, doubt: str | None = None) -> None:
        first = parts[0]
        for part in parts:
            if part.n_features != first.n_features:
                raise ValueError(
                    f"{part.path} has {part.n_features} features, but {first.path} has {first.n_features}."
                )
        self.parts = list(parts)
        self._opening = opening
        self._doubt = doubt
        self._is_matched = False  # to a model, whose fit has shown that rounding its integers does no harm
        self._rows_read: dict[int, int] = {}  # by each part's number
        self._key_names = tuple(dict.fromkeys(name for part in parts for name in self._keys(part)))
        is_query = first.origin.hides_files and isinstance(first, Rereadable)
        self._passes = SameEachPass() if is_query else None

        self.n_features = first.n_features
        self.feature_names = first.feature_names
        self.density = first.density
        self.n_rows = total_rows([part.n_rows for part in parts])
        self.bytes_per_second = min(part.bytes_per_second for part in parts)
        self.dtype = np.result_type(*{part.dtype for part in parts})
        if opening.na_numbers and self.dtype.kind != "f":
            self.dtype = np.dtype(np.float64)
        unused = [name for part in parts for name in part.columns.unused]
        self.columns = replace(first.columns, unused=tuple(dict.fromkeys([*unused, *self._key_names])))
        self.origin = Origin(
            paths=tuple(path for part in parts for path in part.origin.paths),
            hides_files=any(part.origin.hides_files for part in parts),
            is_logged=any(part.origin.is_logged for part in parts),
            index=first.origin.index,
            notes=tuple(dict.fromkeys(note for part in parts for note in part.origin.notes)),
        )

    @property
    def expected_rows(self) -> int | None:
        return total_rows([part.expected_rows for part in self.parts])

    def blocks(self, max_rows: int) -> Iterator[Block]:
        self._check_process()
        self._warn()
        integers = set() if self._is_matched else {column for part in self.parts for column in part.integer_columns}
        blocks = unrounded(in_one_run(self._read(max_rows)), self, sorted(integers))
        if self._passes is not None:
            blocks = self._passes.checked(blocks)
        is_small = self.expected_rows is not None and self.expected_rows * self.row_bytes < SMALL_BYTES
        return blocks if is_small else prefetched(blocks)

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
        with self._stamps(self.parts).unchanged():
            parts = [selected for part in self.parts if (selected := part.select(names)) is not None]
        if len(parts) < len(self.parts):
            return None
        files = self._of(parts)
        files._is_matched = True
        return files if self.carried_columns is None else files.carrying()

    def carrying(self) -> Source:
        return self.carrying_only(self.columns.unused)

    def carrying_only(self, names: Sequence[str]) -> Source:
        if not self.columns.names and not self._key_names:
            return self
        import polars as pl

        from pca_gpu.sources.tables.table import common_carried

        files = self._of([part.carrying(names) for part in self.parts], self._doubt)
        own = common_carried(files.parts) if self.columns.names else pl.DataFrame()
        files.carried_columns = pl.DataFrame(schema=own.schema | dict.fromkeys(self._key_names, pl.String))
        return files

    def shards(self) -> list[Source]:
        """Their outputs keep the key=value folders, so they have no columns for the keys."""
        self._warn()
        shards = [self._of([part], with_keys=False) for part in self.parts]
        return [shard if self.carried_columns is None else shard.carrying() for shard in shards]

    def _of(self, parts: Sequence[Part], doubt: str | None = None, with_keys: bool = True) -> Self:
        """These parts, opened as this input was."""
        opening = replace(self._opening, stamps=self._stamps(parts), keys=self._opening.keys if with_keys else {})
        files = type(self)(parts, opening, doubt)
        files._is_matched = self._is_matched
        if files.feature_names == self.feature_names:
            files._passes = self._passes
        return files

    def _stamps(self, parts: Sequence[Part]) -> Stamps:
        return self._opening.stamps.only(path for part in parts for path in part.origin.paths)

    def _keys(self, part: Part) -> dict[str, str | None]:
        """What the folders of a file say, where it has no such column itself."""
        keys = self._opening.keys.get(part.path, {}) if part.origin.paths else {}
        return {name: value for name, value in keys.items() if name not in part.names}

    def _check_process(self) -> None:
        for part in self.parts:
            part.check_process()

    def _warn(self) -> None:
        # Not when opening: the doubt is about columns that `select` may yet replace with a model's.
        doubt, self._doubt = self._doubt, None
        if doubt:
            warnings.warn(doubt, stacklevel=3)

    def _read(self, max_rows: int) -> Iterator[Block]:
        are_remote = any(map(is_remote, self.origin.paths))
        with Workers(REQUESTS_AT_ONCE if are_remote else None) as workers:
            joined_bytes = FETCHED_BYTES if are_remote else JOINED_BYTES * workers.count
            for group in self._groups(min(joined_bytes, max_rows * self.row_bytes)):
                if len(group) == 1:
                    yield from self._part_blocks(max_rows, *group)
                elif (blocks := self._read_as_one(max_rows, group)) is not None:
                    yield from blocks
                else:
                    read = workers.each(lambda index: list(self._part_blocks(max_rows, index)), group)
                    yield from _joined(list(chain.from_iterable(read)), max_rows)

    def _read_as_one(self, max_rows: int, group: list[int]) -> list[Block] | None:
        """None if the files must be read one by one: for their folders' keys, or to tell which has a fault."""
        parts = [self.parts[index] for index in group]
        carries_keys = self.carried_columns is not None and self._key_names
        if carries_keys or (joined := parts[0].joined_with(parts[1:])) is None:
            return None
        with self._stamps(parts).unchanged(), suppress(ValueError):
            return [self._conformed(block, joined) for block in joined.blocks(max_rows)]
        return None

    def _groups(self, most_bytes: float) -> list[list[int]]:
        """The parts by number, with small files together: they are read side by side, and make one block."""
        groups: list[list[int]] = []
        total = math.inf
        for index, part in enumerate(self.parts):
            size = self._joined_bytes(part)
            total += size
            if total > most_bytes:
                groups.append([])
                total = size
            groups[-1].append(index)
        return groups

    def _joined_bytes(self, part: Part) -> float:
        """The memory that a part takes if it is read whole. It is infinite for one that is never joined to others."""
        if part.expected_rows is None or not part.origin.paths or part.density is not None:
            return math.inf
        return max(part.expected_rows * self.row_bytes, self._opening.stamps[part.path].size)

    def _part_blocks(self, max_rows: int, index: int) -> Iterator[Block]:
        n_rows = 0
        part = self.parts[index]
        with self._stamps([part]).unchanged():
            copy = self._opening.copy
            for block in copy.blocks(part, max_rows) if copy else part.blocks(max_rows):
                yield self._conformed(block, part)
                n_rows += len(block)
        self._rows_read[index] = n_rows

    def _conformed(self, block: Block, part: Part) -> Block:
        return replace(block, values=self._conform(block.values), carried=self._align(block, part))

    def _conform(self, values: Matrix) -> Matrix:
        """Values in the common dtype, with marks such as -999 as NaN. Wide integers keep their digits."""
        if marks := self._opening.na_numbers:
            values = na_as_nan(values, marks)
        return values if is_wide(values.dtype) else values.astype(self.dtype, copy=False)

    def _align(self, block: Block, part: Part) -> Any:
        if self.carried_columns is None or not self.carried_columns.width:
            return None
        import polars as pl

        from pca_gpu.sources.tables.table import aligned

        keys = [pl.lit(value, pl.String).alias(name) for name, value in self._keys(part).items()]
        carried = aligned(block.carried, self.carried_columns, len(block))
        return carried.with_columns(keys) if keys else carried


class Files(Concatenated, Rereadable):
    """Parts that can be read again, as all can but an Arrow reader."""

    def __init__(self, parts: Sequence[Part], opening: Opening, doubt: str | None = None) -> None:
        super().__init__(parts, opening, doubt)
        sampled = parts[:SAMPLED_FILES]
        n_remote = sum(any(map(is_remote, part.origin.paths)) for part in sampled)
        self.sample_seconds = sum(part.sample_seconds for part in sampled) + n_remote * REMOTE_SAMPLE_SECONDS

    def sample(self, n_rows: int) -> Array:
        self._check_process()
        self._warn()
        filled = [part for part in self.parts if part.expected_rows] or self.parts
        chosen = filled[:: math.ceil(len(filled) / SAMPLED_FILES)]
        rows_each = math.ceil(n_rows / len(chosen))
        with self._stamps(chosen).unchanged():
            return np.concatenate([self._conform(part.sample(rows_each)) for part in chosen])


def _joined(blocks: list[Block], max_rows: int) -> Iterator[Block]:
    if blocks:
        carried = None if blocks[0].carried is None else reduce(lambda a, b: a.vstack(b), (b.carried for b in blocks))
        yield from Block(np.concatenate([block.values for block in blocks]), carried=carried).pieces(max_rows)


def _count_past(part: Part, row: int) -> int:
    """The rows of a part, counting no further than needed to tell whether `row` is among them."""
    count = 0
    for block in part.blocks(COUNTED_ROWS):
        count += len(block)
        if count > row:
            break
    return count
