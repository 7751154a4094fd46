"""One or more files, or a frame that `read` was given, as one input."""

import math
import os
import pickle
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple, Self

import numpy as np

from pca_gpu._util.paths import is_remote, map_for
from pca_gpu._util.stores import REQUESTS_AT_ONCE, SMALL_OBJECT_BYTES
from pca_gpu._util.threads import thread_count
from pca_gpu.core.arrays import Array, Block, Matrix
from pca_gpu.sources.base import Carrier, Origin, Reopenable, Rereadable, Selectable, Sharded, Source
from pca_gpu.sources.changes import Downloads, SameEachPass, Stamps
from pca_gpu.sources.na_values import na_as_nan
from pca_gpu.sources.part import Part
from pca_gpu.sources.runs import SMALL_BYTES, Workers, in_groups, in_one_run, prefetched, stacked, total_rows
from pca_gpu.sources.wide_integers import is_wide, unrounded

SAMPLED_FILES = 4
REMOTE_SAMPLE_SECONDS = 0.1  # since a sample takes several requests in turn
JOINED_BYTES = 2**22  # of small files that make one block, for each thread that will compute with it
LARGEST_TASK_BYTES = 96 * 2**20  # of rows that one thread reads whole; more are read a block at a time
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
    copy: "ParsedCopy | None" = None
    downloads: "Downloads | None" = None  # for shards that are read in turn


def concatenated(parts: Sequence[Part], opening: Opening, doubt: str | None = None) -> "Concatenated":
    """The parts as one input. `doubt` is a warning about the choice of features, for when they are first read."""
    kind = Files if all(isinstance(part, Rereadable) for part in parts) else Concatenated
    return kind(parts, opening, doubt)


def cache_parsed_tables(source: Source) -> None:
    """Have slow tables, such as text, keep what their first pass parses, if there is room. They then cannot pickle."""
    if not isinstance(source, Files) or not source.columns.names or source.bytes_per_second >= COPY_BYTES_PER_SECOND:
        return
    n_bytes = sum(map(source._whole_bytes, source.parts))
    if n_bytes <= min(LARGEST_COPY_BYTES, COPY_SHARE_OF_DISK * shutil.disk_usage(tempfile.gettempdir()).free):
        source._opening = replace(source._opening, copy=ParsedCopy())


class Concatenated(Selectable, Carrier, Sharded, Reopenable):
    """The rows of each part in turn. Small files and the pieces of large ones are read ahead, side by side."""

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
        self._rows_read: dict[Origin, int] = {}  # of the parts whose length only reading tells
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
        self._are_remote = any(map(is_remote, self.origin.paths))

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
        for part in self.parts[:-1]:
            count = self._rows_read.get(part.origin, part.n_rows)
            if count is None:
                count = _count_past(part, row)
            if row < count:
                return part.locate(row, column)
            row -= count
        return self.parts[-1].locate(row, column)

    def select(self, names: Sequence[str]) -> Source | None:
        if not any(part.is_table for part in self.parts):
            return None
        with self._stamps(self.parts).checked_on_error():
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
        """One source for each file. Their outputs keep the key=value folders, so they have no columns for keys."""
        self._warn()
        shards = [self._of([part], with_keys=False) for part in self.parts]
        downloads = Downloads(self._stamps(self.parts))
        for shard in shards:
            shard._opening = replace(shard._opening, downloads=downloads)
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
        room = max_rows * self.row_bytes
        downloads = self._opening.downloads
        stamps = self._stamps(self.parts)
        with downloads.of(stamps, room) if downloads else stamps.unchanged():
            yield from self._run(self._tasks(room), max_rows)

    def _tasks(self, room: float) -> list["_Task"]:
        """The rows in runs that each make a block: small files together, and large ones in pieces."""
        largest = min(LARGEST_TASK_BYTES, room)
        usual = min(JOINED_BYTES * thread_count(), largest / 2)
        sized = []
        for part in self.parts:
            pieces = part.pieces(self._held_row_bytes(part), usual)
            for piece in pieces or [part]:
                size = self._whole_bytes(piece)
                sized.append((piece, size if size <= (largest if pieces or self._are_remote else usual) else math.inf))
        # Objects are joined only once they have come, since one request would otherwise wait for another.
        runs = in_groups(sized, itemgetter(1), -1 if self._are_remote else usual)
        return [_Task([piece for piece, _ in run], sum(size for _, size in run)) for run in runs]

    def _run(self, tasks: list["_Task"], max_rows: int) -> Iterator[Block]:
        """Each task on a thread, as many at once as there is room for. A part that is alone has all the threads."""
        with Workers(REQUESTS_AT_ONCE if self._are_remote else None) as workers:
            for are_whole, group in groupby(tasks, lambda task: task.n_bytes < math.inf):
                run = list(group)
                read = partial(self._whole_blocks, max_rows=max_rows)
                blocks: Iterable[Iterable[Block]]
                if not are_whole:
                    blocks = (self._part_blocks(task.parts[0], max_rows) for task in run)
                elif len(run) == 1:
                    blocks = map(read, run)
                else:
                    at_once = max_rows * self.row_bytes // max(1, *(task.n_bytes for task in run))
                    blocks = workers.ahead(read, run, int(at_once))
                    if self._are_remote:
                        blocks = [self._joined_as_they_come(chain.from_iterable(blocks), max_rows)]
                yield from chain.from_iterable(blocks)

    def _joined_as_they_come(self, blocks: Iterable[Block], max_rows: int) -> Iterator[Block]:
        most_rows = min(max_rows, 2 * JOINED_BYTES * thread_count() / self.row_bytes)
        return (_joined(run) if len(run) > 1 else run[0] for run in in_groups(blocks, len, most_rows))

    def _held_row_bytes(self, part: Part) -> float:
        return max(self.row_bytes, part.bytes_per_row if part.carried else 0)

    def _whole_bytes(self, part: Part) -> float:
        """The memory that a part takes if it is read whole. It is infinite for one that is never read so."""
        if part.expected_rows is None or not part.origin.paths or part.density is not None:
            return math.inf
        stored = 0 if part.is_piece else self._opening.stamps[part.path].size
        return max(part.expected_rows * self._held_row_bytes(part), stored)

    def _whole_blocks(self, task: "_Task", max_rows: int) -> list[Block]:
        part = task.parts[0]
        path: Any = part.path
        is_small_object = is_remote(path) and not part.is_piece and path.stat().st_size <= SMALL_OBJECT_BYTES
        with path.served_from(path.read_bytes()) if is_small_object and not self._opening.copy else nullcontext():
            blocks = [block for part in task.parts for block in self._part_blocks(part, max_rows)]
        return list(_joined(blocks).pieces(max_rows)) if len(task.parts) > 1 and blocks else blocks

    def _part_blocks(self, part: Part, max_rows: int) -> Iterator[Block]:
        n_rows = 0
        copy = self._opening.copy
        for block in copy.blocks(part, max_rows) if copy else part.blocks(max_rows):
            yield self._conformed(block, part)
            n_rows += len(block)
        if part.n_rows is None:
            self._rows_read[part.origin] = n_rows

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
        self.sample_seconds = sum(part.sample_seconds for part in sampled) + self._are_remote * REMOTE_SAMPLE_SECONDS

    def sample(self, n_rows: int) -> Array:
        self._check_process()
        self._warn()
        filled = [part for part in self.parts if part.expected_rows] or self.parts
        chosen = filled[:: math.ceil(len(filled) / SAMPLED_FILES)]
        rows_each = math.ceil(n_rows / len(chosen))
        with self._stamps(chosen).unchanged():
            each = map_for(self.origin.paths)
            return np.concatenate(list(each(lambda part: self._conform(part.sample(rows_each)), chosen)))


class _Task(NamedTuple):
    """Parts that one thread reads whole, or one part whose `n_bytes` are infinite, which is read a block at a time."""

    parts: list[Part]
    n_bytes: float


def _joined(blocks: list[Block]) -> Block:
    carried = None if blocks[0].carried is None else reduce(lambda a, b: a.vstack(b), (b.carried for b in blocks))
    return Block(stacked([block.values for block in blocks]), carried=carried)


def _count_past(part: Part, row: int) -> int:
    """The rows of a part, counting no further than needed to tell whether `row` is among them."""
    count = 0
    for block in part.blocks(COUNTED_ROWS):
        count += len(block)
        if count > row:
            break
    return count


class ParsedCopy:
    """A temporary copy of parsed tables, for a command that fits and then reads them again.

    Its file has no name, so no one else can change what is unpickled, and it vanishes with the process.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = Lock()  # small files are read side by side
        self._places: dict[object, list[int]] = {}  # of the blocks of each part that has been read to its end

    def blocks(self, part: Part, max_rows: int) -> Iterator[Block]:
        """The part's blocks. All the columns that it could carry are kept, since a later pass may want them."""
        wanted = list(part.carried)
        for block in self._whole_blocks(part, max_rows):
            yield replace(block, carried=block.carried[wanted] if wanted else None)

    def _whole_blocks(self, part: Part, max_rows: int) -> Iterator[Block]:
        key = (part.path, part.first_row, part.n_rows, part.feature_names, part.columns)
        if key in self._places:
            for place in self._places[key]:
                yield from self._load(place).pieces(max_rows)
            return
        places = []
        for block in part.carrying(part.columns.unused).blocks(max_rows):
            places.append(self._store(block))
            yield block
        self._places[key] = places

    def _store(self, block: Block) -> int:
        with self._lock:
            place = self._file.seek(0, os.SEEK_END)
            pickle.dump(block, self._file, pickle.HIGHEST_PROTOCOL)
        return place

    def _load(self, place: int) -> Block:
        with self._lock:
            self._file.seek(place)
            return pickle.load(self._file)
