"""Streaming results into their files, all of which appear at the end or not at all."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from queue import SimpleQueue
from threading import Semaphore
from typing import Any

import numpy as np

from pca_gpu._util.atomic import replacing, together
from pca_gpu._util.paths import StorageOptions, StrPath, located
from pca_gpu._util.progress import tracked
from pca_gpu._util.threads import serial_blas
from pca_gpu.core.arrays import Block
from pca_gpu.sinks import format_for
from pca_gpu.sinks.layout import Layout, converted
from pca_gpu.sinks.targets import check_overwrite, checked_targets, folders_for, record_outputs
from pca_gpu.sources.base import Carrier, Source, carrying
from pca_gpu.sources.cubes.boxes import rows_of
from pca_gpu.sources.wrappers import Wrapper

END_OF_FILE = Block(np.empty((0, 0)))


@dataclass(frozen=True)
class Output:
    """A job that writes files. `results` gives a source's blocks, each with the columns that the source carried."""

    layout: Layout
    results: Callable[[Source], Iterable[Block]]
    progress: bool = False
    overwrite: bool = False  # whether to replace a file that may be behind a lazy input
    storage_options: StorageOptions = None

    def write(self, source: Source, out: StrPath, given: Sequence[StrPath] = ()) -> list[Path]:
        """Write the results for `source`, which was opened from the paths `given`, and return the files written."""
        if not self.layout.names:
            raise ValueError("There is nothing to write, as this PCA keeps no components.")
        targets = checked_targets(source, located(out, self.storage_options), given)
        check_overwrite(source, targets, self.overwrite)
        formats = [format_for(target) for target in targets]
        if self.layout.trailing and not all(kind.is_table for kind in formats):
            raise ValueError("A .npy or .nc file has no room for diagnostics. Write .csv or .parquet.")
        if self.layout.copied and not all(kind.is_table for kind in formats):
            raise ValueError(
                f"Column {self.layout.copied[0]!r} has integers beyond 2^53, which would lose digits as floats. "
                "Write .csv or .parquet."
            )
        shards = [
            self._carrying(shard) if kind.is_table else shard
            for shard, kind in zip(targets.values(), formats, strict=True)
        ]
        carries = any(kind.is_table for kind in formats)
        renamings = self.layout.renamings(source.columns.unused) if carries else {}
        with together() as staging, ExitStack() as stack:
            # Setting BLAS's threads for each block takes a tenth of the time. But a user's own code may want them all.
            stack.enter_context(serial_blas(source.origin.mapped_from is None and not source.origin.hides_files))
            staging.cleanup.enter_context(folders_for(targets))
            blocks: Any = stack.enter_context(closing(self._blocks(shards, renamings)))
            if self.progress:
                blocks = tracked(blocks, source.expected_rows, "Writing")
                stack.enter_context(closing(blocks))
            for kind, target, shard in zip(formats, targets, shards, strict=True):
                own = takewhile(lambda block: block is not END_OF_FILE, blocks)
                layout = replace(self.layout, rows=rows_of(shard))
                with replacing(target) as temporary:
                    _write_behind(partial(kind.write, temporary, layout=layout), own)
            record_outputs(targets, given)
        return list(targets)

    def _carrying(self, shard: Source) -> Source:
        if self.layout.copied and isinstance(shard, Carrier):
            return shard.carrying_only([*shard.columns.unused, *self.layout.copied])
        return carrying(shard)

    def _blocks(self, shards: list[Source], renamings: dict[str, str]) -> Generator[Block, None, None]:
        """At least one block for each shard, and then a mark, so that one progress bar can span them all."""
        for shard in shards:
            is_empty = True
            results = self.results(_Renamed(shard, renamings) if renamings else shard)
            for block in converted(results, self.layout):
                is_empty = False
                yield block
            if is_empty:
                yield self._no_rows(shard, renamings)
            yield END_OF_FILE

    def _no_rows(self, shard: Source, renamings: dict[str, str]) -> Block:
        """A block that has only the columns, so that an empty shard's output matches the others."""
        import polars as pl

        carried = shard.carried_columns if isinstance(shard, Carrier) else None
        if carried is None:
            carried = pl.DataFrame()
        trailing = {name: pl.Boolean if name.endswith("_alarm") else pl.Float64 for name in self.layout.trailing}
        carried = carried.rename(renamings, strict=False).hstack(pl.DataFrame(schema=trailing))
        return Block(np.empty((0, len(self.layout.names)), self.layout.dtype), carried=carried)


class _Renamed(Wrapper):
    """A source with some of its carried columns renamed."""

    def __init__(self, inner: Source, renamings: dict[str, str]) -> None:
        super().__init__(inner)
        self.renamings = renamings

    def blocks(self, max_rows: int) -> Iterator[Block]:
        for block in self._inner.blocks(max_rows):
            carried = None if block.carried is None else block.carried.rename(self.renamings, strict=False)
            yield replace(block, carried=carried)


def _write_behind(write: Callable[[Iterable[Block]], None], blocks: Iterable[Block]) -> None:
    """Run `write` on a thread. The blocks are made on this one, which gets Ctrl-C and may own a GPU stream.

    That matters for Parquet, where polars asks for blocks from threads of its own.
    The blocks must not share memory with each other.
    """
    waiting: SimpleQueue[Block | None] = SimpleQueue()
    wanted = Semaphore(0)

    def received() -> Iterator[Block]:
        wanted.release()
        while (block := waiting.get()) is not None:
            yield block
            wanted.release()

    with ThreadPoolExecutor(1, thread_name_prefix="pca_gpu-write") as pool:
        try:
            writing = pool.submit(write, received())
            writing.add_done_callback(lambda _: wanted.release())
            for block in blocks:
                wanted.acquire()
                if writing.done():
                    break
                waiting.put(block)
        finally:
            waiting.put(None)
        writing.result()
