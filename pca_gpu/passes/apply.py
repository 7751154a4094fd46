"""The pass that applies a model, for scores, reconstructions, distances and likelihoods."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pca_gpu.backends import open_backend
from pca_gpu.backends.base import Backend
from pca_gpu.core.arrays import Array, Block, float_dtype, namespace, on_device
from pca_gpu.core.options import Options
from pca_gpu.passes import executors
from pca_gpu.passes.incomplete import piece_rows
from pca_gpu.passes.missing import empty_rows, only_rows, rows_with_no_finite_sum
from pca_gpu.passes.row_maps import RowMap
from pca_gpu.passes.rows import Rows
from pca_gpu.planning.devices import DeviceChoice
from pca_gpu.planning.job import job_for
from pca_gpu.planning.prices import Prices
from pca_gpu.sources.base import Source, for_device
from pca_gpu.sources.wrappers import first_row


@dataclass(frozen=True)
class Application:
    """A row map under the options of one call."""

    row_map: RowMap
    options: Options

    def to_array(self, source: Source, kept: Source | None = None) -> Any:
        """All the results, as the kind of array that the input was. `kept` is a copy of its rows to read instead."""
        job = partial(self._collect, dtype=source.dtype, kept=kept)
        return executors.map_rows(self.rows(source), job, self.row_map.n_columns, float_dtype(source.dtype))

    def to_host(self, source: Source) -> list[Array]:
        """All the results as host arrays, one for each partition."""
        return executors.reduce(self.rows(source), partial(self._listed, source.dtype), operator.add)

    def to_blocks(self, source: Source) -> Iterator[Block]:
        """The results on the host, a block at a time, each with the columns that its input carried."""
        return executors.map_blocks(self.rows(source), self.result_blocks, self.row_map.n_columns)

    def rows(self, source: Source) -> Rows:
        """The input, with no checks yet. See `write`."""
        steps = self.row_map.steps(self.options, checks=False)
        # A model that was fitted on a GPU runs without one.
        choice = DeviceChoice(self.options, self._seconds, may_lack_gpu=self.row_map.model.plan.device != "cpu")
        label = "Transforming" if self.options.progress else None
        return Rows(for_device(source, self.options.device), steps, choice, label)

    def result_blocks(self, rows: Rows) -> Iterator[Block]:
        return (replace(block, values=results) for block, (results,) in side_by_side([self], rows))

    def write(self, rows: Rows, stored: Block, out: Array) -> None:
        """Write one block's results. Only if some are not finite is it searched for bad values, and written again."""
        out_start = first_row(rows.source) + stored.start
        if rows.are_copied and len(stored) > rows.block_rows(small=True):
            executors.in_parts(rows, stored, partial(self._write_in_pieces, out, out_start))
            return
        if self.row_map.write(rows.backend, rows.stepped(stored).values, out, careful=False):
            return
        checked = Rows(rows.source, self.row_map.steps(self.options, checks=True), lambda _: rows.backend)
        executors.in_parts(checked, stored, partial(self._write_carefully, out, out_start))

    def _write_in_pieces(self, out: Array, out_start: int, part: Rows) -> None:
        """Write the results of rows that the steps copy, a few at a time."""
        out = out[first_row(part.source) - out_start :]
        for stored in part.stored_blocks(part.block_rows(small=True)):
            self.write(part, stored, out[stored.rows])

    def _write_carefully(self, out: Array, out_start: int, part: Rows) -> None:
        """Write the results of `part` to `out`, whose first row is number `out_start` of the whole input."""
        out = out[first_row(part.source) - out_start :]
        for block in part.blocks(part.block_rows(small=True)):
            results = out[block.rows]
            if self._needs_second_try(block, results):
                self.row_map.write(part.backend, block.values, results, careful=True)
            unknown = block.gaps
            if block.gaps is not None and self.row_map.takes_gaps(self.options):
                self._write_incomplete(part.backend, block, results)
                unknown = None if self.row_map.takes_empty_rows else empty_rows(block)
            if unknown is not None:
                results[namespace(results).asarray(unknown)] = np.nan

    def _write_incomplete(self, backend: Backend, block: Block, results: Array) -> None:
        assert block.gaps is not None
        numbers = np.flatnonzero(block.gaps)
        incomplete = Block(block.values) if block.gaps.all() else Block(only_rows(block, block.gaps).values)
        for piece in incomplete.pieces(piece_rows(self.row_map.model, backend)):
            found = self.row_map.empty(len(piece), results.dtype, namespace(results))
            self.row_map.write_incomplete(backend, piece.values, found, self.options.gaps)
            results[numbers[piece.rows]] = found

    def _needs_second_try(self, block: Block, results: Array) -> bool:
        """The first results stand only if gaps that were not filled explain all of those that are not finite."""
        if block.gaps is None or self.row_map.fills_with_means(self.options):
            return True
        return bool((rows_with_no_finite_sum(results) & ~block.gaps).any())

    def _collect(self, rows: Rows, dtype: np.dtype, kept: Source | None = None, on_host: bool = False) -> Array:
        """The results of one partition, or of all the input, on the device that holds it. `dtype` is the input's."""
        device = "cpu" if on_host else rows.source.device
        if rows.source.n_rows is None:
            results = self._concatenated(rows, dtype)
        else:
            results = self._written_in_place(self.rows(kept) if kept else rows, dtype, device)
        if device == "cpu" or on_device(results):
            return results
        backend = open_backend(device)
        with backend.active():
            return backend.put(results)

    def _concatenated(self, rows: Rows, dtype: np.dtype) -> Array:
        """The results of a stream, whose length is not known."""
        no_rows = self.row_map.empty(0, dtype)
        parts = [block.values for block in self.result_blocks(rows)]
        return np.concatenate([no_rows, *parts], dtype=no_rows.dtype)

    def _written_in_place(self, rows: Rows, dtype: np.dtype, device: str) -> Array:
        """The results on `device` if that does the arithmetic, and otherwise on the host."""
        n_rows = rows.source.n_rows or 0
        xp = rows.backend.xp if rows.backend.name == device else np
        n_written = 0
        with rows.backend.active():
            results = self.row_map.empty(n_rows, dtype, xp)
            for block in rows.stored_blocks(rows.block_rows()):
                n_written += len(block)
                if n_written <= n_rows:
                    self.write(rows, block, results[block.rows])
        if n_written != n_rows:
            raise ValueError(
                f"The input had {n_rows:,} rows when it was opened, but gave {n_written:,}. Open it again."
            )
        return results

    def _listed(self, dtype: np.dtype, rows: Rows) -> list[Array]:
        return [self._collect(rows, dtype, on_host=True)]

    def _seconds(self, source: Source, prices: Prices, memory: int) -> float:
        row_map = self.row_map
        n_results = 2 * len(row_map.model.components) if row_map.measures_distances else row_map.n_columns
        return prices.project(job_for(source, self.options), n_results)


def side_by_side(
    applications: Sequence[Application], rows: Rows, max_rows: float = np.inf
) -> Iterator[tuple[Block, list[Array]]]:
    """Yield each stored block, and on the host what each application makes of it, so that one read serves all."""
    dtype = rows.source.dtype
    row_bytes = sum(each.row_map.empty(1, dtype).nbytes for each in applications)
    affordable = rows.backend.block_bytes // 2 // max(1, row_bytes)
    block_rows = max(1, int(min(max_rows, affordable, rows.block_rows())))
    # The CPU's threads last for the whole pass. A GPU's stream must not stay current while the caller has control.
    with rows.backend.active() if rows.backend.name == "cpu" else nullcontext():
        for block in rows.stored_blocks(block_rows):
            results = [each.row_map.empty(len(block), dtype) for each in applications]
            with rows.active():
                for each, out in zip(applications, results, strict=True):
                    each.write(rows, block, out)
            yield block, results
