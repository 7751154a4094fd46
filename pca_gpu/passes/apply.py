"""Applying a model to rows, block by block: scores, reconstructions and likelihoods."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Protocol

import numpy as np

from pca_gpu._util.progress import tracked
from pca_gpu._util.threads import on_one_thread
from pca_gpu.backends import NoGpuError, open_backend
from pca_gpu.backends.base import Affine, Backend
from pca_gpu.backends.costs import Costs, Workload
from pca_gpu.backends.cpu.team import Team, shares
from pca_gpu.core.arrays import Array, Matrix, float_dtype, namespace, on_device
from pca_gpu.core.blocks import Block
from pca_gpu.core.model import Model
from pca_gpu.core.options import Options
from pca_gpu.passes.data import CLEANED_BLOCK_BYTES, block_rows, n_cleaners
from pca_gpu.passes.devices import quicker_backend, workload_of
from pca_gpu.passes.missing import filled, incomplete_rows
from pca_gpu.passes.tasks import blocks_from, task_for
from pca_gpu.sources.abilities import Partitioned
from pca_gpu.sources.base import Source


class RowMap(Protocol):
    """Something that gives a row of results for each row of input. It must pickle."""

    @property
    def n_columns(self) -> int: ...

    @property
    def model(self) -> Model: ...

    def write(self, backend: Backend, values: Matrix, out: Array, careful: bool) -> bool:
        """Fill `out`, and say whether all of it is finite. If `careful`, compute in float64."""


@dataclass(frozen=True)
class Scores:
    model: Model
    whiten: bool

    @property
    def n_columns(self) -> int:
        return len(self.model.components)

    def affine(self, dtype: np.dtype) -> Affine:
        return self.model.projection(self.whiten, dtype)

    def write(self, backend: Backend, values: Matrix, out: Array, careful: bool) -> bool:
        affine = self.affine(np.dtype(np.float64) if careful else float_dtype(values.dtype))
        if not affine.matrix.size:
            out[...] = namespace(out).asarray(affine.bias)
            return False  # no product has looked at the input
        return backend.project(values, affine, out)


class Reconstruction(Scores):
    @property
    def n_columns(self) -> int:
        return len(self.model.mean)

    def affine(self, dtype: np.dtype) -> Affine:
        return self.model.reconstruction(self.whiten, dtype)


def map_rows(source: Source, row_map: RowMap, options: Options, kept: Source | None = None) -> Any:
    """All the results, as the kind of array that the input was. `kept` is a copy of its rows, to be read instead."""
    task = task_for(source, partial(_collect, row_map, float_dtype(source.dtype), kept), options)
    if isinstance(source, Partitioned):
        return source.map_rows(task, row_map.n_columns, float_dtype(source.dtype))
    with source.owner.active():
        return source.owner.hand_back(task(source))


def stream(source: Source, row_map: RowMap, options: Options) -> Iterator[Block]:
    """The results on the host, a block at a time, each with the columns that its input carried."""
    return blocks_from(source, partial(_results, row_map), options, row_map.n_columns)


def _results(row_map: RowMap, options: Options, source: Source) -> Iterator[Block]:
    backend, dtype = backend_to_map(source, row_map, options), float_dtype(source.dtype)
    most_rows = max(1, backend.block_bytes // 2 // (dtype.itemsize * max(1, row_map.n_columns)))
    for block in input_blocks(source, options, min(most_rows, block_rows(source, backend))):
        out = np.empty((len(block), row_map.n_columns), dtype)
        with source.owner.active(), backend.active():
            write_block(backend, block, source, row_map, options, out)
        yield replace(block, values=out)


def _collect(row_map: RowMap, dtype: np.dtype, kept: Source | None, options: Options, source: Source) -> Array:
    if source.n_rows is None:
        parts = [block.values for block in stream(source, row_map, options)]
        result = np.concatenate([np.empty((0, row_map.n_columns), dtype), *parts]).astype(dtype, copy=False)
    else:
        rows = kept or source
        backend = backend_to_map(rows, row_map, options)
        with source.owner.active(), backend.active():
            xp = backend.xp if backend.name == source.device else np
            result = xp.empty((source.n_rows, row_map.n_columns), dtype)
            for block in input_blocks(rows, options, block_rows(rows, backend)):
                write_block(backend, block, rows, row_map, options, result[block.rows])
    if source.device == "cpu" or on_device(result):
        return result
    with source.owner.active(), (home := open_backend(source.device)).active():
        return home.put(result)


def backend_to_map(source: Source, row_map: RowMap, options: Options) -> Backend:
    def seconds(backend: Backend) -> float:
        if isinstance(row_map, Scores):
            return _seconds(backend.costs, workload_of(source), row_map.n_columns, measures=False)
        return _seconds(backend.costs, workload_of(source), len(row_map.model.components), measures=True)

    try:
        return quicker_backend(source, options, seconds)
    except NoGpuError:
        if not row_map.model.plan.device.startswith("cuda"):
            raise
        return open_backend("cpu", options.memory_limit)  # a model fitted on a GPU runs without one


@lru_cache(maxsize=64)  # pricing takes longer than a small transform
def _seconds(costs: Costs, data: Workload, n_results: int, measures: bool) -> float:
    work = costs.distances(data, n_results) if measures else costs.project(data, n_results, to_host=True)
    return work.seconds


def input_blocks(source: Source, options: Options, max_rows: int) -> Iterator[Block]:
    blocks = source.blocks(max_rows)
    return tracked(blocks, source.expected_rows, "Transforming") if options.progress else blocks


def write_block(backend: Backend, block: Block, source: Source, row_map: RowMap, options: Options, out: Array) -> None:
    """Clean input costs no check: only results that are not finite lead to a look at it."""
    if row_map.write(backend, block.values, out, careful=False):
        return
    parts = shares(block, n_cleaners(source, backend))
    if len(parts) <= 1:
        _mend(backend, block, source, row_map, options, out)
        return

    def mend_alone(part: Block) -> None:
        results = out[part.start - block.start :][: len(part)]
        _mend(open_backend("cpu", backend.memory // len(parts)), part, source, row_map, options, results)

    with (team := Team()):
        team.map(partial(on_one_thread, mend_alone), parts)


def _mend(backend: Backend, block: Block, source: Source, row_map: RowMap, options: Options, out: Array) -> None:
    for piece in block.pieces(block_rows(source, backend, CLEANED_BLOCK_BYTES)):
        results = out[piece.start - block.start :][: len(piece)]
        gaps = incomplete_rows(piece, source, allow_nan=options.missing != "raise")
        if gaps is None:
            row_map.write(backend, piece.values, results, careful=True)
        elif options.missing == "mean" and not isinstance(row_map, Reconstruction):
            row_map.write(backend, filled(piece.values, row_map.model.mean), results, careful=True)
        else:
            results[namespace(results).asarray(gaps)] = np.nan
